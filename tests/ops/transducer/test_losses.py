"""The transducer losses beside a float64 recursion, on each set of kernels."""

import math

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad.ops.transducer import torch_kernels
from support import INF, NAN, close, grads, on_all_kernels, rngs, route, same_with_gradients
from support import rnnt as plain
from support.rnnt import RNNT_TYPES, batch, noise, on_device, random_boundaries, spoil_padding

pytestmark = on_all_kernels
rnnt_types = pytest.mark.parametrize("rnnt_type", RNNT_TYPES)
kinds = pytest.mark.parametrize(
    "kind", ["full", "pruned", "hat", "simple", "smoothed"], indirect=True
)
recursion = on_device(k2grad.mutual_information_recursion)
prune_ranges = on_device(k2grad.get_rnnt_prune_ranges)
# Easy, no frames, no symbols, neither, more symbols than frames, and not starting at 0.
MIXED = [(4, 6), (2, 0), (0, 3), (0, 0), (5, 2), (1, 2, 4, 6)]


@pytest.fixture
def kind(request, kernels):
    return request.param


def ranges_for(case, rnnt_type, width=3):
    with torch.no_grad():
        _, shares = on_device(k2grad.rnnt_loss_simple)(
            case.lm, case.am, case.symbols, 0, case.boundary, rnnt_type, return_grad=True
        )
        return prune_ranges(*shares, case.boundary, width)


def both(kind, case, blank=0, rnnt_type="regular", delay_penalty=0.0, scales=(0.25, 0.15)):
    """Our losses, the reference's, and their inputs."""
    options = case.boundary, rnnt_type, delay_penalty, "none"
    if kind == "full":
        inputs, log_probs = [case.logits], plain.full(case.logits)
        ours = on_device(k2grad.rnnt_loss)(case.logits, case.symbols, blank, *options)
    elif kind in ("pruned", "hat"):
        ranges = ranges_for(case, rnnt_type, 4)
        logits = case.logits.gather(2, ranges[..., None].expand(-1, -1, -1, case.am.shape[2]))
        inputs, log_probs = [case.logits], plain.pruned(logits, ranges, kind == "hat")
        ours = on_device(k2grad.rnnt_loss_pruned)(
            logits, case.symbols, ranges, blank, *options, use_hat_loss=kind == "hat"
        )
    else:
        scales = scales if kind == "smoothed" else ()
        inputs = [case.lm, case.am]
        log_probs = plain.smoothed(*inputs, case.boundary, *scales)
        loss = on_device(getattr(k2grad, f"rnnt_loss_{kind}"))
        ours = loss(*inputs, case.symbols, blank, *scales, *options)
    theirs = plain.losses(log_probs, case.symbols, case.boundary, blank, rnnt_type, delay_penalty)
    return ours, theirs, inputs


@pytest.mark.filterwarnings("ignore:k2grad. s_range")
@given(rngs)
def test_random_batches(rng):
    kind = rng.choice(["full", "pruned", "hat", "simple", "smoothed"])
    classes = rng.choice([2, 5, 16, 37])
    blank = 0 if kind == "hat" else rng.randrange(classes)
    dtype = rng.choice([torch.float32, torch.float64])
    options = rng.choice([2.0, 30.0, 200.0]), rng.randrange(999), dtype, blank
    case = spoil_padding(batch(random_boundaries(rng), classes, *options), rng.choice([NAN, -INF]))
    scales = rng.choice([(0.25, 0.0), (0.0, 0.3), (0.1, 0.1), (1.0, 0.0), (0.7, 0.6)])
    found = both(kind, case, blank, rng.choice(RNNT_TYPES), rng.choice([0.0, 0.3]), scales)
    same_with_gradients(*found, 1e-5 if dtype == torch.float32 else 1e-10)


@kinds
@rnnt_types
def test_a_mixed_batch_whose_padding_is_nan(kind, rnnt_type):
    ours, theirs, inputs = both(kind, spoil_padding(batch(MIXED)), 0, rnnt_type, 0.1)
    same_with_gradients(ours, theirs, inputs)
    assert ours[1] == INF and ours[3] == 0 and (ours[4] == INF) == (rnnt_type != "regular")
    assert ours[[0, 2, 5]].isfinite().all()
    assert not grads(ours, inputs)[-1][ours == INF].any()


