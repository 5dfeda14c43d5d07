"""Forced alignment, and the frames that a CTC target needs."""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc.targets import (
    check_sizes,
    checked_targets,
    ctc_arguments,
    ctc_input,
    fetch_ctc,
    targets_from,
)
from k2grad.ops.ctc.totals import kernels
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.checks import Integers, as_integers, check_floats, one_per_row, segments_from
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
    """(N, T, C) log-probabilities and their targets -> the best CTC path of each row.

    Args:
        log_probs: (N, T, C): rows, frames and classes. The rows come first, unlike in `ctc_loss`.
        targets: Integers, padded to (N, U) or concatenated in 1-D. They hold no blank.
        input_lengths: (N,): the frames of each row.
        target_lengths: (N,): the tokens of each row.
        blank: The class of the blank.

    Returns:
        The path's labels (N, T), and their log-probabilities (N, T), which are differentiable.
            Padding has -1 and 0. A row with no path has -1 and -inf throughout, and a row with NaN
            on a path has -1 and NaN.

    Raises:
        ValueError: A shape, a length or a label does not fit `log_probs`.

    Examples:
        >>> import torch, k2grad
        >>> log_probs = torch.tensor([[[0.9, 0.1], [0.2, 0.8], [0.7, 0.3]]]).log()
        >>> labels, _ = k2grad.forced_align(log_probs, torch.tensor([[1]]), [3], [1])
        >>> labels.tolist()
        [[0, 1, 0]]
    """
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    arguments = ctc_arguments(log_probs.shape[0], targets, input_lengths, target_lengths, blank)
    values = ctc_input(log_probs, 1, arguments)
    tokens, spans, sizes, *_ = fetch_ctc(values.shape, arguments)
    segments, spelled = segments_from(spans), targets_from(tokens, sizes, arguments[3])
    labels, scores = kernels(values.device).align(Request(values.detach(), segments), spelled)
    filler = scores.masked_fill(scores > -math.inf, 0.0).to(log_probs)
    chosen = log_probs.gather(2, labels.clamp(min=0)[:, :, None])[:, :, 0]
    return labels, torch.where(labels >= 0, chosen, filler[:, None])


@eager
def ctc_min_frames(targets: Tensor, target_lengths: Integers) -> Tensor:
    """N targets -> (N,): the frames that each one needs. A row with fewer has no CTC path.

    Args:
        targets: Integers, padded to (N, U) or concatenated in 1-D.
        target_lengths: (N,): the tokens of each row.

    Returns:
        Int64 counts: a frame for each token, and one more for the blank between equal tokens.

    Raises:
        ValueError: The lengths do not fit the targets.

    Examples:
        >>> import torch, k2grad
        >>> k2grad.ctc_min_frames(torch.tensor([[1, 2, 3], [4, 4, 0]]), [3, 2]).tolist()
        [3, 3]
    """
    lengths = as_integers("target_lengths", target_lengths)
    rows = lengths.numel()
    given = to_host(checked_targets(targets, rows), one_per_row("target_lengths", lengths, rows))
    check_sizes(given[0].numpy(), given[1].numpy())
    tokens, starts, sizes, _ = targets_from(given[0].numpy(), given[1].numpy(), 0)
    repeats = splits_of(np.append(False, tokens[1:] == tokens[:-1]))  # before each place
    inner = repeats[starts + sizes] - repeats[starts + np.minimum(sizes, 1)]
    return torch.from_numpy(sizes + inner).to(lengths.device)
