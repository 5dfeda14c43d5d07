"""Real k2's lattices stay on their device. `_K2GRAD_AS_DEVICE` lets CPU tensors show it."""

import gc
import weakref

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad.runtime import devices
from support import (
    INF,
    NAN,
    close,
    grads,
    graph_text,
    ints,
    k2,
    log_probs,
    rngs,
    segments_of,
    semirings,
    transducer,
)
from support.traffic import Traffic, on_host

pytestmark = [pytest.mark.real_k2, pytest.mark.usefixtures("as_device", "patched")]
SCORES = ["get_forward_scores", "get_backward_scores", "get_tot_scores", "get_arc_post"]
LENGTHS, TARGETS = [60, 50, 40], [[1, 2, 2, 3], [4, 1], [3]]
MAX_BYTES = 256  # a few numbers, and one for each row


def dense_of(values, lengths=LENGTHS):
    return k2.DenseFsaVec(values, on_host(segments_of(lengths)))


def assert_traffic(traffic, waits):
    assert len(traffic.waits) == waits, traffic.waits
    assert traffic.bytes <= MAX_BYTES


def test_the_counter_sees_each_kind_of_wait():
    away, here = torch.ones(100), on_host(torch.ones(3))
    with Traffic() as traffic:
        away.cpu().numpy(), away.tolist(), bool(away.any()), away[away > 0], here.to(away.device)
        here.tolist(), (here * 2).to(away.device, non_blocking=True), away * 2
    assert (len(traffic.waits), traffic.bytes) == (5, 800), traffic.waits


def test_the_counter_sees_a_lattice_go_by_the_host():
    values = log_probs(3, 60, 5)
    lattice = k2.intersect_dense(k2.ctc_graph(TARGETS), dense_of(values), 10.0)
    total = lattice.get_tot_scores(True, True).sum()
    with Traffic() as traffic:
        weights = (torch.ones_like(total),)
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((total,), weights, True, True, (values,), True, False)
    assert traffic.bytes > 16 * lattice.num_arcs


@pytest.mark.parametrize(
    ("lengths", "targets"),
    [
        (LENGTHS, TARGETS),
        ([40, 60, 50], TARGETS),
        ([60, 50, 0], TARGETS),
        ([60, 1, 0], [[], [1, 1], []]),
        (LENGTHS, [[1, 2]]),
    ],
    ids=["plain", "unsorted", "an empty utterance", "empty targets", "one graph"],
)
@pytest.mark.parametrize("options", [{}, {"delay_penalty": 0.1, "reduction": "mean"}])
def test_a_ctc_step_waits_once(lengths, targets, options, monkeypatch):
    values, graphs, sizes = log_probs(3, 60, 5), k2.ctc_graph(targets), torch.tensor([4, 2, 1])
    with Traffic() as traffic:
        loss = k2.ctc_loss(graphs, dense_of(values, lengths), target_lengths=sizes, **options)
        traffic.backward(loss)
    assert_traffic(traffic, waits=1)
    monkeypatch.setattr(devices, "_as_device", False)
    expected = k2.ctc_loss(graphs, dense_of(values, lengths), target_lengths=sizes, **options)
    close(loss, expected)
    close(values.grad, grads(expected, [values])[0])


def test_an_mmi_step_waits_once_a_call():
    values, den = log_probs(3, 60, 5), k2.ctc_topo(4)
    den.scores = scores = torch.randn(den.num_arcs, requires_grad=True)
    words, copies = k2.linear_fsa(TARGETS), ints([0] * 3)
    with Traffic() as traffic:
        dense = dense_of(values, [60, 50, 0])
        nums = k2.arc_sort(k2.connect(k2.compose(den, words)))
        dens = k2.index_fsa(k2.create_fsa_vec([den]), copies)
        lattices = [k2.intersect_dense(graphs, dense, 8.0) for graphs in (nums, dens)]
        num, total = (lattice.get_tot_scores(True, True) for lattice in lattices)
        traffic.backward((total - num)[:2].sum())
    assert len(traffic.waits) == 9 and traffic.bytes < 9 * MAX_BYTES, traffic.waits
    assert scores.grad.any() and values.grad.any()


def rescored_lattices():
    """With an empty one among them, and with scores that are not the arcs' own memory."""
    lattices = k2.intersect_dense(
        k2.ctc_graph(TARGETS), dense_of(log_probs(3, 60, 5), [60, 1, 40]), 10.0
    )
    lattices.scores, lattices.lm_scores = lattices.scores * 0.5, lattices.scores * 2
    return lattices