@kinds
@pytest.mark.parametrize("hardship", ["times 100", "masks", "disagreement"])
def test_hard_logits(kind, hardship):
    case = batch([(4, 7), (2, 5)], 21, 200.0 if hardship == "times 100" else 2.0)
    if hardship == "masks":
        for values in (case.am, case.lm, case.logits):
            values.data[..., 1:][noise(*values[..., 1:].shape, seed=7) > 2.5] = -INF
    if hardship == "disagreement":
        case.am.data[:, ::2, 0] += torch.tensor([50.0, 70.0, 120.0, 900.0])
        case.lm.data[:, 1:, 3] += torch.tensor([900.0, 120.0, 70.0, 50.0])
    ours, theirs, inputs = both(kind, case, scales=(0.25, 0.0 if hardship == "masks" else 0.1))
    assert theirs.isfinite().any()
    same_with_gradients(ours, theirs, inputs)


@pytest.mark.parametrize("kind", ["full", "smoothed"])
def test_a_long_row_with_a_confident_blank(kind):
    frames, classes = 4000, 300
    case = batch([(0, frames)], classes, 0.1)
    case.am.data[..., 0] += 9
    case.lm.data[..., 0] += 18
    case.logits.data[..., 0] += 18
    if kind == "full":
        inputs, log_probs = [case.logits], case.logits[:, :, 0].double().log_softmax(2)
        found = on_device(k2grad.rnnt_loss)(case.logits, case.symbols, 0)
    else:
        inputs, lm = [case.lm, case.am], case.lm.double()
        log_probs = (lm.log_softmax(2) + (lm - case.am.double() / 99).log_softmax(2)) / 2
        found = on_device(k2grad.rnnt_loss_smoothed)(
            case.lm, case.am / -99, case.symbols, 0, 0.5, 0
        )
    expected = -log_probs[:, :, 0].sum()
    same_with_gradients(found / expected.item(), expected / expected.item(), inputs)


def test_nan_does_not_spread_through_the_unigram():
    case = batch([(2, 4), (2, 3)])
    case.am.data[0, 1, 2] = NAN
    ours, theirs, inputs = both("smoothed", case)
    close(ours, theirs)
    assert ours[1].isfinite() and all(grad[1].isfinite().all() for grad in grads(ours, inputs))


def test_the_normaliser_that_underflows_in_k2():
    lm, am = torch.tensor([[[0.0, 120, 0]] * 2]), torch.tensor([[[120.0, 0, 0]] * 2])
    close(on_device(k2grad.rnnt_loss_simple)(lm, am, torch.tensor([[1]]), 0), math.log(4))


@pytest.mark.parametrize("kind", ["full", "simple"])
def test_a_cell_with_every_class_masked_has_no_way_out(kind):
    case = batch([(1, 2)], 3, 0.0)
    case.logits.data[0, 0, 1] = -INF
    case.am.data[0, 0, 2], case.lm.data[0, 1, :2] = -INF, -INF
    case.am.data[0, 1], case.lm.data[0, 1] = (
        torch.tensor([0.0, 0, 0]),
        torch.tensor([-INF, -INF, 0]),
    )
    blank = 0 if kind == "full" else 2
    ours, _, inputs = both(kind, case, blank)
    # Only blank, symbol, blank is left; with am + lm, its first blank is masked too.
    close(ours, [3 * math.log(3) if kind == "full" else INF])
    assert all(grad.isfinite().all() for grad in grads(ours, inputs))


@pytest.mark.parametrize("weight", [-3.0, INF])
def test_icefalls_smoothing_with_a_weight_for_each_row(weight):
    ours, theirs, inputs = both("smoothed", batch(MIXED), scales=(0.25, 0.0))
    weights = torch.tensor([2.0, weight, 0.0, 1.0, weight, -0.5], dtype=ours.dtype)
    found = torch.autograd.grad(ours, inputs, weights)
    rows = [0, 2, 5] if weight == INF else [0, 2, 4, 5]
    for grad, wanted in zip(
        found, grads(theirs[rows] @ weights[rows].double(), inputs), strict=True
    ):
        close(grad[rows], wanted[rows])
        assert not grad[1].any()  # which has no path


