"""Builds the lattice of one graph and one segment, pruned as k2 prunes it.

A *token* is a state of the graph at a frame. The search keeps only tokens; arcs are found
again from the graph whenever they are needed. The frames are rows of a DenseFsaVec, so the last is
that of the final label.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.search.numba_task import Task, leaving, score_of
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import borrowing, helper, inlined, is_set, kernel


class Beam(NamedTuple):
    """An infinite `width` visits every state."""

    width: float
    min_active: int
    max_active: int
    is_open: bool = False  # more frames may follow, so the beam does not widen toward the end


class Tokens(NamedTuple):
    states: Array
    forward: Array
    splits: Array  # frame -> tokens; empty if the search was stopped
    width: float  # of the beam, before the final label
    is_partial: bool  # no final arc was reached, so every arc of the last frame acts as one


class Pruning(NamedTuple):
    """Window i is pruned backward from frame `lasts[i]`, and settles those before `ends[i]`."""

    ends: Array
    lasts: Array
    beams: Array
    is_exact: bool  # paths are compared with the best complete one, and not token by token


@inlined
def _frame(splits: Array, time: int) -> Any:
    return range(np.uint64(splits[time]), np.uint64(splits[time + 1]))


@inlined
def _step(task: Task, time: int, arc: int, ends_anyway: bool) -> tuple[Any, int, Any]:
    """An arc's destination, label and score at a frame."""
    if ends_anyway:
        return np.uint32(len(task.arc_splits) - 2), -1, score_of(task, arc)
    label = task.arcs[arc, 2]
    emission = task.frames[np.uint64(time), np.uint32(label + 1)]
    return np.uint32(task.arcs[arc, 1]), label, emission + score_of(task, arc)


@helper
def _adapt(width: float, beam: Beam, active: int, frames_left: int) -> float:
    is_ending = frames_left <= 5 and not beam.is_open
    if frames_left == 1:
        return 1e10
    if active > beam.max_active:
        return width if is_ending else 0.8 * min(width, beam.width)
    if 0 < active < max(beam.min_active, beam.max_active / 2 * is_ending):
        return 1.25 * max(width, beam.width)
    return 0.8 * width + 0.2 * beam.width


@kernel
def search(stop: Array, task: Task, beam: Beam, past: Tokens, arrivals: Array) -> Tokens:
    """The forward pass, from the tokens that the first frames have already.

    `arrivals` has -inf for each state, in the dtype to add scores in.
    """
    num_states, num_frames = len(task.arc_splits) - 1, len(task.frames)
    states, forward = past.states.copy(), past.forward.copy()
    splits = np.zeros(num_frames + 2, np.int64)
    for time in range(len(past.splits)):
        splits[time] = past.splits[time]
    width, last_width, is_partial = past.width, past.width, False
    for time in range(len(past.splits) - 2, num_frames):
        begin, end = splits[time], splits[time + 1]
        cutoff, last_width = forward.dtype.type(-np.inf), width
        if is_set(stop):
            return Tokens(states, forward, splits[:0], width, False)
        if beam.width < np.inf:
            if task.allow_partial and time == num_frames - 1:
                is_partial = True
                for state in states[begin:end]:
                    for arc in leaving(task, state):
                        is_partial &= task.arcs[arc, 2] != -1
            for token in _frame(splits, time):
                for arc in leaving(task, states[token]):
                    cutoff = max(cutoff, forward[token] + _step(task, time, arc, is_partial)[2])
            width = forward.dtype.type(_adapt(width, beam, end - begin, num_frames - time))
            cutoff = forward.dtype.type(cutoff - width)
        states, forward = with_room(states, end + num_states), with_room(forward, end + num_states)
        count = end
        if beam.width == np.inf:  # no branch, and the tokens come in the graph's order
            for token in _frame(splits, time):
                for arc in leaving(task, states[token]):
                    dest, _, score = _step(task, time, arc, False)
                    arrival, known = forward[token] + score, arrivals[dest]
                    arrivals[dest] = arrival if arrival > known else known
            for state in range(num_states):
                states[np.uint64(count)] = state
                count += arrivals[state] > -np.inf
        else:
            for token in _frame(splits, time):
                for arc in leaving(task, states[token]):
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
    return Tokens(states, forward, splits, last_width, is_partial)


