"""The transducer's checks. Those of values are one step, so a call waits for a GPU once."""

import math
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer.lattice import MAX_CELLS, Targets, kernels
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import (
    MAX_CLASSES,
    MAX_FRAMES,
    Integers,
    as_int,
    as_integers,
    one_per_row,
)
from k2grad.runtime.devices import move, on_host, to_host, upload
from k2grad.runtime.operators import integer_operator


class Names(NamedTuple):
    """The caller's names for its arguments, to use in messages."""

    symbols: str = "symbols"
    symbol_counts: str = "boundary"
    frame_counts: str = "boundary"


K2_NAMES = Names()


def check_rnnt_type(rnnt_type: str) -> None:
    if rnnt_type not in ("regular", "modified", "constrained"):
        raise ValueError(
            f"rnnt_type must be 'regular', 'modified' or 'constrained', not {rnnt_type!r}"
        )


def check_size(frames: int, width: int, classes: int = 1, unit: str = "frames") -> None:
    if frames > MAX_FRAMES or classes > MAX_CLASSES or frames * width > MAX_CELLS:
        raise ValueError(
            f"a row has {frames} {unit}, {width} positions a frame and {classes} classes; the "
            f"limits are {MAX_FRAMES} {unit}, {MAX_CLASSES} classes, and {MAX_CELLS} for {unit} "
            "times positions"
        )


def checked_blank(name: str, blank: object, classes: int) -> int:
    """A negative class counts from the end."""
    index = as_int(name, blank)
    if not -classes <= index < classes:
        raise ValueError(f"{name} is {index}, but there are {classes} classes")
    return index + classes if index < 0 else index


def checked_durations(durations: Integers) -> list[int]:
    try:
        found = [as_int("each duration", each) for each in durations]  # type: ignore[union-attr]
    except TypeError:
        raise TypeError(f"durations must be a list of integers, not {durations!r}") from None
    if not found or min(found) < 0 or any(d in found[:i] for i, d in enumerate(found)):
        raise ValueError(f"durations must be distinct numbers of frames from 0 up, not {found}")
    return [min(each, MAX_FRAMES + 1) for each in found]


def token_count(size: int, durations: list[int]) -> int:
    if durations and size <= len(durations):
        raise ValueError(
            f"a cell has {size} logits, but needs one for each token and then one for each of "
            f"the {len(durations)} durations"
        )
    return size - len(durations)


def checked_weight(name: str, value: float) -> float:
    if not 0.0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number from 0 up, not {value}")
    return float(value)


def shaped_integers(name: str, values: Integers, letters: str, *shape: int | None) -> Tensor:
    """An integer tensor of this shape, where None is any size."""
    result = as_integers(name, values)
    sizes = result.shape
    if len(sizes) != len(shape) or any(
        wanted is not None and wanted != sizes[axis] for axis, wanted in enumerate(shape)
    ):
        known = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape {letters} = ({known}), but has {tuple(sizes)}")
    return result


def boundary_of(boundary: Integers | None, rows: int) -> Tensor | None:
    return None if boundary is None else shaped_integers("boundary", boundary, "(B, 4)", rows, 4)


def boundary_from_lengths(
    names: Names, symbols: Integers, frames: Integers, like: Tensor
) -> Tensor:
    first = one_per_row(names.symbol_counts, symbols, like.shape[0])
    second = one_per_row(names.frame_counts, frames, like.shape[0])
    if first.device != second.device:
        first, second = move(first, like.device), move(second, like.device)
    zeros = torch.zeros_like(first)
    return torch.stack([zeros, zeros, first, second], 1)


def fetched(*tensors: Tensor | None) -> list[Any]:
    """Int64 arrays that nobody else holds, after one wait. None stays None."""
    copies = iter(to_host(*[x for x in tensors if x is not None]))
    return [x if x is None else next(copies).numpy().astype(np.int64, order="C") for x in tensors]


