import copy
import os
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from hypothesis import given
from torch.autograd import gradcheck, gradgradcheck

import k2grad
import support
from support import (
    INF,
    NAN,
    close,
    gpu,
    grads,
    k2,
    log_probs,
    needs_torch_2,
    on_all_kernels,
    random_graph,
    reference_total,
    reference_totals,
    rngs,
    routed,
    same_with_gradients,
    segments_of,
    semirings,
    transducer,
    use_checkpoints,
)

pytestmark = on_all_kernels
tot_scores = routed(k2grad.intersect_tot_scores, 1)
routes = pytest.mark.parametrize("route", ["stencil", "shared", "alone"])


def ctc_graphs(route, target, rows):
    """The same CTC graph for each row, in a form that sends it down one route."""
    graphs = k2.ctc_graph([target] * (rows if route == "alone" else 1))
    if route != "stencil":
        graphs.scores = torch.randn(graphs.num_arcs, requires_grad=True)
    return graphs, [graphs[row % graphs.shape[0]] for row in range(rows)]


def check_totals(graphs, values, segments, log_semiring):
    values = values.detach().masked_fill(torch.rand(values.shape) < 0.1, -INF).requires_grad_()
    actual = tot_scores(
        k2.create_fsa_vec(graphs), values, segments=segments, log_semiring=log_semiring
    )
    expected = [
        reference_total(graphs[i % len(graphs)], values[row, start : start + length], log_semiring)
        for i, (row, start, length) in enumerate(segments)
    ]
    assert actual.dtype == torch.float64
    if log_semiring:
        same_with_gradients(
            actual, torch.stack(expected), [values, *(g.scores for g in graphs)], 1e-6
        )
        return
    # Paths can tie, so check that the gradient picks out one with the best score.
    close(actual, torch.stack(expected), 1e-9)
    inputs = [values, *(g.scores for g in graphs)]
    picked = sum(
        (g * x.nan_to_num(neginf=0)).sum()
        for g, x in zip(grads(actual, inputs), inputs, strict=True)
    )
    close(picked, actual[actual > -INF].sum(), 1e-4)


@semirings
@pytest.mark.parametrize("checkpoints", [False, True])
@given(rngs)
def test_random_graphs(monkeypatch, checkpoints, log_semiring, rng):
    use_checkpoints(monkeypatch, checkpoints)
    count, scale = rng.choice([1, 2, 3, 11]), rng.choice([2, 2, 200])
    values = log_probs(2, 12, 4, seed=rng.randrange(99), scale=scale, dtype=torch.float64)
    segments = [[rng.randrange(2), rng.randint(0, 2), rng.randint(0, 10)] for _ in range(count)]
    graphs = [random_graph(rng) for _ in range(rng.choice([1, count]))]
    check_totals(graphs, values, segments, log_semiring)


# It accepts no frames too, and has parallel arcs, a cycle, and a state that is a dead end.
LOOPS = "0 0 1 0 .5;0 1 2 0 -1;0 1 2 0 .3;0 2 3 0 2;0 3 -1 -1 -2;1 0 0 0 .1;1 3 -1 -1 1;3"
TWO_FRAMES = "0 1 0 0 .2;0 1 3 0 -.4;1 2 1 0 1;1 2 2 0 0;2 3 -1 -1 .5;3"


@semirings
@pytest.mark.parametrize(
    ("texts", "segments", "scale", "checkpoints"),
    [
        ([LOOPS], [[0, 0, 0], [0, 1, 4], [0, 0, 5]], 2, True),
        ([TWO_FRAMES, TWO_FRAMES, LOOPS], [[1, 3, 2], [1, 0, 1], [0, 0, 3]], 200, False),
    ],
    ids=["shared, over no frames and over overlapping blocks", "one each, steep, one with no path"],
)
def test_graphs_at_the_boundaries(monkeypatch, log_semiring, texts, segments, scale, checkpoints):
    use_checkpoints(monkeypatch, checkpoints)
    graphs = [transducer(text.replace(";", "\n")).requires_grad_(True) for text in texts]
    values = log_probs(2, 5, 4, scale=scale, dtype=torch.float64)
    check_totals(graphs, values, segments, log_semiring)


