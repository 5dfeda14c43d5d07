"""The intersection of two graphs, breadth first, in k2's order of states and arcs."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import borrowing, inlined, int64, is_set, kernel

# The last two are intersect_device's: arcs come in the order of one graph's, which need not be
# sorted, and a path that returns to the start gets a state of its own.
SPECIAL_EPSILONS, PLAIN, A_FIRST, B_FIRST = range(4)


@inlined
def _label(arcs: Array, arc: int) -> int:
    return int(arcs[arc, 2]) & 0xFFFFFFFF  # arcs are sorted by label as unsigned


@inlined
def _first_from(arcs: Array, begin: int, end: int, label: int) -> int:
    while begin < end:
        middle = (begin + end) // 2
        if _label(arcs, middle) < label:
            begin = middle + 1
        else:
            end = middle
    return begin


@inlined
def _slot(table: Array, pairs: Array, a_state: int, b_state: int) -> int:
    """Where a pair's number is, or belongs, in an open-addressed table."""
    mixed = (int(a_state) * 0x9E3779B1 + int(b_state)) * 0x2545F4914F6CDD1D
    slot = (mixed >> 32) & (len(table) - 1)
    while table[slot] >= 0 and (
        pairs[table[slot], 0] != a_state or pairs[table[slot], 1] != b_state
    ):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@borrowing
def _match(
    few: Array, span: tuple[int, int], many: Array, other: tuple[int, int], side: int, out: Array
) -> int:
    """Write the pairs of arcs with equal labels while `out` has room, and count them all."""
    count = 0
    for arc in range(span[0], span[1]):
        label = _label(few, arc)
        partner = _first_from(many, other[0], other[1], label)
        while partner < other[1] and _label(many, partner) == label:
            if count >= len(out):
                count += _first_from(many, partner, other[1], label + 1) - partner
                break
            out[count, side], out[count, 1 - side] = arc, partner
            count += 1
            partner += 1
    return count


@borrowing
def _moves(
    a: Array, a_span: tuple[int, int], b: Array, b_span: tuple[int, int], mode: int, out: Array
) -> int:
    """The (a arc, b arc) pairs that leave a pair of states, where -1 stands still."""
    count = 0
    if mode == SPECIAL_EPSILONS:
        a_rest, b_rest = _first_from(a, *a_span, 1), _first_from(b, *b_span, 1)
        count = a_rest - a_span[0] + b_rest - b_span[0]
        if count <= len(out):
            for i in range(count):
                is_a = i < a_rest - a_span[0]
                out[i, 0] = a_span[0] + i if is_a else -1
                out[i, 1] = -1 if is_a else b_rest - count + i
        a_span, b_span = (a_rest, a_span[1]), (b_rest, b_span[1])
    if mode == B_FIRST or (mode != A_FIRST and a_span[1] - a_span[0] > b_span[1] - b_span[0]):
        return count + _match(b, b_span, a, a_span, int64(1), out[count:])
    return count + _match(a, a_span, b, b_span, int64(0), out[count:])


@kernel
def intersect(
    stop: Array, a: Array, a_splits: Array, b: Array, b_splits: Array, mode: int, limit: int
) -> tuple[Array, int]:
    """Rows of (source, destination, label, a's arc, b's arc), and the number of states.

    The splits are those of one graph's states, and point into all of `a` or `b`. Past `limit`
    arcs it gives up, with -1 states.
    """
    out, moves = np.empty((64, 5), np.int32), np.empty((64, 2), np.int32)
    if len(a_splits) < 2 or len(b_splits) < 2:
        return out[:0], 0
    pairs, table = np.zeros((64, 2), np.int32), np.full(128, -1, np.int32)
    first_known = int64(mode >= A_FIRST)
    table[0] = -first_known
    state, num_states, num_arcs = 0, 1, 0
    while state < num_states:
        a_state, b_state = pairs[state, 0], pairs[state, 1]
        a_span = int64(a_splits[a_state]), int64(a_splits[a_state + 1])
        b_span = int64(b_splits[b_state]), int64(b_splits[b_state + 1])
        count = _moves(a, a_span, b, b_span, mode, moves)
        if num_arcs + count > limit or is_set(stop):
            return out[:0], int64(-1)
        if count > len(moves):
            moves = with_room(moves, count)
            continue
        if num_arcs + count > len(out) or num_states + count > len(pairs):
            out, pairs = with_room(out, num_arcs + count), with_room(pairs, num_states + count)
        while 2 * (num_states + count) > len(table):
            table = np.full(4 * len(table), -1, np.int32)
            for known in range(first_known, num_states):
                table[_slot(table, pairs, pairs[known, 0], pairs[known, 1])] = known
        for move in range(count):
            a_arc, b_arc = moves[move, 0], moves[move, 1]
            label, dest = a[a_arc, 2] if a_arc >= 0 else 0, -1
            if label != -1:
                a_dest = a[a_arc, 1] if a_arc >= 0 else a_state
                b_dest = b[b_arc, 1] if b_arc >= 0 else b_state
                slot = _slot(table, pairs, a_dest, b_dest)
                if table[slot] < 0:
                    table[slot], pairs[num_states, 0], pairs[num_states, 1] = (
                        num_states,
                        a_dest,
                        b_dest,
                    )
                    num_states += 1
                dest = table[slot]
            out[num_arcs, 0], out[num_arcs, 1], out[num_arcs, 2] = state, dest, label
            out[num_arcs, 3], out[num_arcs, 4] = a_arc, b_arc
            num_arcs += 1
        state += 1
    for arc in range(num_arcs):
        if out[arc, 1] < 0:
            out[arc, 1] = num_states
    return out[:num_arcs], num_states + 1
