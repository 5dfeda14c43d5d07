"""Sizes at which the device kernels take other branches."""

import pytest
import torch

import k2grad
from support import (
    close,
    gpu,
    grads,
    k2,
    log_probs,
    on_all_kernels,
    route,
    routed,
    same_with_gradients,
    semirings,
    use_checkpoints,
)

pytestmark = on_all_kernels
tot_scores = routed(k2grad.intersect_tot_scores, 1)
ctc_loss = routed(k2grad.nn.functional.ctc_loss)


def skewed_graph(states, label_by_state):
    """Most states have a few arcs, some have a hundred, and state 1 has one to and from each."""
    everyone = torch.arange(states)
    sources = [everyone.repeat(3), torch.randint(states, (900,)), torch.randint(9, (900,))]
    dests = [torch.randint(states, (3 * states,)), sources[2], sources[1]]
    sources = torch.cat([*sources, everyone, everyone * 0 + 1, everyone[::2]])
    dests = torch.cat([*dests, everyone * 0 + 1, everyone, everyone[::2] * 0 + states])
    labels = dests % 40 if label_by_state else torch.randint(40, dests.shape)
    arcs = torch.stack([sources, dests, labels.masked_fill(dests == states, -1), 0 * dests], 1)
    graph = k2.Fsa(arcs[sources.argsort()].int().contiguous())
    graph.scores = torch.randn(len(arcs), requires_grad=True)
    return graph


def scatter_total(graph, values, log_semiring):
    """A float64 recursion that is lean enough for thousands of states."""
    source, dest, label = graph.arcs.values()[:, :3].long().T
    steps = torch.block_diag(values.double().exp(), torch.ones(1, 1, dtype=torch.float64))
    alpha = (torch.arange(graph.shape[0]) == 0).double()
    for step in steps:
        terms = alpha[source] * graph.scores.double().exp() * step[label]
        alpha = (0 * alpha).scatter_reduce(0, dest, terms, "sum" if log_semiring else "amax")
    return alpha[-1].log()


@semirings
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.filterwarnings("ignore:scatter_reduce")
def test_thousands_of_states_with_hubs(monkeypatch, shared, log_semiring):
    use_checkpoints(monkeypatch, not shared)
    graphs = [skewed_graph(3100, True)] + ([] if shared else [skewed_graph(1100, False)])
    lengths = [30, 17]
    values = log_probs(2, lengths[0], 40, dtype=torch.float64)
    actual = tot_scores(k2.create_fsa_vec(graphs), values, lengths, log_semiring=log_semiring)
    expected = [scatter_total(graphs[-i], values[i, : lengths[i]], log_semiring) for i in (0, 1)]
    inputs = [values, *(graph.scores for graph in graphs)]
    same_with_gradients(actual, torch.stack(expected), inputs, 1e-7)


# 4,096 tokens would take simgpu too long. The next test goes their way, with a lower limit.
@pytest.mark.parametrize("tokens", [31, 32, 70, 600, 1100] + [4095, 4096] * gpu.IS_REAL)
def test_long_targets(kernels, tokens):
    if tokens > (5000 if kernels == "triton" else 600):
        pytest.skip("slow, and no boundary for these kernels")
    frames = tokens + tokens // 8
    logits = log_probs(frames, 2, 90, dtype=torch.float64)
    rest = torch.randint(1, 90, (2, tokens)), [frames, 9], [tokens, 4], 0, "none"
    expected = torch.nn.functional.ctc_loss(logits.log_softmax(-1), *rest)
    same_with_gradients(ctc_loss(logits.log_softmax(-1), *rest), expected, [logits], 1e-9)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_targets_too_long_for_one_program(monkeypatch, kernels, checkpoints):
    if kernels != "triton":
        pytest.skip("Triton's limits")
    use_checkpoints(monkeypatch, checkpoints)
    for name, value in {"MAX_SPAN": 2, "WINDOW": 32, "OVERLAP": 6}.items():
        monkeypatch.setattr(f"k2grad.ops.ctc.triton_kernels.{name}", value)
    # The best path moves at every frame, and ends at or beside the edge of a window.
    values, targets = log_probs(3, 60, 4), (torch.arange(58) % 3 + 1).expand(3, -1)

    def results():
        loss = ctc_loss(values.transpose(0, 1), targets[:, :3], [5, 4, 0], [3, 1, 0])
        path = routed(k2grad.forced_align)(values, targets, [60, 32, 35], [58, 32, 31])
        return loss, *grads(loss, [values]), *path

    found = results()
    monkeypatch.setenv("K2GRAD_KERNELS", "numba")
    for actual, expected in zip(found, results(), strict=True):
        close(actual, expected)


def test_no_rows_and_no_frames():
    for shape in ((0, 3, 2), (2, 0, 2)):
        values, none = log_probs(*shape), torch.zeros(shape[0], dtype=torch.int64)
        rest = none[:, None] + 1, none, none
        loss = ctc_loss(values.transpose(0, 1), *rest, 0, "sum")
        assert loss == 0 and grads(loss, [values])[0].shape == shape
        assert routed(k2grad.forced_align)(values, *rest)[0].shape == shape[:2]


def test_ties_fall_as_on_a_lattice():
    values, graph = torch.zeros(1, 6, 3, requires_grad=True), k2.ctc_topo(2, modified=True)
    best = tot_scores(graph.requires_grad_(True), values, log_semiring=False)
    dense = k2.DenseFsaVec(values, torch.tensor([[0, 0, 6]], dtype=torch.int32))
    lattice = k2grad.intersect_dense(k2.create_fsa_vec([graph]), dense, 10.0)
    same_with_gradients(best, k2grad.get_tot_scores(lattice, True, False), [values, graph.scores])


def test_tied_alignments():
    labels, _ = routed(k2grad.forced_align)(torch.zeros(1, 7, 3), [[1, 2, 2]], [7], [3])
    assert labels.tolist() == [[1, 2, 0, 2, 0, 0, 0]]


def test_strides_past_32_bits():
    # Only the pages that are written take memory on the CPU.
    if route.device == "cuda" and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    small, rest = log_probs(2, 3, 3), (torch.tensor([[1], [0]]), [3, 3], [1, 1], 2)
    memory = torch.empty(2**31 + 64, device=route.device)

    def results(x):
        x = x.detach().requires_grad_()
        loss = k2grad.nn.functional.ctc_loss(x.transpose(0, 1), *rest, reduction="none")
        totals = k2grad.intersect_tot_scores(k2.ctc_graph([[1, 2]]), x)
        return loss, totals, *grads(loss - totals, [x]), k2grad.forced_align(x, *rest)[0]

    for strides in ((2**31, 3, 1), (3, 2**30 + 8, 1), (3, 1, 2**30 + 8)):
        wide = memory.as_strided(small.shape, strides).copy_(small.detach())
        for actual, expected in zip(results(wide), results(small.to(route.device)), strict=True):
            close(actual, expected, 1e-12)