@routes
def test_paths_that_underflow_on_the_way(route):
    frames = 60
    values = torch.full((2, frames, 3), -400.0)
    values[:, : frames // 2, 2] = values[:, frames // 2 :, 1] = 0.0  # confident, in the wrong order
    values[1] = log_probs(frames, 3)
    values = (values.detach() + torch.randn(2, frames, 3)).requires_grad_()
    graphs, each = ctc_graphs(route, [1, 2, 1, 1], 2)
    same_with_gradients(
        tot_scores(graphs, values), reference_totals(each, values, [frames] * 2), [values]
    )


@routes
@semirings
def test_nan_padding_and_no_path(route, log_semiring):
    clean, lengths = log_probs(5, 5, 4), [5, 5, 5, 3, 1]
    values = clean.detach().clone()
    values[0, 2, 1] = values[1, 0, 2] = values[1, 4, 1] = values[2, :, 3] = values[3, 3:] = values[
        4
    ] = NAN
    graphs, each = ctc_graphs(route, [1, 2], 5)
    actual = tot_scores(graphs, values.requires_grad_(), lengths, log_semiring=log_semiring)
    expected = reference_totals(each, clean, lengths, log_semiring)
    assert actual[0].isnan()
    close(actual[1:], expected[1:])
    (grad,) = grads(actual, [values], torch.tensor([1, 1, 1, 1, NAN]))
    close(grad[1:], grads(expected, [clean])[0][1:])
    assert grad[0].isnan().any() and not grad[4].any() and not grad[3, 3:].any()
    if route != "stencil":
        same_with_gradients(actual[1:], expected[1:], [graphs.scores])


@support.backend_free
@routes
@pytest.mark.parametrize("checkpoints", [False, True])
def test_finite_differences_to_second_order(monkeypatch, kernels, route, checkpoints):
    use_checkpoints(monkeypatch, checkpoints)
    graphs = k2grad.prepare_graphs(ctc_graphs(route, [1, 2, 2], 2)[0])
    scores = graphs.scores.detach().double().requires_grad_(route != "stencil")

    def call(values, scores):
        return tot_scores(graphs.with_scores(scores), values, segments=[[0, 1, 5], [0, 0, 7]])

    inputs = log_probs(1, 7, 3, dtype=torch.float64), scores
    assert gradcheck(call, inputs, fast_mode=kernels != "numba", nondet_tol=1e-14)
    assert gradgradcheck(call, inputs, fast_mode=kernels != "numba", nondet_tol=1e-14)


def test_second_derivatives_after_underflow_and_no_third():
    values, graph = (
        log_probs(3, 9, 3, dtype=torch.float64),
        k2.ctc_graph([[1, 2]]).requires_grad_(True),
    )
    hard = values - 900 * torch.eye(3, dtype=torch.float64)[2]
    results = tot_scores(graph, hard, [9, 8, 1]), reference_totals([graph[0]] * 3, hard, [9, 8, 1])
    slopes = [
        torch.autograd.grad(r, values, torch.ones_like(r), create_graph=True)[0] for r in results
    ]
    same_with_gradients(*slopes, [values, graph.scores])
    (curvature,) = torch.autograd.grad(slopes[0].square().sum(), values, create_graph=True)
    with pytest.raises(NotImplementedError, match="first and second"):
        curvature.sum().backward()


def test_edits_after_the_call():
    leaf, graph = log_probs(1, 4, 3), k2.ctc_topo(2, modified=True).requires_grad_(True)
    expected = grads(reference_total(graph, leaf[0]), [leaf, graph.scores])
    values = (leaf * 1).to(support.route.device)
    total = tot_scores(graph, values)
    with torch.no_grad():
        values.mul_(3)
        graph.scores.normal_()
    for got, wanted in zip(grads(total, [leaf, graph.scores]), expected, strict=True):
        close(got, wanted)
    (slope,) = torch.autograd.grad(total, leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="edited in place"):
        slope.square().sum().backward()


def test_nothing_goes_stale():
    graph, values = k2.linear_fsa([1, 2]), log_probs(1, 2, 3)
    prepared, before = k2grad.prepare_graphs(graph), tot_scores(graph, values)
    graph.scores.data += 1  # leaves no trace in the version
    graph.arcs.values()[0, 2] = 0
    close(tot_scores(graph, values), values[:, 0, 0] + values[:, 1, 2] + 3)
    for same in (prepared, copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        close(tot_scores(same, values), before + 3)


def test_copies_of_a_graph_keep_their_own_gradients():
    graphs, values = k2.create_fsa_vec([k2.ctc_topo(2, modified=True)] * 4), log_probs(4, 5, 3)
    graphs.scores = torch.cat([torch.randn(10).repeat(3), torch.randn(10)]).requires_grad_()
    expected = reference_totals([graphs[i] for i in range(4)], values, [2, 5, 3, 5])
    same_with_gradients(tot_scores(graphs, values, [2, 5, 3, 5]), expected, [values, graphs.scores])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_and_strides(dtype):
    values, graph = log_probs(3, 8, 2, dtype=dtype), k2.ctc_graph([[1, 2]])
    view = values.permute(2, 1, 0)[:, ::2]
    actual = tot_scores(graph, view)
    close(actual, reference_totals([graph[0]] * 2, view, [4, 4]))
    assert grads(actual, [values])[0].dtype == dtype
    same_with_gradients(actual, reference_totals([graph[0]] * 2, view, [4, 4]), [values], 1e-3)


def test_empty_inputs():
    assert tot_scores(k2.ctc_topo(2), log_probs(0, 4, 3)).shape == (0,)
    values = log_probs(2, 0, 3)
    for graph, expected in ((k2.ctc_topo(2), 0), (k2.Fsa.from_str(""), -INF)):
        total = tot_scores(graph, values)
        close(total, [expected] * 2)
        assert grads(total, [values])[0].shape == values.shape


def test_the_wsj_denominator(kernels):
    if kernels != "numba" and support.route.device == "cpu":
        pytest.skip("too slow on a CPU; test_sizes.py has graphs of as many states")
    if not os.environ.get("K2GRAD_DATA"):
        pytest.skip("K2GRAD_DATA does not name the WSJ graphs")
    text = next(Path(os.environ["K2GRAD_DATA"]).rglob("den_fsm_wsj.txt")).read_text()
    graph = k2.Fsa.from_openfst(text, acceptor=False)
    graph.labels = torch.where(graph.labels > 0, graph.labels - 1, graph.labels)
    is_simulated = support.route.device == "cuda" and not gpu.IS_REAL
    rows, expected = (1, -469.50287) if is_simulated else (32, -15019.7855)
    values = log_probs(rows, 100, 84)
    totals = tot_scores(graph, values)
    close([totals[0], totals.sum()], [-469.50287, expected], 1e-7)
    close(grads(totals, [values])[0].sum(2), torch.ones(rows, 100))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"graphs": [[1], [5]]}, ValueError, "graph 1 has label 5, but log_probs has 4 classes"),
        ({"graphs": [[1]] * 3}, ValueError, "3 graphs for 2 rows"),
        ({"lengths": [3, 4]}, ValueError, r"lengths\[1\] is 4"),
        ({"lengths": [-1, 3]}, ValueError, r"lengths\[0\] is -1"),
        ({"lengths": [3]}, ValueError, r"shape \(2,\)"),
        ({"lengths": [1.5, 2]}, TypeError, "integers"),
        ({"segments": [[2, 0, 1]]}, ValueError, "segment 0 is in row 2"),
        ({"segments": [[0, 2, 2]]}, ValueError, "start 2 and duration 2"),
        ({"segments": [[0, 0, 1]], "lengths": [1, 1]}, ValueError, "not both"),
        ({"log_probs": torch.zeros(3, 4)}, ValueError, r"\(N, T, C\)"),
        ({"log_probs": torch.zeros(1).expand(1, 2**25, 4)}, ValueError, "limits"),
    ],
)
def test_bad_input(options, error, message):
    graphs = k2.linear_fsa(options.get("graphs", [[1]]))
    for given_graphs in (graphs, k2grad.prepare_graphs(graphs)):
        with pytest.raises(error, match=message):
            tot_scores(
                **{"graphs": None, "log_probs": log_probs(2, 3, 4), **options}
                | {"graphs": given_graphs}
            )


