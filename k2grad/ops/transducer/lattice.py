"""What the transducer's kernels take, and the choice among them.

A *cell* is a frame t and a position s, the number of symbols so far. Two arcs leave it: *blank*
to (t + 1, s), and *emit* to (t, s + 1) if the lattice is *regular*, else to (t + 1, s + 1). A
*band* is a tensor (B, T, R) whose entry [b, t, r] is for position `starts[b, t] + r`. A full
lattice is the band that starts at 0 and holds every position.

The token-and-duration transducer (TDT; Xu et al., 2023, arXiv:2304.06795) is the regular lattice
with more arcs. Its bands are (B, T, R, D): for each duration d, emit leads to (t + d, s + 1) if
that is a cell, and blank to (t + d, s) if d > 0.
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from k2grad.runtime.devices import KernelChoice, widest_float
from k2grad.runtime.function import Tensors
from k2grad.runtime.versions import is_compiling, is_transformed

# The sweeps on a CPU keep 16 bytes for each cell of the row at hand.
MAX_CELLS = 2**27
# Triton's softmax has a form for fewer classes than the first, and one for more than the second.
FEW_CLASSES, MANY_CLASSES = 128, 2048
MAX_DURATIONS = 16  # for Triton, which keeps a step's arcs in registers


class Kind(NamedTuple):
    """The arcs of one band that have one duration."""

    rise: int  # the positions that they add: 1 for emit, and 0 for blank
    column: int | None  # of the durations
    steps: int  # the frames that they add, plus in a regular lattice the positions
    room: int  # the frames that a row must have left, counting the one that they leave

    def among(self, bands: Tensors) -> Tensor:
        """Its (B, T, R) part of the emit and blank bands."""
        band = bands[1 - self.rise]
        return band if self.column is None else band[..., self.column]


class Lattice(NamedTuple):
    """Arcs' scores, in float32 or float64 and with any strides. An arc that a band lacks is -inf.

    Only if `emit` has T + 1 frames can a row emit at its end frame, after its last blank.
    """

    emit: Tensor  # (B, T or T + 1, R or R - 1)
    blank: Tensor  # (B, T, R)
    starts: Tensor | None  # (B, T) int64, contiguous, and 0 in padding; None for a full lattice
    boundary: Tensor  # (B, 4) int64, checked: the first position and frame, then the last
    symbols: int  # the most that a row can have
    is_regular: bool
    is_double: bool  # whether the results must be as precise as float64, or only as float32
    durations: Sequence[int] = ()

    def kinds(self) -> list[Kind]:
        if not self.durations:
            return [
                Kind(0, None, 1, 1),
                Kind(1, None, 1, 1 + self.blank.shape[1] - self.emit.shape[1]),
            ]
        # No arc is longer than the frames, so one more stands for all such durations.
        lengths = list(enumerate(min(d, self.blank.shape[1] + 1) for d in self.durations))
        blanks = [Kind(0, column, d, d) for column, d in lengths if d]
        return blanks + [Kind(1, column, d + 1, d + 1) for column, d in lengths]

    def empty_occupancies(self, is_wanted: bool) -> Tensors:
        """Contiguous tensors like `emit` and `blank`, or like none of their rows."""
        return [x.new_empty(x.shape if is_wanted else (0, *x.shape[1:])) for x in self[:2]]


class Softmax(NamedTuple):
    """The logits of a band, and the two classes of each cell that matter.

    The softmax is over the classes from `first` on. An earlier class is taken as it is. The last
    `durations` logits are no classes. They have a softmax of their own, which both bands add.

    With `picks`, R is 1 and each label is the blank. Only the emit band then counts, which is
    (B, T, 1, K) and as wide as the logits, or float32. It has the log-probabilities of the picks.
    A cell's first pick is the blank. So are those that it does not need, which have no gradient.
    """

    logits: Tensor  # (B, T, R, C), of any float type and with any strides
    labels: Tensor  # (B, T, R) int64, contiguous: the class to emit, and -1 in padding
    blank: int
    first: int
    durations: int = 0
    picks: Tensor | None = None  # (B, T, K) int64, contiguous along K

    def empty_bands(self) -> Tensors:
        emit, *rest = empty_bands(self.logits, shape := self.logits.shape[:3], self.durations)
        if self.picks is not None:
            dtype = torch.promote_types(self.logits.dtype, torch.float32)
            emit = emit.new_empty((*shape, self.picks.shape[2]), dtype=dtype)
        return [emit, *rest]


class Pairs(NamedTuple):
    """The logits am[b, t] + lm[b, s] of a full lattice, which nothing ever holds."""

    am: Tensor  # (B, T, C), contiguous, in float32 or float64
    lm: Tensor  # (B, S + 1, C), likewise
    labels: Tensor  # (B, S + 1) int64, contiguous: the class to emit
    boundary: Tensor
    blank: int


class Weighted(NamedTuple):
    """The gradients of a softmax's two bands, which count `scale * weights[row * stride]` times."""

    emit: Tensor  # contiguous, as the next two are
    blank: Tensor
    normalizers: Tensor
    weights: Tensor | None = None  # only Triton's kernels take any, and None stands for 1
    scale: float = 1.0
    fastemit_lambda: float = 0.0  # an emit arc's gradient counts 1 + this times for its class

    @property
    def stride(self) -> int:
        return self.weights.stride(0) if self.weights is not None and self.weights.dim() else 0