def host_boundary(
    boundary: Array | None, rows: int, symbols: int, frames: int, names: Names = K2_NAMES
) -> Array:
    if boundary is None:
        return np.tile(np.array([0, 0, symbols, frames], np.int64), (rows, 1))
    for row, (first, begin, last, end) in enumerate(boundary.tolist()):
        if not (0 <= first <= last <= symbols and 0 <= begin <= end <= frames):
            name, unit, low, high, limit = (
                (names.frame_counts, "frames", begin, end, frames)
                if 0 <= first <= last <= symbols
                else (names.symbol_counts, "symbols", first, last, symbols)
            )
            raise ValueError(
                f"{name} gives row {row} the {unit} from {low} to {high}, "
                f"but they must run upward, within 0 to {limit}"
            )
    return boundary


def _within(boundary: Array, axis: int, size: int) -> Array:
    steps = np.arange(size)
    inside: Array = (boundary[:, axis, None] <= steps) & (steps < boundary[:, axis + 2, None])
    return inside


def host_labels(symbols: Array, boundary: Array, classes: int, blank: int, name: str) -> Array:
    """(B, S + 1): the class to emit at each position, and the blank where there is none."""
    rows, count = symbols.shape
    labels = np.full((rows, count + 1), blank, np.int64)
    np.copyto(labels[:, :count], symbols, where=(is_symbol := _within(boundary, 0, count)))
    if np.count_nonzero(is_bad := labels.view(np.uint64) >= classes):
        row, index = np.argwhere(is_bad)[0]
        raise ValueError(
            f"{name}[{row}, {index}] is {labels[row, index]} in row {row}, but there "
            f"are {classes} classes (0 to {classes - 1}); is that row's length right?"
        )
    # k2's losses take the blank as a symbol. With lengths, it is the sign of a wrong `blank`.
    if name != K2_NAMES.symbols and np.count_nonzero(is_bad := (symbols == blank) & is_symbol):
        row, index = np.argwhere(is_bad)[0]
        raise ValueError(
            f"{name}[{row}, {index}] is {blank} in row {row}, which is the blank; targets must not "
            "contain it, so is `blank` right?"
        )
    return labels


def check_ranges(ranges: Array, boundary: Array, symbols: int) -> None:
    starts = ranges[:, :, :1]
    is_bad = (ranges != starts + np.arange(ranges.shape[2])) | (starts.view(np.uint64) > symbols)
    if np.count_nonzero(is_bad):
        for row, frame, _ in np.argwhere(is_bad & _within(boundary, 1, starts.shape[1])[..., None]):
            raise ValueError(
                f"ranges[{row}, {frame}] is {ranges[row, frame].tolist()} in row {row}, but it "
                f"must count up by one, from a position between 0 and {symbols}"
            )


def check_positions(ranges: Array, positions: int) -> None:
    if np.count_nonzero(is_bad := (ranges < 0) | (ranges >= positions)):
        row, frame, _ = np.argwhere(is_bad)[0]
        raise ValueError(
            f"ranges[{row}, {frame}] is {ranges[row, frame].tolist()} in row {row}, "
            f"but lm has {positions} positions (0 to {positions - 1}) in do_rnnt_pruning"
        )


_put_off: deque[tuple[weakref.ref[Tensor], int]] = deque(maxlen=64)


def check_positions_later(ranges: Tensor, positions: int) -> None:
    """Leave `check_positions` to the next pruned loss, which waits anyway."""
    _put_off.append((weakref.ref(ranges), positions))


def _positions_due(ranges: Tensor) -> int:
    """Those that were put off for these ranges, or -1. Any other ranges are checked now."""
    due = -1
    while _put_off:
        try:
            reference, positions = _put_off.popleft()
        except IndexError:  # another thread took the last
            break
        if (other := reference()) is ranges:
            due = positions if due < 0 else min(due, positions)
        elif other is not None:
            check_positions(fetched(other)[0], positions)
    return due


