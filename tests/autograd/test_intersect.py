import pytest
import torch
from hypothesis import given

import k2grad
import k2grad.fallback
from k2grad.backend.lookup import backend_of
from support import (
    INF,
    NAN,
    close,
    grads,
    graph_text,
    ints,
    k2,
    log_probs,
    random_graph,
    reference_total,
    reference_totals,
    rngs,
    same_with_gradients,
    segments_of,
    semirings,
    speech,
    transducer,
)

pytestmark = pytest.mark.usefixtures("both_routes")


def exact(graphs, dense, **options):
    return k2grad.intersect_dense(graphs, dense, 1000.0, **options)


def pruned(graphs, dense, **options):
    return k2grad.intersect_dense_pruned(graphs, dense, 1000.0, 1000.0, 0, 10**6, **options)


both = pytest.mark.parametrize("intersect", [exact, pruned])


def totals(lattice, log_semiring=True):
    return k2grad.get_tot_scores(lattice, True, log_semiring)


@both
@semirings
@given(rngs)
def test_totals_and_gradients(intersect, log_semiring, rng):
    values, count = log_probs(2, 7, 4, seed=rng.randrange(99)), rng.randint(1, 4)
    segments = [[rng.randrange(2), rng.randint(0, 2), rng.randint(1, 5)] for _ in range(count)]
    graphs = [random_graph(rng) for _ in range(rng.choice([1, count]))]
    given_graphs = k2.create_fsa_vec(graphs) if len(graphs) > 1 or rng.random() < 0.5 else graphs[0]
    lattice = intersect(given_graphs, k2.DenseFsaVec(values, ints(segments)))
    expected = [
        reference_total(graphs[i % len(graphs)], values[row, start : start + length], log_semiring)
        for i, (row, start, length) in enumerate(segments)
    ]
    inputs = [values, *(graph.scores for graph in graphs)] if log_semiring else [values]
    same_with_gradients(totals(lattice, log_semiring), torch.stack(expected), inputs)


@given(rngs)
def test_a_to_b_map_and_frame_indexes(rng):
    values, lengths = log_probs(3, 5, 4), [rng.randint(1, 5) for _ in range(3)]
    rows = [rng.randrange(3) for _ in range(4)]
    graphs, dense = [random_graph(rng) for _ in rows], k2.DenseFsaVec(values, segments_of(lengths))
    vector = k2.create_fsa_vec(graphs)
    vector.own_scores = vector.scores.detach().clone()
    lattice = exact(
        vector, dense, a_to_b_map=ints(rows), frame_idx_name="frame", seqframe_idx_name="row"
    )
    expected = reference_totals(graphs, values[rows], [lengths[row] for row in rows])
    same_with_gradients(totals(lattice), expected, [values, *(graph.scores for graph in graphs)])
    close(
        lattice.scores,
        lattice.own_scores + dense.scores[lattice.row.long(), lattice.labels.long() + 1],
    )
    for i, row in enumerate(rows):
        assert (lattice[i].row - lattice[i].frame == sum(lengths[:row]) + row).all()


@both
def test_attributes_are_carried(intersect):
    graph = k2.linear_fsa([[2, 1]])
    graph.lm_scores = weights = torch.ones(3, requires_grad=True)
    graph.words, graph.flags, graph.note = (
        k2.RaggedTensor([[7, 8], [], [9]]),
        torch.tensor([True, False, True]),
        "x",
    )
    lattice = intersect(graph, k2.DenseFsaVec(log_probs(2, 2, 3), segments_of([2, 2])))
    assert lattice.words.tolist() == [[7, 8], [], [9]] * 2
    assert (lattice.flags.tolist(), lattice.note) == ([True, False, True] * 2, "x")
    close(grads(lattice.lm_scores, [weights])[0], [2, 2, 2])


