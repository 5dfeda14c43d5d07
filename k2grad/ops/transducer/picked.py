"""A log-softmax of which a few classes matter, by the transducer's kernels. CTC takes it."""

from typing import Any

import torch
from torch import Tensor

from k2grad.ops.transducer import torch_kernels
from k2grad.ops.transducer.inputs import result_dtype
from k2grad.ops.transducer.lattice import Softmax, Weighted, kernels_for
from k2grad.runtime.function import Tensors
from k2grad.runtime.paired import PairedOperation


def _softmax(logits: Tensor, labels: Tensor, blank: int) -> Softmax:
    return Softmax(logits[:, :, None], labels[:, :, None].contiguous(), blank, 0)


class _PickedScores(PairedOperation):
    """(A, B, C) logits -> the log-probabilities of the (A, B, K) `columns`.

    A cell's first column is the blank. So are those that it does not need, which get no gradient.
    The (A, B) `labels` are the blank, and -1 in padding, whose results may be anything.
    """

    num_inputs, num_tensors, num_outputs, num_notes = 1, 3, 1, 2
    schema = "Tensor logits, Tensor columns, Tensor labels, SymInt blank"

    def forward(self, *arguments: Any) -> Tensors:
        logits, columns, labels, blank = arguments
        softmax = _softmax(logits, labels, blank)
        normalizers = kernels_for("logits", softmax.logits).softmax_scores(softmax)[2]
        # In two parts, so that a confident model's tiny log-probability survives.
        high = normalizers.to(result_dtype(logits))
        scores = (logits.gather(2, columns) - high).sub_((normalizers - high).to(high.dtype))
        return (scores := scores.contiguous()), scores.exp(), normalizers

    def fake(self, *arguments: Any) -> Tensors:
        logits, columns, labels, blank = arguments
        scores = logits.new_empty(columns.shape, dtype=result_dtype(logits))
        return scores, torch.empty_like(scores), _softmax(logits, labels, blank).empty_bands()[2]

    def backward(self, *given: Any) -> Tensors:
        grad, shares, normalizers, logits, columns, labels, blank = given
        softmax, totals = _softmax(logits, labels, blank), grad.sum(2, True)
        to_blank = totals.to(normalizers.dtype).contiguous()
        bands = Weighted(torch.zeros_like(to_blank), to_blank, normalizers)
        chosen = kernels_for("logits", softmax.logits)
        dense = chosen.softmax_gradient(softmax, bands, None)[:, :, 0]
        # In the columns two terms cancel, so they are added before a half type rounds them.
        own = torch.where(totals == 0, grad, torch.addcmul(grad, shares, totals, value=-1))
        own = torch.where(columns == blank, own[:, :, :1], own).to(dense.dtype)
        bits = torch.int16 if dense.element_size() == 2 else dense.dtype  # or torch widens it all
        dense.view(bits).scatter_(2, columns, own.view(bits))
        return [dense]

    def formula(self, *arguments: Any) -> Tensors:
        logits, columns, labels, _ = arguments
        real = logits.to(result_dtype(logits)).masked_fill(labels[:, :, None] < 0, 0.0)
        return [torch_kernels.log_softmax(real).gather(2, columns).to(real.dtype)]


picked_scores = _PickedScores("picked_softmax")
