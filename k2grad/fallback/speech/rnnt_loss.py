"""k2's transducer module: k2grad's losses, and the steps of them that k2 also offers alone.

Each `get_*_logprobs` function returns `(px, py)` for `mutual_information_recursion`. px is
(B, S, T + 1) for the type "regular", with -inf at each row's end frame, and else (B, S, T). py is
(B, S + 1, T).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer import bands, checks, inputs, totals
from k2grad.ops.transducer.lattice import Targets
from k2grad.ops.transducer.losses import (
    rnnt_loss,
    rnnt_loss_pruned,
    rnnt_loss_simple,
    rnnt_loss_smoothed,
)
from k2grad.ops.transducer.pruning import do_rnnt_pruning, get_rnnt_prune_ranges, ranges_by
from k2grad.runtime.checks import as_integers
from k2grad.runtime.devices import move

__all__ = [
    "do_rnnt_pruning",
    "fix_for_boundary",
    "get_hat_logprobs_pruned",
    "get_rnnt_logprobs",
    "get_rnnt_logprobs_joint",
    "get_rnnt_logprobs_pruned",
    "get_rnnt_logprobs_smoothed",
    "get_rnnt_prune_ranges",
    "get_rnnt_prune_ranges_deprecated",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]


def fix_for_boundary(px: Tensor, boundary: Tensor | None = None) -> Tensor:
    """Forbid symbols at each row's end frame, in place as in k2.

    Args:
        px: (B, S, T + 1).
        boundary: (B, 4), or None to change nothing.

    Returns:
        `px`, with -inf there.
    """
    if boundary is None:
        return px
    frames = torch.arange(px.shape[2], device=px.device)
    return px.masked_fill_(frames == boundary[:, 3, None, None], -math.inf)


def _px_and_py(
    given: inputs.Logits | inputs.Smoothed,
    symbols: Tensor,
    rnnt_type: str,
    ranges: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As in k2, the cells in padding are computed too, with their symbols if those are classes."""
    checks.check_rnnt_type(rnnt_type)
    (labels, _, cells, starts), (rows, frames, *_, classes) = given.targets, given.scores[0].shape
    padded = pad(
        move(as_integers("symbols", symbols), labels.device, torch.int64), (0, 1), value=-1
    )
    labels = torch.where((padded >= 0) & (padded < classes), padded, labels).contiguous()
    whole = checks.checked_boundary(None, rows, labels.shape[1] - 1, frames, labels.device)
    if ranges is None:
        cells = labels[:, None, : cells.shape[2]].expand_as(cells)
    else:
        ranges = move(as_integers("ranges", ranges), labels.device, torch.int64)
        starts, indices = ranges[:, :, 0], ranges.clamp(0, labels.shape[1] - 1)
        cells = (
            labels.gather(1, indices.flatten(1)).view_as(ranges).masked_fill(indices != ranges, -1)
        )
    computed = Targets(labels, whole, cells.contiguous(), starts)
    emit, blank, _, boundary, count, dtype, _ = (
        bands.of_logits(given, computed)
        if isinstance(given, inputs.Logits)
        else bands.of_pairs(given, computed)
    )
    if rnnt_type == "constrained":
        emit = totals.constrained(emit, blank)
    if ranges is not None:
        offsets = torch.arange(count + 1, device=starts.device) - starts[:, :, None]
        kept = offsets.clamp(0, emit.shape[2] - 1)
        emit, blank = (
            x.gather(2, kept).masked_fill(kept != offsets, -math.inf) for x in (emit, blank)
        )
    px = totals.by_position(emit[:, :, :-1], dtype)
    if rnnt_type == "regular":
        px = fix_for_boundary(pad(px, (0, 1), value=-math.inf), boundary)
    return px, totals.by_position(blank, dtype)


