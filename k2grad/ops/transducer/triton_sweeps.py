"""The recursion, as one linear recurrence over each row's *slots*.

Counted from the row's first cell, cell (t, s) has slot t * pitch + s * (skew * pitch + 1), where
skew is 1 in a regular lattice. No two cells of a band share a slot, and an arc of kind k always
leads offset[k] >= pitch slots on. So `pitch` slots in a row do not depend on each other:

    beta[i] = logsumexp over k of (score[k, i] + beta[i + offset[k]])
    share[k, i] = exp(score[k, i] + beta[i + offset[k]] - beta[i])
    occupancy[k, i] = share[k, i] * sum over j of occupancy[j, i - offset[j]]

Each kind has a *plane* of slots. The first KINDS are the blank, or else the blank and the emit of
each duration above 0 in turn. The last is the emit of one step. It is apart since Triton's tiles
are powers of 2, and the usual durations have eight other kinds.

A score is kept as a *whole* number plus a small *fraction*. Sums of wholes are exact in float64,
and everything else is done on differences, in float32 unless the input is float64. So a total may
be huge, and a card that is slow at float64 does little of it.
"""

import triton.language as tl

from k2grad.runtime.triton.launch import Kernel, helper
from k2grad.runtime.triton.softmax import exp, log1p


@helper
def read_row(boundary: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first position and frame, then the last position and the end frame."""
    at = boundary + 4 * row.to(tl.int64)
    return (
        tl.load(at).to(tl.int32),
        tl.load(at + 1).to(tl.int32),
        tl.load(at + 2).to(tl.int32),
        tl.load(at + 3).to(tl.int32),
    )


@helper
def slot_of(t: tl.tensor, s: tl.tensor, pitch: tl.tensor, skew: tl.tensor) -> tl.tensor:
    return (t + skew.to(tl.int32) * s) * pitch.to(tl.int32) + s


@helper
def duration_of(DURATIONS: tl.constexpr, INDEX: tl.constexpr, frames: tl.tensor) -> tl.tensor:
    """Those above 0 are the 32-bit digits of DURATIONS, since older Tritons take no tuples.

    No arc is longer than the frames, so one more stands for all such durations.
    """
    return tl.minimum(frames.to(tl.int32) + 1, (DURATIONS >> (32 * INDEX)) & 0xFFFFFFFF)


@helper
def _arcs(
    plane: tl.tensor, last_plane: tl.tensor, slot: tl.tensor, is_lane: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_slot = is_lane & (slot >= 0) & (slot < size)
    return (
        tl.load(plane + slot, is_slot, float("-inf")),
        tl.load(last_plane + slot, is_slot, float("-inf")),
    )


@helper
def _through(
    whole: tl.tensor,
    fraction: tl.tensor,
    beta_whole: tl.tensor,
    beta_fraction: tl.tensor,
    IS_COMPENSATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """An arc's score plus the beta at its end."""
    onward = tl.load(beta_whole, whole > float("-inf"), 0.0)
    small = tl.load(beta_fraction, whole > float("-inf"), 0.0) + fraction
    large = onward + whole.to(tl.float64)
    if IS_COMPENSATED:
        part = large - onward
        small += ((onward - (large - part)) + (whole.to(tl.float64) - part)).to(small.dtype)
    return large, small


@helper
def _above(large: tl.tensor, small: tl.tensor, whole: tl.tensor) -> tl.tensor:
    gap = (large - whole).to(small.dtype)
    return tl.where(gap > float("-inf"), gap + small, float("-inf"))


@Kernel
def transducer_sweep(
    totals: tl.tensor,
    wholes: tl.tensor,
    fractions: tl.tensor,
    beta_wholes: tl.tensor,
    beta_fractions: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    skew: tl.int64,
    pitch: tl.int64,
    slots: tl.int64,
    span: tl.int64,
    hands_down: tl.int64,
    DURATIONS: tl.constexpr,
    KINDS: tl.constexpr,
    LANES: tl.constexpr,
    IS_COMPENSATED: tl.constexpr,
) -> None:
    """Grid (rows). `wholes` become the shares, and with `hands_down` then the occupancies.

    Each row keeps its last `span` betas, in a ring. If it IS_COMPENSATED, what a sum of wholes
    loses past 2 ** 53 goes to the fraction. Names that end in 1 are of the last plane.
    """
    kind: tl.constexpr = fractions.dtype.element_ty
    row, kinds = tl.program_id(0).to(tl.int64), tl.arange(0, KINDS)[:, None]
    first, begin, last, end = read_row(boundary, row)
    size, steps = slot_of(end - begin, last - first, pitch, skew), 1 + 0 * kinds
    for index in tl.static_range(KINDS // 2):
        taken = tl.maximum(duration_of(DURATIONS, index, frames), 1) + kinds % 2
        steps = tl.where(kinds // 2 == index, taken, steps)
    offset, offset1 = steps * pitch.to(tl.int32) + kinds % 2, pitch.to(tl.int32) + 1
    plane, plane1 = (row * (KINDS + 1) + kinds) * slots, (row * (KINDS + 1) + KINDS) * slots
    wholes1, fractions1 = wholes + plane1, fractions + plane1
    wholes, fractions, ring = wholes + plane, fractions + plane, span.to(tl.int32) - 1
    beta_wholes, beta_fractions = beta_wholes + row * span, beta_fractions + row * span
    step, lanes = tl.minimum(pitch.to(tl.int32), LANES), tl.arange(0, LANES)[None, :]
    is_lane = lanes < step
    tl.store(beta_wholes + (size & ring), 0.0)
    tl.store(beta_fractions + (size & ring), 0.0)
    tl.debug_barrier()  # the last cell's beta is for all to read

    # Loads run some steps ahead. The loops are unrolled as often, so that no copy waits for one.
    low = size - step
    w, w1 = _arcs(wholes, wholes1, low + lanes, is_lane, size)
    f, f1 = _arcs(fractions, fractions1, low + lanes, is_lane, size)
    next_w, next_w1 = _arcs(wholes, wholes1, low - step + lanes, is_lane, size)
    next_f, next_f1 = _arcs(fractions, fractions1, low - step + lanes, is_lane, size)
    while low + step > 0:
        for _ in tl.static_range(2):
            slot = low + lanes
            at, at1 = (slot + offset) & ring, (slot + offset1) & ring
            large, small = _through(w, f, beta_wholes + at, beta_fractions + at, IS_COMPENSATED)
            large1, small1 = _through(
                w1, f1, beta_wholes + at1, beta_fractions + at1, IS_COMPENSATED
            )
            w, w1, f, f1 = next_w, next_w1, next_f, next_f1
            next_w, next_w1 = _arcs(wholes, wholes1, slot - 2 * step, is_lane, size)
            next_f, next_f1 = _arcs(fractions, fractions1, slot - 2 * step, is_lane, size)

            whole = tl.maximum(tl.max(large, 0)[None, :], large1)
            x, x1 = _above(large, small, whole), _above(large1, small1, whole)
            top = tl.maximum(tl.max(x, 0)[None, :], x1)
            term, term1 = exp(x - top), exp(x1 - top)
            # The terms but one of the largest, so that float32 does not round small ones away.
            rest = tl.sum(tl.where(x == top, 0.0, term), 0)[None, :] + tl.where(
                x1 == top, 0.0, term1
            )
            rest += tl.sum((x == top).to(kind), 0)[None, :] - (x1 != top).to(kind)
            fraction = top + log1p(rest)
            carry = tl.where(tl.abs(fraction) < float("inf"), tl.floor(fraction + 0.5), 0.0)
            carried = whole + carry.to(tl.float64)
            if IS_COMPENSATED:
                carry = (carried - whole).to(kind)
            is_slot = is_lane & (slot >= 0)
            tl.store(beta_wholes + (slot & ring), carried, is_slot)
            tl.store(beta_fractions + (slot & ring), fraction - carry, is_slot)
            tl.debug_barrier()  # the next step reads what other threads wrote
            # The largest share is 1 less the others, so that no bias adds up over the frames.
            per_sum = 1.0 - rest / (1.0 + rest)
            tl.store(wholes + slot, tl.where(x == float("-inf"), 0.0, term * per_sum), is_slot)
            tl.store(wholes1 + slot, tl.where(x1 == float("-inf"), 0.0, term1 * per_sum), is_slot)
            low -= step
    total = tl.load(beta_wholes)
    total += tl.where(total == float("-inf"), 0.0, tl.load(beta_fractions).to(tl.float64))
    tl.store(totals + row, total)

    tl.debug_barrier()  # the shares are now read by other threads than wrote them
    size, low = size * hands_down.to(tl.int32), 0
    a, a1 = _arcs(wholes, wholes1, lanes, is_lane, size)
    b, b1 = _arcs(wholes, wholes1, lanes + step, is_lane, size)
    c, c1 = _arcs(wholes, wholes1, lanes + 2 * step, is_lane, size)
    while low < size:
        for _ in tl.static_range(3):
            slot, share, share1, a, a1, b, b1 = low + lanes, a, a1, b, b1, c, c1
            c, c1 = _arcs(wholes, wholes1, slot + 3 * step, is_lane, size)
            is_slot = is_lane & (slot < size)
            entering = tl.load(wholes + (slot - offset), is_slot & (slot >= offset), 0.0)
            mass = tl.load(wholes1 + (slot - offset1), is_slot & (slot >= offset1), 0.0)
            mass += tl.sum(entering, 0)[None, :] + tl.where(slot == 0, 1.0, 0.0)
            tl.store(wholes + slot, tl.where(mass == 0.0, 0.0, share * mass), is_slot)
            tl.store(wholes1 + slot, tl.where(mass == 0.0, 0.0, share1 * mass), is_slot)
            tl.debug_barrier()  # the next step reads what other threads wrote
            low += step
