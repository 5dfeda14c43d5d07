"""One pass over arcs that may have been edited in any way."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined


@inlined
def _are_splits(splits: Array, total: int) -> bool:
    holds = len(splits) > 0 and splits[0] == 0 and splits[-1] == total
    for i in range(1, len(splits)):
        holds &= splits[i - 1] <= splits[i]
    return bool(holds)


@borrowing_kernel
def are_valid(arcs: Array, state_splits: Array, arc_splits: Array, label_limit: int) -> bool:
    """Whether every index is in range. Unless the limit is -1, the labels must be right too."""
    if not (_are_splits(arc_splits, len(arcs)) and _are_splits(state_splits, len(arc_splits) - 1)):
        return False
    fits, labels_fit = True, True
    for graph in range(len(state_splits) - 1):
        first, final = state_splits[graph], state_splits[graph + 1] - state_splits[graph] - 1
        for arc in range(np.uint64(arc_splits[first]), np.uint64(arc_splits[first + final + 1])):
            source, dest, label = arcs[arc, 0], arcs[arc, 1], arcs[arc, 2]
            if not 0 <= source <= final:
                return False
            state = np.uint64(first + source)
            fits &= (np.uint64(arc_splits[state]) <= arc) & (dest >= 0) & (dest <= final)
            fits &= arc < np.uint64(arc_splits[state + np.uint64(1)])
            labels_fit &= (label >= -1) & (label < label_limit) & ((label == -1) == (dest == final))
    return fits and (labels_fit or label_limit == -1)
