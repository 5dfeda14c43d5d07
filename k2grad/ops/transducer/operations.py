"""The differentiable steps of which every transducer loss is made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from k2grad.ops.transducer import torch_kernels
from k2grad.ops.transducer.lattice import (
    Lattice,
    Pairs,
    Softmax,
    Weighted,
    empty_bands,
    kernels_for,
)
from k2grad.runtime.devices import widest_float
from k2grad.runtime.function import Tensors
from k2grad.runtime.fused import FusedOperation, Wanted
from k2grad.runtime.paired import PairedOperation


class _LatticeTotals(FusedOperation):
    """The fields of a Lattice -> (B,) totals."""

    num_inputs, num_indices = 2, 0
    schema = (
        "Tensor emit, Tensor blank, Tensor? starts, Tensor boundary, SymInt symbols, "
        "bool is_regular, bool is_double, SymInt[] durations"
    )

    def run(self, wanted: Wanted, *arguments: Any) -> Tensors:
        lattice = Lattice(*arguments)
        chosen = kernels_for("recursion", lattice.blank, len(lattice.durations))
        found = chosen.sums(lattice, any(wanted.gradients), wanted.direction)
        return [x.contiguous() for x in found] if wanted.static_shapes else found

    def fake(self, gradients: Sequence[bool], *arguments: Any) -> Tensors:
        blank = arguments[1]
        totals = blank.new_empty(blank.shape[0], dtype=widest_float(blank.device))
        return totals, *Lattice(*arguments).empty_occupancies(any(gradients))

    def gradient(
        self, index: int, found: Tensors, weights: Tensor, arguments: Sequence[Any], is_plain: bool
    ) -> Tensor:
        occupancies = found[1 + index]
        chosen = kernels_for("recursion", occupancies, len(arguments[7]))
        return (chosen if is_plain else torch_kernels).weigh(occupancies, weights)


class _SoftmaxScores(PairedOperation):
    """The fields of a Softmax, torchaudio's `clamp` and FastEmit's lambda -> emit and blank."""

    num_inputs, num_tensors, num_outputs, num_notes = 1, 2, 2, 1
    schema = (
        "Tensor logits, Tensor labels, SymInt blank, SymInt first, SymInt durations, "
        "float clamp, float fastemit_lambda"
    )

    def forward(self, *arguments: Any) -> Tensors:
        softmax = Softmax(*arguments[:5])
        return kernels_for("logits", softmax.logits, softmax.durations).softmax_scores(softmax)

    def fake(self, *arguments: Any) -> Tensors:
        return Softmax(*arguments[:5]).empty_bands()

    def backward(self, *given: Any) -> Tensors:
        to_emit, to_blank, normalizers = map(Tensor.contiguous, given[:3])
        softmax, (clamp, fastemit_lambda) = Softmax(*given[3:8]), given[8:]
        # Every path has one blank in the first frame, so these add up to the row's weight.
        bounds = to_blank[:, :1].sum((1, 2)).abs() * clamp if clamp > 0 else None
        bands = Weighted(to_emit, to_blank, normalizers, fastemit_lambda=fastemit_lambda)
        chosen = kernels_for("logits", softmax.logits, softmax.durations)
        return [chosen.softmax_gradient(softmax, bands, bounds)]

    def formula(self, *arguments: Any) -> Tensors:
        if arguments[5] > 0:
            raise NotImplementedError("a clamped gradient has no derivative here; pass clamp=-1")
        if arguments[6]:
            raise NotImplementedError(
                "FastEmit's gradient has no derivative here; pass fastemit_lambda=0"
            )
        return torch_kernels.softmax_formula(Softmax(*arguments[:5]))[:2]


class _PickedScores(PairedOperation):
    """The fields of a Softmax with picks -> its emit band. CTC takes it."""

    num_inputs, num_tensors, num_outputs, num_notes = 1, 3, 1, 1
    schema = "Tensor logits, Tensor labels, Tensor picks, SymInt blank"

    def forward(self, *arguments: Any) -> Tensors:
        return kernels_for("picks", arguments[0]).softmax_scores(_picking(*arguments))[::2]

    def fake(self, *arguments: Any) -> Tensors:
        return _picking(*arguments).empty_bands()[::2]

    def backward(self, *given: Any) -> Tensors:
        softmax, bands = _picking(*given[2:]), Weighted(given[0].contiguous(), given[1], given[1])
        return [kernels_for("picks", softmax.logits).softmax_gradient(softmax, bands, None)]

    def formula(self, *arguments: Any) -> Tensors:
        return torch_kernels.softmax_formula(_picking(*arguments))[:1]


def _picking(logits: Tensor, labels: Tensor, picks: Tensor, blank: int) -> Softmax:
    picks = picks if picks.stride(2) == 1 else picks.contiguous()
    return Softmax(logits, labels.contiguous(), blank, 0, 0, picks)


class _PairScores(PairedOperation):
    """The fields of Pairs -> the emit and blank bands."""

    num_inputs, num_tensors, num_outputs, num_notes = 2, 4, 2, 1
    schema = "Tensor am, Tensor lm, Tensor labels, Tensor boundary, SymInt blank"

    def forward(self, *arguments: Any) -> Tensors:
        return kernels_for("pairs", arguments[0]).pair_scores(contiguous_pairs(*arguments))

    def fake(self, *arguments: Any) -> Tensors:
        am, lm = arguments[:2]
        return empty_bands(am, (*am.shape[:2], lm.shape[1]))

    def backward(self, *given: Any) -> Tensors:
        bands = Weighted(*(band.contiguous() for band in given[:3]))
        return kernels_for("pairs", given[3]).pair_gradients(contiguous_pairs(*given[3:]), bands)

    def formula(self, *arguments: Any) -> Tensors:
        return torch_kernels.pair_scores(Pairs(*arguments))[:2]


def contiguous_pairs(am: Tensor, lm: Tensor, *rest: Any) -> Pairs:
    return Pairs(am.contiguous().resolve_neg(), lm.contiguous().resolve_neg(), *rest)


lattice_totals = _LatticeTotals("transducer")
softmax_scores = _SoftmaxScores("transducer_softmax")
picked_scores = _PickedScores("picked_softmax")
pair_scores = _PairScores("transducer_pairs")
