"""What was written against release 0.1.0, or stored by it, goes on working."""

import functools
import importlib
import json
import pickle

import pytest
import torch

import k2grad
import k2grad.fallback
from support import RELEASE, backend_free, close, ints
from support.release import FRAMES, MODULES, is_ours, objects, parameters


def test_every_call_of_a_released_name_still_binds():
    for path in MODULES.split():
        importlib.import_module(path)
    for path, released in json.loads((RELEASE / "signatures.json").read_text()).items():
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


def test_pickles_load():
    assert behaviour(pickle.loads((RELEASE / "objects.pickle").read_bytes())) == behaviour(
        objects()
    )


@backend_free
def test_pickles_made_after_install_load():
    with k2grad.fallback.install():
        stored = torch.load(RELEASE / "objects_installed.pt", weights_only=False)
    assert behaviour(stored) == behaviour(objects())


@pytest.mark.parametrize("name", ["mmi", "learned_mmi"])
def test_a_state_dict_loads(name):
    loss = objects()[name]
    loss.den_scores.data.zero_()
    loss.load_state_dict(torch.load(RELEASE / "state_dict.pt"))
    close(loss.den_scores, [-0.5, -1, -0.25])
