"""CTC totals and posteriors, in the Wide ring: it cannot underflow, so nothing is redone."""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.ctc import numba_stencil as stencil
from k2grad.ops.ctc.numba_align import align
from k2grad.ops.ctc.numba_stencil import Target
from k2grad.ops.ctc.targets import CtcSums, Targets
from k2grad.runtime.arrays import Array
from k2grad.runtime.frames import Request
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import (
    Frames,
    array_of,
    block_length,
    frames_of,
    spread,
    tensors_like,
)
from k2grad.runtime.numba.jit import helper, inlined, is_set, kernel
from k2grad.runtime.numba.rings import Wide
from k2grad.runtime.numba.threads import dealt_rows, run_jobs, scratch, stoppably
from k2grad.runtime.scores import EXTREME

__all__ = ["align", "spread", "sums"]

_RINGS = {dual: Wide(8, dual) for dual in (False, True)}
_BLOCK_WITHOUT_GRADIENT = 16


class _Places(NamedTuple):
    """Where things lie in memory, in packs.

    `span` packs cover the target. The first three spans hold the forward blanks and the
    backward blanks and tokens. Each frame of history holds its tokens, then its emissions.
    """

    span: int
    history: int
    frame: int
    checkpoints: int


@helper
def _advance(
    ring: Any,
    frames: Frames,
    segment: int,
    target: Target,
    direction: Array,
    memory: Array,
    at: _Places,
    begin: int,
    end: int,
) -> None:
    for time in range(begin, end):
        old = at.history + (time - begin) * at.frame
        new = old + at.frame
        if packs.is_dual(ring):
            for slot in range(len(target.columns)):
                target.slopes[slot] = direction[segment, time, slot]
        stencil.fill_emissions(ring, frames, segment, time, target, memory, new + at.span)
        low, high = stencil.band(ring, target.length, frames.segments[segment, 2], time)
        stencil.step_forward(ring, target, memory, new + at.span, (0, old), (0, new), (low, high))
        stencil.clear(ring, memory, new + high, new + min(high + 1, at.span))
        stencil.settle_sometimes(ring, memory, time, low, high)
        stencil.settle_sometimes(ring, memory, time, new + low, new + high)


@inlined
def _write_posteriors(
    ring: Any, target: Target, shares: Array, begin: int, end: int, has_blank: bool, out: Array
) -> None:
    by_slot = target.logs  # free until the next block, which fills these slots again
    for slot in range(len(target.columns)):
        by_slot[slot] = 0.0
    for u in range(np.uint64(begin), np.uint64(min(end, target.length))):
        by_slot[np.uint64(target.slots[u])] += shares[u]
    # A frame's posteriors sum to 1, so the blanks need no history of their own.
    rest = 0.0 if packs.is_dual(ring) else 1.0
    for slot in range(1, len(target.columns)):
        out[slot] = by_slot[slot]
        rest -= by_slot[slot]
    if has_blank and (packs.is_dual(ring) or rest > 1e-13):
        out[0] = rest


@helper
def _retreat(
    ring: Any,
    num_frames: int,
    target: Target,
    per_total: Any,
    memory: Array,
    at: _Places,
    begin: int,
    end: int,
    posteriors: Array,
) -> None:
    width, blanks, tokens = packs.width(ring), at.span, 2 * at.span
    shares = np.zeros(at.span * width)
    for time in range(end - 1, begin - 1, -1):
        row = at.history + (time + 1 - begin) * at.frame
        table = row + at.span
        blank_emission = packs.repeat_lane(packs.load(ring, memory, table), 0)
        low, high = stencil.band(ring, target.length, num_frames, time)
        after = packs.zero(ring)
        # Position `high` can be entered at the next frame, and so counts at this one.
        for i in range(min(high, at.span - 1), low - 1, -1):
            blank, token = (
                packs.load(ring, memory, blanks + i),
                packs.load(ring, memory, tokens + i),
            )
            from_blank = packs.plus(blank, token)
            onward = packs.choose(from_blank, blank, target.can_skip, i)
            from_token = packs.plus(token, packs.next_lanes(onward, after))
            through = packs.times(packs.load(ring, memory, row + i), from_token)
            packs.store_share(packs.times(through, per_total), shares, i)
            emission = packs.gather(ring, memory, table, target.places, i)
            packs.store(packs.times(from_blank, blank_emission), memory, blanks + i)
            packs.store(packs.times(from_token, emission), memory, tokens + i)
            after = onward
        stencil.settle_sometimes(ring, memory, time, blanks, tokens + at.span)
        has_blank = packs.log_parts(blank_emission, 0)[1] > -np.inf
        _write_posteriors(
            ring, target, shares, low * width, high * width, has_blank, posteriors[time]
        )


