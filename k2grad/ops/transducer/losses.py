"""The transducer losses, with k2's arguments."""

import torch
from torch import Tensor

from k2grad.ops.transducer import checks, inputs, totals
from k2grad.ops.transducer.operations import lattice_totals
from k2grad.ops.transducer.pruning import check_px_and_py
from k2grad.runtime.checks import Integers
from k2grad.runtime.versions import eager_on_old_torch

MaybeWithOccupancies = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


@eager_on_old_torch
def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Integers | None = None, return_grad: bool = False
) -> MaybeWithOccupancies:
    """The scores of a transducer lattice's arcs -> (B,): the log of the sum over its paths.

    A cell (s, t) has consumed s symbols and t frames.

    Args:
        px: (B, S, T + 1): the arcs from (s, t) to (s + 1, t). If it is (B, S, T), they lead to
            (s + 1, t + 1).
        py: (B, S + 1, T): the arcs from (s, t) to (s, t + 1).
        boundary: (B, 4): each row's first s and t, then its last s and t. None is [0, 0, S, T].
        return_grad: Whether to return the arcs' occupancies too.

    Returns:
        The totals, which are -inf for a row with no path. With `return_grad`, the pair
            `(totals, (px_grad, py_grad))`, where those two are constants to autograd.

    Raises:
        ValueError: A shape or a boundary does not fit.

    Examples:
        One symbol can come before, between or after two frames:

        >>> import torch, k2grad
        >>> total = k2grad.mutual_information_recursion(torch.zeros(1, 1, 3), torch.zeros(1, 2, 2))
        >>> round(total.exp().item(), 4)
        3.0
    """
    check_px_and_py("px", px, "py", py)
    (rows, positions, frames), dtype = py.shape, inputs.result_dtype(px, py)
    given = checks.boundary_of(boundary, rows)
    edges = checks.checked_boundary(given, rows, positions - 1, frames, py.device)
    is_regular = False
    if px.shape[2] > frames:  # a branch, since torch 2.4 cannot compile bool() of sizes
        is_regular = True
    bands = px.to(dtype).transpose(1, 2), py.to(dtype).transpose(1, 2)
    durations: list[int] = []
    lattice = *bands, None, edges, positions - 1, is_regular, dtype == torch.float64, durations
    if not return_grad:
        return lattice_totals(*lattice).to(dtype)
    sums, emit, blank = lattice_totals.with_gradients(*lattice)
    return sums.to(dtype), (totals.by_position(emit, dtype), totals.by_position(blank, dtype))


