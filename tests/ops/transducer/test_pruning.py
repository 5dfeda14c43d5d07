import warnings

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad import fallback
from k2grad.ops.transducer import pruning
from support import (
    INF,
    close,
    grads,
    on_all_kernels,
    recorded_from_k2_1_24,
    rngs,
    same_with_gradients,
)
from support import rnnt as plain
from support.rnnt import RNNT_TYPES, batch, noise, on_device, random_boundaries, spoil_padding

pytestmark = on_all_kernels
simple, prune_ranges, prune, pruned = (
    on_device(getattr(k2grad, name))
    for name in "rnnt_loss_simple get_rnnt_prune_ranges do_rnnt_pruning rnnt_loss_pruned".split()
)


def pipeline(case, rnnt_type, s_range):
    options = case.boundary, rnnt_type, 0.0, "none"
    whole, shares = simple(case.lm, case.am, case.symbols, 0, *options, return_grad=True)
    ranges = prune_ranges(*shares, case.boundary, s_range)
    return (
        whole,
        pruned(sum(prune(case.am, case.lm, ranges)), case.symbols, ranges, 0, *options),
        ranges,
    )


@pytest.mark.filterwarnings("ignore:k2grad. s_range")
@given(rngs)
def test_a_row_with_a_path_keeps_one(rng):
    case = spoil_padding(
        batch(random_boundaries(rng, 12), 4, rng.choice([2, 50]), rng.randrange(99))
    )
    whole, kept, ranges = pipeline(case, rng.choice(RNNT_TYPES), rng.choice([1, 2, 3, 99]))
    assert torch.equal(whole.isfinite(), kept.isfinite())
    assert (kept >= whole * (1 - 1e-5) - 1e-5).all()
    if ranges.shape[2] == case.lm.shape[1]:
        same_with_gradients(kept, whole, [case.am, case.lm], 1e-4)


@pytest.mark.parametrize(
    ("rnnt_type", "ends", "asked", "width"),
    [("regular", [(9, 2), (9, 0)], 2, 6), ("constrained", [(3, 3)], 1, 2)],
)
def test_a_narrow_range_is_widened_with_one_warning(rnnt_type, ends, asked, width):
    pruning._warn_of_widening.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            _, losses, ranges = pipeline(batch(ends), rnnt_type, asked)
    assert ranges.shape[2] == width and losses[0] < INF
    assert sum(f"s_range={asked}" in str(w.message) for w in caught) == 1


def test_a_batch_of_empty_targets():
    case = batch([(0, 4), (0, 2)])
    _, losses, ranges = pipeline(case, "regular", 5)
    assert ranges.shape == (2, 4, 1)
    expected = plain.losses(plain.smoothed(case.lm, case.am, None), case.symbols, case.boundary)
    same_with_gradients(losses, expected, [case.am, case.lm])


def test_a_band_that_jumps_about():
    case, starts = batch([(9, 6)] * 3), [[0, 2, 1, 3, 6, 6], [0, 3, 0, 3, 5, 6], [0, 0, 5, 6, 6, 6]]
    ranges, logits = torch.tensor(starts)[:, :, None] + torch.arange(4), noise(3, 6, 4, 5)
    expected = plain.losses(plain.pruned(logits, ranges), case.symbols, case.boundary)
    assert expected.isfinite().tolist() == [True, True, False]
    same_with_gradients(
        pruned(logits, case.symbols, ranges, 0, reduction="none"), expected, [logits]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_joiners_inputs(dtype):
    am, lm = noise(2, 4, 3, dtype=dtype), noise(2, 5, 7, dtype=dtype)
    ranges = torch.randint(4, (2, 4, 1)) + torch.arange(2)
    kept_am, kept_lm = prune(am, lm, ranges)
    expected = lm.float()[torch.arange(2)[:, None, None], ranges.clone()]
    ranges.fill_(99)
    same_with_gradients(kept_am, torch.stack([am, am], 2), [am], 2e-3)
    same_with_gradients(kept_lm, expected, [lm], 2e-3)


@pytest.mark.parametrize(
    "case", recorded_from_k2_1_24("pruned_transducer"), ids=lambda case: case["rnnt_type"]
)
def test_what_k2_1_24_recorded(case):
    symbols, ranges, boundary = (torch.tensor(case[x]) for x in ("symbols", "ranges", "boundary"))
    logits, rnnt_type = torch.tensor(case["logits"], requires_grad=True), case["rnnt_type"]
    losses = pruned(logits, symbols, ranges, 0, boundary, rnnt_type, 0.0, "none", True)
    close(losses, case["hat_loss"], 3e-4)
    close(grads(losses, [logits])[0], case["hat_gradient"], 3e-4)

    from k2grad.fallback.rnnt_loss import get_hat_logprobs_pruned

    px, py = on_device(get_hat_logprobs_pruned)(logits, symbols, ranges, 0, boundary, rnnt_type)
    same_with_gradients(-plain.recursion(px, py, boundary), losses, [logits])

    frames = boundary[:, 3].int()
    arcs, arc_map = fallback.pruned_ranges_to_lattice(ranges.int(), frames, symbols, logits)
    assert arc_map.dtype == torch.int32 and arc_map.tolist() == case["arc_map"]
    for row, wanted in enumerate(case["pruned_ranges_to_lattice"]):
        lattice = fallback.Fsa(arcs)[row]
        found = torch.cat([lattice.arcs.values()[:, :3], lattice.scores[:, None]], 1)
        close(found, [list(map(float, arc.split())) for arc in wanted["arcs"]])
        assert lattice.shape[0] == wanted["states"]
