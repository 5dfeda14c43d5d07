"""Forced alignment, and the frames that a CTC target needs."""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc.targets import checked_ctc, checked_targets, ctc_arguments, unchecked_targets
from k2grad.ops.ctc.totals import kernels
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.checks import Integers, as_integers, kernel_input, one_per_row
from k2grad.runtime.devices import to_host
from k2grad.runtime.frames import Request
from k2grad.runtime.versions import eager


@eager
def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """(N, T, C) and padded (N, U) -> the best CTC path's labels (N, T) and log-probs (N, T).

    Padding gets -1 and 0. A row with no path gets -1 and -inf throughout, and a row with NaN
    on a path gets -1 and NaN. The log-probs are differentiable.
    """
    values = kernel_input(log_probs)
    arguments = ctc_arguments(values.shape[0], targets, input_lengths, target_lengths, blank)
    segments, spelled = checked_ctc(values.shape, *arguments)
    labels, scores = kernels(values.device).align(Request(values.detach(), segments), spelled)
    filler = scores.masked_fill(scores > -math.inf, 0.0).to(log_probs)
    chosen = log_probs.gather(2, labels.clamp(min=0)[:, :, None])[:, :, 0]
    return labels, torch.where(labels >= 0, chosen, filler[:, None])


@eager
def ctc_min_frames(targets: Tensor, target_lengths: Integers) -> Tensor:
    """Padded (N, U) or concatenated targets -> (N,) int64: the frames that each one needs.

    That is a frame a token, and one more between repeats. A row with fewer has no path.
    """
    lengths = as_integers("target_lengths", target_lengths)
    rows = lengths.numel()
    given = to_host(checked_targets(targets, rows), one_per_row("target_lengths", lengths, rows))
    tokens, starts, sizes, _ = unchecked_targets(given[0], given[1], 0)
    repeats = splits_of(np.append(False, tokens[1:] == tokens[:-1]))  # before each place
    inner = repeats[starts + sizes] - repeats[starts + np.minimum(sizes, 1)]
    return torch.from_numpy(sizes + inner).to(lengths.device)
