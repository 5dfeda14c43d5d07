"""Single passes over arcs and scores. Those that check them allow for any edit."""

import numpy as np

from k2grad.backend.interface import HostArcs
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined

INVALID = -1
_MINUS_INFINITY = -0x800000  # its bits
_STATES_AT_ONCE = 512  # whose arcs then stay in the cache


@inlined
def _are_splits(splits: Array, total: int) -> bool:
    holds = len(splits) > 0 and splits[0] == 0 and splits[-1] == total
    for i in range(1, len(splits)):
        holds &= splits[i - 1] <= splits[i]
    return bool(holds)


@inlined
def _size_bits(bits: int) -> np.int32:
    """A float32's bits -> those of its magnitude, which order as it does. -inf counts as 0."""
    return np.int32(0 if bits == _MINUS_INFINITY else bits & 0x7FFFFFFF)


@inlined
def _largest_of_run(flat: Array, final: int, label_limit: int) -> int:
    """Of flattened arcs, whose sources must not fall. It has no branch, so it runs on vectors."""
    last, limit = np.uint32(final), np.uint32(label_limit)
    fits, labels_fit, largest = True, True, np.int32(0)
    before = np.int32(0)
    for arc in range(len(flat) // 4):
        source, dest, label = flat[4 * arc], np.uint32(flat[4 * arc + 1]), flat[4 * arc + 2]
        fits &= (source >= before) & (dest <= last)
        labels_fit &= (np.uint32(label + 1) <= limit) & ((label == -1) == (dest == last))
        largest, before = max(largest, _size_bits(flat[4 * arc + 3])), source
    return int(largest) if fits and (labels_fit or label_limit == -1) else INVALID


@borrowing_kernel
def largest_bits(flat: Array, state_splits: Array, arc_splits: Array, label_limit: int) -> int:
    """The bits of the largest magnitude of a score other than -inf, in arcs that are flattened.

    INVALID if an index is out of range, or, unless the limit is -1, a label is wrong.
    """
    num_states = len(arc_splits) - 1
    if not (_are_splits(arc_splits, len(flat) // 4) and _are_splits(state_splits, num_states)):
        return INVALID
    fits, largest = True, 0
    for graph in range(len(state_splits) - 1):
        splits = arc_splits[state_splits[graph] : state_splits[graph + 1] + 1]
        final = len(splits) - 2
        for first in range(0, final + 1, _STATES_AT_ONCE):
            stop = min(first + _STATES_AT_ONCE, final + 1)
            found = _largest_of_run(flat[4 * splits[first] : 4 * splits[stop]], final, label_limit)
            fits &= found != INVALID
            largest = max(largest, found)
            for state in range(np.uint64(first), np.uint64(stop)):
                begin, end = splits[state], splits[state + np.uint64(1)]
                if begin < end:  # sources do not fall, so a state's first and last arcs tell
                    fits &= flat[np.uint64(4 * begin)] == flat[np.uint64(4 * end - 4)] == state
    return largest if fits else INVALID


@borrowing_kernel
def largest_score_bits(bits: Array) -> int:
    """The same, of float32 scores that are viewed as int32."""
    largest = np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, _size_bits(bits[i]))
    return int(largest)


@borrowing_kernel
def has_borders(scores: Array, row_splits: Array) -> bool:
    """Whether the final label has -inf in all but a segment's last row, and the others in that."""
    holds = True
    for segment in range(len(row_splits) - 1):
        last = row_splits[segment + 1] - 1
        for row in range(row_splits[segment], last):
            holds &= scores[row, 0] == -np.inf
        for column in range(1, scores.shape[1]):
            holds &= scores[last, column] == -np.inf
    return holds


@borrowing_kernel
def write_lattice(
    rows: Array,
    graph: tuple[Array, Array, int],
    frames: Array,
    first_row: int,
    first_arc: int,
    arc_splits: Array,
    out: tuple[Array, Array, Array, Array],
) -> None:
    """Rows of (source, destination, label, graph's arc, frame) -> arcs, scores and two arc maps.

    `graph` is the arcs, and their scores with a stride. `arc_splits` is for these states alone.
    """
    (graph_arcs, weights, stride), (arcs, scores, map_a, map_b), state = graph, out, 0
    for i in range(len(rows)):
        arc, label, source, time = np.uint64(first_arc + i), rows[i, 2], rows[i, 3], rows[i, 4]
        while state <= rows[i, 0]:
            arc_splits[state], state = arc, state + 1
        is_made_up = label == -1 and graph_arcs[source, 2] != -1  # so it emits nothing
        emission = np.float32(0) if is_made_up else frames[time, label + 1]
        arcs[arc, 0], arcs[arc, 1], arcs[arc, 2], arcs[arc, 3] = rows[i, 0], rows[i, 1], label, 0
        scores[arc], map_a[arc] = weights[source * stride] + emission, source
        map_b[arc] = (first_row + time) * frames.shape[1] + label + 1
    arc_splits[state:] = first_arc + len(rows)


@borrowing_kernel
def unite(graphs: HostArcs, out: Array, out_splits: Array, arc_map: Array) -> tuple[int, int]:
    """Write the union's arcs, into zeros. Returns its numbers of arcs and states."""
    (arcs, state_splits, arc_splits), count, final = graphs, 0, 1
    for graph in range(len(state_splits) - 1):
        size = state_splits[graph + 1] - state_splits[graph] - 1
        if size > 0:
            out[count, 1], arc_map[count], count, final = final, -1, count + 1, final + size
    out_splits[1], source = count, 1
    for graph in range(len(state_splits) - 1):
        start = source
        # Arcs that leave a final state are on no path.
        for state in range(state_splits[graph], state_splits[graph + 1] - 1):
            for arc in range(arc_splits[state], arc_splits[state + 1]):
                dest = final if arcs[arc, 2] == -1 else start + arcs[arc, 1]
                out[count, 0], out[count, 1], out[count, 2] = source, dest, arcs[arc, 2]
                arc_map[count], count = arc, count + 1
            source += 1
            out_splits[source] = count
    out_splits[final + 1] = count
    return count, final + 1
