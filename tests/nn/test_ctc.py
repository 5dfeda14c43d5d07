import pytest
import torch
from hypothesis import given, settings
from torch.autograd import gradcheck, gradgradcheck

import k2grad
from support import (
    INF,
    NAN,
    close,
    gpu,
    grads,
    log_probs,
    on_all_kernels,
    pad,
    rngs,
    route,
    routed,
    same_with_gradients,
    speech,
    use_checkpoints,
)

pytestmark = on_all_kernels
ctc_loss, torch_ctc = routed(k2grad.nn.functional.ctc_loss), torch.nn.functional.ctc_loss


def check_against_torch(logits, spelled, lengths, blank, reduction, concatenated):
    targets, sizes = pad(spelled)
    given_lengths = torch.tensor(lengths), sizes
    if concatenated:
        targets = torch.tensor([token for target in spelled for token in target], dtype=torch.int32)
        given_lengths = lengths, tuple(sizes.tolist())
    arguments, options = (logits.log_softmax(-1), targets, *given_lengths), (blank, reduction)
    close(ctc_loss(*arguments, *options), torch_ctc(*arguments, *options), 1e-10)
    actual = routed(k2grad.nn.CTCLoss(*options, True))(*arguments)
    same_with_gradients(actual, torch_ctc(*arguments, *options, True), [logits], 1e-10)


