"""One frame of k2's transducer search, which emits at most one symbol a frame.

A *token* is a state of the graph with a *context*: the last symbols, as the digits of a number.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.search.numba_task import Task, has_sound_splits, is_sound, leaving, score_of
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import borrowing, inlined, int64, is_set, kernel
from k2grad.runtime.scores import LOWEST

# The columns of a lattice's arc. The first four are an Fsa's. Scores are the bits of a float32.
SOURCE, DEST, LABEL, SCORE, GRAPH_ARC, CONTEXT_ROW, EMISSION = range(7)
COLUMNS = 7
# The facts of a stream's frame: its arcs, its contexts, the lattice's states up to those that the
# arcs leave, and whether the search read a NaN or +inf.
NUM_ARCS, NUM_CONTEXTS, NUM_STATES, IS_POISONED = range(4)


class Limits(NamedTuple):
    classes: int
    history: int
    oldest_digit: int  # the place value of a context's first symbol
    beam: float
    max_states: int
    max_contexts: int


class Frontier(NamedTuple):
    """The tokens of some streams. Those of a stream are in order of context, and then of state."""

    splits: Array  # stream -> tokens
    contexts: Array
    states: Array
    scores: Array  # float64
    firsts: Array  # the lattice's state for the first token of each stream


class _Table(NamedTuple):
    """The tokens that one stream may have next, in a hash table."""

    slots: Array  # a token's index in the other arrays, or -1
    homes: Array  # the slot of each token
    contexts: Array
    states: Array
    scores: Array


@inlined
def _slot(table: _Table, context: int, state: int) -> np.uint64:
    """Where this token is, or would go."""
    mask = np.uint64(len(table.slots) - 1)
    mixed = np.uint64(context) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(state)
    slot = (mixed * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(32) & mask
    while table.slots[slot] >= 0:
        known = table.slots[slot]
        if table.contexts[known] == context and table.states[known] == state:
            break
        slot = (slot + np.uint64(1)) & mask
    return slot


@borrowing
def _best(scores: Array, begin: int, end: int) -> float:
    best = -np.inf
    for i in range(begin, end):
        best = max(best, scores[i])
    return best


@inlined
def _tamed(log_prob: float) -> Any:
    """0 for NaN and +inf, so that the search goes on and has a path to carry the NaN."""
    if log_prob < LOWEST:
        return np.float32(-np.inf)
    return log_prob if log_prob < np.inf else np.float32(0)


@inlined
def _is_tried(label: int, weighted: float, log_prob: float, floor: float) -> bool:
    """k2's first pruning. It spares epsilons, and does not count a final arc's blank."""
    return (label == 0) | (weighted + (log_prob if label > 0 else 0.0) >= floor)


@inlined
def _replace_lowest(heap: Array, score: float) -> None:
    index = 0
    while 2 * index + 1 < len(heap):
        child = 2 * index + 1
        child += child + 1 < len(heap) and heap[child + 1] < heap[child]
        if heap[child] >= score:
            break
        heap[index], index = heap[child], child
    heap[index] = score


@borrowing
def _offer(table: _Table, count: int, heap: Array, context: int, state: int, score: float) -> int:
    slot = _slot(table, context, state)
    known = table.slots[slot]
    if known >= 0:
        table.scores[known] = max(table.scores[known], score)
        return count
    table.slots[slot], table.homes[count] = count, slot
    table.contexts[count], table.states[count], table.scores[count] = context, state, score
    _replace_lowest(heap, score)
    return count + 1


@borrowing
def _inspect(task: Task, now: Frontier, stream: int, row: int) -> tuple[bool, bool]:
    """Whether a stream's arcs are valid, and whether their log-probabilities are below +inf.

    With no branch in its way, this pass also fetches them all into the cache at once.
    """
    begin, classes, is_valid, is_clean = now.splits[stream], task.frames.shape[1], True, True
    for token in range(begin, now.splits[stream + 1]):
        row += token > begin and now.contexts[token] != now.contexts[token - 1]
        log_probs = task.frames[row]
        is_clean &= log_probs[0] < np.inf
        for arc in leaving(task, now.states[token]):
            is_valid &= is_sound(task, arc, classes)
            is_clean &= log_probs[np.uint32(min(max(task.arcs[arc, 2], 0), classes - 1))] < np.inf
    return is_valid, is_clean


@borrowing
def _expand(
    task: Task, limits: Limits, now: Frontier, stream: int, row: int, table: _Table, heap: Array
) -> tuple[int, float]:
    """Enter the tokens that can survive. Return their count, and a score that they need.

    `heap` has a score that each of the best `max_states` tokens has reached, so most arcs end at
    one comparison.
    """
    begin, end, classes = now.splits[stream], now.splits[stream + 1], task.frames.shape[1]
    floor, cutoff, count = _best(now.scores, begin, end) - limits.beam, -np.inf, int64(0)
    heap[:] = -np.inf
    for token in range(begin, end):
        context, state, before = now.contexts[token], now.states[token], now.scores[token]
        row += token > begin and context != now.contexts[token - 1]
        if state == len(task.arc_splits) - 2:  # the final state has no blank loop
            continue
        shifted, log_probs = context % limits.oldest_digit * classes, task.frames[row]
        if before + _tamed(log_probs[0]) >= cutoff:
            count = _offer(table, count, heap, context, state, before + _tamed(log_probs[0]))
        for arc in leaving(task, state):
            label, weighted = task.arcs[arc, 2], before + score_of(task, arc)
            log_prob = _tamed(log_probs[np.uint32(max(label, 0))])
            score = weighted + log_prob
            if score >= cutoff and _is_tried(label, weighted, log_prob, floor):
                after = shifted + label if label > 0 else context
                count = _offer(table, count, heap, after, int64(task.arcs[arc, 1]), score)
                cutoff = max(cutoff, heap[0], score - limits.beam)
    return count, cutoff


@inlined
def _precedes(table: _Table, one: int, other: int, by_score: np.bool_) -> Any:
    if by_score and table.scores[one] != table.scores[other]:
        return table.scores[one] > table.scores[other]
    if table.contexts[one] != table.contexts[other]:
        return table.contexts[one] < table.contexts[other]
    return table.states[one] < table.states[other]


@borrowing
def _sort(table: _Table, tokens: Array, by_score: np.bool_) -> None:
    """Shell's sort. Numba's own allocates, which costs more than sorting a frame's few tokens."""
    gap = len(tokens)
    while gap > 1:
        gap = gap // 3 + 1 if gap > 8 else 1
        for i in range(gap, len(tokens)):
            token, index = tokens[i], i
            while index >= gap and _precedes(table, token, tokens[index - gap], by_score):
                tokens[index], index = tokens[index - gap], index - gap
            tokens[index] = token