@kinds
@pytest.mark.parametrize("bad", [NAN, INF])
def test_nan_stays_in_its_row(kind, bad):
    clean, case = batch([(2, 4), (2, 3)]), batch([(2, 4), (2, 3)])
    case.logits.data[0, 0, 0, 1] = case.lm.data[0, 1, 2] = bad
    ours, _, inputs = both(kind, case, scales=(0.25, 0.0))
    expected, _, clean_inputs = both(kind, clean, scales=(0.25, 0.0))
    assert ours[0].isnan() and ours[1] == expected[1]
    for found, wanted in zip(grads(ours, inputs), grads(expected, clean_inputs), strict=True):
        assert found[0].isnan().any() and torch.equal(found[1], wanted[1])
    assert all(grad.isfinite().all() for grad in grads(ours[1], inputs))


@pytest.mark.parametrize("kind", ["full", "hat"])
def test_nan_on_no_path_has_no_effect(kind):
    case = batch([(2, 4)])
    case.logits.data[0, 0, 2] = NAN  # two symbols cannot come before the first frame
    same_with_gradients(*both(kind, case, 0, "modified"))


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(kind, dtype):
    ours, theirs, inputs = both(kind, batch([(3, 5), (2, 4)], dtype=dtype))
    assert ours.dtype == torch.float32
    close(ours, theirs)
    for found, wanted in zip(grads(ours, inputs), grads(theirs, inputs), strict=True):
        assert found.dtype == dtype
        close(found, wanted, 2e-2)


def test_any_strides_and_pieces(monkeypatch):
    monkeypatch.setattr(torch_kernels, "_CPU_PIECE", 45)
    monkeypatch.setattr(torch_kernels, "_GPU_PIECE", 45)
    case = batch([(3, 5), (2, 4)], scale=200.0)
    for name in ("logits", "am", "lm"):
        values = getattr(case, name).detach().transpose(0, -1).contiguous().transpose(0, -1)
        setattr(case, name, values.requires_grad_())
    case.symbols, case.boundary = case.symbols.T.int().contiguous().T, case.boundary.int()
    same_with_gradients(*both("full", case))
    same_with_gradients(*both("simple", case))


@pytest.mark.parametrize("kind", ["full", "simple"])
def test_more_classes_and_positions_than_a_tile(kind):
    classes, ends = (2100, [(130, 2)]) if kind == "full" else (70, [(33, 2), (2, 34)])
    same_with_gradients(*both(kind, batch([(1, 2)], classes)))
    same_with_gradients(*both(kind, batch(ends, 3)))


@kinds
@rnnt_types
def test_second_derivatives(kind, rnnt_type):
    case = spoil_padding(batch([(3, 4), (2, 0), (1, 1, 2, 3)], dtype=torch.float64))
    case.am.data[0, 1, 0] += 900
    case.lm.data[0, 1, 1] += 900
    *results, inputs = both(kind, case, 0, rnnt_type, 0.2)
    products = []
    for losses in results:
        firsts = torch.autograd.grad(losses[[0, 2]].square().sum(), inputs, create_graph=True)
        along = sum((first * noise(*first.shape, seed=5)).sum() for first in firsts)
        products.append(torch.autograd.grad(along, inputs, retain_graph=True))
    for found, wanted in zip(*products, strict=True):
        close(found, wanted, 1e-8)


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize("scale", [2.0, 500.0])
def test_the_recursion(is_regular, scale):
    px, py = noise(6, 5, 6 + is_regular, scale=scale), noise(6, 6, 6, seed=1, scale=scale)
    px.data[0, 1, 2] = py.data[0, 0, 3] = -INF
    boundary = batch(MIXED).boundary
    totals, shares = recursion(px, py, boundary, return_grad=True)
    expected = plain.recursion(px, py, boundary)
    same_with_gradients(totals, expected, [px, py])
    same_with_gradients(recursion(px, py, boundary), expected, [px, py])
    for found, wanted in zip(shares, grads(expected, [px, py]), strict=True):
        assert found.is_contiguous() and not found.requires_grad
        close(found, wanted)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0), (2, 0, 0)], ids=str)