@eager_on_old_torch
def rnnt_loss(
    logits: Tensor,
    symbols: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """A joiner's (B, T, S + 1, C) logits -> the exact transducer loss.

    It includes the log-softmax, and keeps no copy of the logits, so do not edit them before
    backward. A row with no path has loss +inf and gradient 0.

    Args:
        logits: (B, T, S + 1, C): rows, frames, symbols so far, and classes.
        symbols: (B, S): the targets, with anything as padding.
        termination_symbol: The class of the blank. A negative one counts from the end.
        boundary: (B, 4): each row's first symbol and frame, then its end symbol and frame. That is
            usually [0, 0, its symbols, its frames]. None is [0, 0, S, T].
        rnnt_type: "regular" allows any number of symbols in a frame. "modified" allows one, in
            place of the blank. "constrained" allows one, and then the blank.
        delay_penalty: If positive, a symbol at frame t gains this much for each frame by which t
            is before the middle of its row, which teaches a streaming model to emit early.
        reduction: "none", "sum" or "mean", which is over the rows.

    Returns:
        (B,) losses with "none", else one. They are float64 for float64 input, else float32.

    Raises:
        ValueError: A shape, a boundary or a symbol does not fit, or an option is unknown.
        TypeError: `logits` does not hold floats, or `symbols` or `boundary` no integers.

    Examples:
        The symbol comes in one of two frames, and each of those paths has three arcs:

        >>> import torch, k2grad
        >>> loss = k2grad.rnnt_loss(torch.zeros(1, 2, 2, 2), torch.tensor([[1]]), 0)
        >>> round(loss.neg().exp().item(), 4)
        0.25
    """
    options = totals.checked_options(rnnt_type, delay_penalty, reduction)
    return totals.loss(inputs.of_logits(logits, symbols, termination_symbol, boundary), options)[0]


@eager_on_old_torch
def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Integers,
    ranges: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """A joiner's (B, T, R, C) logits -> the transducer loss of the paths within `ranges`.

    Like `rnnt_loss`, it includes the log-softmax and keeps no copy of the logits.

    Args:
        logits: (B, T, R, C): the joiner's output on the results of `do_rnnt_pruning`.
        symbols: (B, S): the targets, with anything as padding.
        ranges: (B, T, R), from `get_rnnt_prune_ranges`.
        termination_symbol: The class of the blank.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: As in `rnnt_loss`, and the same as in the loss that gave the ranges.
        delay_penalty: As in `rnnt_loss`.
        reduction: "none", "sum" or "mean", which is over the rows.
        use_hat_loss: Whether the blank, which must be class 0, has the probability
            `sigmoid(logits[..., 0])`. The other classes share the rest by their own softmax.

    Returns:
        (B,) losses with "none", else one. They are float64 for float64 input, else float32.

    Raises:
        ValueError: A shape, a boundary, a range or a symbol does not fit, or an option is unknown.
        TypeError: `logits` does not hold floats, or `symbols`, `ranges` or `boundary` no integers.

    Examples:
        >>> import torch, k2grad
        >>> am, lm, symbols = torch.randn(1, 9, 5), torch.randn(1, 4, 5), torch.tensor([[1, 2, 4]])
        >>> simple, occupancies = k2grad.rnnt_loss_simple(lm, am, symbols, 0, return_grad=True)
        >>> ranges = k2grad.get_rnnt_prune_ranges(*occupancies, None, s_range=2)
        >>> am_kept, lm_kept = k2grad.do_rnnt_pruning(am, lm, ranges)
        >>> bool(k2grad.rnnt_loss_pruned(am_kept + lm_kept, symbols, ranges, 0) >= simple)
        True
    """
    if ranges is None:
        raise TypeError("ranges must be a (B, T, R) tensor, from get_rnnt_prune_ranges")
    options = totals.checked_options(rnnt_type, delay_penalty, reduction)
    given = inputs.of_logits(
        logits, symbols, termination_symbol, boundary, ranges, use_hat=bool(use_hat_loss)
    )
    return totals.loss(given, options)[0]


@eager_on_old_torch
def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> MaybeWithOccupancies:
    """(B, S + 1, C) and (B, T, C) logits -> the exact transducer loss of the joiner `am + lm`.

    It never holds the (B, T, S + 1, C) sum.

    Args:
        lm: (B, S + 1, C): the decoder's logits.
        am: (B, T, C): the encoder's logits.
        symbols: (B, S): the targets, with anything as padding.
        termination_symbol: The class of the blank.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: As in `rnnt_loss`.
        delay_penalty: As in `rnnt_loss`.
        reduction: "none", "sum" or "mean", which is over the rows.
        return_grad: Whether to return the occupancies that `get_rnnt_prune_ranges` takes.

    Returns:
        The loss, as from `rnnt_loss`. With `return_grad`, the pair `(loss, (px_grad, py_grad))`.

    Raises:
        ValueError: A shape, a boundary or a symbol does not fit, or an option is unknown.
    """
    options = boundary, rnnt_type, delay_penalty, reduction, return_grad
    return rnnt_loss_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, *options)


@eager_on_old_torch
def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> MaybeWithOccupancies:
    """(B, S + 1, C) and (B, T, C) logits -> `rnnt_loss_simple`, with each part's own say mixed in.

    An arc's score is a weighted mean of three log-softmaxes: of `am + lm`, of `lm`, and of `am`
    plus the log of a unigram. The unigram is the mean of `softmax(lm)` over the batch's real
    positions, so with an `am_only_scale` each row's loss depends on the other rows' `lm`.

    Args:
        lm: (B, S + 1, C): the decoder's logits.
        am: (B, T, C): the encoder's logits.
        symbols: (B, S): the targets, with anything as padding.
        termination_symbol: The class of the blank.
        lm_only_scale: The weight of `lm` alone.
        am_only_scale: The weight of `am` with the unigram. `am + lm` has what is left of 1.
        boundary: (B, 4), as in `rnnt_loss`.
        rnnt_type: As in `rnnt_loss`.
        delay_penalty: As in `rnnt_loss`.
        reduction: "none", "sum" or "mean", which is over the rows.
        return_grad: Whether to return the occupancies that `get_rnnt_prune_ranges` takes.

    Returns:
        The loss, as from `rnnt_loss`. With `return_grad`, the pair `(loss, (px_grad, py_grad))`.

    Raises:
        ValueError: A shape, a boundary or a symbol does not fit, or an option is unknown.
    """
    options = totals.checked_options(rnnt_type, delay_penalty, reduction, return_grad)
    scales = lm_only_scale, am_only_scale
    given = inputs.of_pairs(lm, am, symbols, termination_symbol, boundary, *scales)
    found = totals.loss(given, options)
    return (found[0], (found[1], found[2])) if return_grad else found[0]
