"""Every edit of a graph counts, whatever trace it leaves and however large the graph is.

The reference is a new graph, written from the text of the edited one, which nothing has seen.
"""

import gc
import weakref

import pytest
import torch

import k2grad
from support import NAN, close, grads, k2, log_probs, segments_of, transducer

pytestmark = pytest.mark.usefixtures("patched")
IS_REAL = k2.__name__ == "k2"
TOKENS = 130  # whose topology real k2 does not search itself


def noise(graph):
    return torch.randn(graph.num_arcs, generator=torch.manual_seed(1))


def relabelled(labels):
    return labels.masked_fill(labels == 2, 1)


def set_data(graph):
    graph.scores.data = graph.scores + noise(graph)


def by_early_labels(graph):
    early = graph.labels
    return lambda: early.copy_(relabelled(early))


def by_early_arcs(graph):
    early = graph.arcs.values()
    return lambda: early[:, 2].copy_(relabelled(early[:, 2]))


def by_another_graph(graph):
    other = graph.detach() if IS_REAL else graph  # the fallback's graphs share no arcs
    return lambda: setattr(other, "labels", relabelled(other.labels))


# Each takes the graph before its first use, and returns the edit.
EDITS = {
    "scores assigned": lambda graph: lambda: setattr(graph, "scores", noise(graph)),
    "scores in place": lambda graph: lambda: graph.scores.add_(noise(graph)),
    "scores.data in place": lambda graph: lambda: graph.scores.data.add_(noise(graph)),
    "scores.data assigned": lambda graph: lambda: set_data(graph),
    "labels.data": lambda graph: lambda: graph.labels.data.copy_(relabelled(graph.labels)),
    "early labels": by_early_labels,
    "early arcs": by_early_arcs,
    "another graph": by_another_graph,
}
ORIGINS = {
    "built": lambda graph: None,
    "rescored": lambda graph: setattr(graph, "scores", graph.scores - 0.25),
    "learned": lambda graph: setattr(graph, "scores", torch.nn.Parameter(graph.scores - 0.25)),
}


def unseen(graph):
    values = graph.arcs.values().clone()
    values[:, 3] = graph.scores.detach().view(torch.int32)
    copy = k2.Fsa(values)
    copy.aux_labels = graph.aux_labels.clone()
    return copy if len(graph.shape) == 2 else k2.create_fsa_vec([copy])


def dense_of(frames=3, classes=TOKENS + 1, seed=0):
    values = log_probs(1, frames, classes, seed=seed).detach()
    values[:, :, 2] += 8
    return k2.DenseFsaVec(values, segments_of([frames]))


def searcher(graph, classes=TOKENS + 1):
    return lambda: k2.intersect_dense_pruned(graph, dense_of(classes=classes), 4.0, 3.0, 1, 1000)


def online_decoder(graph, classes=TOKENS + 1):
    decoder = k2.OnlineDenseIntersecter(graph, 1, 4.0, 3.0, 1, 1000)
    state = k2.DecodeStateInfo() if hasattr(decoder, "num_streams") else None
    return lambda: decoder.decode(dense_of(classes=classes), [state])[0]


def transducer_decoder(graph, classes=TOKENS + 1):
    """Its streams and their batch are made now, and each call uses up one of them."""
    config = k2.RnntDecodingConfig(classes, 1, 4.0, 16, 4)
    batches = [k2.RnntDecodingStreams([k2.RnntDecodingStream(graph)], config) for _ in range(3)]

    def decode():
        streams = batches.pop()
        for row in dense_of(classes=classes).scores[:3, 1:]:
            streams.advance(row.repeat(len(streams.get_contexts()[1]), 1))
        streams.terminate_and_flush_to_streams()
        return streams.format_output([3], True)

    return decode


DECODERS = [online_decoder, transducer_decoder]


def graph_for(start, tokens=TOKENS):
    graph = k2.ctc_topo(tokens)
    return graph if start is transducer_decoder else k2.create_fsa_vec([graph])


def assert_same(found, expected):
    assert found.arcs.values().tolist() == expected.arcs.values().tolist() != []


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("start", [searcher, *DECODERS])
def test_an_edit_between_two_searches_counts(start, origin, both_routes):
    for name, prepare in EDITS.items():
        ORIGINS[origin](graph := graph_for(start))
        edit, search = prepare(graph), start(graph)
        before = search().arcs.values().tolist()
        with torch.no_grad():
            edit()
        found, expected = (each().arcs.values().tolist() for each in (search, start(unseen(graph))))
        assert found == expected != before, name


@pytest.mark.parametrize("start", DECODERS)
def test_a_decoder_follows_scores_made_in_inference_mode(start):
    with torch.inference_mode():
        graph = graph_for(start, 3)
        graph.scores = graph.scores - 1
        search = start(graph, 4)
        search()
        graph.scores.add_(noise(graph))
        assert_same(search(), start(unseen(graph), 4)())


def test_each_frame_of_a_transducer_search_has_the_scores_of_its_time(both_routes):
    graph, config = k2.trivial_graph(1), k2.RnntDecodingConfig(2, 1, 8.0, 16, 4)
    streams = k2.RnntDecodingStreams([k2.RnntDecodingStream(graph)], config)
    for frame in range(4):
        streams.advance(torch.tensor([-99.0, 0]).repeat(len(streams.get_contexts()[1]), 1))
        if frame % 2:
            graph.scores.data.add_(10)
        else:
            graph.scores = graph.scores + 1
    streams.terminate_and_flush_to_streams()
    assert k2.shortest_path(streams.format_output([4], True), True).scores.tolist() == [0, 1, 11, 0]