class Targets(NamedTuple):
    """A call's integers, checked and copied. All are int64, contiguous, and beside the scores."""

    labels: Tensor  # (B, S + 1): the class to emit at each position, or the blank if there is none
    boundary: Tensor
    cells: Tensor  # (B, T, R): the labels of a Softmax
    starts: Tensor  # those of a Lattice, with no frames unless there are ranges

    @staticmethod
    def empty(like: Tensor, count: int, frames: int, width: int, is_pruned: bool) -> "Targets":
        """`like` is (B, 4)."""
        rows, new = like.shape[0], like.new_empty
        starts = new((rows, frames if is_pruned else 0))
        return Targets(new((rows, count + 1)), like, new((rows, frames, width)), starts)


class Options(NamedTuple):
    """Those of a loss, checked."""

    rnnt_type: str
    delay_penalty: float
    reduction: str
    with_occupancies: bool
    sigma: float = 0.0  # what each arc's score is lowered by


def empty_bands(like: Tensor, shape: Sequence[int], durations: int = 0) -> Tensors:
    """Room for log-probabilities, as the kernels return them."""
    arcs, dtype = (*shape, durations) if durations else shape, widest_float(like.device)
    return [like.new_empty(size, dtype=dtype) for size in (arcs, arcs, shape)]


class Kernels(Protocol):
    """Each module of kernels.

    Log-probabilities come as three contiguous bands of the widest float type: emit, blank, and
    the log of the softmax's denominator. Padding, and a cell whose classes are all masked, have
    -inf, -inf and 0. A cell whose arcs both have gradient 0 adds 0, whatever its logits hold.
    """

    def sums(self, lattice: Lattice, with_occupancies: bool, direction: Tensors | None) -> Tensors:
        """The totals (B,), and the occupancy of each emit and blank arc, or its derivative."""

    def weigh(self, occupancies: Tensor, weights: Tensor) -> Tensor:
        """Each row of a band times its weight, where 0 times NaN or infinity is 0."""

    def softmax_scores(self, softmax: Softmax) -> Tensors: ...

    def softmax_gradient(self, softmax: Softmax, given: Weighted, bounds: Tensor | None) -> Tensor:
        """`bounds` (B,) clamp each row's entries."""

    def pair_scores(self, pairs: Pairs) -> Tensors: ...

    def pair_gradients(self, pairs: Pairs, given: Weighted) -> Tensors: ...

    def best_windows(self, emit: Tensor, blank: Tensor, boundary: Tensor, width: int) -> Tensor:
        """Occupancies (B, S, T or T + 1) and (B, S + 1, T) -> where each frame's window starts.

        The best has the most occupancy of blanks, less that of the emit arc that enters it.
        """

    def connected_ranges(self, wanted: Tensor, boundary: Tensor, width: int, rise: int) -> Tensor:
        """(B, T) starts -> (B, T, R) ranges near them, which hold a row's first and last cell.

        Their starts never fall, and gain at most `rise` a frame.
        """


kernels = KernelChoice[Kernels](__package__)


def _passes(part: str, values: Tensor, durations: int) -> bool:
    """Runs the self-check, once, on a part of the Triton kernels as these values compile it."""
    if durations > MAX_DURATIONS:
        return False
    size = values.shape[-1] - durations
    if part == "recursion":
        size = 0
    elif part == "pruning":
        size = 515 if size * values.element_size() % 16 else 520
    else:
        size = 29 if size < FEW_CLASSES else 500 if size <= MANY_CLASSES else MANY_CLASSES + 1
    return kernels.passes(values.device, part, values.dtype, size, durations)


def kernels_for(part: str, values: Tensor, durations: int = 0) -> Kernels:
    """The kernels that take these values, for one of the parts that `self_check.py` names."""
    if kernels.name(values.device) == "triton" and not _passes(part, values, durations):
        plain: Any = importlib.import_module(f"{__package__}.torch_kernels")
        return plain  # type: ignore[no-any-return]
    return kernels(values.device)


def eager_kernels(name: str, *values: Tensor) -> Any:
    """The kernels of that name, if their own Functions can take these values. Else None."""
    if is_compiling() or is_transformed() or kernels.name(values[0].device) != name:
        return None
    return kernels(values[0].device) if all(map(Tensor.numel, values)) else None


def eager_triton(part: str, *values: Tensor, durations: int = 0) -> Any:
    chosen = eager_kernels("triton", *values)
    return chosen if chosen and _passes(part, values[0], durations) else None
