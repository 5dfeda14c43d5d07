"""What the fused operations ask of a set of kernels, and the infinity rules that all of them keep.

-inf absorbs everything. NaN and +inf enter as a poison that only -inf absorbs, so that a total
is poisoned exactly when such an entry lies on a complete path.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

Array: TypeAlias = np.ndarray[Any, Any]
_T = TypeVar("_T")

POISON = 1e200
# No real score is this high, so a total above it is poisoned.
EXTREME = 1e180
# A score below this is a mask, and counts as -inf. Sums of such scores would pass 2 ** 53, where
# exponents stop being exact.
LOWEST = -1e12
MAX_SCRATCH_BYTES = 8 << 30


class Targets(NamedTuple):
    """Segment i spells tokens[starts[i] : starts[i] + lengths[i]]. All arrays are int64."""

    tokens: Array
    starts: Array
    lengths: Array
    blank: int


class Topology:
    """Valid graphs without their scores, which never change, and the layouts made of them."""

    def __init__(self, arcs: Array, sizes: Array) -> None:
        self.arcs = arcs  # (arcs, 3 or more): source, destination, label
        self.sizes = sizes  # (graphs, 2) int64: states, arcs
        self.max_label = int(arcs[:, 2].max(initial=-1))
        self._layouts: dict[Hashable, Any] = {}

    def layout(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._layouts:
            self._layouts[key] = make()
        found: _T = self._layouts[key]
        return found


class Request(NamedTuple):
    """Checked frames, and the gradients to compute over them."""

    log_probs: Tensor  # (N, T, C), float32 or float64, with any strides
    segments: Array  # (S, 3) int64: row, first frame, frames
    num_frames: int  # of the posteriors, and at least that of the longest segment
    slots: int  # the posteriors' width for CTC; for graphs, their least width
    posteriors: bool
    counts: bool
    # Where to differentiate the posteriors and the counts, shaped like them. None is zero.
    direction: tuple[Tensor, Tensor | None] | None = None


class Pass(NamedTuple):
    """Results for S segments. A gradient that is not wanted has no rows.

    With a direction, the posteriors and the counts are derivatives along it.
    """

    totals: Tensor  # (S,), in the device's widest float
    posteriors: Tensor  # (S, T, K): d total / d log-prob, by slot of `columns`
    counts: Tensor  # flat, like the totals: d total / d arc score, segment after segment
    columns: Tensor  # (S, K) int64: the classes that a segment uses; the rest are 0
    segments: Tensor


class Kernels(Protocol):
    """A `route` module. Results are on the device of `log_probs`."""

    def sum_ctc(self, request: Request, targets: Targets) -> Pass: ...

    def sum_graphs(
        self, request: Request, graphs: Topology, scores: Tensor, log_semiring: bool
    ) -> Pass:
        """One graph for all segments, or one for each."""

    def weighted_counts(
        self, request: Request, graph: Topology, scores: Tensor, log_semiring: bool, weights: Tensor
    ) -> Tensor:
        """One graph's counts (arcs,), summed over segments in memory that does not grow with them.

        The request is for counts alone. Zero times NaN or infinity is zero.
        """

    def align(self, log_probs: Tensor, segments: Array, targets: Targets) -> tuple[Tensor, Tensor]:
        """The best paths' labels (N, T) and scores. Padding, and a row with none, get -1."""

    def spread(
        self, posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
    ) -> Tensor | None:
        """The weighted posteriors in their classes, or None to leave that to torch."""