def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(B, S + 1, C) and (B, T, C) logits -> the arcs' scores that `rnnt_loss_simple` sums.

    Args:
        lm: (B, S + 1, C): the decoder's logits.
        am: (B, T, C): the encoder's logits.
        symbols: (B, S): the targets.
        termination_symbol: The class of the blank.
        rnnt_type: "regular", "modified" or "constrained".
        boundary: (B, 4), as in `rnnt_loss`.

    Returns:
        px and py, for `mutual_information_recursion`.
    """
    given = inputs.of_pairs(lm, am, symbols, termination_symbol, boundary)
    return _px_and_py(given, symbols, rnnt_type)


def get_rnnt_logprobs_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """(B, S + 1, C) and (B, T, C) logits -> the arcs' scores that `rnnt_loss_smoothed` sums.

    Args:
        lm: (B, S + 1, C): the decoder's logits.
        am: (B, T, C): the encoder's logits.
        symbols: (B, S): the targets.
        termination_symbol: The class of the blank.
        lm_only_scale: The weight of `lm` alone.
        am_only_scale: The weight of `am` with the batch's unigram.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: "regular", "modified" or "constrained".

    Returns:
        px and py, for `mutual_information_recursion`.
    """
    scales = lm_only_scale, am_only_scale
    given = inputs.of_pairs(lm, am, symbols, termination_symbol, boundary, *scales)
    return _px_and_py(given, symbols, rnnt_type)


def get_rnnt_logprobs_joint(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A joiner's (B, T, S + 1, C) logits -> the arcs' scores that `rnnt_loss` sums.

    Args:
        logits: (B, T, S + 1, C).
        symbols: (B, S): the targets.
        termination_symbol: The class of the blank.
        rnnt_type: "regular", "modified" or "constrained".
        boundary: (B, 4), as in `rnnt_loss`.

    Returns:
        px and py, for `mutual_information_recursion`.
    """
    given = inputs.of_logits(logits, symbols, termination_symbol, boundary)
    return _px_and_py(given, symbols, rnnt_type)


def get_rnnt_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """A joiner's (B, T, R, C) logits -> the arcs' scores that `rnnt_loss_pruned` sums.

    Args:
        logits: (B, T, R, C).
        symbols: (B, S): the targets.
        ranges: (B, T, R), from `get_rnnt_prune_ranges`.
        termination_symbol: The class of the blank.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: "regular", "modified" or "constrained".

    Returns:
        px and py for the full lattice, which are -inf outside `ranges`.
    """
    given = inputs.of_logits(logits, symbols, termination_symbol, boundary, ranges)
    return _px_and_py(given, symbols, rnnt_type, ranges)


def get_hat_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """`get_rnnt_logprobs_pruned`, for `use_hat_loss=True`.

    Args:
        logits: (B, T, R, C).
        symbols: (B, S): the targets.
        ranges: (B, T, R), from `get_rnnt_prune_ranges`.
        termination_symbol: The class of the blank, which must be 0.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: "regular", "modified" or "constrained".

    Returns:
        px and py for the full lattice, which are -inf outside `ranges`.
    """
    given = inputs.of_logits(logits, symbols, termination_symbol, boundary, ranges, use_hat=True)
    return _px_and_py(given, symbols, rnnt_type, ranges)


def _most_occupied(emit: Tensor, blank: Tensor, _: Tensor, width: int) -> Tensor:
    by_cell = blank + pad(emit[:, :, : blank.shape[2]], (0, 0, 0, 1))
    running = pad(by_cell, (0, 0, 1, 0)).cumsum(1)
    return (running[:, width:] - running[:, :-width]).argmax(1)


def get_rnnt_prune_ranges_deprecated(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int
) -> Tensor:
    """`get_rnnt_prune_ranges` by k2's earlier rule: the window whose cells are most occupied.

    Args:
        px_grad: (B, S, T + 1) or (B, S, T).
        py_grad: (B, S + 1, T).
        boundary: (B, 4), as in `rnnt_loss`.
        s_range: The positions to keep in each frame.

    Returns:
        (B, T, R) int64 positions.

    Raises:
        ValueError: If a shape or a boundary does not fit, or `s_range` is below 1.
    """
    return ranges_by(_most_occupied, px_grad, py_grad, boundary, s_range)
