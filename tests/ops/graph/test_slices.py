"""Graphs that fill several slices of the CPU's layout, against a plain float64 recursion."""

import pytest
import torch
from hypothesis import given, settings

import k2grad
from support import (
    close,
    k2,
    log_probs,
    reference_totals,
    rngs,
    same_with_gradients,
    semirings,
    transducer,
    use_checkpoints,
)


def large_graph(rng):
    """A dense block, a hub, sparse states, parallel arcs, and states with one label or several."""
    final, dense, hub = rng.randint(12, 40), rng.randint(0, 11), rng.randrange(12)
    pairs = [(a, b) for a in range(dense) for b in range(dense) if rng.random() < 0.8]
    pairs += [(a, rng.randrange(final)) for a in range(final) for _ in range(rng.randint(0, 3))]
    pairs += [(a, b) for a in range(final) for b in (hub, final) if rng.random() < 0.6]
    pairs += [(0, 1), *rng.choices(pairs, k=4)]
    lines = []
    for source, dest in sorted(pairs):
        label = -1 if dest == final else rng.randrange(11) if dest % 5 == 0 else dest % 11
        lines.append(f"{source} {dest} {label} {label} {rng.gauss(0, 1):.4f}")
    return transducer("\n".join([*lines, str(final)])).requires_grad_(True)


def banded_graph(rng):
    """Mostly short arcs forward, with a few that are long, go back, or have another label."""
    final, longest, odd = rng.randint(9, 50), rng.randint(2, 7), rng.choice([0, 0.1])
    pairs = [(a, a + step) for a in range(final) for step in (0, 1, rng.randint(2, longest))]
    pairs += [(a, rng.randrange(final)) for a in range(final) if rng.random() < odd]
    lines = []
    for source, dest in sorted((a, min(b, final)) for a, b in pairs):
        label = -1 if dest == final else (dest + (rng.random() < odd)) % 11
        lines.append(f"{source} {dest} {label} {label} {rng.gauss(0, 1):.4f}")
    return transducer("\n".join([*lines, str(final)])).requires_grad_(True)


@settings(max_examples=8)
@given(rngs)
def test_banded_graphs_beside_another(monkeypatch, rng):
    use_checkpoints(monkeypatch, rng.random() < 0.5)
    each = [banded_graph(rng), large_graph(rng), banded_graph(rng)][:: rng.choice([1, 2])]
    scale, lengths = rng.choice([2, 200]), [rng.randint(0, 20) for _ in each]
    values = log_probs(len(each), 20, 11, seed=rng.randrange(99), scale=scale, dtype=torch.float64)
    found = k2grad.intersect_tot_scores(k2.create_fsa_vec(each), values, lengths)
    expected = reference_totals(each, values, lengths)
    same_with_gradients(found, expected, [values, *(graph.scores for graph in each)], 1e-6)


@pytest.mark.parametrize("blank", [0, 30])
def test_a_long_numerator_whether_or_not_the_blank_dominates(blank):
    graph = k2.ctc_graph([[1 + i * i % 7 for i in range(50)]])[0]
    graph.scores = -torch.rand(graph.num_arcs, generator=torch.manual_seed(0))
    values = log_probs(1, 70, 8, dtype=torch.float64)
    boosted = values + blank * (torch.arange(8) == 0)
    expected = reference_totals([graph], boosted, [70])
    same_with_gradients(k2grad.intersect_tot_scores(graph, boosted), expected, [values], 1e-9)


@pytest.mark.parametrize("rows", [1, 3])
def test_states_are_merged_only_while_their_scores_agree(rows):
    graph, values = k2.ctc_topo(11), log_probs(rows, 4, 12, dtype=torch.float64)
    prepared = k2grad.prepare_graphs(graph)
    by_dest = -graph.arcs.values()[:, 1] / 7.0
    for scores in (by_dest, 2 * by_dest, by_dest.index_fill(0, torch.tensor([3, 40]), 1), None):
        graph.scores.copy_(-torch.arange(graph.num_arcs) / 99 if scores is None else scores)
        expected = reference_totals([graph] * rows, values, [4] * rows)
        same_with_gradients(k2grad.intersect_tot_scores(prepared, values), expected, [values], 1e-9)


@semirings
@settings(max_examples=8)
@given(rngs)
def test_alone_shared_and_interleaved(monkeypatch, log_semiring, rng):
    use_checkpoints(monkeypatch, rng.random() < 0.5)
    first, second = large_graph(rng), large_graph(rng)
    each = rng.choice([[first], [first, second], [first] * 9, [first, second, first, first]])
    scale, lengths = rng.choice([2, 200]), [rng.randint(0, 11) for _ in each]
    values = log_probs(len(each), 11, 11, seed=rng.randrange(99), scale=scale, dtype=torch.float64)
    graphs = first if second not in each else k2.create_fsa_vec(each)
    found = k2grad.intersect_tot_scores(graphs, values, lengths, log_semiring=log_semiring)
    expected = reference_totals(each, values, lengths, log_semiring)
    if log_semiring:
        same_with_gradients(found, expected, [values, first.scores, second.scores], 1e-6)
        return
    close(found, expected, 1e-9)
    # Paths can tie, so check that the gradient picks out one with the best score.
    inputs, total = [values, first.scores, second.scores], found[found.isfinite()].sum()
    gradients = torch.autograd.grad(total, inputs, allow_unused=True)
    picked = sum((g * x).sum() for g, x in zip(gradients, inputs, strict=True) if g is not None)
    close(picked, total, 1e-4)


@pytest.mark.parametrize("first_mode", [torch.inference_mode, torch.enable_grad])
def test_a_kept_layout_follows_edits_that_leave_no_trace(first_mode):
    graph, values = k2.ctc_topo(3 + (first_mode is torch.enable_grad)), log_probs(3, 4, 5)
    with first_mode():
        k2grad.intersect_tot_scores(graph, values)
    for edit in (lambda: None, lambda: graph.labels.numpy().put(1, 3)):
        edit()
        expected = reference_totals([graph] * 3, values, [4] * 3)
        same_with_gradients(k2grad.intersect_tot_scores(graph, values), expected, [values])