@inlined
def _total(ring: Any, length: int, memory: Array, tokens: int) -> Any:
    width = packs.width(ring)
    total = packs.repeat_lane(packs.load(ring, memory, length // width), length % width)
    if length:
        last = packs.load(ring, memory, tokens + (length - 1) // width)
        total = packs.plus(total, packs.repeat_lane(last, (length - 1) % width))
    return packs.settle(total)


@kernel
def _sweep(
    stop: Array,
    ring: Any,
    frames: Frames,
    targets: Targets,
    segments: Array,
    num_classes: int,
    block: int,
    direction: Array,
    memory: Array,
    totals: Array,
    all_posteriors: Array,
    columns: Array,
) -> None:
    width, wants_gradient = packs.width(ring), len(all_posteriors) > 0
    slot_of = np.zeros(num_classes, np.int64)
    for segment in segments:
        num_frames = frames.segments[segment, 2]
        if targets.lengths[segment] > num_frames:
            totals[segment] = -np.inf
            continue
        target = stencil.lay_out_target(ring, targets, segment, slot_of)
        for slot in range(len(target.columns)):
            columns[segment, slot] = target.columns[slot]
        count = len(target.slots) // width
        frame = count + len(target.logs) // width
        at = _Places(count, 3 * count, frame, 3 * count + (block + 1) * frame)
        stencil.clear(ring, memory, 0, 4 * count)
        stencil.set_one(ring, memory, 0, 0)
        stencil.set_one(ring, memory, count, target.length)

        last = max(num_frames - 1, 0) // block
        for index in range(last + 1):
            if is_set(stop):
                return
            if index:
                stencil.copy(ring, memory, at.history + block * frame, at.history, count)
            if wants_gradient and index < last:
                saved = at.checkpoints + 2 * count * index
                stencil.copy(ring, memory, 0, saved, count)
                stencil.copy(ring, memory, at.history, saved + count, count)
            end = min((index + 1) * block, num_frames)
            _advance(ring, frames, segment, target, direction, memory, at, index * block, end)
        total = _total(
            ring, target.length, memory, at.history + (num_frames - last * block) * frame
        )
        score = packs.to_log(total, 0)
        totals[segment] = np.nan if score > EXTREME else score
        if not wants_gradient or score == -np.inf:
            continue
        posteriors = all_posteriors[segment]
        if score > EXTREME:
            for time in range(num_frames):
                for slot in range(len(target.columns)):
                    posteriors[time, slot] = np.nan
            continue

        for index in range(last, -1, -1):
            if is_set(stop):
                return
            begin, end = index * block, min((index + 1) * block, num_frames)
            if index < last:
                saved = at.checkpoints + 2 * count * index
                stencil.copy(ring, memory, saved, 0, count)
                stencil.copy(ring, memory, saved + count, at.history, count)
                _advance(ring, frames, segment, target, direction, memory, at, begin, end)
            per_total = packs.inverse(total)
            _retreat(ring, num_frames, target, per_total, memory, at, begin, end, posteriors)


def sums(request: Request, targets: Targets) -> CtcSums:
    log_probs, segments, num_frames, slots, wants_gradient, direction = request
    ring, frames, rows = (
        _RINGS[direction is not None],
        frames_of(log_probs, segments),
        len(segments),
    )
    posteriors = np.zeros((rows * wants_gradient, num_frames, slots), frames.values.dtype)
    out = np.empty(rows), posteriors, np.zeros((rows, slots), np.int64)
    slopes = posteriors if direction is None else array_of(direction, posteriors.dtype)

    length = min(max(targets.lengths.tolist(), default=0), num_frames)
    count = length // ring.width + 1
    frame = count + slots // ring.width + 1
    block, checkpoints = _BLOCK_WITHOUT_GRADIENT, 0
    if wants_gradient:
        block = block_length(num_frames, frame * ring.size)
        checkpoints = num_frames // block
    size = (3 * count + (block + 1) * frame + 2 * count * checkpoints) * ring.size

    def run(job: Array) -> None:
        arguments = ring, frames, targets, job, log_probs.shape[2], block, slopes
        stoppably(_sweep, *arguments, scratch(size), *out)

    work = rows * num_frames * (length + 8)
    run_jobs(run, dealt_rows(segments[:, 2], targets.lengths, work), work)
    return CtcSums(*tensors_like(log_probs, *out, segments))
