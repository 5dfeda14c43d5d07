"""The passes of `whole.py`, on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.transducer.inputs import Logits, Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Lattice, Options, Softmax, Weighted
from k2grad.ops.transducer.triton_pair_gradients import pair_gradients
from k2grad.ops.transducer.triton_pairs import Exponentials, Smoothing, exponentials, pair_scores
from k2grad.ops.transducer.triton_slots import sweep
from k2grad.ops.transducer.triton_softmax import softmax_gradient, softmax_scores
from k2grad.ops.transducer.whole import pairs_of
from k2grad.runtime.function import Tensors


def _smoothing(given: Smoothed) -> Smoothing:
    return Smoothing(given.lm_only_scale, given.am_only_scale, *given.scores[2:])


def _softmax(given: Logits) -> Softmax:
    return Softmax(
        *given.scores, given.targets.cells, given.blank, given.first, len(given.durations)
    )


def forward(
    given: Logits | Smoothed, options: Options, needs_gradient: bool
) -> tuple[Tensors, Sequence[Tensor | None]]:
    rnnt_type, _, reduction, with_occupancies, _ = options
    labels, boundary, _, starts = given.targets
    if isinstance(given, Logits):
        exps: Any = ()
        bands = softmax_scores(_softmax(given))
        windows, durations = starts if given.is_pruned else None, given.durations
    else:
        pairs, smoothing = pairs_of(given), _smoothing(given)
        exps, windows, durations = exponentials(pairs, smoothing.unigram), None, []
        bands = pair_scores(pairs, exps, smoothing)
    (rows, frames, width), is_double = bands[2].shape, result_dtype(*given.scores) == torch.float64
    is_regular, hands_down = rnnt_type == "regular", needs_gradient or with_occupancies
    lattice = Lattice(
        bands[0], bands[1], windows, boundary, labels.shape[1] - 1, is_regular, is_double,
        durations,
    )  # fmt: skip
    swept = sweep(lattice, hands_down, options)
    new = swept.occupancies.new_empty
    loss = new(rows if reduction == "none" else ())
    grads = [new(bands[0].shape) if hands_down else None for _ in range(2)]
    shapes = (rows, width - 1, frames + is_regular), (rows, width, frames)
    occupancies = [new(shape) if with_occupancies else None for shape in shapes]
    swept.collect(loss, {"none": 0, "sum": 1, "mean": rows}[reduction], *grads, *occupancies)
    return (loss, *[x for x in occupancies if x is not None]), (*grads, bands[2], *exps)


def backward(given: Logits | Smoothed, weighted: Weighted, *exps: Tensor) -> Tensors:
    if isinstance(given, Smoothed):
        return pair_gradients(pairs_of(given), weighted, Exponentials(*exps), _smoothing(given))
    weighted = weighted._replace(fastemit_lambda=given.fastemit_lambda)
    return [softmax_gradient(_softmax(given), weighted, None)]