@settings(max_examples=150)
@given(rngs)
def test_matches_torch(monkeypatch, rng):
    use_checkpoints(monkeypatch, rng.choice([True, False]))
    rows, length, blank = rng.choice([1, 1, 3]), rng.choice([5, 40]), rng.randrange(4)
    tokens = [c for c in range(4) if c != blank]
    spelled = [rng.choices(tokens, k=rng.randint(0, 2 + length // 2)) for _ in range(rows)]
    lengths = [rng.randint(1, length) for _ in spelled]
    logits = log_probs(length, rows, 4, seed=rng.randrange(99), dtype=torch.float64)
    reduction = rng.choice(["none", "mean", "sum"])
    check_against_torch(logits, spelled, lengths, blank, reduction, rng.random() < 0.5)


# Targets, lengths, blank, reduction, whether the targets are concatenated, and checkpoints.
BOUNDARIES = {
    "one frame": ([[2], []], [1, 1], 0, "sum", False, False),
    "a mean over an empty, a full and a short row": (
        [[], [1, 2, 3], [3, 3]], [3, 3, 2], 0, "mean", False, False,
    ),
    "repeats that just fit, and the last class as blank": (
        [[0, 0, 1, 1], [2]], [6, 2], 3, "none", True, False,
    ),
    "a mean over blocks that end at a row's end, and past it": (
        [[0, 2, 2], [3]], [9, 4], 1, "mean", True, True,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", BOUNDARIES)
def test_matches_torch_at_the_boundaries(monkeypatch, case):
    spelled, lengths, *options, checkpoints = BOUNDARIES[case]
    use_checkpoints(monkeypatch, checkpoints)
    logits = log_probs(max(lengths), len(lengths), 4, dtype=torch.float64)
    check_against_torch(logits, spelled, lengths, *options)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("length", [6, 1])
def test_unbatched(reduction, length):
    arguments = log_probs(6, 4), torch.tensor([1, 2]), torch.tensor(length), torch.tensor(2)
    close(ctc_loss(*arguments, reduction=reduction), torch_ctc(*arguments, reduction=reduction))


@pytest.mark.parametrize("rows", [1, 2])
def test_the_gradient_is_true_for_unnormalised_input(rows):
    def call(x):
        return ctc_loss(
            x, torch.tensor([[1, 1, 2], [2, 0, 0]])[:rows], [6, 3][:rows], [3, 1][:rows]
        )

    values = torch.randn(6, rows, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(call, values, fast_mode=route.device == "cuda")
    assert gradgradcheck(call, values, fast_mode=route.device == "cuda")


def hard_case(kind):
    if kind == "wrong transcript":
        _, values, lengths, targets = speech()
        return values.transpose(0, 1), targets[1:] + targets[:1], lengths
    length = gpu.shortened(5000) if kind == "blank dominates" else 200
    logits = torch.randn(length, 4, 20) * (200 if kind == "scaled" else 2)
    if kind == "blank dominates":
        logits[:, :, 0] += 25
    if kind == "-inf":
        logits[:, :, 1:].masked_fill_(torch.rand(length, 4, 19) < 0.3, -INF)
    targets = [torch.randint(1, 20, (n,)).tolist() for n in (min(length // 4, 50), 0, 30, 7)]
    return logits.log_softmax(-1), targets, [length, length, 20, length // 2]


@pytest.mark.parametrize("kind", ["scaled", "blank dominates", "wrong transcript", "-inf"])
def test_hard_cases_are_exact(kind):
    values, targets, lengths = hard_case(kind)
    padded, sizes = pad(targets)
    arguments = padded, torch.tensor(lengths), sizes, 0, "none", True
    wide = values.double().clamp(min=-1e5).requires_grad_()  # torch's gradient is NaN at -inf
    actual, expected = ctc_loss(values.requires_grad_(), *arguments), torch_ctc(wide, *arguments)
    close(actual, expected, 1e-6)
    # torch adds exp(log_probs) to the true gradient, on the frames that it scores.
    scored = (torch.arange(len(values))[:, None] < arguments[1]) & (
        k2grad.ctc_min_frames(padded, sizes) <= arguments[1]
    )
    close(
        grads(actual, [values])[0],
        grads(expected, [wide])[0] - wide.exp() * scored[:, :, None],
        1e-6,
    )


def test_an_infeasible_row_has_no_gradient():
    values = log_probs(3, 2, 3)
    losses = ctc_loss(values, torch.tensor([[1, 1], [1, 2]]), [2, 3], [2, 2], reduction="none")
    (grad,) = grads(losses, [values])
    assert losses[0] == INF and not grad[:, 0].any()
    close(grad[:, 1].sum(1), [-1] * 3)
    assert k2grad.ctc_min_frames(torch.tensor([1, 1, 1, 2]), [2, 2]).tolist() == [3, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    values, rest = (
        log_probs(300, 2, 5, dtype=dtype),
        (torch.tensor([[1, 2], [3, 3]]), [300, 200], [2, 2]),
    )
    actual, expected = ctc_loss(values, *rest), ctc_loss(values.double(), *rest)
    close(actual, expected)
    same_with_gradients(actual, expected, [values], 1e-3)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": 4}, "row 0 of targets has label 4 at position 1, but log_probs has 4"),
        ({"token": -1}, "label -1"),
        ({"token": 0}, "which is the blank"),
        ({"frames": 6}, r"input_lengths\[0\] is 6"),
        ({"frames": -1}, "cannot be negative"),
        ({"size": 3}, r"target_lengths\[0\] is 3"),
        ({"blank": 4}, "blank is 4"),
        ({"reduction": "avg"}, "'avg'"),
    ],
)
def test_bad_input(rows, options, message):
    given_as = {"token": 2, "frames": 5, "size": 2, "blank": 0, "reduction": "sum", **options}
    token, length, size, blank, reduction = given_as.values()
    with pytest.raises(ValueError, match=message):
        ctc_loss(
            log_probs(5, rows, 4),
            torch.tensor([[1, token]] * rows),
            [length] * rows,
            [size] * rows,
            blank,
            reduction,
        )


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("token", "position"), [(0, 0), (0, 1), (-3, 1), (9, 0)])
def test_a_bad_token_is_found_beside_any_padding(dtype, is_padded, token, position):
    values, sizes = log_probs(5, 3, 4), torch.tensor([1, 0, 2])
    padded = torch.tensor([[1, 0, token], [token, 0, 0], [3, 2, token]], dtype=dtype)

    def loss():
        targets = padded if is_padded else padded[torch.arange(3) < sizes[:, None]]
        return ctc_loss(values, targets.T.contiguous().T if is_padded else targets, [5] * 3, sizes)

    close(loss(), torch_ctc(values, torch.tensor([1, 3, 2]), torch.tensor([5] * 3), sizes))
    padded[2, position] = token
    with pytest.raises(ValueError, match=f"row 2 .* label {token} at position {position},"):
        loss()


def test_too_large_is_refused():
    with pytest.raises(ValueError, match="limit on their product"):
        ctc_loss(
            torch.zeros(10**6, 1, 2), torch.ones(1, 10**5, dtype=torch.int64), [10**6], [10**5]
        )


@pytest.mark.parametrize("mask", [-1e9, torch.finfo().min])
def test_a_mask_that_no_path_avoids(mask):
    values = log_probs(100, 1, 30).detach().index_fill(0, torch.tensor(50), mask).requires_grad_()
    loss = ctc_loss(values, torch.arange(1, 21)[None], [100], [20], 0, "sum", zero_infinity=True)
    close(loss / 1e9, float(mask == -1e9))
    close(grads(loss, [values])[0].sum(2), torch.full((100, 1), -float(mask == -1e9)))


def test_a_nan_row_and_a_nan_weight_stay_in_their_rows():
    clean = log_probs(5, 3, 4)
    values, rest = (
        clean.detach().clone(),
        (torch.tensor([[1, 2]] * 3), [5, 4, 1], [2] * 3, 0, "none"),
    )
    values[2, 0, 1] = values[0, 1, 2] = values[4, 1] = values[:, 1, 3] = NAN
    losses, expected = ctc_loss(values.requires_grad_(), *rest), ctc_loss(clean, *rest)
    close(losses, [NAN, expected[1].item(), INF])
    only_second = grads(expected[1], [clean])[0]
    close(grads(losses, [values], torch.tensor([0, 1, NAN]))[0], only_second)
    (grad,) = grads(losses, [values])
    assert grad[:, 0, :3].isnan().all() and not grad[:, 0, 3].any()
    close(grad[:, 1:], only_second[:, 1:])
    close(ctc_loss(values, *rest, zero_infinity=True), [NAN, expected[1].item(), 0])


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_batch_with_no_path_counts_as_plain_zero(reduction):
    loss = ctc_loss(log_probs(1, 1, 3), torch.tensor([[1, 2]]), [1], [2], 0, reduction, True)
    assert str(loss.item()) == "0.0"


def test_second_derivatives_beside_a_nan_row_and_a_short_one():
    values = log_probs(4, 3, 6, dtype=torch.float64).detach()
    values[1, 0] = NAN
    targets = torch.tensor([[1, 0, 0, 0], [2, 1, 0, 0], [5, 4, 3, 2]])

    def curvature(rows):
        x = values[:, rows].requires_grad_()
        loss = ctc_loss(x, targets[rows], [4, 4, 1][rows], [1, 2, 4][rows], 0, "sum", True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    together, alone = curvature(slice(3)), curvature(slice(1, 2))
    assert alone.any() and not together[:, 2].any()
    close(together[:, 1:2], alone)


def test_a_nan_direction_stays_in_its_row():
    values = log_probs(6, 2, 5, dtype=torch.float64).detach()
    values[2, 0] = NAN
    targets = torch.tensor([[1, 2, 3], [1, 0, 0]])
    loss = ctc_loss(values.requires_grad_(), targets, [6, 6], [3, 1], reduction="sum")
    (slope,) = torch.autograd.grad(loss, values, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.square().sum(), values)
    assert curvature[:, 0].isnan().any() and curvature[:, 1].isfinite().all()


def test_a_lazily_negated_input():
    values = torch.complex(torch.zeros(3, 1, 2), torch.randn(3, 1, 2)).conj().imag
    close(ctc_loss(values, [[0]], [3], [1], True), ctc_loss(values.clone(), [[0]], [3], [1], 1))
