"""Compares lattices with each other, and with those that k2 1.24.4 returned."""

import torch

from support import close


def graphs_in(lattices):
    return [lattices[i] for i in range(lattices.shape[0])]


def recorded_arcs(recorded):
    """A row for each arc: source, destination, label, aux_label and score."""
    lines = [line.split() for lattice in recorded for line in lattice["arcs"]]
    return torch.tensor([list(map(float, line)) for line in lines]).view(-1, 5)


def check_recorded(lattices, recorded):
    expected = recorded_arcs(recorded)
    assert [each.shape[0] for each in graphs_in(lattices)] == [each["states"] for each in recorded]
    assert lattices.arcs.values()[:, :3].tolist() == expected[:, :3].tolist()
    assert lattices.aux_labels.tolist() == expected[:, 3].tolist()
    close(lattices.scores, expected[:, 4], 2e-4)


def contents(fsa):
    """All that there is to an Fsa, as plain values."""
    attributes = {name: value.tolist() for name, value in fsa.named_tensor_attr()}
    return str(fsa.arcs.shape()), fsa.arcs.values()[:, :3].tolist(), attributes