@both
def test_nan_reaches_only_rows_with_it_on_a_path(intersect):
    values = log_probs(3, 4, 4).detach()
    values[:, 1, 0] = -90.0
    clean = values.clone().requires_grad_()
    values[0, 1, 0] = values[1, 0, 2] = values[2, :, 3] = NAN
    graph = k2.ctc_graph([[1, 2]])
    result = totals(intersect(graph, k2.DenseFsaVec(values.requires_grad_(), segments_of([4] * 3))))
    expected = reference_totals([graph[0]] * 3, clean, [4] * 3)
    assert result[0].isnan()
    close(result[1:], expected[1:])
    close(grads(result, [values])[0][1:], grads(expected, [clean])[0][1:])


@both
def test_second_derivatives(intersect):
    values, graph = log_probs(1, 4, 3), k2.ctc_topo(2, modified=True).requires_grad_(True)
    results = (
        totals(intersect(graph, k2.DenseFsaVec(values, segments_of([4]))))[0],
        reference_total(graph, values[0]),
    )
    slopes = [torch.autograd.grad(result, values, create_graph=True)[0] for result in results]
    same_with_gradients(*slopes, [values, graph.scores])


@pytest.mark.parametrize("kind", ["labels", "states", "frames"])
def test_sizes_beyond_16_bits(kind):
    classes, frames = (66000 if kind == "labels" else 2), (66000 if kind == "frames" else 1)
    far, label = 70000 if kind == "states" else 1, classes - 1
    graph = k2.Fsa.from_str(
        f"0 {far} {label} 0\n{far} {far} {label} 0\n{far} {far + 1} -1 0\n{far + 1}"
    )
    values = torch.full((1, frames, classes), -0.25, requires_grad=True)
    total = totals(
        k2grad.intersect_dense(graph, k2.DenseFsaVec(values, segments_of([frames])), 10.0)
    )
    same_with_gradients(total, values[:, :, label].sum(1), [values])


def test_limits_narrow_the_beam():
    dense, graph = k2.DenseFsaVec(log_probs(1, 20, 6), segments_of([20])), k2.ctc_topo(5)
    whole = k2grad.intersect_dense(graph, dense, 10.0)
    for limit in ({"max_states": 60}, {"max_arcs": 400}):
        small = k2grad.intersect_dense(graph, dense, 10.0, **limit)
        assert small.num_arcs < min(400, whole.num_arcs)
        close(totals(small, False), totals(whole, False))


def test_allow_partial():
    graph, values = k2.linear_fsa([1, 2, 1]), log_probs(1, 2, 3)
    dense = k2.DenseFsaVec(values, segments_of([2]))
    assert totals(pruned(graph, dense)) == -INF
    if getattr(k2, "__dev_version__", "").startswith("1.23"):
        with pytest.raises(ValueError, match="allow_partial needs"):
            pruned(graph, dense, allow_partial=True)
    else:
        same_with_gradients(
            totals(pruned(graph, dense, allow_partial=True)),
            values[:, 0, 1] + values[:, 1, 2],
            [values],
        )


@both
def test_bad_arguments(intersect):
    dense = k2.DenseFsaVec(log_probs(2, 3, 4), segments_of([3, 3]))
    with pytest.raises(ValueError, match="graph 1 has label 4, but log_probs has 4 classes"):
        intersect(k2.linear_fsa([[1], [4]]), dense)
    with pytest.raises(ValueError, match="3 graphs, but b_fsas has 2"):
        intersect(k2.linear_fsa([[1]] * 3), dense)
    with pytest.raises(ValueError, match="two attributes named 'aux_labels'"):
        intersect(k2.ctc_topo(2), dense, frame_idx_name="aux_labels")
    with pytest.raises(TypeError, match="must be a DenseFsaVec"):
        intersect(k2.ctc_topo(2), dense.scores)
    with pytest.raises(IndexError, match=r"a_to_b_map\[0\] is 2"):
        exact(k2.ctc_topo(2), dense, a_to_b_map=ints([2]))


@both
def test_inference_mode(intersect):
    graph = k2.ctc_topo(2)
    with torch.inference_mode():
        close(totals(intersect(graph, k2.DenseFsaVec(log_probs(1, 3, 3), segments_of([3])))), [0])