@borrowing
def _survivors(table: _Table, count: int, cutoff: float, limits: Limits, work: Array) -> int:
    """Count the best tokens within the beam, and of those the best contexts'.

    They are left in the first row of `work`, in a frontier's order.
    """
    cutoff, size = max(cutoff, _best(table.scores, int64(0), count) - limits.beam), 0
    kept, leaders, ranked = work[0], work[1], work[2]
    for token in range(count):
        kept[size] = token
        size += table.scores[token] >= cutoff
    if size > limits.max_states:
        _sort(table, kept[:size], np.bool_(True))
        size = limits.max_states
    _sort(table, kept[:size], np.bool_(False))
    last = -1
    for token in kept[:size]:  # a context ranks as its best token does
        is_new = last < 0 or table.contexts[token] != table.contexts[leaders[last]]
        last += is_new
        if is_new or table.scores[token] > table.scores[leaders[last]]:
            leaders[last] = ranked[last] = token
    if last < limits.max_contexts:
        return size
    _sort(table, ranked[: last + 1], np.bool_(True))
    worst, context, count = ranked[limits.max_contexts - 1], 0, 0
    for token in kept[:size]:
        context += table.contexts[token] != table.contexts[leaders[context]]
        kept[count] = token
        count += not _precedes(table, worst, leaders[context], np.bool_(True))
    return count


@inlined
def _number(table: _Table, numbers: Array, context: int, state: int) -> int:
    known = table.slots[_slot(table, context, state)]
    return numbers[known] if known >= 0 else -1


@inlined
def _put(out: Array, at: int, numbers: tuple[Any, ...], weight: Any, log_prob: Any) -> None:
    out[at, SOURCE], out[at, DEST], out[at, LABEL] = numbers[:3]
    out[at, GRAPH_ARC], out[at, CONTEXT_ROW] = numbers[3:]
    out[at, SCORE] = np.float32(weight + log_prob).view(np.int32)
    out[at, EMISSION] = np.float32(log_prob).view(np.int32)


@borrowing
def _link(
    task: Task,
    limits: Limits,
    now: Frontier,
    stream: int,
    first_row: int,
    table: _Table,
    numbers: Array,
    is_wanted: Array,
    out: Array,
) -> Any:
    """Write the arcs into the tokens that have `numbers`, and return how many there are."""
    begin, end, classes = now.splits[stream], now.splits[stream + 1], task.frames.shape[1]
    floor, row, count = _best(now.scores, begin, end) - limits.beam, int64(0), int64(0)
    for token in range(begin, end):
        context, state, before = now.contexts[token], now.states[token], now.scores[token]
        row += token > begin and context != now.contexts[token - 1]
        if state == len(task.arc_splits) - 2:
            continue
        source, log_probs = now.firsts[stream] + token - begin, task.frames[first_row + row]
        dest = _number(table, numbers, context, state)
        if dest >= 0:
            loop = source, dest, int64(0), int64(-1), row
            _put(out, count, loop, np.float32(0), _tamed(log_probs[0]))
            count += 1
        shifted = context % limits.oldest_digit * classes
        for arc in leaving(task, state):
            label = task.arcs[arc, 2]
            column = np.uint32(max(label, 0))
            if not is_wanted[column]:
                continue
            log_prob = _tamed(log_probs[column])
            if _is_tried(label, before + score_of(task, arc), log_prob, floor):
                after = shifted + label if label > 0 else context
                dest = _number(table, numbers, after, int64(task.arcs[arc, 1]))
                if dest >= 0:
                    step = source, dest, int64(label), int64(arc), row
                    _put(out, count, step, score_of(task, arc), log_prob)
                    count += 1
    return count


