"""What was written against release 0.1.0, or stored by any release, goes on working."""

import functools
import importlib
import json
import pickle
import re

import pytest
import torch

import k2grad
import k2grad.fallback
from support import ROOT, backend_free, close, ints
from support.release import (
    FORMAT_1,
    FORMAT_2,
    FRAMES,
    MODULES,
    advance,
    decode_chunk,
    is_ours,
    newer_objects,
    objects,
    parameters,
)

formats = pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])


def test_every_call_of_a_released_name_still_binds():
    for path in MODULES.split():
        importlib.import_module(path)
    for path, released in json.loads((FORMAT_1 / "signatures.json").read_text()).items():
        value = functools.reduce(getattr, path.split(".")[1:], k2grad)
        if released is not None and is_ours(value):  # from torch 2, `apply` is torch's own
            present = parameters(value)
            assert present[: len(released)] == released, path
            assert all(len(new) == 3 or "VAR" in new[1] for new in present[len(released) :]), path


def behaviour(stored):
    """What each object shows of itself, or computes."""
    stored, targets = dict(stored), ints([[0], [1]])
    graphs, dense, nbest = stored["prepared"], stored["dense"], stored["nbest"]
    numbers = [
        k2grad.intersect_tot_scores(graphs, FRAMES),
        stored["ctc"](FRAMES.transpose(0, 1), targets, [4, 4], [1, 1]),
        stored["mmi"](FRAMES, graphs),
        stored["learned_mmi"](FRAMES, graphs),
        stored["k2_ctc"](k2grad.fallback.ctc_topo(2), dense),
        dense.scores,
    ]
    shown = [
        *(stored[name] for name in ("graph", "vector", "ragged", "shape", "pushing")),
        k2grad.fallback.Fsa.from_dict(stored["graph_dict"]),
        k2grad.fallback.Fsa(stored["arcs"]),
        stored["graph"].labels_sym.to_str(),
        stored["mwer"].temperature,
        [name for name, _ in stored["learned_mmi"].named_parameters()],
        nbest.fsa,
        nbest.shape,
    ]
    return [each.tolist() for each in numbers], list(map(str, shown))


@formats
def test_pickles_load(folder):
    assert behaviour(pickle.loads((folder / "objects.pickle").read_bytes())) == behaviour(objects())


@backend_free
@formats
def test_pickles_made_after_install_load(folder):
    with k2grad.fallback.install():
        stored = torch.load(folder / "objects_installed.pt", weights_only=False)
    assert behaviour(stored) == behaviour(objects())


@pytest.mark.parametrize("name", ["mmi", "learned_mmi"])
@formats
def test_a_state_dict_loads(folder, name):
    loss = objects()[name]
    loss.den_scores.data.zero_()
    loss.load_state_dict(torch.load(folder / "state_dict.pt"))
    close(loss.den_scores, [-0.5, -1, -0.25])


def test_stored_streams_go_on_where_they_stopped():
    def lattices(stored):
        yield decode_chunk(stored["online_state"], 1)[0]
        again = k2grad.fallback.RnntDecodingStreams([stored["stream"]], stored["config"])
        for streams in (again, stored["streams"]):
            advance(streams, 1).terminate_and_flush_to_streams()
            yield streams.format_output([8], True)

    stored = pickle.loads((FORMAT_2 / "newer_objects.pickle").read_bytes())
    for found, expected in zip(lattices(stored), lattices(newer_objects()), strict=True):
        assert str(found) == str(expected) and found.num_arcs > 8


def test_a_stored_transducer_loss_keeps_its_options():
    def results(stored):
        logits = FRAMES.view(1, 4, 2, 3).clone().requires_grad_()
        loss = stored["rnnt"](logits, ints([[1]]), ints([4]), ints([1]))
        return loss.item(), torch.autograd.grad(loss, logits)[0].tolist()

    stored = pickle.loads((FORMAT_2 / "newer_objects.pickle").read_bytes())
    assert results(stored) == results(newer_objects())


def test_the_changelog_starts_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (.*)", changelog, re.MULTILINE)[0] == k2grad.__version__
