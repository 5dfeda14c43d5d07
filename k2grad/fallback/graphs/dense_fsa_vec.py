"""k2.DenseFsaVec."""

import copy
from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.dense import make_dense, remake_arguments, shallow_copy
from k2grad.backend.checks import check_dense_scores, checked_dense
from k2grad.backend.interface import Dense
from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.tensors.shape import RaggedShape, bracketed, shape_from_splits


class DenseFsaVec(PartOfK2):
    """Segments of log-probabilities (N, T, C), each given as (row, start frame, duration).

    A segment may overrun T by `allow_truncate` frames, which are dropped. `scores` is float32
    (frames + segments, C + 1): column = label + 1, and each segment ends with a row for label -1.
    """

    def __init__(
        self, log_probs: Tensor, supervision_segments: Tensor, allow_truncate: int = 0
    ) -> None:
        self._scores, self._row_splits = make_dense(log_probs, supervision_segments, allow_truncate)
        self._scores_shape = self._scores.shape[0], self._scores.shape[1]

    @property
    def scores(self) -> Tensor:
        return self._scores

    @scores.setter
    def scores(self, scores: Tensor) -> None:
        check_dense_scores(scores, self._scores_shape)
        self._scores = scores

    def _read(self) -> Dense:
        return checked_dense(self._scores, self._row_splits, self._scores_shape)

    @property
    def duration(self) -> Tensor:
        return self._row_splits.diff() - 1

    @property
    def device(self) -> torch.device:
        return self.scores.device

    @property
    def dense_fsa_vec(self) -> "DenseFsaVec":
        """k2 keeps the next two methods on an inner object."""
        return self

    def shape(self) -> RaggedShape:
        return shape_from_splits([self._row_splits]).to(self.device)

    def scores_dim1(self) -> int:
        return self.scores.shape[1]

    def __str__(self) -> str:
        shape, rows = (
            self.shape(),
            [bracketed([f"{x:g}" for x in row]) for row in self.scores.tolist()],
        )
        kind, index = (
            self.device.type.capitalize(),
            -1 if self.device.index is None else self.device.index,
        )
        return (
            f"num_axes: 2\ndevice_type: k{kind}\ndevice_id: {index}\n"
            f"row_splits1: {bracketed(shape.row_splits(1).tolist())}\n"
            f"row_ids1: {bracketed(shape.row_ids(1).tolist())}\n"
            "scores:\n[" + "\n".join(rows) + "\n]\n"
        )

    def dim0(self) -> int:
        return len(self._row_splits) - 1

    def is_cpu(self) -> bool:
        return self.scores.is_cpu

    def is_cuda(self) -> bool:
        return self.scores.is_cuda

    def to(self, device: torch.device | str) -> "DenseFsaVec":
        other = copy.copy(self)
        other.scores = self.scores.to(device)
        return self if other.scores is self.scores else other

    __copy__ = shallow_copy

    def __reduce__(self) -> tuple[Any, ...]:
        return DenseFsaVec, remake_arguments(self._read())
