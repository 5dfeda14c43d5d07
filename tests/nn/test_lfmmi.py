import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import k2grad
from support import (
    INF,
    ROOT,
    close,
    grads,
    k2,
    log_probs,
    on_all_kernels,
    reference_totals,
    routed,
    run_python,
    same_with_gradients,
)

lfmmi_loss = routed(k2grad.nn.functional.lfmmi_loss)
TARGETS, LENGTHS = [[1, 2], [3, 3, 1], [2]], [7, 5, 4]


def denominator():
    graph = k2.ctc_topo(3)
    graph.scores = torch.randn(graph.num_arcs, requires_grad=True)
    return graph


@on_all_kernels
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("den_scale", [1.0, 0.5, 0.0])
def test_value_and_gradients(reduction, den_scale):
    values, den, nums = (
        log_probs(3, 7, 4),
        denominator(),
        k2.ctc_graph(TARGETS).requires_grad_(True),
    )
    losses = den_scale * reference_totals([den] * 3, values, LENGTHS) - reference_totals(
        [nums[i] for i in range(3)], values, LENGTHS
    )
    expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / 16}[reduction]
    for spans in ({"lengths": LENGTHS}, {"segments": [[i, 0, n] for i, n in enumerate(LENGTHS)]}):
        actual = lfmmi_loss(values, nums, den, **spans, den_scale=den_scale, reduction=reduction)
        same_with_gradients(actual, expected, [values, den.scores, nums.scores])


@on_all_kernels
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_no_path_in_either_graph(zero_infinity):
    values, den = log_probs(3, 3, 4), k2.linear_fsa([1, 1, 1]).requires_grad_(True)
    nums = k2.ctc_graph([[1], [1], [2, 2, 2]])
    losses = lfmmi_loss(values, nums, den, [3, 2, 3], reduction="none", zero_infinity=zero_infinity)
    close(losses[1:], [0 if zero_infinity else INF] * 2)
    to_values, to_den = grads(losses, [values, den.scores])
    assert to_values[0].any() and not to_values[1:].any()
    close(to_den, [1] * 4)


@on_all_kernels
@pytest.mark.parametrize("learn_den", [False, True])
def test_module(learn_den):
    values, den, nums = log_probs(3, 7, 4), denominator(), k2.ctc_graph(TARGETS)
    module, original = k2grad.nn.LFMMILoss(den, learn_den=learn_den), den.scores.detach().clone()
    first = routed(module)(values, nums, LENGTHS)
    close(first, lfmmi_loss(values, nums, den, LENGTHS))
    assert len(list(module.parameters())) == learn_den
    if learn_den:
        first.backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
        assert routed(module)(values, nums, LENGTHS) < first
    close(den.scores, original, 0)
    fresh = k2grad.nn.LFMMILoss(k2.ctc_topo(3))
    fresh.load_state_dict(module.state_dict())
    for same in (fresh, copy.deepcopy(module).double()):
        close(routed(same)(values, nums, LENGTHS), routed(module)(values, nums, LENGTHS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_loss_scaling_and_checkpointing(reentrant):
    model, features = torch.nn.Linear(5, 4), torch.randn(3, 7, 5, requires_grad=True)
    module, nums = k2grad.nn.LFMMILoss(denominator(), learn_den=True), k2.ctc_graph(TARGETS)
    parameters = [model.weight, module.den_scores]

    def step(x):
        return module(model(x).log_softmax(-1), nums, LENGTHS)

    expected = grads(step(features), parameters)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = checkpoint(step, features, use_reentrant=reentrant)
    assert loss.dtype == torch.float32
    (loss * 2**16).backward()
    for parameter, wanted in zip(parameters, expected, strict=True):
        close(parameter.grad / 2**16, wanted, 0.05)


@pytest.mark.skipif(torch.__version__ < "2", reason="this torchrun fails on Python 3.11")
def test_two_ranks_give_one_process_s_gradients():
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
    )
    output = run_python(
        *launcher, ROOT / "tests" / "support" / "two_ranks.py", GLOO_SOCKET_IFNAME="lo"
    )
    assert output.count("agree") == 16
