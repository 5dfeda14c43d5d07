"""Chooses a narrow band of a transducer's lattice, and takes the joiner's inputs for it."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.index.functions import trusted_rows
from k2grad.ops.transducer import checks
from k2grad.ops.transducer.inputs import result_dtype
from k2grad.ops.transducer.lattice import eager_triton, kernels
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import Integers, as_int, check_floats, check_same_device, check_tensor
from k2grad.runtime.devices import move, on_host, upload
from k2grad.runtime.operators import integer_operator
from k2grad.runtime.versions import eager_on_old_torch, is_compiling

BestWindows = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def check_px_and_py(px_name: str, px: Tensor, py_name: str, py: Tensor) -> None:
    check_floats(px_name, px, 3, "(B, S, T + 1) or (B, S, T)")
    check_floats(py_name, py, 3, "(B, S + 1, T)")
    check_same_device(px_name, px, py_name, py)
    rows, positions, frames = py.shape
    if px.shape[0] != rows or px.shape[1] != positions - 1 or not 0 <= px.shape[2] - frames <= 1:
        raise ValueError(
            f"{px_name} must have shape (B, S, T + 1) or (B, S, T), and {py_name} (B, S + 1, T), "
            f"but they have {tuple(px.shape)} and {tuple(py.shape)}"
        )
    checks.check_size(frames, positions)


@functools.cache
def _warn_of_widening(asked: int) -> None:
    warnings.warn(
        f"k2grad: s_range={asked} can leave a row with no path, so get_rnnt_prune_ranges widens "
        "it for each batch that needs more. Take the width from the shape of its result",
        UserWarning,
        stacklevel=2,
    )


def _width(asked: int, positions: int, boundary: Array, is_regular: bool, is_fixed: bool) -> int:
    # Occupancies do not tell "modified", for which 1 would do, from "constrained".
    width = min(max(asked, 2), positions)
    symbols, frames = (boundary[:, 2:] - boundary[:, :2]).T
    needed = ((symbols - 1) // np.maximum(frames, 1) + 2) * (frames > 0) * is_regular
    if needed.max(initial=0) > width:
        row = needed.argmax()
        if is_fixed:
            raise ValueError(
                f"row {row} has {symbols[row]} symbols in {frames[row]} frames, and needs an "
                f"s_range of {needed[row]}, not {asked}; under torch.compile it cannot be widened"
            )
        width = int(needed[row])
    if width > asked:
        _warn_of_widening(asked)
    return width


def _ranges(
    px_grad: Tensor,
    py_grad: Tensor,
    boundary: Tensor | None,
    s_range: int,
    is_fixed: bool,
    best_windows: BestWindows | None = None,
) -> Tensor:
    (rows, positions, frames), device = py_grad.shape, py_grad.device
    edges = checks.host_boundary(checks.fetched(boundary)[0], rows, positions - 1, frames)
    is_regular, boundary = px_grad.shape[2] > frames, upload(edges, device)
    width = _width(s_range, positions, edges, is_regular, is_fixed)
    wanted = (best_windows or kernels(device).best_windows)(px_grad, py_grad, boundary, width)
    return kernels(device).connected_ranges(wanted, boundary, width, width - 1 if is_regular else 1)


def _fake_ranges(_: Tensor, py_grad: Tensor, __: object, s_range: int, ___: bool) -> Tensor:
    rows, positions, frames = py_grad.shape
    width = torch.sym_min(torch.sym_max(s_range, 2), positions)
    return py_grad.new_empty((rows, frames, width), dtype=torch.int64)


_ranges_operator = integer_operator(
    "_transducer_ranges(Tensor px_grad, Tensor py_grad, Tensor? boundary, SymInt s_range, "
    "bool is_fixed) -> Tensor",
    _ranges,
    _fake_ranges,
)


def ranges_by(
    best_windows: BestWindows | None,
    px_grad: Tensor,
    py_grad: Tensor,
    boundary: Integers | None,
    s_range: int,
) -> Tensor:
    """`get_rnnt_prune_ranges`, with another rule for each frame's best window if one is given."""
    check_px_and_py("px_grad", px_grad, "py_grad", py_grad)
    if (asked := as_int("s_range", s_range)) < 1:
        raise ValueError(f"s_range must be at least 1, not {asked}")
    dtype = result_dtype(px_grad, py_grad)
    given = checks.boundary_of(boundary, py_grad.shape[0])
    arguments = px_grad.detach().to(dtype), py_grad.detach().to(dtype), given, asked
    if best_windows is not None:
        return _ranges(*arguments, False, best_windows)
    ranges: Tensor = _ranges_operator(*arguments, is_compiling())
    return ranges


