"""The intersection of two graphs, breadth first, in k2's order of states and arcs."""

from k2grad.backend.interface import HostArcs
from k2grad.fallback.kernels.growing import STEPS_AT_ONCE
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, int64

# The last two are intersect_device's: arcs come in the order of one graph's, which need not be
# sorted, and a path that returns to the start gets a state of its own.
SPECIAL_EPSILONS, PLAIN, A_FIRST, B_FIRST = range(4)
Span = tuple[int, int]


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
def _slot(table: Array, mask: int, pairs: Array, first: int, a_state: int, b_state: int) -> int:
    """Where a pair's number is, or belongs, in an open-addressed table. Below `first` is empty."""
    slot = ((int(a_state) * 0x9E3779B1 + int(b_state)) * 0x2545F4914F6CDD1D >> 32) & mask
    while table[slot] >= first and (
        pairs[table[slot], 0] != a_state or pairs[table[slot], 1] != b_state
    ):
        slot = (slot + 1) & mask
    return slot


@borrowing
def _match(few: Array, span: Span, many: Array, other: Span, ours: Array, theirs: Array) -> int:
    """Write the pairs of arcs with equal labels while there is room, and count them all."""
    count = 0
    for arc in range(span[0], span[1]):
        label = _label(few, arc)
        partner = _first_from(many, other[0], other[1], label)
        while partner < other[1] and _label(many, partner) == label:
            if count >= len(ours):
                count += _first_from(many, partner, other[1], label + 1) - partner
                break
            ours[count], theirs[count] = arc, partner
            count += 1
            partner += 1
    return count


@inlined
def _moves(
    a: Array, a_span: Span, b: Array, b_span: Span, mode: int, a_map: Array, b_map: Array
) -> int:
    """The pairs of arcs that leave a pair of states, where -1 stands still."""
    count = 0
    if mode == SPECIAL_EPSILONS:
        a_rest, b_rest = _first_from(a, *a_span, 1), _first_from(b, *b_span, 1)
        count = a_rest - a_span[0] + b_rest - b_span[0]
        for i in range(min(count, len(a_map))):
            is_a = i < a_rest - a_span[0]
            a_map[i], b_map[i] = (a_span[0] + i, -1) if is_a else (-1, b_rest - count + i)
        a_span, b_span = (a_rest, a_span[1]), (b_rest, b_span[1])
    if mode == B_FIRST or (mode != A_FIRST and a_span[1] - a_span[0] > b_span[1] - b_span[0]):
        return count + _match(b, b_span, a, a_span, b_map[count:], a_map[count:])
    return count + _match(a, a_span, b, b_span, a_map[count:], b_map[count:])


@borrowing_kernel
def intersect(
    a_graphs: HostArcs,
    b_graphs: HostArcs,
    partners: Array,
    mode: int,
    state_splits: Array,
    counters: Array,
    buffers: tuple[Array, ...],
    wanted: Array,
) -> bool:
    """For `run_growing`: the product of graphs partners[0, i] and partners[1, i], for each i.

    States count across the results. The counters start at 0, and so do the first splits.
    """
    (a, a_states, a_arcs), (b, b_states, b_arcs) = a_graphs, b_graphs
    out, a_map, b_map, arc_splits, pairs, table = buffers
    graph, state, num_states, num_arcs = counters[0], counters[1], counters[2], counters[3]
    table_size, steps = counters[4], 0
    while graph < partners.shape[1]:
        i, j, first = partners[0, graph], partners[1, graph], state_splits[graph]
        a_splits = a_arcs[a_states[i] : a_states[i + 1] + 1]
        b_splits = b_arcs[b_states[j] : b_states[j + 1] + 1]
        first_known = first + int64(mode >= A_FIRST)
        if num_states == first and len(a_splits) > 1 and len(b_splits) > 1:
            pairs[first, 0], pairs[first, 1], num_states = 0, 0, num_states + 1
            if table_size and first_known == first:
                table[0] = first
        while state < num_states:
            a_state, b_state = pairs[state, 0], pairs[state, 1]
            a_span = int64(a_splits[a_state]), int64(a_splits[a_state + 1])
            b_span = int64(b_splits[b_state]), int64(b_splits[b_state + 1])
            count = _moves(a, a_span, b, b_span, mode, a_map[num_arcs:], b_map[num_arcs:])
            most_states, size = num_states + count + 3, max(table_size, 64)
            while size < 2 * (most_states - first):
                size *= 4
            is_full = num_arcs + count > len(out) or most_states > len(pairs) or size > len(table)
            if is_full or steps > STEPS_AT_ONCE:
                wanted[:3], wanted[3:5], wanted[5] = num_arcs + count, most_states, size
                counters[0], counters[1], counters[2] = graph, state, num_states
                counters[3], counters[4] = num_arcs, table_size
                return False
            if size > table_size:
                table[:size], table_size = -1, size
                for known in range(first_known, num_states):
                    a_end, b_end = pairs[known, 0], pairs[known, 1]
                    table[_slot(table, size - 1, pairs, first_known, a_end, b_end)] = known
            for arc in range(num_arcs, num_arcs + count):
                a_arc, b_arc = a_map[arc], b_map[arc]
                label, dest = a[a_arc, 2] if a_arc >= 0 else 0, -1
                if label != -1:
                    a_end = a[a_arc, 1] if a_arc >= 0 else a_state
                    b_end = b[b_arc, 1] if b_arc >= 0 else b_state
                    slot = _slot(table, size - 1, pairs, first_known, a_end, b_end)
                    if table[slot] < first_known:
                        pairs[num_states, 0], pairs[num_states, 1] = a_end, b_end
                        table[slot], num_states = num_states, num_states + 1
                    dest = table[slot] - first
                out[arc, 0], out[arc, 1], out[arc, 2], out[arc, 3] = state - first, dest, label, 0
            a_size, b_size = a_span[1] - a_span[0], b_span[1] - b_span[0]
            steps += (
                min(a_size, b_size) if mode < A_FIRST else a_size if mode == A_FIRST else b_size
            )
            state, num_arcs, steps = state + 1, num_arcs + count, steps + count + 1
            arc_splits[state] = num_arcs
        if num_states > first:  # the final state comes last, so only now has it a number
            for arc in range(arc_splits[first], num_arcs):
                if out[arc, 1] < 0:
                    out[arc, 1] = num_states - first
            state = num_states = num_states + 1
            arc_splits[state] = num_arcs
        graph += 1
        state_splits[graph] = num_states
    wanted[0] = num_arcs
    return True