@pytest.mark.parametrize("route", ["exact", "pruned", "fused"])
def test_reference_scores_on_real_speech(route):
    names, values, lengths, targets = speech()
    graphs, dense = k2.ctc_graph(targets), k2.DenseFsaVec(values, segments_of(lengths))
    rows = [
        names.index(name) for name in ("librivox-0870", "librivox-0920", "cards-001", "cards-002")
    ]
    table = {
        True: [-0.04277, -11.28199, -0.94060, -7.37770],
        False: [-14.65783, -19.05676, -3.88728, -11.29194],
    }
    for log_semiring, expected in table.items():
        if route == "fused":
            found = k2grad.intersect_tot_scores(graphs, values, lengths, log_semiring=log_semiring)
        else:
            found = totals((exact if route == "exact" else pruned)(graphs, dense), log_semiring)
        close(found[rows], expected)


@pytest.mark.real_k2
@given(rngs)
def test_agrees_with_unpatched_k2(rng):
    import k2

    graphs = k2.create_fsa_vec(
        [transducer(graph_text(rng, connected=True), k2) for _ in "ab"]
    ).requires_grad_(True)
    values = log_probs(2, 9, 4, seed=rng.randrange(99))
    dense, names = (
        k2.DenseFsaVec(values, segments_of([9, 6])),
        {"frame_idx_name": "t", "seqframe_idx_name": "u"},
    )
    calls = [
        ("intersect_dense", (graphs, dense, 4.0), names),
        ("intersect_dense_pruned", (graphs, dense, 6.0, 4.0, 1, 9), names),
        ("union", (graphs,), {}),
    ]
    for name, arguments, options in calls:
        ours, theirs = (getattr(library, name)(*arguments, **options) for library in (k2grad, k2))
        assert ours.arcs_as_tensor().tolist() == theirs.arcs_as_tensor().tolist()
        assert all(
            torch.equal(value, getattr(ours, key)) for key, value in theirs.named_tensor_attr()
        )
        same_with_gradients(ours.scores, theirs.scores, [values, graphs.scores])


@pytest.mark.parametrize("limit", ["max_states", "max_arcs"])
@pytest.mark.parametrize("scale", [0, 2])
def test_a_limit_that_no_beam_meets_is_an_error(limit, scale):
    dense = k2.DenseFsaVec(log_probs(1, 50, 4, scale=scale), segments_of([50]))
    with pytest.raises(ValueError, match=limit):
        k2grad.intersect_dense(k2.ctc_topo(3), dense, 10, **{limit: 20})


@pytest.mark.parametrize(("middle", "has_paths"), [("1 2", True), ("0 1", False)])
def test_the_fallback_sees_a_lattice_whose_path_is_broken(middle, has_paths):
    texts = ["0 1 1 0\n1 2 -1 0\n2", f"0 1 1 0\n{middle} 1 0\n2 3 -1 0\n3"]
    lattices = k2grad.fallback.create_fsa_vec(list(map(k2grad.fallback.Fsa.from_str, texts)))
    assert backend_of("lattices", lattices).surely_has_paths(lattices) == has_paths


def test_a_path_that_float32_would_lose_is_kept():
    values = torch.zeros(1, 6, 3).index_fill(2, torch.tensor(1), -1e9)
    arguments = k2.ctc_graph([[1, 2]]), k2.DenseFsaVec(values, segments_of([6])), 10
    close(totals(k2grad.intersect_dense(*arguments)), [-1e9])


def test_nan_survives_a_narrow_search():
    values = log_probs(1, 30, 4).detach().index_fill(2, torch.tensor(3), NAN)
    lattice = k2grad.intersect_dense_pruned(
        k2.ctc_graph([[3]]), k2.DenseFsaVec(values, segments_of([30])), 20, 8, 0, 99
    )
    assert totals(lattice).isnan()


def test_a_ragged_float_attribute_keeps_its_gradient():
    graph, weights = k2.linear_fsa([1]), torch.ones(2, requires_grad=True)
    graph.weights = k2.RaggedTensor(k2.ragged.regular_ragged_shape(2, 1), weights)
    lattice = exact(graph, k2.DenseFsaVec(log_probs(2, 1, 2), segments_of([1, 1])))
    close(grads(lattice.weights.values, [weights])[0], [2, 2])
