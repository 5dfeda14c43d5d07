"""Forced alignment, and the frames that a CTC target needs."""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cpu.align import best_paths
from k2grad.kernels.cpu.ctc import min_frames
from k2grad.ops.checks import as_int, as_integers
from k2grad.ops.function import eager
from k2grad.ops.fused import Integers, checked_targets, kernel_input, one_per_row
from k2grad.ops.fused_inputs import frames_of, segments_of, targets_of, unchecked_targets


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
    rows, num_frames, classes = values.shape
    lengths = one_per_row("input_lengths", input_lengths, rows)
    segments = segments_of("input_lengths", lengths, values.shape)
    spelled = targets_of(
        checked_targets(targets, rows),
        one_per_row("target_lengths", target_lengths, rows),
        as_int("blank", blank),
        segments,
        classes,
    )
    path = np.full((rows, num_frames), -1, np.int64)
    scores = torch.from_numpy(best_paths(frames_of(values, segments), spelled, classes, path))
    labels = torch.from_numpy(path).to(log_probs.device)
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
    spelled = unchecked_targets(
        checked_targets(targets, rows), one_per_row("target_lengths", lengths, rows), 0
    )
    return torch.from_numpy(min_frames(spelled)).to(lengths.device)
