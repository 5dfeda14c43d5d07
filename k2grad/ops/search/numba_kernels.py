"""Builds the lattice of one graph and one segment, pruned as k2 prunes it.

A *token* is a state of the graph at a frame. The search keeps only tokens; arcs are found
again from the graph whenever they are needed.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import helper, inlined, is_set, kernel

# The beam search prunes backward in windows: each is this long, and starts this much later.
_WINDOW, _WINDOW_SHIFT = 30, 20


class Task(NamedTuple):
    arcs: Array  # (arcs, 4) int32, of all graphs
    scores: Array  # float32; that of an arc is at its number times `stride`
    stride: int
    arc_splits: Array  # of this graph's states
    frames: Array  # (frames + 1, classes + 1) float32
    allow_partial: bool


class Beam(NamedTuple):
    """An infinite `width` visits every state."""

    width: float
    min_active: int
    max_active: int


class Tokens(NamedTuple):
    states: Array
    forward: Array
    splits: Array  # frame -> tokens; empty if the search gave up
    is_partial: bool  # no final arc was reached, so every arc of the last frame acts as one


# Unsigned indexes spare the inner loops Python's rule for negative ones.
@inlined
def _leaving(task: Task, state: int) -> Any:
    return range(np.uint64(task.arc_splits[state]), np.uint64(task.arc_splits[state + 1]))


@inlined
def _frame(splits: Array, time: int) -> Any:
    return range(np.uint64(splits[time]), np.uint64(splits[time + 1]))


@inlined
def _score(task: Task, arc: int) -> Any:
    return task.scores[np.uint64(arc) * np.uint64(task.stride)]


@inlined
def _step(task: Task, time: int, arc: int, ends_anyway: bool) -> tuple[Any, int, Any]:
    """An arc's destination, label and score at a frame."""
    if ends_anyway:
        return np.uint32(len(task.arc_splits) - 2), -1, _score(task, arc)
    label = task.arcs[arc, 2]
    emission = task.frames[np.uint64(time), np.uint32(label + 1)]
    return np.uint32(task.arcs[arc, 1]), label, emission + _score(task, arc)


@helper
def _adapt(width: float, beam: Beam, active: int, frames_left: int) -> float:
    is_ending = frames_left <= 5
    if frames_left == 1:
        return 1e10
    if active > beam.max_active:
        return width if is_ending else 0.8 * min(width, beam.width)
    if 0 < active < max(beam.min_active, beam.max_active / 2 * is_ending):
        return 1.25 * max(width, beam.width)
    return 0.8 * width + 0.2 * beam.width


@inlined
def _has_sound_splits(task: Task, states: Array) -> bool:
    is_sound = True
    for state in states:
        is_sound &= 0 <= task.arc_splits[state] <= task.arc_splits[state + 1] <= len(task.arcs)
    return is_sound


@inlined
def _is_sound(task: Task, arc: int) -> Any:
    dest, label, final = task.arcs[arc, 1], task.arcs[arc, 2], len(task.arc_splits) - 2
    is_in_range = (np.uint32(dest) <= final) & (np.uint32(label + 1) < task.frames.shape[1])
    return is_in_range & ((label == -1) == (dest == final)) & (_score(task, arc) < np.inf)


@kernel
def search(stop: Array, task: Task, beam: Beam, arrivals: Array) -> Tokens:
    """The forward pass. `arrivals` has -inf for each state, in the dtype to add scores in.

    With a finite beam the graph need not have been checked since its last edit: the search gives
    up where it meets an invalid arc.
    """
    num_states, num_frames = len(task.arc_splits) - 1, len(task.frames)
    states, splits = np.zeros(1, np.uint32), np.zeros(num_frames + 2, np.int64)
    forward = np.zeros(1, arrivals.dtype)
    splits[1], width, is_partial = 1, beam.width, False
    for time in range(num_frames):
        begin, end = splits[time], splits[time + 1]
        cutoff = forward.dtype.type(-np.inf)
        if is_set(stop) or not _has_sound_splits(task, states[begin:end]):
            return Tokens(states, forward, splits[:0], False)
        if beam.width < np.inf:
            if task.allow_partial and time == num_frames - 1:
                is_partial = True
                for state in states[begin:end]:
                    for arc in _leaving(task, state):
                        is_partial &= task.arcs[arc, 2] != -1
            for token in _frame(splits, time):
                for arc in _leaving(task, states[token]):
                    if not _is_sound(task, arc):
                        return Tokens(states, forward, splits[:0], False)
                    cutoff = max(cutoff, forward[token] + _step(task, time, arc, is_partial)[2])
            width = forward.dtype.type(_adapt(width, beam, end - begin, num_frames - time))
            cutoff = forward.dtype.type(cutoff - width)
        states, forward = with_room(states, end + num_states), with_room(forward, end + num_states)
        count = end
        if beam.width == np.inf:  # no branch, and the tokens come in the graph's order
            for token in _frame(splits, time):
                for arc in _leaving(task, states[token]):
                    dest, _, score = _step(task, time, arc, False)
                    arrival, known = forward[token] + score, arrivals[dest]
                    arrivals[dest] = arrival if arrival > known else known
            for state in range(num_states):
                states[np.uint64(count)] = state
                count += arrivals[state] > -np.inf
        else:
            for token in _frame(splits, time):
                for arc in _leaving(task, states[token]):
                    dest, _, score = _step(task, time, arc, is_partial)
                    arrival = forward[token] + score
                    if arrival > cutoff:
                        if arrivals[dest] == -np.inf:
                            states[count] = dest
                            count += 1
                        arrivals[dest] = max(arrivals[dest], arrival)
        splits[time + 2] = count
        for token in _frame(splits, time + 1):
            forward[token], arrivals[states[token]] = arrivals[states[token]], -np.inf
    return Tokens(states, forward, splits, is_partial)