def test_an_edit_outside_the_beam_counts(both_routes):
    graph = k2.create_fsa_vec([k2.ctc_topo(TOKENS)])
    graph.scores[graph.labels == 7] = -100
    search, unmet = searcher(graph), 7 * (TOKENS + 2) + 9  # an arc that leaves state 7
    assert search().get_tot_scores(True, True).isfinite()
    graph.scores.data[unmet] = NAN
    assert search().get_tot_scores(True, True).isnan()
    graph.scores.data[unmet] = 0
    graph.labels.data[unmet] = TOKENS + 1
    with pytest.raises(ValueError, match=f"label {TOKENS + 1}"):
        search()


def test_scores_that_grew_with_no_trace_are_summed_in_float64(both_routes):
    graph = k2.create_fsa_vec([k2.ctc_topo(TOKENS)])
    before = searcher(graph)().labels.tolist()
    graph.scores.data[graph.labels == -1] = -1e9
    assert searcher(graph)().labels.tolist() == before


UNARY = "arc_sort connect determinize remove_epsilon remove_epsilon_and_add_self_loops"
ALGORITHMS = {
    **{name: lambda x, name=name: getattr(k2, name)(x) for name in UNARY.split()},
    "random_paths": lambda x: k2.random_paths(x, True, 3).tolist(),
    "totals": lambda x: x.get_tot_scores(True, True).tolist(),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_trusts_no_property_from_before_an_edit(name, both_routes):
    """The graph is sorted, connected, deterministic and free of epsilons, and then none of them."""
    text = "0 1 1 1 3\n0 2 2 2 1\n0 3 3 3 2\n1 2 1 1 2\n2 3 1 1 1\n3 4 -1 -1 0\n4"
    graph = k2.create_fsa_vec([transducer(text)])
    early = graph.arcs.values()
    before = str(ALGORITHMS[name](graph))
    early[:, 1:3] = torch.tensor([[2, 3], [2, 3], [3, 0], [2, 1], [3, 1], [4, -1]])
    assert str(ALGORITHMS[name](graph)) == str(ALGORITHMS[name](unseen(graph))) != before


def test_labels_stay_the_graphs_own_when_its_scores_change():
    graph = transducer("0 1 1 1 0\n0 1 2 2 0\n1 2 -1 -1 0\n2")
    labels = graph.labels
    graph.scores = graph.scores + 1
    labels[0] = 3
    assert k2.arc_sort(graph).labels.tolist() == [2, 3, -1]


def test_a_graph_can_start_to_be_learned():
    search = searcher(graph := graph_for(searcher))
    search()
    graph.requires_grad_(True)
    total = search().get_tot_scores(True, True)
    close(grads(total, [graph.scores])[0].sum(), 4)  # three frames and the final arc


def rescore(graph):
    """Assigns, and then fills any memory that this freed."""
    graph.scores = graph.scores + noise(graph) / 8
    return [torch.full((graph.num_arcs, 4), 10**8, dtype=torch.int32) for _ in range(20)]


@pytest.mark.real_k2
@pytest.mark.parametrize("used", ["patched", "after the patch"])
@pytest.mark.parametrize("made", ["before the patch", "patched", "between patches"])
@pytest.mark.parametrize("start", DECODERS)
def test_a_decoder_follows_its_graph_from_patch_to_patch(start, made, used, both_routes):
    k2grad.unpatch()
    graph = graph_for(start, 3)
    if made != "before the patch":
        k2grad.patch()
        rescore(graph)
    if made == "between patches":
        k2grad.unpatch()
    search, arcs = start(graph, 4), []
    gc.freeze()  # which hides the decoder from any search of the heap
    k2grad.unpatch()
    for _ in range(80):
        with k2grad.patch():
            _litter = rescore(graph)
        arcs.append(weakref.ref(graph.arcs))
    assert not any(each() for each in arcs[:-1])
    if used == "patched":
        k2grad.patch()
    for _ in range(2):
        assert_same(search(), start(unseen(graph), 4)())
        _litter = rescore(graph)


@pytest.mark.real_k2
def test_the_decoders_are_put_back_once_no_rescored_graph_is_left(monkeypatch):
    from k2grad.patching import fixes

    monkeypatch.setattr(fixes, "first_arcs", weakref.WeakKeyDictionary())
    rescore(graph := k2.ctc_topo(3))
    reference = weakref.ref(graph)
    del graph
    k2grad.unpatch()
    assert reference() is None and not hasattr(k2.RnntDecodingStreams.advance, "__wrapped__")


@pytest.mark.usefixtures("both_routes")
def test_a_transducer_search_leaves_alone_what_shares_its_graphs_arcs():
    graph = k2.trivial_graph(4)
    graph.scores -= 1
    before, twin = graph.scores, graph.detach()
    config = k2.RnntDecodingConfig(5, 1, 8.0, 50, 1)
    streams = k2.RnntDecodingStreams([k2.RnntDecodingStream(x) for x in (graph, twin)], config)
    graph.scores = before * 5
    for token in (1, 1, 0):
        rows = len(streams.get_contexts()[1])
        streams.advance((99 * torch.eye(5)[token] - 99).repeat(rows, 1))
    streams.terminate_and_flush_to_streams()
    assert streams.format_output([3, 3]).get_tot_scores(True, False).tolist() == [-10, -2]
    assert (before == -1).all() and (twin.scores == -1).all()