CALLS = {
    **{name: lambda x, name=name: getattr(x, name)(False, True) for name in SCORES},
    "best total": lambda x: x.get_tot_scores(True, False),
    "shortest_path": lambda x: k2.shortest_path(x, True).scores,
    "union": lambda x: k2.union(x).scores,
    "arc_sort": lambda x: k2.arc_sort(x).lm_scores,
    "invert": lambda x: k2.invert(x).scores,
    "add_epsilon_self_loops": lambda x: k2.add_epsilon_self_loops(x).scores,
    "remove_epsilon": lambda x: k2.remove_epsilon(x).scores,
    "prune_on_arc_post": lambda x: k2.prune_on_arc_post(x, 0.01, True).scores,
    "index_fsa": lambda x: k2.index_fsa(x, x.labels.new_zeros(2)).scores,
    "index_select": lambda x: k2.index_select(x.scores, x.labels),
    "index_and_sum": lambda x: k2.ragged.index_and_sum(x.scores, k2.RaggedTensor([[0, 1], []])),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_lattices_waits_once(name):
    lattices = rescored_lattices()
    with Traffic() as traffic:
        traffic.backward(CALLS[name](lattices).sum())
    # The first calls get_arc_post too, and the second has a mask in k2's own Python.
    assert_traffic(traffic, waits=2 if name in ("prune_on_arc_post", "remove_epsilon") else 1)


@pytest.mark.parametrize("tokens", [4, 130])
def test_a_beam_search_waits_once(tokens):
    graph, values = k2.create_fsa_vec([k2.ctc_topo(tokens)]), log_probs(3, 60, tokens + 1)
    graph.scores = graph.scores - 1
    with Traffic() as traffic:
        k2.intersect_dense_pruned(graph, dense_of(values), 4, 2, 1, 20, frame_idx_name="time")
    assert_traffic(traffic, waits=1)


def searched(graph, values, lengths=LENGTHS):
    lattices = k2.intersect_dense_pruned(graph, dense_of(values, lengths), 20, 8, 30, 1000)
    return lattices.get_tot_scores(True, True)


@pytest.mark.parametrize("mask", [-1e5, -1e9, torch.finfo().min])
@pytest.mark.parametrize("is_in_graph", [False, True])
def test_a_mask_leaves_a_beam_search_on_its_device(mask, is_in_graph, monkeypatch):
    graph, values = k2.create_fsa_vec([k2.ctc_topo(4)]), log_probs(3, 60, 5)
    if is_in_graph:
        graph.scores = graph.scores.masked_fill(graph.labels == 2, mask)
    masked = values if is_in_graph else values.index_fill(2, torch.tensor(2), mask)
    with Traffic() as traffic:
        found = searched(graph, masked)
    assert_traffic(traffic, waits=4)  # one is for the totals
    monkeypatch.setattr(devices, "_as_device", False)
    expected = searched(graph, masked)
    close(found, expected)
    close(*(grads(each, [values])[0] for each in (found, expected)))


@pytest.mark.parametrize(
    ("first", "second", "best"),
    [
        ([-1e9, -1e9], [0, 0], -1e9),  # no other path
        ([-1e9, -1e9], [-1e9, 0], -1e9),
        ([-900, -1000], [-900, 0], -1000),  # the other scores -1800
        ([-600, -1100], [0, 900], -200),  # and here -600
    ],
)
def test_a_path_through_a_mask_counts_where_it_is_the_best(first, second, best):
    graph = k2.Fsa.from_str("0 1 0 0\n0 2 1 0\n1 3 0 0\n2 3 1 0\n3 4 -1 0\n4")
    values = torch.tensor([[[*first, -1e9], [*second, -1e9]], [[0, 0, 0]] * 2])
    lattices = k2.intersect_dense_pruned(graph, dense_of(values, [2, 2]), 1e4, 8, 1, 100)
    close(lattices.get_tot_scores(True, False), [best, 0])


def test_a_large_graph_follows_an_edit_of_its_scores_data():
    graph, values = k2.ctc_topo(130), log_probs(1, 3, 131)  # whose scores are its arcs' memory
    masked = values.detach() - 1e6  # so that the search is the host's, on a copy of the graph
    is_final = graph.labels == -1
    with Traffic():
        graph.scores.data[-1] = -9
        before = searched(graph, masked, [3])
        graph.scores.data[is_final] = -9
        assert (before - searched(graph, masked, [3])).item() == pytest.approx(9, abs=1)
    searched(graph, values, [3])
    graph.scores.data[0] = NAN
    assert searched(graph, values, [3]).isnan()


def test_a_sweep_in_inference_mode_leaves_a_lattice_fit_for_training():
    lattices = rescored_lattices()
    with torch.inference_mode():
        lattices.get_arc_post(True, True)
    found, expected = device_and_host(lambda: lattices.get_arc_post(True, True).exp())
    close(*(grads(each, [lattices.scores])[0] for each in (found, expected)))


def test_a_map_from_the_user_is_still_checked_after_an_error_in_k2():
    with pytest.raises(ValueError, match="aux_labels"):
        k2.compose(k2.linear_fsa([1]), k2.linear_fsa([1]))
    with pytest.raises(IndexError):
        k2.index_select(torch.ones(2), ints([2]))


def odd_graphs(rng):
    """Top-sorted, with dead ends, unreachable states, masks, ties and empty graphs."""
    texts = [graph_text(rng, acyclic=True) for _ in range(rng.randint(1, 3))]
    texts += rng.sample(["", "", "1", "3"], rng.randint(0, 2))
    graphs = k2.create_fsa_vec([transducer(text) for text in rng.sample(texts, len(texts))])
    odd = [-INF, 0.0, 1.0, rng.choice([900.0, -1e9, torch.finfo().min / 8])]
    scores = [rng.choice(odd) if rng.random() < 0.4 else x for x in graphs.scores.tolist()]
    graphs.scores = torch.tensor(scores, requires_grad=True)
    return graphs[0] if len(texts) == 1 else graphs


def device_and_host(call, is_refused=False):
    """The results on both. The first fetches no arcs, unless k2 refuses them."""
    with Traffic() as traffic:
        found = call()
    if not is_refused:
        assert_traffic(traffic, waits=1)
    with pytest.MonkeyPatch.context() as context:
        context.setattr(devices, "_as_device", False)
        return found, call()


@semirings
@pytest.mark.parametrize("name", SCORES)
@given(rngs)
def test_scores_are_those_of_the_host(name, log_semiring, rng):
    graphs, double = odd_graphs(rng), rng.random() < 0.5
    found, expected = device_and_host(lambda: getattr(graphs, name)(double, log_semiring))
    assert found.dtype == expected.dtype
    close(found, expected)
    weights = torch.randn(len(found)).masked_fill(expected == -INF, rng.choice([1.0, INF, NAN]))
    close(*(grads(each, [graphs.scores], weights)[0] for each in (found, expected)))


@pytest.mark.parametrize("call", [k2grad.union, lambda x: k2.shortest_path(x, False)])
@given(rngs)
def test_new_graphs_are_those_of_the_host(call, rng):
    graphs = odd_graphs(rng)
    each = [graphs[i] for i in range(graphs.shape[0])] if len(graphs.shape) == 3 else [graphs]
    has_bare_states = any(graph.shape[0] and not graph.num_arcs for graph in each)
    found, expected = device_and_host(
        lambda: call(graphs), has_bare_states and call is k2grad.union
    )
    assert (str(found), found.shape) == (str(expected), expected.shape)
    weights = torch.randn(found.num_arcs)
    close(*(grads(x.scores, [graphs.scores], weights)[0] for x in (found, expected)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_is_that_of_the_values_at_the_call(create_graph):
    graph = k2.Fsa.from_str("0 1 1 0\n0 1 2 0\n1 2 -1 0\n2").requires_grad_(True)
    scores = graph.get_forward_scores(True, True)
    scores += 1
    graph.scores.data[0] = 9
    graph.arcs.values()[:, 1] = graph.arcs.row_splits(1)[:] = 10**8
    (grad,) = torch.autograd.grad(scores[-1], graph.scores, create_graph=create_graph)
    close(grad, [0.5, 0.5, 1])


def test_a_second_call_keeps_the_batches_until_an_arc_is_moved(monkeypatch):
    import _k2

    made, make = [], _k2.get_state_batches
    monkeypatch.setattr(_k2, "get_state_batches", lambda *a, **k: made.append(1) or make(*a, **k))
    graph = k2.Fsa.from_str("0 1 1 1\n0 2 2 0\n1 2 3 1\n2 3 -1 0\n3")
    close(graph.get_tot_scores(True, False), [2])
    graph.scores.data[0] = 5
    with Traffic() as traffic:
        total = graph.get_tot_scores(True, False)
    assert_traffic(traffic, waits=1)
    assert (total.item(), len(made)) == (6, 1)
    graph.arcs.values()[0, 1] = 2
    assert (graph.get_tot_scores(True, False).item(), len(made)) == (5, 2)
    graph.scores.data[1] = NAN
    assert graph.get_tot_scores(True, True).isnan()


def test_a_total_keeps_no_lattice_alive():
    lattices = rescored_lattices()
    total, reference = lattices.get_tot_scores(True, True), weakref.ref(lattices)
    gc.disable()
    try:
        del lattices
        assert reference() is None and total.requires_grad
    finally:
        gc.enable()