@inlined
def _show(tokens: Tokens, time: int, backward: Array, by_state: Array, is_shown: bool) -> None:
    for token in _frame(tokens.splits, time):
        by_state[tokens.states[token]] = backward[token] if is_shown else -np.inf


@helper
def _score_backward(
    stop: Array,
    task: Task,
    tokens: Tokens,
    begin: int,
    end: int,
    floor: Any,
    backward: Array,
    later: Array,
) -> None:
    """Score frames `begin` to `end`. A token whose best path is under `floor` gets -inf."""
    for time in range(end - 1, begin - 1, -1):
        if is_set(stop):
            return
        _show(tokens, time + 1, backward, later, True)
        ends_anyway = tokens.is_partial and time == len(task.frames) - 1
        for token in _frame(tokens.splits, time):
            state, best = tokens.states[token], later.dtype.type(-np.inf)
            for arc in _leaving(task, state):
                dest, _, score = _step(task, time, arc, ends_anyway)
                onward = score + later[dest]
                best = onward if onward > best else best
            backward[token] = best if best + tokens.forward[token] >= floor else -np.inf
        _show(tokens, time + 1, backward, later, False)


@kernel
def extract(
    stop: Array, task: Task, tokens: Tokens, output_beam: float, horizon: int, later: Array
) -> tuple[Array, int, int]:
    """Rows of (source, destination, label, arc, frame), the states, and the arcs that leave them.

    With a `horizon` of 0, prune against the best complete path. Otherwise it is the frames of
    the batch's longest segment, on which k2's windows depend. `later` is the search's `arrivals`.
    """
    num_frames, splits, number = len(task.frames), tokens.splits, tokens.forward.dtype.type
    out = np.empty((1024, 5), np.int32)
    backward = np.zeros(splits[-1], tokens.forward.dtype)
    floor = number(-output_beam)
    if not horizon:
        if splits[-1] == splits[-2]:
            return out[:0], 0, 0
        floor = np.nextafter(number(tokens.forward[splits[-2]] - output_beam), number(np.inf))
    numbers, number_of = np.full(splits[-1], -1, np.int32), np.empty(len(later), np.int32)
    numbers[0], num_states, num_arcs, considered = 0, 1, 0, 0
    begin, end = 0, _WINDOW_SHIFT
    while begin < num_frames:
        settled = end - _WINDOW + _WINDOW_SHIFT if end < horizon else num_frames
        last = min(end, num_frames) if horizon else num_frames
        for token in range(splits[last], splits[last + 1]):
            backward[token] = -tokens.forward[token] if horizon else 0.0
        _score_backward(stop, task, tokens, begin, last, floor, backward, later)
        if not horizon and backward[0] == -np.inf:
            return out[:0], 0, 0
        for time in range(begin, min(settled, num_frames)):
            if is_set(stop):
                return out[:0], 0, 0
            for token in _frame(splits, time + 1):
                if backward[token] > -np.inf:
                    numbers[token] = number_of[tokens.states[token]] = num_states
                    num_states += 1
            _show(tokens, time + 1, backward, later, True)
            ends_anyway = tokens.is_partial and time == num_frames - 1
            for token in _frame(splits, time):
                if numbers[token] < 0:
                    continue
                first, after = (
                    task.arc_splits[tokens.states[token]],
                    task.arc_splits[tokens.states[token] + 1],
                )
                considered += after - first
                if num_arcs + after - first > len(out):
                    out = with_room(out, num_arcs + after - first)
                for arc in range(first, after):
                    dest, label, score = _step(task, time, arc, ends_anyway)
                    if score + later[dest] + tokens.forward[token] >= floor:
                        out[num_arcs, 0], out[num_arcs, 1] = numbers[token], number_of[dest]
                        out[num_arcs, 2], out[num_arcs, 3], out[num_arcs, 4] = label, arc, time
                        num_arcs += 1
            _show(tokens, time + 1, backward, later, False)
        begin, end = settled, end + _WINDOW_SHIFT
    has_final = splits[-1] > splits[-2]
    return out[:num_arcs], num_states + (not has_final), considered
