"""The transducer's checks. Those of values are one step, so a call waits for a GPU once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer.lattice import MAX_CELLS
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import (
    MAX_CLASSES,
    MAX_FRAMES,
    Integers,
    as_int,
    as_integers,
    one_per_row,
)
from k2grad.runtime.devices import move, to_host, upload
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


def check_size(frames: int, width: int, classes: int = 1) -> None:
    if frames > MAX_FRAMES or classes > MAX_CLASSES or frames * width > MAX_CELLS:
        raise ValueError(
            f"a row has {frames} frames, {width} positions a frame and {classes} classes; the "
            f"limits are {MAX_FRAMES} frames, {MAX_CLASSES} classes, and {MAX_CELLS} for frames "
            "times positions"
        )


def checked_blank(name: str, blank: Any, classes: int) -> int:
    """A negative class counts from the end."""
    index = as_int(name, blank)
    if not -classes <= index < classes:
        raise ValueError(f"{name} is {index}, but there are {classes} classes")
    return index + classes if index < 0 else index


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
    return torch.nn.functional.pad(torch.stack([first.long(), second.long()], 1), (2, 0))


def on_host(*tensors: Tensor | None) -> list[Any]:
    """Int64 arrays that nobody else holds, after one wait. None stays None."""
    fetched = iter(to_host(*(x for x in tensors if x is not None)))
    return [x if x is None else next(fetched).numpy().astype(np.int64, order="C") for x in tensors]


def host_boundary(
    boundary: Array | None, rows: int, symbols: int, frames: int, names: Names = K2_NAMES
) -> Array:
    if boundary is None:
        return np.tile(np.array([0, 0, symbols, frames], np.int64), (rows, 1))
    begins, ends = boundary[:, :2], boundary[:, 2:]
    is_bad = (begins < 0) | (begins > ends) | (ends > np.array([symbols, frames]))
    if is_bad.any():
        row, axis = np.argwhere(is_bad)[0]
        name, limit, unit = (
            (names.frame_counts, frames, "frames")
            if axis
            else (names.symbol_counts, symbols, "symbols")
        )
        raise ValueError(
            f"{name} gives row {row} the {unit} from {begins[row, axis]} to {ends[row, axis]}, "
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
    np.copyto(labels[:, :count], symbols, where=_within(boundary, 0, count))
    if (is_bad := (labels < 0) | (labels >= classes)).any():
        row, place = np.argwhere(is_bad)[0]
        raise ValueError(
            f"{name}[{row}, {place}] is {labels[row, place]} in row {row}, but there "
            f"are {classes} classes (0 to {classes - 1}); is that row's length right?"
        )
    return labels


def check_ranges(ranges: Array, boundary: Array, symbols: int) -> None:
    starts = ranges[:, :, :1]
    is_bad = (ranges != starts + np.arange(ranges.shape[2])) | (starts < 0) | (starts > symbols)
    if is_bad.any():
        for row, frame, _ in np.argwhere(is_bad & _within(boundary, 1, starts.shape[1])[..., None]):
            raise ValueError(
                f"ranges[{row}, {frame}] is {ranges[row, frame].tolist()} in row {row}, but it "
                f"must count up by one, from a position between 0 and {symbols}"
            )


def _targets(
    symbols: Tensor,
    boundary: Tensor | None,
    ranges: Tensor | None,
    frames: int,
    classes: int,
    blank: int,
    names: list[str],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    given, edges, kept = on_host(symbols, boundary, ranges)
    rows, count = symbols.shape
    edges = host_boundary(edges, rows, count, frames, Names(*names))
    if kept is not None:
        check_ranges(kept, edges, count)
    return upload(host_labels(given, edges, classes, blank, names[0]), device), upload(
        edges, device
    )


def _fake_targets(symbols: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, count = symbols.shape
    sizes = (rows, count + 1), (rows, 4)
    return tuple(torch.empty(size, dtype=torch.int64, device=rest[-1]) for size in sizes)


def _boundary(
    boundary: Tensor | None, rows: int, symbols: int, frames: int, device: torch.device
) -> Tensor:
    return upload(host_boundary(on_host(boundary)[0], rows, symbols, frames), device)


# Both give checked copies on the device: the labels and the boundary, or the boundary alone.
checked_targets = integer_operator(
    "_transducer_targets(Tensor symbols, Tensor? boundary, Tensor? ranges, SymInt frames, "
    "SymInt classes, SymInt blank, str[] names, Device device) -> (Tensor, Tensor)",
    _targets,
    _fake_targets,
)
checked_boundary = integer_operator(
    "_transducer_boundary(Tensor? boundary, SymInt rows, SymInt symbols, SymInt frames, "
    "Device device) -> Tensor",
    _boundary,
    lambda _, rows, *rest: torch.empty((rows, 4), dtype=torch.int64, device=rest[-1]),
)