@inlined
def _show(tokens: Tokens, time: int, backward: Array, by_state: Array, is_shown: bool) -> None:
    for token in _frame(tokens.splits, time):
        by_state[tokens.states[token]] = backward[token] if is_shown else -np.inf


@borrowing
def _score_backward(
    stop: Array,
    task: Task,
    tokens: Tokens,
    begin: int,
    end: int,
    floor: float,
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
            for arc in leaving(task, state):
                dest, _, score = _step(task, time, arc, ends_anyway)
                onward = score + later[dest]
                best = onward if onward > best else best
            backward[token] = best if best + tokens.forward[token] >= floor else -np.inf
        _show(tokens, time + 1, backward, later, False)


@inlined
def _count_leaving(task: Task, tokens: Tokens, time: int, numbers: Array) -> int:
    count = 0
    for token in _frame(tokens.splits, time):
        state = tokens.states[token]
        count += (task.arc_splits[state + 1] - task.arc_splits[state]) * (numbers[token] >= 0)
    return count


@borrowing
def _write_arcs(
    task: Task,
    tokens: Tokens,
    time: int,
    floor: float,
    later: Array,
    numbers: Array,
    number_of: Array,
    out: Array,
    num_arcs: int,
) -> int:
    """Append those of a frame's arcs that fit to `num_arcs` rows. Returns the rows needed."""
    ends_anyway = tokens.is_partial and time == len(task.frames) - 1
    for token in _frame(tokens.splits, time):
        source, forward = numbers[token], tokens.forward[token]
        if source < 0:
            continue
        for arc in leaving(task, tokens.states[token]):
            dest, label, score = _step(task, time, arc, ends_anyway)
            if score + later[dest] + forward >= floor:
                if num_arcs < len(out):
                    row = np.uint64(num_arcs)
                    out[row, 0], out[row, 1] = source, number_of[dest]
                    out[row, 2], out[row, 3], out[row, 4] = label, arc, time
                num_arcs += 1
    return num_arcs


@kernel
def extract(
    stop: Array,
    task: Task,
    tokens: Tokens,
    pruning: Pruning,
    numbers: Array,
    num_states: int,
    later: Array,
) -> tuple[Array, int, int]:
    """Rows of (source, destination, label, arc, frame), the states, and the arcs that leave them.

    `numbers` has the lattice's state for each token of the first frame, and -1 for those that are
    pruned or later. It is filled in from `num_states` on. `later` is the search's `arrivals`.
    """
    splits, number = tokens.splits, tokens.forward.dtype.type
    out = np.empty((1024, 5), np.int32)
    backward = np.zeros(splits[-1], tokens.forward.dtype)
    has_final = splits[-1] > splits[-2]
    if pruning.is_exact and not has_final:
        return out[:0], 0, 0
    number_of = np.empty(len(later), np.int32)
    begin, num_arcs, considered = 0, 0, 0
    for window in range(len(pruning.ends)):
        end, last, beam = pruning.ends[window], pruning.lasts[window], pruning.beams[window]
        floor = number(-beam)
        if pruning.is_exact:
            floor = np.nextafter(number(tokens.forward[splits[-2]] - beam), number(np.inf))
        for token in range(splits[last], splits[last + 1]):
            backward[token] = 0.0 if pruning.is_exact else -tokens.forward[token]
        _score_backward(stop, task, tokens, begin, last, floor, backward, later)
        if pruning.is_exact and backward[0] == -np.inf:
            return out[:0], 0, 0
        for time in range(begin, end):
            if is_set(stop):
                return out[:0], 0, 0
            for token in _frame(splits, time + 1):
                if backward[token] > -np.inf:
                    numbers[token] = number_of[tokens.states[token]] = num_states
                    num_states += 1
            considered += _count_leaving(task, tokens, time, numbers)
            _show(tokens, time + 1, backward, later, True)
            while True:
                count = _write_arcs(
                    task, tokens, time, floor, later, numbers, number_of, out, num_arcs
                )
                if count <= len(out):
                    break
                out = with_room(out, count)
            num_arcs = count
            _show(tokens, time + 1, backward, later, False)
        begin = end
    return out[:num_arcs], num_states + (not has_final), considered
