"""CTC totals and posteriors, in the Wide ring, which cannot underflow. Large rows are redone."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc import numba_stencil as stencil
from k2grad.ops.ctc.numba_align import RING, Chain
from k2grad.ops.ctc.numba_stencil import Room, Target
from k2grad.ops.ctc.targets import Call, CtcSums, Targets, targets_from
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import segments_from
from k2grad.runtime.frames import Request
from k2grad.runtime.function import Tensors
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import (
    Frames,
    array_of,
    block_length,
    flat_memory,
    frame_start,
    frames_of,
    spread,
    spread_arrays,
    tensors_like,
)
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, int64, is_set
from k2grad.runtime.numba.rings import Compensated, Ring, Wide
from k2grad.runtime.numba.threads import dealt_rows, run_jobs, scratch, stoppably
from k2grad.runtime.scores import EXTREME, LARGE

__all__ = ["Loss", "align", "spread", "sums"]

_RINGS = {dual: Wide(8, dual) for dual in (False, True)}
_LARGE_RINGS = {dual: Compensated(8, dual) for dual in (False, True)}
_BLOCK_WITHOUT_GRADIENT = 16


class _Places(NamedTuple):
    """Where things lie in memory, in packs.

    First come the backward blanks and tokens, and then the forward blanks: a span each. Each frame
    of history holds its tokens, then its emissions.
    """

    blanks: int
    history: int
    frame: int


@borrowing
def _advance(
    ring: Ring,
    frames: Frames,
    segment: int,
    target: Target,
    room: Room,
    direction: Array,
    memory: Array,
    at: _Places,
    begin: int,
    end: int,
) -> float:
    """Returns the most that a path can gain in these frames."""
    gain = 0.0
    for time in range(begin, end):
        old = at.history + (time - begin) * at.frame
        new, start = old + at.frame, frame_start(frames, segment, time)
        if packs.is_dual(ring):
            for slot in range(target.num_slots):
                room.tangents[slot] = direction[segment, time, slot]
        gain += stencil.fill_emissions(
            ring, frames, start, target.num_slots, room, memory, new + target.span
        )
        low, high = stencil.band(ring, target.length, frames.segments[segment, 2], time)
        before, after = (at.blanks, old), (at.blanks, new)
        stencil.step_forward(ring, room, memory, new + target.span, before, after, (low, high))
        if high < target.span:
            packs.store(packs.zero(ring), memory, new + high)
        for first in after:
            stencil.settle_sometimes(ring, memory, time, first + low, first + high)
    return gain


@borrowing
def _retreat(
    ring: Ring,
    num_frames: int,
    target: Target,
    room: Room,
    per_total: Any,
    memory: Array,
    at: _Places,
    begin: int,
    end: int,
    posteriors: Array,
) -> None:
    width, span, shares = packs.width(ring), target.span, room.shares
    by_slot = room.logs  # free until the next block, which fills these slots again
    for time in range(end - 1, begin - 1, -1):
        row = at.history + (time + 1 - begin) * at.frame
        blank_emission, after = packs.look_up_first(ring, memory, row + span), packs.zero(ring)
        low, high = stencil.band(ring, target.length, num_frames, time)
        # Position `high` can be entered at the next frame, and so counts at this one.
        for i in range(high - (high == span), low - 1, -1):
            blank, token = packs.load(ring, memory, i), packs.load(ring, memory, span + i)
            from_blank = packs.plus(blank, token)
            onward = packs.choose(from_blank, blank, room.can_skip, i)
            from_token = packs.plus(token, packs.next_lanes(onward, after))
            through = packs.times(packs.load(ring, memory, row + i), from_token)
            packs.store_share(packs.times(through, per_total), shares, i)
            emission = packs.look_up(ring, memory, row + span, room.slots, i)
            packs.store(packs.times(from_blank, blank_emission), memory, i)
            packs.store(packs.times(from_token, emission), memory, span + i)
            after = onward
        stencil.settle_sometimes(ring, memory, time, int64(0), 2 * span)

        for slot in range(np.uint64(target.num_slots)):
            by_slot[slot] = 0.0
        for u in range(np.uint64(low * width), np.uint64(min(high * width, target.length))):
            by_slot[room.slots[u]] += shares[u]
        # A frame's posteriors sum to 1, so the blanks need no history of their own.
        rest, out = 0.0 if packs.is_dual(ring) else 1.0, posteriors[time]
        for slot in range(np.uint64(1), np.uint64(target.num_slots)):
            out[slot] = by_slot[slot]
            rest -= by_slot[slot]
        has_blank = packs.log_parts(blank_emission, 0)[1] > -np.inf
        if has_blank and (packs.is_dual(ring) or rest > 1e-13):
            out[0] = rest


@inlined
def _total(ring: Ring, length: int, memory: Array, blanks: int, tokens: int) -> Any:
    width = packs.width(ring)
    total = packs.repeat_lane(packs.load(ring, memory, blanks + length // width), length % width)
    if length:
        last = packs.load(ring, memory, tokens + (length - 1) // width)
        total = packs.plus(total, packs.repeat_lane(last, (length - 1) % width))
    return packs.settle(total)


@borrowing_kernel
def _sweep(
    stop: Array,
    ring: Ring,
    frames: Frames,
    targets: Targets,
    segments: Array,
    room: Room,
    block: int,
    direction: Array,
    memory: Array,
    totals: Array,
    posteriors: Array,
    columns: Array,
    limit: float,
) -> int:
    """Moves the segments whose sums can pass `limit` to the front, and returns their number.

    Those get no posteriors.
    """
    width, wants_gradient, num_large = packs.width(ring), len(posteriors) > 0, 0
    for segment in segments:
        num_frames, totals[segment] = frames.segments[segment, 2], -np.inf
        if targets.lengths[segment] > num_frames:
            continue
        target = stencil.lay_out_target(width, targets, segment, room)
        for slot in range(target.num_slots):
            columns[segment, slot] = room.columns[slot]
        length, span, num_slots = target
        at = _Places(2 * span, 3 * span, span + num_slots // width + 1)
        stencil.clear(ring, memory, int64(0), 4 * span)
        packs.store(packs.ones_at(ring, 0, 1), memory, at.blanks)
        packs.store(packs.ones_at(ring, length % width, 1), memory, length // width)

        # The blocks go up, leaving checkpoints, and then down again from those.
        last, per_total, gain = max(num_frames - 1, 0) // block, packs.zero(ring), 0.0
        for turn in range(-last, last + 1):
            if is_set(stop):
                return 0
            index = last - abs(turn)
            begin, end = index * block, min((index + 1) * block, num_frames)
            checkpoint = at.history + (block + 1) * at.frame + 2 * span * index
            if turn > 0:
                stencil.copy(ring, memory, checkpoint, at.blanks, 2 * span)
            elif turn < 0 and wants_gradient:
                stencil.copy(ring, memory, at.blanks, checkpoint, 2 * span)
            gain += _advance(ring, frames, segment, target, room, direction, memory, at, begin, end)
            tokens = at.history + (end - begin) * at.frame
            if turn < 0:
                stencil.copy(ring, memory, tokens, at.history, span)
                continue
            if turn == 0:
                total = _total(ring, length, memory, at.blanks, tokens)
                score, per_total = packs.to_log(total, 0), packs.inverse(total)
                totals[segment] = np.nan if score > EXTREME else score
                for time in range(num_frames * (wants_gradient and score > EXTREME)):
                    for slot in range(num_slots):
                        posteriors[segment, time, slot] = np.nan
                if not (wants_gradient and -np.inf < score <= EXTREME):
                    break
                if abs(score) + gain > limit:
                    segments[num_large] = segment
                    num_large += 1
                    break
            own = posteriors[segment]
            _retreat(ring, num_frames, target, room, per_total, memory, at, begin, end, own)
    return num_large


def _room_for(length: int, num_classes: int, width: int) -> Room:
    size = length + 2 * width
    slot_of, columns = np.zeros(num_classes, np.int64), np.empty(size, np.int64)
    return Room(slot_of, columns, np.empty(size, np.uint32), *map(np.zeros, [size] * 4))


def align(request: Request, targets: Targets) -> Tensors:
    log_probs, segments, *_ = request
    frames, (rows, num_frames, classes) = frames_of(log_probs, segments), log_probs.shape
    labels, scores = np.full((rows, num_frames), -1, np.int64), np.full(rows, -np.inf)

    def run(row: int) -> None:
        length, count = targets.lengths[row], segments[row, 2]
        if length <= count:
            room = _room_for(length, classes, RING.width)
            scores[row] = Chain(frames, targets, row, room, labels[row, :count]).best_score()

    run_jobs(run, range(rows), int(segments[:, 2] @ (targets.lengths + 8)))
    labels[np.isnan(scores)] = -1
    return tensors_like(log_probs, labels, scores)


def _sums(
    frames: Frames, targets: Targets, shape: tuple[int, ...], classes: int, direction: Tensor | None
) -> tuple[Array, Array, Array]:
    """The totals, the posteriors and their columns. Posteriors of this `shape` may have no rows."""
    (wants_gradient, num_frames, slots), rows = shape, len(targets.lengths)
    is_dual, posteriors = direction is not None, np.zeros(shape, frames.values.dtype)
    totals, columns = np.empty(rows), np.zeros((rows, slots), np.int64)
    tangents = posteriors if direction is None else array_of(direction, posteriors.dtype)
    length = min(max(targets.lengths.tolist(), default=0), num_frames)

    def sweep(ring: Ring, job: Array, totals: Array, limit: float) -> int:
        count = length // ring.width + 1
        frame = count + slots // ring.width + 1
        block, checkpoints = _BLOCK_WITHOUT_GRADIENT, 0
        if wants_gradient:
            block = block_length(num_frames, frame * ring.size)
            checkpoints = num_frames // block
        memory = scratch((3 * count + (block + 1) * frame + 2 * count * checkpoints) * ring.size)
        arguments = ring, frames, targets, job, _room_for(length, classes, ring.width)
        return stoppably(
            _sweep, *arguments, block, tangents, memory, totals, posteriors, columns, limit
        )

    def run(job: Array) -> None:
        if num_large := sweep(_RINGS[is_dual], job, totals, LARGE):
            # The first totals stand, since a call with no gradient has only those.
            sweep(_LARGE_RINGS[is_dual], job[:num_large], np.empty(rows), np.inf)

    work = rows * num_frames * (length + 8)
    run_jobs(run, dealt_rows(frames.segments[:, 2], targets.lengths, work), work)
    return totals, posteriors, columns


def sums(request: Request, targets: Targets) -> CtcSums:
    log_probs, segments, num_frames, slots, wants_gradient, direction = request
    shape = len(segments) * wants_gradient, num_frames, slots
    found = _sums(frames_of(log_probs, segments), targets, shape, log_probs.shape[2], direction)
    return CtcSums(*tensors_like(log_probs, *found, segments))


class Loss(Call):
    """NumPy reduces the totals, since each of its calls costs a third of torch's."""

    def can_take(self, log_probs: Tensor) -> bool:
        return log_probs.is_cpu

    def forward(self, log_probs: Tensor, wants_gradient: bool) -> Tensors:
        tokens, durations, sizes, steps, longest, blank, kind, zero_infinity = self
        (_, rows, classes), (frame, row, column) = log_probs.shape, log_probs.stride()
        frames = Frames(flat_memory(log_probs), row, frame, column, segments_from(durations))
        targets, slots = targets_from(tokens, sizes, blank), min(classes, longest + 1)
        totals, posteriors, columns = _sums(
            frames, targets, (rows * wants_gradient, steps, slots), classes, None
        )
        self.kept = totals, columns, frames.segments, targets.lengths
        is_mean = kind == "mean"
        self.divisors = np.array(
            [-rows * float(n or 1) if is_mean else -1.0 for n in sizes.tolist()]
        )
        losses = (
            np.where(totals == -np.inf, 0.0, totals) if zero_infinity else totals
        ) / self.divisors
        loss = torch.from_numpy(losses if kind == "none" else np.array(sum(losses.tolist())))
        return loss if posteriors.itemsize == 8 else loss.float(), torch.from_numpy(posteriors)

    def backward(self, to_loss: Tensor, log_probs: Tensor, *saved: Tensor) -> Tensor:
        (frames, rows, classes), (frame, row, _) = log_probs.shape, log_probs.stride()
        given = saved[0].numpy(), to_loss.numpy(force=True) / self.divisors, *self.kept[1:3]
        grad = spread_arrays((rows, frames, classes), row < frame, *given)
        return torch.from_numpy(grad.transpose(1, 0, 2))

    def sums(self, *saved: Tensor) -> tuple[CtcSums, Tensor]:
        totals, columns, segments, lengths = map(torch.from_numpy, self.kept)
        return CtcSums(totals, saved[0], columns, segments), lengths
