"""Walks over the rows of ragged tensors on the CPU, where a torch call costs more than a row.

Row splits can be edited in place, so each kernel needs them to have passed `longest_row`, or
checks those that it reads.
"""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64


@borrowing_kernel
def longest_row(splits: Array, total: int) -> int:
    """The most entries in a row, or -1 unless the splits rise from 0 to `total`."""
    holds, longest = len(splits) > 0 and splits[0] == 0 and splits[-1] == total, int64(0)
    for i in range(1, len(splits)):
        holds &= splits[i - 1] <= splits[i]
        longest = max(longest, int64(splits[i] - splits[i - 1]))
    return int(longest) if holds else -1


@borrowing_kernel
def row_ids(splits: Array, out: Array) -> None:
    for row in range(len(splits) - 1):
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            out[i] = row


@borrowing_kernel
def selected_splits(splits: Array, rows: Array, out: Array) -> int:
    """The splits of some rows, of which -1 is empty. Returns their total, or -1 for a fault."""
    total, out[0] = int64(0), 0
    for i in range(len(rows)):
        row = rows[i]
        if row != -1:
            if row < 0 or row >= len(splits) - 1:
                return -1
            begin, end = splits[row], splits[row + 1]
            if begin < 0 or end < begin:
                return -1
            total += end - begin
        out[i + 1] = total
    return int(total)


@borrowing_kernel
def selected_entries(splits: Array, rows: Array, selected: Array, out: Array) -> None:
    for i in range(len(rows)):
        for entry in range(np.uint64(selected[i]), np.uint64(selected[i + 1])):
            out[entry] = splits[rows[i]] - selected[i] + int64(entry)


@borrowing_kernel
def kept_entries(splits: Array, is_dropped: Array, new_splits: Array, out: Array) -> int:
    """The entries that stay, and their splits. Returns how many."""
    count, new_splits[0] = np.uint64(0), 0
    for row in range(len(splits) - 1):
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            out[count] = i
            count += np.uint64(not is_dropped[i])
        new_splits[row + 1] = count
    return int(count)


@borrowing_kernel
def sums(splits: Array, values: Array, out: Array) -> None:
    for row in range(len(out)):
        total = out.dtype.type(0)
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            total += values[i]
        out[row] = total


@borrowing_kernel
def extremes(splits: Array, values: Array, largest: bool, initial: float, out: Array) -> None:
    """Each row's extreme, counting `initial`. A NaN beats any number."""
    for row in range(len(out)):
        high, low, nan = initial, initial, initial
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            value = values[i]
            high, low = value if value > high else high, value if value < low else low
            nan = value if value != value else nan
        out[row] = nan if nan != nan else high if largest else low


@borrowing_kernel
def last_best(splits: Array, values: Array, largest: bool, initial: float, out: Array) -> None:
    """Where that extreme last is, or -1 if `initial` is better."""
    for row in range(len(out)):
        best, out[row] = initial, -1
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            value = values[i]
            if not (value < best if largest else value > best) and (best == best or value != value):
                best, out[row] = value, i


@inlined
def _is_lower(x: float, y: float) -> bool:
    return not x >= y and x == x  # as in torch, a NaN is highest


@borrowing_kernel
def insertion_sort(splits: Array, keys: Array, descending: bool, order: Array) -> bool:
    """Write each row's entries in a stable order of their keys. Returns whether all are done.

    It gives up on a row that is long and far from sorted, whose first entry is then -1.
    """
    is_done, one = True, np.uint64(1)
    for row in range(len(splits) - 1):
        begin, end = np.uint64(splits[row]), np.uint64(splits[row + 1])
        moves_left = 4096 if end - begin <= 96 else 64
        for i in range(begin, end):
            key, hole, moves_left = keys[i], np.uint64(i), moves_left + 8
            while hole > begin:
                other = keys[np.uint32(order[hole - one])]
                if not (_is_lower(other, key) if descending else _is_lower(key, other)):
                    break
                order[hole], hole, moves_left = order[hole - one], hole - one, moves_left - 1
            order[hole] = i
            if moves_left < 0:
                order[begin], is_done = -1, False
                break
    return is_done


@borrowing_kernel
def hashes(splits: Array, values: Array, out: Array) -> None:
    """k2's 64-bit hash of each row, by which its `unique` orders them."""
    for row in range(len(out)):
        first, second = int64(13), int64(787)
        for i in range(np.uint64(splits[row]), np.uint64(splits[row + 1])):
            first, second = 31 * first + values[i], 167 * second + values[i]
        out[row] = first + 104729 * second


@borrowing_kernel
def padded_entries(splits: Array, replicate: bool, pad_left: bool, out: Array) -> None:
    """(rows, longest): the entry that each position shows, or -1."""
    for row in range(len(out)):
        begin, end, entries = splits[row], splits[row + 1], out[row]
        first = end - len(entries) if pad_left else begin
        padding = (begin if pad_left else end - 1) if replicate and begin < end else -1
        for i in range(len(entries)):
            entries[i] = first + i if (begin <= first + i) & (first + i < end) else padding
