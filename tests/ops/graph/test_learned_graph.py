"""The gradient of one graph for many rows, whose counts are too many to keep row by row."""

import tracemalloc

import pytest
import torch

import k2grad
from k2grad.ops.graph import counts, numba_kernels
from support import (
    INF,
    NAN,
    close,
    grads,
    k2,
    log_probs,
    needs_torch_2,
    on_all_kernels,
    reference_totals,
    routed,
    same_with_gradients,
    semirings,
)

LENGTHS = [5, 0, 3, 5, 1, 4, 5, 2, 5, 3]
totals_of = routed(k2grad.intersect_tot_scores, 1)


@pytest.fixture
def few_counts(monkeypatch):
    monkeypatch.setattr(counts, "CPU_COUNTS", 40)
    monkeypatch.setattr(counts, "DEVICE_COUNTS", 40)


def learned_topology(tokens=3):
    graph = k2.ctc_topo(tokens)
    graph.scores = torch.randn(graph.num_arcs, requires_grad=True)
    return graph


@on_all_kernels
@semirings
def test_any_weighting_of_the_rows(log_semiring, few_counts):
    graph, values = learned_topology(), log_probs(10, 5, 4)
    with torch.no_grad():
        values[3] *= 300  # too wide for the narrow ring
        values[6, 2] = -INF
    found = totals_of(graph, values, LENGTHS, log_semiring=log_semiring)
    expected = reference_totals([graph] * 10, values, LENGTHS, log_semiring)
    same_with_gradients(found, expected, [values, graph.scores])
    one_row = torch.eye(10)[2]
    close(*(grads(each, [graph.scores], one_row)[0] for each in (found, expected)))


def test_a_row_of_weight_0_may_hold_nan(few_counts):
    graph, values = learned_topology(), log_probs(10, 5, 4).detach()
    expected = grads(totals_of(graph, values[1:]), [graph.scores])
    values[0, 1] = NAN
    close(grads(totals_of(graph, values)[1:], [graph.scores])[0], expected[0])


def test_edits_before_backward_do_not_count(few_counts):
    graph, values = learned_topology(), log_probs(10, 5, 4).detach()
    lengths = torch.tensor(LENGTHS)
    expected = grads(reference_totals([graph] * 10, values, LENGTHS), [graph.scores])[0]
    found = totals_of(graph, values, lengths)
    values.zero_(), lengths.fill_(1), graph.scores.data.zero_()
    close(grads(found, [graph.scores])[0], expected)


def test_second_derivatives(few_counts):
    graph, values = learned_topology(), log_probs(10, 5, 4)
    inputs, penalties = [values, graph.scores], []
    for totals in (
        totals_of(graph, values, LENGTHS),
        reference_totals([graph] * 10, values, LENGTHS),
    ):
        slopes = torch.autograd.grad(totals.sin().sum(), inputs, create_graph=True)
        penalties.append(sum(slope.square().sum() for slope in slopes))
    same_with_gradients(*penalties, inputs, 1e-4)


@needs_torch_2
def test_it_compiles(few_counts):
    loss = k2grad.nn.LFMMILoss(learned_topology(), learn_den=True)
    numerators, values = k2grad.prepare_graphs(k2.ctc_graph([[1]] * 10)), log_probs(10, 5, 4)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    inputs = [values, loss.den_scores]
    same_with_gradients(compiled(values, numerators), loss(values, numerators), inputs)


@pytest.mark.parametrize("longest", [3, 300])
def test_memory_does_not_grow_with_the_rows(longest, monkeypatch):
    # Each thread keeps its scratch memory, so chance would decide which call pays for it.
    monkeypatch.setattr(numba_kernels, "scratch", lambda size: torch.empty(size).double().numpy())
    graph, peaks = learned_topology(199), []
    for rows in (64, 64, 160):  # the first loads the kernels
        values = log_probs(1, longest + 3 * rows, 200).detach()
        spans = torch.tensor([[0, 0, longest]] + [[0, 3 * row, 3] for row in range(1, rows)])
        tracemalloc.start()  # which sees NumPy's arrays, and so the kernels'
        totals = k2grad.intersect_tot_scores(graph, values, segments=spans)
        close(grads(totals, [graph.scores])[0].sum() / (rows * 4 + longest - 3), 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 96 * graph.num_arcs  # a byte for each new row and arc
