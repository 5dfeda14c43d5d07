"""k2.DenseFsaVec: a network's output, in the form that graphs are intersected with."""

import copy

import torch
from torch import Tensor

from k2grad.autograd.dense import make_dense, remake_arguments, shallow_copy
from k2grad.backend.checks import check_dense_scores, checked_dense
from k2grad.backend.interface import Dense
from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.tensors.shape import RaggedShape, bracketed, shape_from_splits


class DenseFsaVec(PartOfK2):
    """Segments of a network's log-probabilities, to be intersected with graphs.

    Each segment stands for a chain of states with an arc for every frame and class, where class c
    has label c. Gradients flow back to `log_probs`.

    Args:
        log_probs: A tensor (N, T, C) of any floating-point dtype, with N rows of T frames and C
            classes. In CTC, class 0 is the blank.
        supervision_segments: An integer tensor (S, 3) with the row, the start frame and the
            duration of each segment. Segments can come in any order, and can overlap.
        allow_truncate: How many frames a segment may overrun T by. Those frames are dropped.

    Raises:
        TypeError: If `log_probs` is not floating-point, or the segments are not integers.
        ValueError: If a shape is wrong, a segment lies outside `log_probs`, or `scores` would have
            2^31 entries or more.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> log_probs = torch.zeros(2, 5, 3).log_softmax(dim=2)
        >>> segments = torch.tensor([[0, 0, 5], [1, 1, 3]], dtype=torch.int32)
        >>> dense = k2.DenseFsaVec(log_probs, segments)
        >>> dense.dim0(), dense.duration.tolist(), tuple(dense.scores.shape)
        (2, [5, 3], (10, 4))
    """

    def __init__(
        self, log_probs: Tensor, supervision_segments: Tensor, allow_truncate: int = 0
    ) -> None:
        self._scores, self._row_splits = make_dense(log_probs, supervision_segments, allow_truncate)
        self._scores_shape = self._scores.shape[0], self._scores.shape[1]

    @property
    def scores(self) -> Tensor:
        """The segments' frames end to end, float32 (total frames + S, C + 1).

        Label c is in column c + 1, and each segment ends with an extra row for label -1. A float32
        tensor of the same shape can be assigned.
        """
        return self._scores

    @scores.setter
    def scores(self, scores: Tensor) -> None:
        check_dense_scores(scores, self._scores_shape)
        self._scores = scores

    def _read(self) -> Dense:
        return checked_dense(self._scores, self._row_splits, self._scores_shape)

    @property
    def duration(self) -> Tensor:
        """The number of frames in each segment, int32 (S,), on the CPU."""
        return self._row_splits.diff() - 1

    @property
    def device(self) -> torch.device:
        """The device of `scores`."""
        return self.scores.device

    @property
    def dense_fsa_vec(self) -> "DenseFsaVec":
        """This object itself. k2 keeps `shape` and `scores_dim1` on an inner one of this name."""
        return self

    def shape(self) -> RaggedShape:
        """Return the shape `[segment][row]` that groups the rows of `scores`."""
        return shape_from_splits([self._row_splits]).to(self.device)

    def scores_dim1(self) -> int:
        """Return the number of columns of `scores`, which is C + 1."""
        return self.scores.shape[1]

    def __str__(self) -> str:
        rows = [bracketed([f"{x:g}" for x in row]) for row in self.scores.tolist()]
        shape, kind, index = self.shape(), self.device.type.capitalize(), self.scores.get_device()
        return (
            f"num_axes: 2\ndevice_type: k{kind}\ndevice_id: {index}\n"
            f"row_splits1: {bracketed(shape.row_splits(1).tolist())}\n"
            f"row_ids1: {bracketed(shape.row_ids(1).tolist())}\n"
            "scores:\n[" + "\n".join(rows) + "\n]\n"
        )

    def dim0(self) -> int:
        """Return the number of segments."""
        return len(self._row_splits) - 1

    def is_cpu(self) -> bool:
        """Return whether `scores` is on the CPU."""
        return self.scores.is_cpu

    def is_cuda(self) -> bool:
        """Return whether `scores` is on a CUDA device."""
        return self.scores.is_cuda

    def to(self, device: torch.device | str) -> "DenseFsaVec":
        """Move the scores to a device, differentiably.

        Args:
            device: The device to move to.

        Returns:
            This object if it is already there, and otherwise a copy.
        """
        other = copy.copy(self)
        other.scores = self.scores.to(device)
        return self if other.scores is self.scores else other

    __copy__ = shallow_copy

    def __reduce__(self) -> tuple[object, ...]:
        return DenseFsaVec, remake_arguments(self._read())
