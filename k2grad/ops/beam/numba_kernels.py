"""Viterbi beam search with CTC's exact topology, which is a rule here and not a graph.

A *state* is a hypothesis's history, phrase, node and last token. It keeps its `keep` best distinct
word sequences, which is all that the `keep` best of the whole utterance can need.
"""

from typing import Any

import numpy as np

from k2grad.ops.beam.layout import (
    BINS,
    CONTINUES,
    NO_WORD,
    OPENS,
    ROOT,
    UNKNOWN,
    Network,
    Workspace,
    uint64,
)
from k2grad.ops.beam.ngrams import find, follow
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, int64, is_set

_STEPS_A_CALL = 10_000_000  # so that Python soon sees a Ctrl-C
_SLACK = 6  # rows of `found` for the next offers, and for the source of them
_MOST_FREE_TOKENS = 64  # only so many of a frame's best may spell an unknown word
_TOKEN_BIN = 0.25  # tokens are ranked only to within this


@inlined
def _mixed(seed: int, value: int) -> int:
    product = (seed ^ (seed >> 29) ^ (value + 1)) * 0x5851F42D4C957F2D
    return product ^ (product >> 32)


@inlined
def _count_endings(nodes: Array, node: int) -> int:
    """The words that end at a node. An unknown word ends only where none of the others does."""
    return int(max(nodes[node + 1].entry - nodes[node].entry, nodes[node].can_end))


@borrowing
def _close(network: Network, hypothesis: Any, ending: int) -> None:
    """Ends its word, and takes it back to the root."""
    node = network.nodes[hypothesis.node]
    hypothesis.closed = NO_WORD
    if hypothesis.node == ROOT:
        return
    if node.entry + ending < network.nodes[hypothesis.node + 1].entry:
        entry = network.entries[node.entry + ending]
        hypothesis.closed, gram, hot = entry.word, int64(entry.gram), int64(entry.hot)
        hypothesis.spelling = entry.word
    else:
        hypothesis.closed, gram, hot = UNKNOWN, network.unknown, int64(-1)
        hypothesis.score += node.spelled
    lm_score, hypothesis.history = follow(network.grams, int64(hypothesis.history), gram)
    bonus, hypothesis.phrase = follow(network.phrases, int64(hypothesis.phrase), hot)
    hypothesis.score += network.lm_scale * lm_score + bonus - node.outlook
    hypothesis.lm_score += lm_score
    hypothesis.sentence = _mixed(hypothesis.sentence, hypothesis.spelling)
    hypothesis.spelling, hypothesis.node = 0, ROOT


@inlined
def _outdone(leaders: Array, closed: Any, time: int) -> int:
    """If a better hypothesis has closed a word into the same state on this frame, its token.

    That one has tried to open every word, but for those that start with the token it holds.
    """
    slot = _mixed(int64(closed.history), int64(closed.phrase)) & (BINS - 1)
    leader = leaders[slot]
    is_same = leader.history == closed.history and leader.phrase == closed.phrase
    if leader.step == time and is_same and leader.score >= closed.score:
        return int(leader.token)
    leaders[slot] = closed
    leader.step = time
    return -1


@inlined
def _merge(found: Array, count: int, buckets: Array, mask: int, keep: int) -> int:
    """Files `found[count]` among those before it, and returns their new count."""
    new = found[count]
    bucket = _mixed(new.history + (new.phrase << 32), new.node + (new.token << 32)) & mask
    rivals, worst, at = 0, int64(-1), int64(buckets[bucket]) - 1
    while at >= 0:
        old = found[at]
        is_rival = old.node == new.node and old.token == new.token
        if is_rival and old.history == new.history and old.phrase == new.phrase:
            if old.sentence == new.sentence and old.spelling == new.spelling:
                rivals, worst = keep, at
                break
            rivals += 1
            if worst < 0 or old.score < found[worst].score:
                worst = at
        at = int64(old.link)
    new.bucket = bucket
    if rivals < keep:
        new.link, buckets[bucket] = buckets[bucket] - 1, count + 1
        return count + 1
    if new.score > found[worst].score:
        new.link = found[worst].link
        found[worst] = new
    return count


@inlined
def _best_ending(nodes: Array, hypotheses: Array, count: int) -> int:
    """The best that could end the utterance, or -1. It is never pruned, so that one always can."""
    best, top = -1, -np.inf
    for i in range(count):
        if hypotheses[i].score > top and nodes[hypotheses[i].node].can_end:
            best, top = i, hypotheses[i].score
    return best


