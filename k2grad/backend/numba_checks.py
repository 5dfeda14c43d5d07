"""One pass over arcs that may have been edited in any way."""

import numpy as np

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
def _largest_of_run(flat: Array, final: int, label_limit: int) -> int:
    """Of flattened arcs, whose sources must not fall. It has no branch, so it runs on vectors."""
    last, limit = np.uint32(final), np.uint32(label_limit)
    fits, labels_fit, largest = True, True, np.int32(0)
    before = np.int32(0)
    for arc in range(len(flat) // 4):
        source, dest, label = flat[4 * arc], np.uint32(flat[4 * arc + 1]), flat[4 * arc + 2]
        fits &= (source >= before) & (dest <= last)
        labels_fit &= (np.uint32(label + 1) <= limit) & ((label == -1) == (dest == last))
        bits, before = flat[4 * arc + 3], source
        largest = max(largest, np.int32(0 if bits == _MINUS_INFINITY else bits & 0x7FFFFFFF))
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
