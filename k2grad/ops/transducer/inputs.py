"""A loss's arguments, checked: a joiner's logits, or the two parts of the joiner am + lm."""

from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.lattice import Targets
from k2grad.runtime.checks import Integers, check_floats, check_same_device


def result_dtype(*inputs: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32


class Logits(NamedTuple):
    scores: tuple[Tensor]  # (B, T, R, C)
    targets: Targets
    blank: int
    first: int  # the first class of the softmax
    use_hat: bool
    clamp: float
    is_pruned: bool
    durations: list[int]
    fastemit_lambda: float


class Smoothed(NamedTuple):
    scores: tuple[Tensor, Tensor]  # am and lm
    targets: Targets
    blank: int
    lm_only_scale: float
    am_only_scale: float


def of_logits(
    logits: Tensor,
    symbols: Integers,
    blank: int,
    boundary: Integers | None,
    ranges: Integers | None = None,
    *,
    use_hat: bool = False,
    normalize: bool = True,
    clamp: float = -1.0,
    names: checks.Names = checks.K2_NAMES,
    durations: list[int] | None = None,
    fastemit_lambda: float = 0.0,
) -> Logits:
    """A joiner's output, for every position or for those in `ranges`. `durations` are checked."""
    check_floats("logits", logits, 4, "(B, T, S + 1, C)" if ranges is None else "(B, T, R, C)")
    rows, frames, width, classes = logits.shape
    checks.check_size(frames, width, classes)
    if not width:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, with no position in a frame")
    classes = checks.token_count(classes, durations := durations or [])
    blank = checks.checked_blank("the blank", blank, classes)
    if use_hat and blank != 0:
        raise ValueError(f"the HAT loss needs the blank to be class 0, but it is {blank}")
    count = width - 1 if ranges is None else None
    symbols = checks.shaped_integers(names.symbols, symbols, "(B, S)", rows, count)
    if ranges is not None:
        ranges = checks.shaped_integers("ranges", ranges, "(B, T, R)", rows, frames, width)
        checks.check_size(symbols.shape[1], width, unit="symbols")
    given, sizes = checks.boundary_of(boundary, rows), [frames, width, classes, blank]
    targets = checks.checked_targets(symbols, given, ranges, sizes, names, logits.device)
    first = int(use_hat) if normalize else classes
    return Logits(
        (logits,),
        targets,
        blank,
        first,
        use_hat,
        float(clamp),
        ranges is not None,
        durations,
        checks.checked_weight("fastemit_lambda", fastemit_lambda),
    )


def of_pairs(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    blank: int,
    boundary: Integers | None,
    lm_only_scale: float = 0.0,
    am_only_scale: float = 0.0,
) -> Smoothed:
    check_floats("lm", lm, 3, "(B, S + 1, C)")
    check_floats("am", am, 3, "(B, T, C)")
    check_same_device("lm", lm, "am", am)
    (rows, frames, classes), width = am.shape, lm.shape[1]
    if lm.shape[0] != rows or lm.shape[2] != classes or not width:
        raise ValueError(
            f"lm must have shape (B, S + 1, C) and am (B, T, C), "
            f"but they have {tuple(lm.shape)} and {tuple(am.shape)}"
        )
    checks.check_size(frames, width, classes)
    blank = checks.checked_blank("termination_symbol", blank, classes)
    symbols = checks.shaped_integers("symbols", symbols, "(B, S)", rows, width - 1)
    given, sizes = checks.boundary_of(boundary, rows), [frames, 0, classes, blank]
    targets = checks.checked_targets(symbols, given, None, sizes, checks.K2_NAMES, am.device)
    return Smoothed((am, lm), targets, blank, float(lm_only_scale), float(am_only_scale))