@rnnt_types
def test_an_empty_axis(shape, rnnt_type):
    rows, frames, count = shape
    am, lm = noise(rows, frames, 4), noise(rows, count + 1, 4)
    symbols, options = torch.ones(rows, count, dtype=torch.int64), (None, rnnt_type, 0.0, "none")
    simple, shares = on_device(k2grad.rnnt_loss_smoothed)(lm, am, symbols, 0, 0, 0, *options, True)
    ranges = prune_ranges(*shares, None, 5)
    logits = sum(on_device(k2grad.do_rnnt_pruning)(am, lm, ranges))
    pruned = on_device(k2grad.rnnt_loss_pruned)(logits, symbols, ranges, 0, *options)
    smoothed = on_device(k2grad.rnnt_loss_smoothed)(lm, am, symbols, 0, 0.1, 0.1, *options)
    all_blank = -(am + lm[:, :1]).log_softmax(2)[:, :, 0].sum(1)
    for losses in (simple, pruned):
        same_with_gradients(losses, torch.full((rows,), INF) if count else all_blank, [am, lm])
    assert all(grad.isfinite().all() for grad in grads(smoothed, [am, lm]))


@rnnt_types
def test_occupancies_are_laid_out_as_k2s(rnnt_type):
    case = batch(MIXED)
    loss, (px, py) = on_device(k2grad.rnnt_loss_simple)(
        case.lm, case.am, case.symbols, 0, case.boundary, rnnt_type, 0.0, "none", True
    )
    same_with_gradients(loss, *both("simple", case, 0, rnnt_type)[1:])
    assert px.shape == (6, 5, 6 + (rnnt_type == "regular")) and py.shape == (6, 6, 6)
    symbols, frames = (case.boundary[:, 2:] - case.boundary[:, :2]).T * loss.isfinite()
    close(px.sum((1, 2)), symbols)
    close(py.sum((1, 2)), frames if rnnt_type == "regular" else frames - symbols)


def test_reductions_and_a_blank_from_the_end():
    case = batch([(3, 5), (2, 4)], blank=4)
    _, expected, inputs = both("full", case, 4)
    loss = on_device(k2grad.rnnt_loss)
    same_with_gradients(loss(case.logits, case.symbols, -1, case.boundary), expected.mean(), inputs)
    summed = loss(case.logits, case.symbols, 4, case.boundary, reduction="sum")
    same_with_gradients(summed, expected.sum(), inputs)


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize(
    ("frames", "shift", "dtype"),
    [
        (200, -1e10, torch.float32),
        (30, 1e15, torch.float32),
        (30, -9e11, torch.float64),
        (20000, -9.9e11, torch.float32),
    ],
)
def test_a_huge_total_changes_no_occupancy(kernels, is_regular, frames, shift, dtype):
    """Every path crosses each frame once, so a number added to all those arcs cancels."""
    if frames > 1000 and (not is_regular or (kernels, route.device) == ("torch", "cuda")):
        pytest.skip("slow, and it shows nothing more")
    px, py = (noise(1, 3 + n, frames + is_regular * (1 - n), seed=n, dtype=dtype) for n in (0, 1))
    results = []
    for value in (shift, 0.0):
        for band in [py] if is_regular else [px, py]:
            band.data[..., 1::2] = value
        totals = recursion(px, py)
        results.append([totals.double() - frames // 2 * value, *grads(totals, [px, py])])
    assert abs(results[0][0] - results[1][0]) < 1e-6 * abs(shift) * frames
    for found, wanted in zip(results[0][1:], results[1][1:], strict=True):
        close(found, wanted, 1e-4)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e10])
@pytest.mark.parametrize("kind", ["simple", "smoothed"])
def test_am_and_lm_that_between_them_mask_every_class(kind, mask):
    case = batch([(3, 5), (2, 4)], 37)
    case.am.data[0, 2, 1:] = case.lm.data[0, :, 0] = mask
    if kind == "smoothed":  # lm alone would put the mask on every path
        case.lm.data[0, :, 0], case.am.data[0, 2, 0] = 1.0, mask
        case.am.data[0, 2, 1:20], case.lm.data[0, :, 1:20], case.symbols[0] = 0.5, mask, 30
    same_with_gradients(*both(kind, case, scales=(0.25, 0.0)))
