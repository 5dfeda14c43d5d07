"""CTC with `fused_log_softmax`, against torch's log-softmax and CTC in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings

import k2grad
from support import INF, NAN, close, grads, needs_torch_2, on_all_kernels, pad, rngs, routed
from support.rnnt import noise

unrouted = partial(k2grad.nn.functional.ctc_loss, fused_log_softmax=True)
fused = routed(unrouted)
GIVEN = torch.tensor([[1, 2, 2], [5, 1, 9]]), torch.tensor([7, 5]), torch.tensor([3, 2])


def plain(logits, *arguments, **options):
    return torch.nn.functional.ctc_loss(logits.double().log_softmax(-1), *arguments, **options)


@on_all_kernels
@settings(max_examples=40)
@given(rngs)
def test_matches_torch(rng):
    rows, frames, classes = rng.choice([1, 3]), rng.choice([1, 12]), rng.choice([2, 6, 70])
    blank = rng.randrange(classes)
    tokens = [c for c in range(classes) if c != blank]
    spelled = [rng.choices(tokens, k=rng.randint(0, 6)) for _ in range(rows)]
    (targets, sizes), lengths = pad(spelled), [rng.randint(1, frames) for _ in spelled]
    if rng.random() < 0.3:
        targets = torch.tensor([token for each in spelled for token in each], dtype=torch.int32)
    logits = noise(frames, rows, classes, seed=rng.randrange(99), dtype=torch.float32)
    spoiled = logits.masked_fill(
        (torch.arange(frames)[:, None] >= torch.tensor(lengths))[..., None], NAN
    )
    if rng.random() < 0.5:
        spoiled = spoiled.transpose(0, 1).contiguous().transpose(0, 1)
    options = blank, rng.choice(["none", "mean", "sum"]), True
    found = routed(k2grad.nn.CTCLoss(*options, True))(spoiled, targets, lengths, sizes)
    expected = plain(logits, targets, torch.tensor(lengths), sizes, *options)
    close(found, expected)
    close(grads(found, [logits])[0], grads(expected, [logits])[0])


@on_all_kernels
@pytest.mark.parametrize("time_first", [False, True])
def test_a_row_may_use_many_of_many_classes(time_first):
    logits = noise(2, 80, 301, dtype=torch.float32)
    given = torch.stack([torch.arange(70) * 4, torch.arange(70) % 3]), [80, 75], [70, 9], 300
    values = logits.transpose(0, 1).contiguous() if time_first else logits.transpose(0, 1)
    found, expected = (call(values, *given) for call in (fused, plain))
    close(found, expected)
    close(*(torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (found, expected)))


@on_all_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("lead", [8.0, 30.0])
def test_a_confident_model_has_a_small_true_loss(dtype, lead):
    path = torch.tensor([[1, 2, 0, 2, 0, 0, 0], [5, 5, 1, 0, 0, 0, 0]]).T
    logits = (lead * torch.eye(6)[path] + 40).to(dtype).requires_grad_()
    found, expected = (call(logits, *GIVEN, reduction="none") for call in (fused, plain))
    assert found.dtype == torch.float32 and (found >= 0).all()
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1e-13)
    (grad,), (wanted,) = grads(found, [logits]), grads(expected, [logits])
    torch.testing.assert_close(grad, wanted, rtol=2e-2, atol=5e-7)


@on_all_kernels
def test_masks_nan_and_rows_with_no_path():
    logits = noise(7, 4, 6, dtype=torch.float32).detach()
    logits[2, 0], logits[:, 0, 4] = -1e9, -INF
    logits[3, 1, 4], logits[:, 2, 1] = NAN, -INF
    logits[4, 3] = -INF
    given = torch.tensor([[1, 2]] * 4), [7] * 4, [2] * 4
    losses = fused(logits.requires_grad_(), *given, reduction="none")
    expected = plain(logits[:, :1].clamp(min=-1e10), given[0][:1], [7], [2], reduction="sum")
    close(losses, [expected.item(), NAN, INF, INF])
    (grad,) = grads(losses[[0, 2, 3]].sum(), [logits])
    close(grad, grads(expected, [logits])[0])


@on_all_kernels
def test_second_derivatives():
    logits = noise(7, 2, 6, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: fused(x, *GIVEN), [logits], fast_mode=True)


def test_bad_input_names_the_callers_classes():
    with pytest.raises(ValueError, match="label 9 at position 2, but log_probs has 6 classes"):
        unrouted(torch.zeros(7, 2, 6), *GIVEN[:2], [3, 3])


@pytest.mark.parametrize("shape", [(0, 2, 6), (7, 0, 6), (7, 6)])
def test_empty_and_single_input(shape):
    logits, rows = torch.ones(shape, requires_grad=True), 1 if len(shape) == 2 else shape[1]
    given = torch.zeros(rows, 0, dtype=torch.int64), [shape[0]] * rows, [0] * rows, 0, "sum"
    found = unrouted(logits, *given)
    expected = k2grad.nn.functional.ctc_loss(logits.log_softmax(-1), *given)
    close(found, expected)
    close(grads(found, [logits])[0], grads(expected, [logits])[0])


@needs_torch_2
def test_compiled_and_under_torch_func():
    torch._dynamo.reset()
    compiled = torch.compile(unrouted, backend="aot_eager", fullgraph=True, dynamic=True)
    for logits in (noise(7, 2, 6), noise(2, 9, 11).transpose(0, 1)):
        (expected,) = grads(plain(logits, *GIVEN), [logits])
        close(torch.autograd.grad(compiled(logits, *GIVEN), logits)[0], expected)
        close(torch.func.grad(unrouted)(logits.detach(), *GIVEN), expected)