@borrowing
def _most_arcs(task: Task, now: Frontier) -> int:
    """How many arcs leave the tokens of any one stream, with their blank loops."""
    most = 1
    for stream in range(len(now.firsts)):
        total = 0
        for state in now.states[now.splits[stream] : now.splits[stream + 1]]:
            total += task.arc_splits[state + 1] - task.arc_splits[state] + 1
        most = max(most, total)
    return most


@kernel
def list_contexts(limits: Limits, splits: Array, contexts: Array) -> tuple[Array, Array]:
    """How many distinct contexts each stream of a frontier has, and their symbols."""
    counts, row = np.zeros(len(splits) - 1, np.int64), 0
    symbols = np.empty((len(contexts), limits.history), np.int32)
    for stream in range(len(counts)):
        for token in range(splits[stream], splits[stream + 1]):
            if token == splits[stream] or contexts[token] != contexts[token - 1]:
                rest = contexts[token]
                for index in range(limits.history - 1, -1, -1):
                    rest, symbols[row, index] = divmod(rest, limits.classes)
                counts[stream], row = counts[stream] + 1, row + 1
    return counts, symbols[:row]


@kernel
def advance(
    stop: Array, task: Task, limits: Limits, now: Frontier, row_splits: Array
) -> tuple[Array, ...]:
    """The next Frontier's arrays, its contexts as listed, the arcs, and a row of facts a stream.

    `row_splits` gives the streams' rows in `task.frames`, one for each context. The splits that are
    returned are empty if the search met an invalid arc.
    """
    streams, num_arcs = len(now.firsts), 0
    splits, firsts = np.zeros(streams + 1, np.int64), np.empty(streams, np.int64)
    contexts, states, scores = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    out, facts = np.empty((0, COLUMNS), np.int32), np.zeros((streams, 4), np.int64)
    given_up = splits[:0], contexts, states, scores, firsts, firsts, out, out, facts
    if not has_sound_splits(task, now.states):
        return given_up
    most, size = _most_arcs(task, now), 2
    while size < 2 * most:
        size *= 2
    keys, work = np.empty((3, most), np.int64), np.empty((3, most), np.int64)
    kept, numbers = work[0], work[1]  # `_survivors` is done with row 1 before `numbers` is set
    table = _Table(np.full(size, -1, np.int32), keys[0], keys[1], keys[2], np.empty(most))
    heap, found = np.empty(min(limits.max_states, most + 1)), np.empty((most, COLUMNS), np.int32)
    is_wanted = np.zeros(limits.classes, np.bool_)
    for stream in range(streams):
        splits[stream + 1], row = splits[stream], row_splits[stream]
        firsts[stream] = now.firsts[stream] + now.splits[stream + 1] - now.splits[stream]
        is_valid, is_clean = _inspect(task, now, stream, row)
        if not is_valid or is_set(stop):
            return given_up
        count, cutoff = _expand(task, limits, now, stream, row, table, heap)
        end = splits[stream]
        splits[stream + 1] = size = end + _survivors(table, count, cutoff, limits, work)
        if size > len(scores):
            contexts, states = with_room(contexts, size), with_room(states, size)
            scores = with_room(scores, size)
        numbers[:count], is_wanted[:], is_wanted[0] = -1, False, True
        for i in range(size - end):
            token = kept[i]
            contexts[end + i], states[end + i] = table.contexts[token], table.states[token]
            scores[end + i], numbers[token] = table.scores[token], firsts[stream] + i
            is_wanted[table.contexts[token] % limits.classes] = True
        size = _link(task, limits, now, stream, row, table, numbers, is_wanted, found)
        out = with_room(out, num_arcs + size)
        for i in range(size):
            for column in range(COLUMNS):
                out[num_arcs + i, column] = found[i, column]
        num_arcs += size
        facts[stream, NUM_ARCS], facts[stream, NUM_CONTEXTS] = size, row_splits[stream + 1] - row
        facts[stream, NUM_STATES], facts[stream, IS_POISONED] = firsts[stream], not is_clean
        for slot in table.homes[:count]:
            table.slots[slot] = -1
    size = splits[-1]
    counts, symbols = list_contexts(limits, splits, contexts[:size])
    frontier = splits, contexts[:size], states[:size], scores[:size], firsts
    return (*frontier, counts, symbols, out[:num_arcs].copy(), facts)
