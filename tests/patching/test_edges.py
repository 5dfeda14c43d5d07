"""Degenerate inputs, through k2's own names: patched on real k2, and on the fallback."""

import pytest
import torch

import k2grad
from support import INF, close, grads, ints, k2, log_probs, segments_of, transducer

pytestmark = pytest.mark.usefixtures("both_routes", "patched")


def dense_of(*lengths, seed=0):
    values = log_probs(len(lengths), max(lengths), 4, seed=seed)
    return k2.DenseFsaVec(values, segments_of(lengths))


def with_no_path(rows):
    return k2.intersect_dense(k2.ctc_graph([[1, 2, 3]] * rows), dense_of(*[2] * rows), 10.0)


EMPTY = {
    "one lattice": lambda: with_no_path(1),
    "two lattices": lambda: with_no_path(2),
    "a pruned lattice": lambda: k2.intersect_dense_pruned(
        k2.ctc_graph([[1, 2, 3]]), dense_of(2), 20.0, 8.0, 1, 100
    ),
    "no states": lambda: k2.create_fsa_vec([transducer("")]),
    "no arcs": lambda: k2.create_fsa_vec([transducer("1")] * 2),
    "no graphs": lambda: k2.index_fsa(k2.ctc_graph([[1]]), ints([])),
    "an empty list": lambda: k2.create_fsa_vec([]),
}
empties = pytest.mark.parametrize("make", EMPTY.values(), ids=EMPTY)


@empties
def test_no_path_gives_empty_best_paths(make):
    fsas = make()
    for best in (k2.shortest_path(fsas, True), k2.one_best_decoding(fsas)):
        assert (best.shape[0], best.num_arcs) == (fsas.shape[0], 0)
        if hasattr(fsas, "aux_labels"):
            assert k2.get_aux_labels(best) == [[]] * fsas.shape[0]


@empties
def test_no_path_gives_totals_of_minus_infinity(make):
    fsas = make()
    for log_semiring in (False, True):
        assert fsas.get_tot_scores(True, log_semiring).tolist() == [-INF] * fsas.shape[0]
        assert fsas.get_arc_post(True, log_semiring).shape == (0,)
        assert k2.union(fsas).get_tot_scores(True, log_semiring).tolist() == [-INF]
    assert k2.random_paths(fsas, True, 2).tolist() == [[]] * fsas.shape[0]


@empties
def test_a_graph_of_an_empty_vector_has_a_closure(make):
    fsas = make()
    for row in range(fsas.shape[0]):
        assert fsas[row].num_arcs == 0
        closed = k2.closure(fsas[row])
        assert closed.labels.tolist() == [-1] * (fsas[row].shape[0] > 1)
    assert k2.determinize(fsas).shape[0] == fsas.shape[0]


def test_a_row_with_no_path_is_an_empty_linear_transducer():
    texts = "", "0 1 0 7 -1\n1 2 3 0 -2\n2 3 -1 -1 0\n3", "1"
    paths = k2.create_fsa_vec(list(map(transducer, texts))).requires_grad_(True)
    result = k2.linear_fst_with_self_loops(paths)
    assert result.labels.tolist() == [0, -1, 0, 3, 0, -1, 0, -1]
    assert result.labels.tolist() == k2.linear_fsa_with_self_loops(paths).labels.tolist()
    assert result.aux_labels.tolist() == [[], [], [], [7], [], [], [], []]
    close(result.scores, [0, 0, 0, -3, 0, 0, 0, 0])
    close(grads(result.scores, [paths.scores])[0], [1, 1, 1])
    for short in (paths[0], k2.create_fsa_vec([transducer("0 1 -1 -1 0\n1")])):
        for looped in (k2.linear_fsa_with_self_loops(short), k2.linear_fst_with_self_loops(short)):
            assert looped.labels.tolist() == [0, -1] and len(looped.shape) == len(short.shape)


def test_an_empty_batch_intersects_and_loses_its_epsilons():
    none = k2.index_fsa(k2.ctc_graph([[1]]), ints([]))
    acceptors, one = k2.create_fsa_vec([]), k2.linear_fsa([[1]])
    results = [
        k2.remove_epsilon(none),
        k2.compose(none, one),
        k2.intersect(a_fsa=none, b_fsa=acceptors, ret_arc_maps=True)[0],
        k2.intersect_device(none, acceptors, ints([])),
    ]
    assert [each.shape[0] for each in results] == [0] * 4
    assert all(hasattr(each, "aux_labels") for each in results)


