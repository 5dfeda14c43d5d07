"""k2's faults, through k2's own names: mended on real k2, and absent from the fallback."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import k2grad
from support import (
    INF,
    NAN,
    close,
    grads,
    ints,
    k2,
    log_probs,
    reference_totals,
    same_with_gradients,
    segments_of,
)

pytestmark = pytest.mark.usefixtures("both_routes", "patched")
FORK = "0 1 2 1\n0 1 1 0\n1 2 -1 0\n2"


def fork():
    return k2.create_fsa_vec([k2.Fsa.from_str(FORK)])


def total(fsa, log_semiring=False):
    return fsa.get_tot_scores(True, log_semiring)


def test_a_parameter_assigned_once_keeps_training():
    graph, dense = fork(), k2.DenseFsaVec(torch.zeros(1, 1, 3), segments_of([1]))
    graph.scores = weights = torch.nn.Parameter(torch.tensor([1.0, 0.0, 0.0]))
    optimizer = torch.optim.SGD([weights], lr=0.3)
    for _ in range(3):
        for derived in (
            graph[0],
            graph.clone(),
            k2.arc_sort(graph),
            k2.union(graph),
            k2.intersect_dense(graph, dense, 9.0),
            k2.shortest_path(graph, True),
            k2.Fsa.from_dict(graph.as_dict()),
        ):
            close(total(derived)[0], weights[:2].max() + weights[2])
        optimizer.zero_grad()
        total(graph).backward()
        optimizer.step()
    close(weights, [0.1, 0, -0.9])


def test_edits_in_place():
    graph = fork()
    total(graph).add_(50)
    close(total(graph), [1])
    graph.scores[1] = 7
    close(total(graph), [7])
    assert k2.shortest_path(graph, True).labels.tolist() == [1, -1]


def test_k2s_own_caches_follow_edits():
    graph = k2.Fsa.from_str(FORK)
    graph.scores[0] = 50
    graph = k2.create_fsa_vec([graph])
    assert k2.random_paths(graph, True, 1).tolist() == [[[0, 2]]]
    graph.scores.data[1] = 100
    assert k2.random_paths(graph, True, 1).tolist() == [[[1, 2]]]


@pytest.mark.parametrize("name", ["create_fsa_vec", "cat"])
def test_code_in_a_generator_sees_edits(name):
    graph = k2.Fsa.from_str(FORK) if name == "create_fsa_vec" else fork()
    graph.scores.add_(5)
    close(total(getattr(k2, name)(k2.arc_sort(each) for each in [graph])), [11])


def test_cat_of_nothing():
    with pytest.raises(ValueError, match="at least one"):
        k2.cat([])


def test_new_scores_before_backward():
    graph = fork().requires_grad_(True)
    old, result = graph.scores, total(graph, True)
    graph.scores = torch.tensor([0.0, 9.0, 0.0])
    close(grads(result, [old])[0], [*torch.tensor([1.0, 0.0]).softmax(0), 1])


def test_assigning_scores_leaves_the_old_tensor_alone():
    graph = k2.Fsa.from_str(FORK).requires_grad_(True)
    old = graph.scores
    graph.scores = (old + 1) * old * old
    close(old, [1, 0, 0])
    close(grads(total(graph), [old])[0], [5, 0, 0])


@pytest.mark.parametrize("make_child", [lambda fsa: fsa[0], lambda fsa: fsa.detach()])
def test_a_child_s_scores_are_its_own(make_child):
    parent = fork()
    child = make_child(parent)
    child.scores = torch.full((3,), 5.0)
    close(
        [total(child), total(parent), total(k2.arc_sort(parent)), parent.scores.sum()],
        [10, 1, 1, 1],
    )


def test_phantom_functions():
    graph, parameter = fork(), torch.nn.Parameter(torch.zeros(3))
    graph.scores, source = parameter, torch.zeros(2, requires_grad=True)
    with pytest.raises(IndexError):
        k2.autograd_utils.phantom_index_select_scores(graph, source, ints([0, 1, 2]))
    k2.autograd_utils.phantom_index_select_scores(graph, source, torch.tensor([0, 1, 1]))
    assert parameter.is_leaf
    close(grads(graph.scores, [source])[0], [1, 2])


def test_index_ops():
    with pytest.raises(IndexError):
        k2.index_add(ints([2]), torch.ones(1), torch.ones(2))
    assert k2.index_select(torch.zeros(0), ints([-1, -1])).tolist() == [0, 0]
    source = torch.randn(2, 3, 4).half().transpose(0, 2)
    assert torch.equal(k2.index_select(source, ints([3])), source[3:])


def test_intersection_takes_what_k2_refuses():
    graph = k2.ctc_graph([[1]])
    graph.lm_scores = weights = torch.zeros(graph.num_arcs, requires_grad=True)
    for dtype in (torch.float16, torch.float64):
        values, lengths = log_probs(3, 4, 3, dtype=dtype), [2, 0, 4]
        dense = k2.DenseFsaVec(values, segments_of(lengths).long())
        for lattice in (
            k2.intersect_dense(graph, dense, 50.0),
            k2.intersect_dense_pruned(graph, dense, 50.0, 50.0, 0, 99),
        ):
            same_with_gradients(
                total(lattice, True),
                reference_totals([graph[0]] * 3, values, lengths),
                [values],
                1e-3,
            )
            assert grads(lattice.lm_scores, [weights])[0].sum() == lattice.num_arcs
    with pytest.raises(ValueError, match="label 3"):
        k2.ctc_loss(k2.ctc_graph([[3]]), dense)
    with pytest.raises(ValueError, match="duration 5"):
        k2.DenseFsaVec(values, segments_of([5]))


def test_ctc_loss_with_nan_and_an_empty_target():
    values = log_probs(2, 3, 3).detach()
    graphs, sizes = k2.ctc_graph([[1], []]), torch.tensor([1, 0])
    expected = torch.nn.functional.ctc_loss(
        values.transpose(0, 1), torch.tensor([1]), torch.tensor([3, 3]), sizes
    )
    close(
        k2.ctc_loss(
            graphs,
            k2.DenseFsaVec(values, segments_of([3, 3])),
            reduction="mean",
            target_lengths=sizes,
        ),
        expected,
    )
    values[0, 1, 0] = NAN
    losses = k2.ctc_loss(graphs, k2.DenseFsaVec(values, segments_of([3, 3])), reduction="none")
    assert losses.isnan().tolist() == [True, False]


def test_score_methods():
    graph = k2.Fsa.from_str(FORK).requires_grad_(True)
    scores = graph.scores
    graph.get_forward_scores(True, False).sum().backward()
    close(scores.grad, [2, 0, 1])
    expected = torch.cat([scores[:2].log_softmax(0), 0 * scores[2:]])
    graph.scores = 3 * graph.get_arc_post(False, True)
    same_with_gradients(total(graph, True)[0], (3 * expected[:2]).logsumexp(0), [scores])


def test_inference_mode():
    with torch.inference_mode():
        graph = k2.arc_sort(k2.compose(k2.ctc_topo(2), k2.linear_fsa([[1]])))
        graph.scores = graph.scores + 1
        lattice = k2.intersect_dense(
            graph, k2.DenseFsaVec(torch.zeros(1, 2, 3), segments_of([2])), 9.0
        )
        close(total(k2.shortest_path(lattice, True)[0]), [3])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies(duplicate):
    leaf = k2.Fsa.from_str(FORK).requires_grad_(True)
    leaf.words, leaf.note = k2.RaggedTensor([[1], [], [2, 3]]), "x"
    for fsa in (
        leaf,
        k2.create_fsa_vec([leaf, leaf]),
        k2.Fsa.from_str("0 1 1 0\n3"),
        k2.Fsa.from_str(""),
    ):
        twin = duplicate(fsa)
        assert (str(twin), twin.shape) == (str(fsa), fsa.shape)
        twin.scores = twin.scores + 1
        assert not fsa.num_arcs or fsa.scores.min() == 0
    assert duplicate(leaf).requires_grad
    assert duplicate(leaf.clone()).requires_grad == (duplicate is copy.copy)
    dense = duplicate(k2.DenseFsaVec(torch.zeros(1, 1, 3), segments_of([1])))
    close(total(k2.intersect_dense(leaf, dense, 9.0)), [1])


def test_determinize_and_ragged_maps():
    graph = k2.Fsa.from_str("0 1 1 1\n0 2 1 0\n1 3 2 0\n2 3 2 3\n3 4 -1 0\n4").requires_grad_(True)
    graph.lm_scores = weights = torch.ones(5, requires_grad=True)
    result = k2.determinize(graph)
    close(grads(total(result), [graph.scores])[0], [0, 1, 0, 1, 1])
    close(grads(result.lm_scores, [weights])[0], [0, 1, 0, 1, 1])
    with pytest.raises(ValueError, match="weight pushing"):
        k2.determinize(graph, k2.DeterminizeWeightPushingType.kLogWeightPushing)


def test_k2s_own_callers_are_reached():
    values, graph = log_probs(2, 6, 3, dtype=torch.float64), k2.ctc_topo(2)
    lattice = k2.get_lattice(values, torch.tensor([4, 6]), graph)
    assert grads(k2.mwer_loss(lattice, [[1], [2, 1]]), [values])[0].any()
    narrow = k2.CtcLoss(0.01)(graph, k2.DenseFsaVec(values, segments_of([4, 6])))
    close(narrow, -values[0, :4].amax(1).sum() - values[1].amax(1).sum())  # it still prunes


@pytest.mark.parametrize("fuse", [False, True])
def test_nothing_outlives_its_step(fuse, both_routes):
    if fuse and both_routes == "as-device":
        pytest.skip("slow, and with no lattice to sweep")

    graph, values = k2.ctc_topo(2).requires_grad_(True), log_probs(2, 5, 3)

    def step():
        lattice = k2.intersect_dense(graph, k2.DenseFsaVec(values, segments_of([3, 5])), 10.0)
        lattice.post = lattice.get_arc_post(True, True)
        (total(lattice, True).sum() + lattice.post.clamp(min=-INF).exp().sum()).backward()
        return weakref.ref(lattice)

    with k2grad.patch(fuse):
        step()
        gc.collect()
        gc.disable()
        try:
            before = len(gc.get_objects())
            assert not any(step()() for _ in range(300))
            assert len(gc.get_objects()) - before < 60
        finally:
            gc.enable()


def test_stochastic_scores_have_second_derivatives():
    graph, weights = k2.Fsa.from_str(FORK), torch.randn(3, requires_grad=True)
    graph.set_scores_stochastic_(weights)
    firsts = graph.scores[0], weights[:2].log_softmax(0)[0]
    same_with_gradients(
        *(torch.autograd.grad(x, weights, create_graph=True)[0] for x in firsts), [weights]
    )


def test_other_indexes_are_checked():
    with pytest.raises(IndexError):
        k2.compose_arc_maps(ints([0, 1]), ints([2]))
    with pytest.raises(IndexError):
        k2.index_fsa(fork(), ints([0, 2**30]))


def test_labels_edited_in_place_and_assigned_back():
    graph = k2.Fsa.from_str(FORK)
    labels = graph.labels
    labels[labels == 2] = 3
    graph.labels = labels
    assert k2.connect(k2.arc_sort(graph)).labels.tolist() == [1, 3, -1]


def test_convert_attr_to_ragged_and_from_fsas():
    graphs = k2.Fsa.from_fsas([k2.linear_fst([1, 2], [0, 7])])
    assert graphs.convert_attr_to_ragged_("aux_labels").aux_labels.tolist() == [[], [7], [-1]]