def test_too_much_memory_is_refused():
    graph = k2.Fsa.from_str("0 999999 0 0\n999999 1000000 -1 0\n1000000")
    with pytest.raises(ValueError, match="the limit is 8 GiB"):
        tot_scores(graph, torch.zeros(1, 10**6, 1, requires_grad=True))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("delay_penalty", [0.0, 0.3])
def test_ctc_loss(reduction, delay_penalty):
    values, lengths, sizes = log_probs(3, 9, 4), [6, 9, 4], torch.tensor([3, 2, 0])
    graphs, dense = (
        k2.ctc_graph([[1, 1, 2], [3, 1], []]).to(support.route.device),
        k2.DenseFsaVec(values.to(support.route.device), segments_of(lengths)),
    )
    lattice = k2grad.intersect_dense(graphs, dense, 1000.0, frame_idx_name="frame")
    losses = []
    for row, length in enumerate(lengths):
        one = lattice[row].clone()
        one.scores = one.scores + delay_penalty * (length // 2 - one.frame) * (one.aux_labels > 0)
        losses.append(-k2grad.get_tot_scores(one, True, True)[0])
    losses = torch.stack(losses).cpu()
    expected = {"none": losses, "sum": losses.sum(), "mean": (losses / sizes.clamp(min=1)).mean()}
    actual = k2grad.ctc_loss(graphs, dense, 0.01, delay_penalty, reduction, target_lengths=sizes)
    assert actual.dtype == torch.float32
    same_with_gradients(actual, expected[reduction], [values])


def test_ctc_loss_divides_by_lengths_that_are_not_whole():
    graphs, sizes = k2.ctc_graph([[1, 2], [3]]), torch.tensor([2.5, 1.5])
    graphs, values = graphs.to(support.route.device), log_probs(2, 6, 4).to(support.route.device)
    dense = k2.DenseFsaVec(values, segments_of([6, 6]))
    losses = k2grad.ctc_loss(graphs, dense, reduction="none").cpu()
    mean = k2grad.ctc_loss(graphs, dense, reduction="mean", target_lengths=sizes)
    close(mean, (losses / sizes).mean())


@pytest.mark.real_k2
def test_ctc_loss_agrees_with_k2():
    import k2

    values = log_probs(2, 9, 4)
    arguments = (
        k2.ctc_graph([[1, 1, 2], [3]]).to(support.route.device),
        k2.DenseFsaVec(values.to(support.route.device), segments_of([9, 6])),
        1000.0,
        0.2,
        "none",
    )
    same_with_gradients(k2grad.ctc_loss(*arguments), k2.ctc_loss(*arguments), [values])


def test_resized_scores_are_refused():
    graph = k2.ctc_topo(2)
    graph.scores = weights = torch.nn.Parameter(torch.zeros(12))
    prepared = k2grad.prepare_graphs(graph)
    weights.data = torch.zeros(2)
    for graphs in (graph, prepared):
        with pytest.raises(ValueError, match="12 arcs"):
            tot_scores(graphs, log_probs(1, 2, 3))


def test_ctc_loss_counts_an_edited_final_column():
    values = log_probs(1, 3, 2).to(support.route.device)
    graph, dense = k2.ctc_graph([[1]]), k2.DenseFsaVec(values, segments_of([3]))
    before = k2grad.ctc_loss(graph, dense)
    dense.scores += 1
    close(k2grad.ctc_loss(graph, dense), before - 4)


def test_prepared_graphs_survive_being_sent_to_a_worker():
    graphs, values = k2.ctc_graph([[1, 2]] * 2), log_probs(2, 4, 3)
    prepared = k2grad.prepare_graphs(graphs)
    expected, address = tot_scores(prepared, values), prepared._arcs.values.data_ptr()
    received = pickle.loads(ForkingPickler.dumps(prepared))
    assert prepared._arcs.values.data_ptr() == address  # which its layouts point to
    close(tot_scores(received, values), expected)


@needs_torch_2
def test_a_vjp_that_is_called_under_no_grad():
    graph, values = k2.ctc_topo(2), log_probs(1, 3, 3)
    totals, back = torch.func.vjp(lambda x: tot_scores(graph, x), values)
    with torch.no_grad():
        (found,) = back(torch.ones_like(totals))
    close(found, grads(tot_scores(graph, values), [values])[0])
