"""The orders in which two of GCC's C++ containers yield their items.

k2 numbers a determinized graph by them, so giving k2's numbers means following them.
"""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing, inlined

# The bucket counts that a hash map grows through.
_BUCKETS = np.array(
    "13 29 59 127 257 541 1109 2357 5087 10273 20753 42043 85229 172933 351061 712697 1447153 "
    "2938679 5967347 12117689 24607243 49969847 101473717 206062531 418451333 849749479".split(),
    np.int64,
)


@borrowing
def hash_map_order(keys: Array, order: Array, scratch: Array) -> None:
    """Fill `order` with the positions of distinct integer keys, as a map that got them yields them.

    A map yields its buckets, and each bucket its keys, newest first. When it grows, it inserts
    its keys again in that order. `scratch` needs 5 * len(keys) + 32 entries.
    """
    count, done = len(keys), 0
    for i in range(count):
        order[i] = i
    for size in _BUCKETS:
        if done >= count or count < 2:
            return
        done = min(size, count)
        # The newest key of each bucket, each key's older neighbour, and the buckets as they filled.
        newest, older, filled = scratch, scratch[size:], scratch[size + done :]
        newest[:size], buckets = -1, 0
        for item in order[:done]:
            bucket = np.uint32(keys[item]) % np.uint32(size)
            if newest[bucket] < 0:
                filled[buckets], buckets = bucket, buckets + 1
            older[item], newest[bucket] = newest[bucket], item
        index = 0
        for i in range(buckets - 1, -1, -1):
            item = newest[filled[i]]
            while item >= 0:
                order[index], index, item = item, index + 1, older[item]


@inlined
def pop_tied_heap(heap: Array, size: int) -> int:
    """Take the top of a binary heap whose items all have one priority."""
    top, hole, size = heap[0], 0, size - 1
    while 2 * hole + 1 < size:
        child = min(2 * hole + 2, size - 1)
        heap[hole], hole = heap[child], child
    heap[hole] = heap[size]
    return int(top)
