"""A large graph is read once, and still every edit that docs/patch.md promises counts."""

import gc
import weakref

import pytest
import torch

import k2grad
from k2grad.autograd import readings
from support import NAN, close, grads, k2, log_probs, segments_of

pytestmark = pytest.mark.usefixtures("both_routes", "patched")
TOKENS = 130


def large_graph():
    graph = k2.create_fsa_vec([k2.ctc_topo(TOKENS)])
    assert graph.num_arcs >= readings.MIN_KEPT_ARCS
    return graph


def search(graph, classes=TOKENS + 1):
    dense = k2.DenseFsaVec(log_probs(1, 4, classes).detach(), segments_of([4]))
    return k2.intersect_dense_pruned(graph, dense, 4.0, 3.0, 1, 1000)


def noise(graph):
    return torch.randn(graph.num_arcs, generator=torch.manual_seed(1))


def relabel_in_place(graph):
    graph.labels[graph.labels > 60] = 1
    graph.__dict__["_properties"] = None


EDITS = {
    "scores assigned": lambda graph: setattr(graph, "scores", noise(graph)),
    "scores in place": lambda graph: graph.scores.add_(noise(graph)),
    "scores detached": lambda graph: graph.scores.detach().add_(noise(graph)),
    "scores by data": lambda graph: graph.scores.data.add_(noise(graph)),
    "labels assigned": lambda graph: setattr(graph, "labels", graph.labels.clamp(max=60)),
    "labels in place": relabel_in_place,
    "aux_labels": lambda graph: graph.aux_labels.clamp_(max=7),
}
ORIGINS = {
    "built": lambda graph: None,
    "rescored": lambda graph: setattr(graph, "scores", graph.scores - 0.25),
    "learned": lambda graph: setattr(graph, "scores", torch.nn.Parameter(graph.scores - 0.25)),
}


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_two_searches_counts(edit, origin):
    used, fresh = large_graph(), large_graph()
    for graph in (used, fresh):
        ORIGINS[origin](graph)
    before = search(used)
    with torch.no_grad():
        for graph in (used, fresh):
            EDITS[edit](graph)
    found, expected = search(used), search(fresh)
    assert str(found) == str(expected) != str(before)


@pytest.mark.parametrize("stride", [None, 1, 3])
def test_a_traceless_edit_of_an_arc_outside_the_lattice_counts(stride):
    graph = large_graph()
    if stride:
        graph.scores = torch.zeros(graph.num_arcs, stride)[:, 0]
    graph.scores[graph.labels == 7] = -100
    assert 7 not in search(graph).labels
    graph.scores.numpy()[graph.labels == 7] = 100
    assert search(graph).labels.unique().tolist() == [-1, 7]


def test_a_graph_that_has_not_changed_is_not_read_again(monkeypatch):
    graph, reads, read = large_graph(), [], readings.new_reading
    monkeypatch.setattr(readings, "new_reading", lambda *args: reads.append(1) or read(*args))
    for _ in range(3):
        k2.shortest_path(search(graph), True)
        k2.get_lattice(log_probs(1, 4, TOKENS + 1), torch.tensor([4]), graph)
    assert len(reads) == 1
    graph.scores = noise(graph)
    search(graph), search(graph)
    assert len(reads) == 2


def test_a_graph_can_start_to_be_learned():
    graph = large_graph()
    search(graph)
    total = search(graph.requires_grad_(True)).get_tot_scores(True, True)
    close(grads(total, [graph.scores])[0].sum(), 5)  # four frames and the final arc


def test_the_checks_still_hold():
    graph = large_graph()
    search(graph)
    with pytest.raises(ValueError, match="label"):
        search(graph, classes=TOKENS)
    search(graph)
    graph.scores[1] = NAN
    assert search(graph).get_tot_scores(True, True).isnan()
    graph.scores[1] = 0
    search(graph)
    graph.arcs.values()[0, 1] = 10**8
    with pytest.raises(ValueError, match="edited in place"):
        search(graph)


def test_a_reading_keeps_no_graph_alive():
    graph = large_graph()
    k2grad.get_tot_scores(search(graph), True, True)
    reference, kept = weakref.ref(graph), len(readings._kept)
    del graph
    gc.collect()
    assert reference() is None and len(readings._kept) < kept
