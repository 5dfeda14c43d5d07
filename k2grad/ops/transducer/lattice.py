"""What the transducer's kernels take, and the choice among them.

A *cell* is a frame t and a position s, the number of symbols so far. Two arcs leave it: *blank*
to (t + 1, s), and *emit* to (t, s + 1) if the lattice is *regular*, else to (t + 1, s + 1). A
*band* is a tensor (B, T, R) whose entry [b, t, r] is for position `starts[b, t] + r`. A full
lattice is the band that starts at 0 and holds every position.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from k2grad.runtime.devices import KernelChoice, widest_float
from k2grad.runtime.fused import Tensors

# The sweeps on a CPU keep 16 bytes for each cell of the row at hand.
MAX_CELLS = 2**27


class Lattice(NamedTuple):
    """Arcs' scores, in float32 or float64 and with any strides. An arc that a band lacks is -inf.

    Only if `emit` has T + 1 frames can a row emit at its end frame, after its last blank.
    """

    emit: Tensor  # (B, T or T + 1, R or R - 1)
    blank: Tensor  # (B, T, R)
    starts: Tensor  # int64, contiguous, with the rows and frames of `emit`
    boundary: Tensor  # (B, 4) int64, checked: the first position and frame, then the last
    is_regular: bool

    def empty_slopes(self, is_wanted: bool) -> Tensors:
        """Contiguous tensors like `emit` and `blank`, or like none of their rows."""
        return [x.new_empty(x.shape if is_wanted else (0, *x.shape[1:])) for x in self[:2]]


class Softmax(NamedTuple):
    """The logits of a band, and the two classes of each cell that matter.

    The softmax is over the classes from `first` on. An earlier class is taken as it is.
    """

    logits: Tensor  # (B, T, R, C), of any float type and with any strides
    labels: Tensor  # (B, T, R) int64, contiguous: the class to emit, and -1 in padding
    blank: int
    first: int


class Pairs(NamedTuple):
    """The logits am[b, t] + lm[b, s] of a full lattice, which nothing ever holds."""

    am: Tensor  # (B, T, C), contiguous, in float32 or float64
    lm: Tensor  # (B, S + 1, C), likewise
    labels: Tensor  # (B, S + 1) int64, contiguous: the class to emit
    boundary: Tensor
    blank: int


def empty_bands(like: Tensor, shape: Sequence[int]) -> Tensors:
    """Room for log-probabilities, as the kernels return them."""
    return [like.new_empty(shape, dtype=widest_float(like.device)) for _ in range(3)]


class Kernels(Protocol):
    """Each module of kernels.

    Log-probabilities come as three contiguous bands of the widest float type: emit, blank, and
    the log of the softmax's denominator. Padding, and a cell whose classes are all masked, have
    -inf, -inf and 0. A cell whose arcs both have gradient 0 adds 0, whatever its logits hold.
    """

    def sums(self, lattice: Lattice, slopes: bool, direction: Tensors | None) -> Tensors:
        """The totals (B,), and the occupancy of each emit and blank arc, or its derivative."""

    def weigh(self, slopes: Tensor, weights: Tensor) -> Tensor:
        """Each row of a band times its weight, where 0 times NaN or infinity is 0."""

    def softmax_scores(self, softmax: Softmax) -> Tensors: ...

    def softmax_gradient(self, softmax: Softmax, given: Tensors, bounds: Tensor) -> Tensor:
        """`given` is the gradients of emit and blank, and the third band. `bounds` (B,) clamp."""

    def pair_scores(self, pairs: Pairs) -> Tensors: ...

    def pair_gradients(self, pairs: Pairs, given: Tensors) -> Tensors: ...

    def best_windows(self, emit: Tensor, blank: Tensor, boundary: Tensor, width: int) -> Tensor:
        """Occupancies (B, S, T or T + 1) and (B, S + 1, T) -> where each frame's window starts.

        The best has the most occupancy of blanks, less that of the emit arc that enters it.
        """


kernels = KernelChoice[Kernels](__package__)