@borrowing
def _prune(nodes: Array, work: Workspace, tally: Any, into: Array) -> int:
    """Keeps the best at or above the floor, which rises if they are many, and returns their count.

    The very best comes first, and the buckets are left empty.
    """
    found, buckets, bins, most = work.found, work.buckets, work.bins, len(work.live) - 2
    count, floor = tally.size, tally.floor
    top, bottom, best, above = -np.inf, np.inf, 0, 0
    spare = _best_ending(nodes, found, count)
    for i in range(count):
        each = found[i]
        buckets[each.bucket] = 0
        if each.score > top:
            top, best = each.score, i
        if each.score >= floor:
            bottom, above = min(bottom, each.score), above + 1
    scale, last, room = 0.0, 0, most
    if above > most:
        scale = (BINS - 1) / max(top - bottom, 1e-9)
        for i in range(BINS):
            bins[i] = 0
        for i in range(count):
            if found[i].score >= floor:
                bins[int((top - found[i].score) * scale)] += 1
        while bins[last] < room:
            room -= bins[last]
            last += 1
    kept, first = int64(0), 0
    for i in range(count):
        rank = int((top - found[i].score) * scale) if found[i].score >= floor else BINS
        if rank < last or (rank == last and room > 0) or i == spare or i == best:  # noqa: SIM109
            room -= rank == last
            first = kept if i == best else first
            into[kept] = found[i]
            kept += 1
    found[count] = into[0]
    into[0] = into[first]
    into[first] = found[count]
    tally.floor = top - last / scale if scale else floor
    return int(kept)


@borrowing
def _rank(frame: Array, pieces: Array, work: Workspace) -> int:
    """Sorts the tokens by their bins, the best first. Returns where the last, wide bin starts."""
    ranked, indexes, bins, top = work.ranked, work.indexes, work.bins, -np.inf
    first, best = 0, -1
    for token in range(len(frame)):
        top = max(top, frame[token])
    for i in range(BINS + 1):
        bins[i] = 0
    for token in range(len(frame)):
        bins[int(min((top - frame[token]) / _TOKEN_BIN, BINS - 1)) + 1] += 1
    for i in range(BINS):
        bins[i + 1] += bins[i]
    for token in range(len(frame)):
        index = int(min((top - frame[token]) / _TOKEN_BIN, BINS - 1))
        indexes[token] = bins[index]
        bins[index] += 1
        first = token if indexes[token] == 0 else first
        best = token if frame[token] == top and best < 0 else best
    indexes[first], indexes[best] = indexes[best], 0
    for token in range(len(frame)):
        each = ranked[indexes[token]]
        each.log_prob, each.token, each.bits = frame[token], token, pieces[token].bits
    return int(bins[BINS - 2])


@inlined
def _offer(
    work: Workspace,
    source: Any,
    token: int,
    node: int,
    spelling: int,
    score: float,
    tally: Any,
) -> None:
    work.found[tally.size] = source
    new = work.found[tally.size]
    new.score, new.node, new.token, new.spelling = score, node, token, spelling
    tally.floor = max(tally.floor, score - work.beam)
    tally.size = _merge(work.found, tally.size, work.buckets, tally.mask, work.keep)


@borrowing
def _make_room(nodes: Array, work: Workspace, tally: Any) -> None:
    kept, tally.size = _prune(nodes, work, tally, work.found), 0
    for _ in range(kept):
        tally.size = _merge(work.found, tally.size, work.buckets, tally.mask, work.keep)


@inlined
def _take_tokens(
    network: Network, work: Workspace, frame: Array, source: Any, roles: int, only: int, tally: Any
) -> None:
    """Offers each new token that has one of the roles, or if `only` is not -1, just that one."""
    nodes, outside = network.nodes, len(network.nodes) - 2
    first, end = (0, len(frame)) if only < 0 else (work.indexes[only], work.indexes[only] + 1)
    start, base, floor, in_order = int64(source.node), source.score, tally.floor, tally.sorted
    free = _MOST_FREE_TOKENS * (network.is_open and (network.is_spaced or start == ROOT))
    if start == outside:
        end = min(end, free)
    fitting = roles & nodes[start].bits
    for index in range(first, end):
        each, may_leave = work.ranked[uint64(index)], index < free
        score = base + each.log_prob
        if score + _TOKEN_BIN < floor and index < in_order:
            break
        if not each.bits & (roles if may_leave else fitting):
            continue
        if score <= floor or each.token == source.token:
            continue
        token, piece, node = int64(each.token), network.pieces[each.token], start
        score, spelling = score - nodes[node].outlook, source.spelling
        for at in range(piece.first, piece.end):
            unit = int64(network.units[at])
            spelling, after = _mixed(spelling, unit), int64(nodes[node + 1].child)
            child = find(nodes["unit"], int64(nodes[node].child), after, unit)
            if child < 0:
                score += nodes[node].spelled + network.unit_score
            node = outside if child < 0 else child
        if (node != outside or may_leave) and score + nodes[node].outlook > tally.floor:
            _offer(work, source, token, node, spelling, score + nodes[node].outlook, tally)
        # With no marks between words, a token that starts a word may also stand alone.
        if may_leave and not nodes[node].can_end:
            score += nodes[node].spelled + nodes[outside].outlook
            _offer(work, source, token, outside, spelling, score, tally)
        if tally.size + _SLACK >= len(work.found):
            _make_room(nodes, work, tally)
        floor = tally.floor