def test_each_graph_of_a_vector_is_determinized():
    texts = "0 1 1 1 -1\n0 2 1 1 -2\n1 3 -1 -1 0\n2 3 -1 -1 3\n3", "", "0 1 -1 -1 0.5\n1"
    graphs = k2.create_fsa_vec(list(map(transducer, texts))).requires_grad_(True)
    result = k2.determinize(graphs)
    assert result.labels.tolist() == [1, -1, -1]
    totals = result.get_tot_scores(True, False)
    close(totals, [1, -INF, 0.5])
    close(grads(totals, [graphs.scores])[0], [0, 1, 0, 1, 1])


@pytest.mark.parametrize("most", [10**9, 2**31 - 1, 10**12])
def test_a_huge_max_active_states_is_no_limit(most):
    graphs, dense = k2.create_fsa_vec([k2.ctc_topo(3)]), dense_of(9, 9, 9)
    found, expected = (k2.intersect_dense_pruned(graphs, dense, 9, 4, 1, n) for n in (most, 1000))
    assert torch.equal(found.arcs.values(), expected.arcs.values())


@pytest.mark.parametrize("scale", [1e3, 1e5, 1e6, 1e8])
@pytest.mark.parametrize("seed", range(4))
def test_huge_logits_give_the_loss(scale, seed):
    values = log_probs(1, 500, 32, seed=seed, scale=scale)
    targets = torch.randint(1, 32, (1, 80), generator=torch.manual_seed(seed))
    by_time = values.double().transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(by_time, targets, [500], [80], reduction="sum")
    dense = k2.DenseFsaVec(values, segments_of([500]))
    close(k2.ctc_loss(k2.ctc_graph(targets.tolist()), dense), expected)


@pytest.mark.parametrize(("scale", "mask"), [(1e5, 0), (1e7, 0), (1, -1e9)])
def test_huge_scores_do_not_derail_a_beam_search(scale, mask):
    values = log_probs(1, 300, 30, scale=scale).detach()
    values[:, :, 5] += mask
    graph, dense = k2.ctc_graph([[1, 5, 9] * 10]), k2.DenseFsaVec(values, segments_of([300]))
    best = k2.intersect_dense_pruned(graph, dense, 1e15, 8, 1, 1000).get_tot_scores(True, False)
    close(best / k2grad.intersect_tot_scores(graph, values, log_semiring=False), [1])


@pytest.mark.parametrize("floor", [-50, -2])
def test_clamped_dense_scores_count(floor):
    graph, values, dense = k2.ctc_graph([[1, 2]] * 2), log_probs(2, 6, 4), dense_of(6, 4)
    dense.scores = dense.scores.clamp(min=floor)
    expected = k2grad.intersect_tot_scores(graph, values.clamp(min=floor), torch.tensor([6, 4]))
    exact = k2.intersect_dense(graph, dense, 99.0)
    for lattice in (exact, k2.intersect_dense_pruned(graph, dense, 99.0, 99.0, 1, 99)):
        close(lattice.get_tot_scores(True, True), expected)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda scores: scores[:21], ValueError),
        (lambda scores: scores[:, :3], ValueError),
        (lambda scores: scores.flatten(), ValueError),
        (lambda scores: scores.double(), TypeError),
        (lambda scores: scores.tolist(), TypeError),
    ],
)
def test_dense_scores_keep_their_shape_and_dtype(change, error):
    dense = dense_of(20, 20)
    with pytest.raises(error, match="scores of"):
        dense.scores = change(dense.scores)
    close(k2.intersect_dense(k2.ctc_topo(3), dense, 100.0).get_tot_scores(True, True), [0, 0])


def test_dense_scores_that_were_resized_in_place_are_refused():
    dense = dense_of(20, 20)
    dense.scores.data = dense.scores.data[:21]
    with pytest.raises(ValueError, match=r"must have shape \(42, 5\)"):
        k2.intersect_dense(k2.ctc_topo(3), dense, 100.0)


@pytest.mark.real_k2
def test_a_sum_near_0_normalizes_as_in_k2():
    rows = [[0.0, 0.0], [1.0, -1.0], [1e-30, 1e-30], [-1e-30, 0.0], [-1.0, -3.0]]
    found = k2.RaggedTensor(rows).requires_grad_(True).normalize(False)
    assert torch.equal(found.values, k2.RaggedTensor(rows).normalize(False).values)