@eager_on_old_torch
def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Integers | None, s_range: int
) -> Tensor:
    """A lattice's occupancies -> (B, T, R): the R positions of each frame that are worth keeping.

    The windows join up, so a row that has a path keeps one, unless scores of -inf block it.

    Args:
        px_grad: (B, S, T + 1), or (B, S, T) unless the type is "regular", from
            `rnnt_loss_simple` or `rnnt_loss_smoothed` with `return_grad=True`.
        py_grad: (B, S + 1, T), from the same call.
        boundary: (B, 4), as in that call.
        s_range: The R that you want. R is at most S + 1. It is widened, with one warning, to 2
            and to what a row with many symbols a frame needs.

    Returns:
        Int64 positions, which count up by one within a frame.

    Raises:
        ValueError: A shape or a boundary does not fit, or `s_range` is below 1. Under
            torch.compile, where R cannot depend on the lengths, also if a row needs a wider one.
    """
    return ranges_by(None, px_grad, py_grad, boundary, s_range)


def _lm_rows(ranges: Tensor, positions: int, device: torch.device) -> Tensor:
    """Checked ranges, as an index into lm's first two axes together."""
    (kept,) = checks.fetched(ranges)
    checks.check_positions(kept, positions)
    kept += positions * np.arange(len(kept))[:, None, None]
    return upload(kept.ravel(), device)


_lm_rows_operator = integer_operator(
    "_transducer_lm_rows(Tensor ranges, SymInt positions, Device device) -> Tensor",
    _lm_rows,
    lambda ranges, _, device: torch.empty(ranges.numel(), dtype=torch.int64, device=device),
)


@eager_on_old_torch
def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Integers) -> tuple[Tensor, Tensor]:
    """(B, T, E) and (B, S + 1, D) -> a joiner's inputs at the positions that were kept.

    Args:
        am: (B, T, E): the encoder's output.
        lm: (B, S + 1, D): the decoder's output.
        ranges: (B, T, R), from `get_rnnt_prune_ranges`.

    Returns:
        `am` as a (B, T, R, E) view, and (B, T, R, D) with `lm[b, ranges[b, t, r]]`.

    Raises:
        ValueError: A shape does not fit, or a position is not in `lm`. So that this call need not
            wait for a GPU, such a position gives NaN there, and `rnnt_loss_pruned` raises.
    """
    check_tensor("am", am, 3, "(B, T, E)")
    check_tensor("lm", lm, 3, "(B, S + 1, D)")
    rows, frames, _ = am.shape
    if lm.shape[0] != rows:
        raise ValueError(f"lm has {lm.shape[0]} rows, but am has {rows}")
    kept = checks.shaped_integers("ranges", ranges, "(B, T, R)", rows, frames, None)
    repeated = am.unsqueeze(2).expand(-1, -1, kept.shape[2], -1)
    if lm.is_floating_point() and (triton_kernels := eager_triton("pruning", lm, kept)):
        if on_host(kept):
            checks.check_positions(kept.numpy(), lm.shape[1])
        else:
            checks.check_positions_later(kept, lm.shape[1])
        return repeated, triton_kernels.pruned_lm(lm, move(kept, lm.device))
    index = _lm_rows_operator(kept, lm.shape[1], lm.device)
    return repeated, trusted_rows(lm.flatten(0, 1), index).view(*kept.shape, lm.shape[2])