@inlined
def _take_frame(stop: Array, network: Network, work: Workspace, frame: Array, count: int) -> int:
    """Replaces the live hypotheses, and returns their new count."""
    nodes, tally, last = network.nodes, work.tally[0], len(work.found) - 1
    tally.size, tally.floor, tally.mask = 0, -1e300, 0
    tally.time += 1
    while tally.mask < max(8 * count, 1023) and 2 * tally.mask < len(work.buckets):
        tally.mask = 2 * tally.mask + 1
    tally.sorted, opening, saying = _rank(frame, network.pieces, work), -np.inf, -np.inf
    for token in range(len(frame)):
        if token != network.blank:
            saying = max(saying, frame[token])
        if network.pieces[token].bits & OPENS:
            opening = max(opening, frame[token])

    spare, source = _best_ending(nodes, work.live, count), work.found[last]
    for i in range(count):
        if is_set(stop):
            break
        old = work.live[i]
        for stay in range(1 + (old.token != network.blank)):
            token = int64(old.token) if stay else network.blank
            score = old.score + frame[token]
            if score > tally.floor or (i == spare and score > -np.inf):
                _offer(work, old, token, int64(old.node), old.spelling, score, tally)
        if tally.size + _SLACK >= len(work.found):
            _make_room(nodes, work, tally)
        may_close = old.node != ROOT and old.score + opening > tally.floor
        endings = _count_endings(nodes, int64(old.node)) if may_close else 0
        for ending in range(-1 if old.score + saying > tally.floor else 0, endings):
            work.found[last] = old
            roles, only = CONTINUES | (OPENS if old.node == ROOT else 0), -1
            if ending >= 0:
                _close(network, source, ending)
                roles = OPENS
                if work.keep == 1:
                    only = _outdone(work.leaders, source, tally.time)
            _take_tokens(network, work, frame, source, roles, only, tally)
    return _prune(nodes, work, tally, work.live)


@borrowing_kernel
def advance(
    stop: Array,
    network: Network,
    work: Workspace,
    frames: Array,
    count: int,
    steps: Array,
    used: int,
) -> tuple[int, int, int]:
    """Takes a few frames, while `steps` has room. Returns their number, and `count` and `used`."""
    spent = 0
    for t in range(len(frames)):
        if used + len(work.live) > len(steps) or spent > _STEPS_A_CALL or is_set(stop):
            return t, count, used
        spent += (count + 1) * frames.shape[1]
        count = _take_frame(stop, network, work, frames[t], count)
        for i in range(count):
            each = work.live[i]
            if each.token != network.blank:
                step = steps[used]
                step.before, step.frame, step.token = each.step, work.tally[0].time - 1, each.token
                step.closed, step.log_prob = each.closed, frames[t, each.token]
                each.step, each.closed = used, NO_WORD
                used += 1
    return len(frames), count, used


@borrowing_kernel
def finish(network: Network, live: Array, ended: Array) -> int:
    """Writes each way for a hypothesis to end the utterance, if it fits, and counts them all."""
    count = 0
    for i in range(len(live)):
        for ending in range(_count_endings(network.nodes, int64(live[i].node))):
            if count < len(ended):
                ended[count] = live[i]
                each = ended[count]
                _close(network, each, ending)
                lm_score = follow(network.grams, int64(each.history), network.end)[0]
                unearned = follow(network.phrases, int64(each.phrase), int64(-1))[0]
                each.score += network.lm_scale * lm_score + unearned
                each.lm_score += lm_score
            count += 1
    return count


@borrowing_kernel
def settle(live: Array, steps: Array, indexes: Array, settled: Array) -> tuple[int, int]:
    """Drops the steps that no hypothesis has, and moves those that all have to `settled`.

    `indexes` is all 0, and as long as the other two. Returns how many stay, and how many moved.
    """
    for i in range(len(live)):
        if live[i].step >= 0:
            indexes[live[i].step] += 1
    for i in range(len(steps) - 1, -1, -1):
        if steps[i].before >= 0:
            indexes[steps[i].before] += indexes[i]
    kept = moved = 0
    for i in range(len(steps)):
        users, indexes[i] = indexes[i], -1
        if users and users == len(live):
            settled[moved] = steps[i]
            moved += 1
        elif users:
            steps[kept] = steps[i]
            if steps[kept].before >= 0:
                steps[kept].before = indexes[steps[kept].before]
            indexes[i] = kept
            kept += 1
    for i in range(len(live)):
        if live[i].step >= 0:
            live[i].step = indexes[live[i].step]
    return kept, moved


@borrowing_kernel
def trace(steps: Array, last: int, path: Array) -> int:
    """Fills the end of `path`, which is as long as `steps`, and returns where it starts."""
    start = len(path)
    while last >= 0:
        start -= 1
        path[start] = steps[last]
        last = int64(steps[last].before)
    return start
