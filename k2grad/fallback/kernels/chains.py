"""Graphs that follow lists of tokens, with k2's order of states and arcs.

Each kernel takes the tokens and their splits, then writes arcs that start as zeros, their
aux labels and the two row splits, and returns the number of arcs. A -1 ends each list.
"""

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64

Out = tuple[Array, Array, Array, Array]


@inlined
def _add(out: Out, arc: int, source: int, dest: int, label: int, output: int) -> int:
    arcs = out[0]
    arcs[arc, 0], arcs[arc, 1], arcs[arc, 2], out[1][arc] = source, dest, label, output
    return arc + 1


@borrowing_kernel
def linear(tokens: Array, splits: Array, with_edits: bool, out: Out) -> int:
    """With edits, a path can also stand still, or pass a token unmatched."""
    (_, _, state_splits, arc_splits), arc, zero = out, int64(0), int64(0)
    for row in range(len(splits) - 1):
        size, first = splits[row + 1] - splits[row], state_splits[row]
        for state in range(size + 1):
            token = int64(tokens[splits[row] + state] if state < size else -1)
            if with_edits:
                arc = _add(out, arc, state, state, zero, zero)
                if state < size:
                    arc = _add(out, arc, state, state + 1, zero, token)
            arc = arc_splits[first + state + 1] = _add(out, arc, state, state + 1, token, token)
        state_splits[row + 1], arc_splits[first + size + 2] = first + size + 2, arc
    return int(arc)


@borrowing_kernel
def ctc(tokens: Array, splits: Array, modified: bool, out: Out) -> int:
    """Five arcs lead up to a token: three from the token before, and two from the blank between."""
    (_, _, state_splits, arc_splits), arc, zero = out, int64(0), int64(0)
    for row in range(len(splits) - 1):
        size, first, previous = splits[row + 1] - splits[row], state_splits[row], zero
        for i in range(size + 1):
            token, blank = int64(tokens[splits[row] + i] if i < size else -1), 2 * i
            if i:
                arc = _add(out, arc, blank - 1, blank, zero, zero)
                arc = _add(out, arc, blank - 1, blank - 1, previous, zero)
                if modified or token != previous:
                    arc = _add(out, arc, blank - 1, blank + 1, token, token)
                arc_splits[first + blank] = arc
            arc = _add(out, arc, blank, blank, zero, zero)
            arc = arc_splits[first + blank + 1] = _add(out, arc, blank, blank + 1, token, token)
            previous = token
        state_splits[row + 1], arc_splits[first + 2 * size + 2] = first + 2 * size + 2, arc
    return int(arc)