def cell_labels(
    labels: Array, boundary: Array, frames: int, width: int, ranges: Array | None
) -> Array:
    """(B, T, R): the label of each cell that lies within its row, and -1 for the others."""
    cells = np.empty((len(labels), frames, width), np.int64)
    for row, (first, begin, last, end) in enumerate(boundary.tolist() if width else ()):
        own = np.full(labels.shape[1] + width, -1, np.int64)
        own[first : last + 1], cells[row] = labels[row, first : last + 1], -1
        cells[row, begin:end] = own[:width] if ranges is None else own[ranges[row, begin:end]]
    return cells


def _targets(
    symbols: Tensor,
    boundary: Tensor | None,
    ranges: Tensor | None,
    sizes: list[int],
    names: list[str],
    device: torch.device,
) -> tuple[Tensor, ...]:
    (rows, count), (frames, width, classes, blank) = symbols.shape, sizes
    positions = -1 if ranges is None else _positions_due(ranges)

    def check_on_host() -> tuple[Array, Array, Array | None]:
        given, edges, kept = fetched(symbols, boundary, ranges)
        edges = host_boundary(edges, rows, count, frames, Names(*names))
        if kept is not None:
            check_ranges(kept, edges, count)
        if positions >= 0:
            check_positions(kept, positions)
        return host_labels(given, edges, classes, blank, names[0]), edges, kept

    if kernels.name(device) == "triton":
        given = symbols, boundary, ranges
        moved = [x if x is None or x.device == device else move(x, device) for x in given]
        refused = -1 if names[0] == K2_NAMES.symbols else blank
        triton_kernels: Any = kernels(device)
        flag, found = triton_kernels.flagged_targets(*moved, (*sizes, refused, positions))
        if all(x is None or on_host(x) for x in given) or flag.item():
            check_on_host()
        return tuple(found)
    labels, edges, kept = check_on_host()
    starts = np.empty((rows, 0), np.int64)
    if kept is not None:
        starts = kept[..., 0] * _within(edges, 1, frames)
    cells = cell_labels(labels, edges, frames, width, kept)
    return tuple([upload(x, device) for x in (labels, edges, cells, starts)])


def _fake_targets(
    symbols: Tensor,
    _: object,
    ranges: Tensor | None,
    sizes: list[int],
    __: object,
    device: torch.device,
) -> tuple[Tensor, ...]:
    boundary = torch.empty((symbols.shape[0], 4), dtype=torch.int64, device=device)
    return tuple(Targets.empty(boundary, symbols.shape[1], sizes[0], sizes[1], ranges is not None))


def _boundary(
    boundary: Tensor | None, rows: int, symbols: int, frames: int, device: torch.device
) -> Tensor:
    return upload(host_boundary(fetched(boundary)[0], rows, symbols, frames), device)


_targets_operator = integer_operator(
    "_transducer_targets(Tensor symbols, Tensor? boundary, Tensor? ranges, SymInt[] sizes, "
    "str[] names, Device device) -> (Tensor, Tensor, Tensor, Tensor)",
    _targets,
    _fake_targets,
)


def checked_targets(
    symbols: Tensor,
    boundary: Tensor | None,
    ranges: Tensor | None,
    sizes: list[int],
    names: Names,
    device: torch.device,
) -> Targets:
    """`sizes` are the frames, the width of `cells`, the classes and the blank."""
    return Targets(*_targets_operator(symbols, boundary, ranges, sizes, list(names), device))


# A checked copy on the device.
checked_boundary = integer_operator(
    "_transducer_boundary(Tensor? boundary, SymInt rows, SymInt symbols, SymInt frames, "
    "Device device) -> Tensor",
    _boundary,
    lambda _, rows, *rest: torch.empty((rows, 4), dtype=torch.int64, device=rest[-1]),
)
