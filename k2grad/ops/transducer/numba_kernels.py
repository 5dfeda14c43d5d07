"""The transducer's Numba kernels, and the smallest of them: the search for a band to keep."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer import numba_loss as passes
from k2grad.ops.transducer.lattice import Lattice, Pairs, Softmax, Weighted
from k2grad.ops.transducer.numba_pairs import pair_gradients, pair_scores
from k2grad.ops.transducer.numba_softmax import softmax_gradient, softmax_scores
from k2grad.ops.transducer.numba_sweeps import sums, weigh
from k2grad.ops.transducer.torch_kernels import connected_ranges
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel

__all__ = [
    "connected_ranges",
    "pair_gradients",
    "pair_scores",
    "passes",
    "softmax_gradient",
    "softmax_scores",
    "sums",
    "weigh",
]


@borrowing_kernel
def _best_windows(
    emit: Array, blank: Array, boundary: Array, width: int, bests: Array, scores: Array, out: Array
) -> None:
    for row in range(len(out)):
        frames, starts, best = boundary[row, 3], out[row], bests[row]
        for start in range(blank.shape[1] - width + 1):
            for time in range(frames):
                scores[time] = 0.0
            for position in range(start, start + width):
                shares = blank[row, position]
                for time in range(frames):
                    scores[time] += shares[time]
            if start:
                shares = emit[row, start - 1]
                for time in range(frames):
                    scores[time] -= shares[time]
            for time in range(frames):
                is_better = scores[time] > best[time]
                best[time] = scores[time] if is_better else best[time]
                starts[time] = start if is_better else starts[time]


def best_windows(emit: Tensor, blank: Tensor, boundary: Tensor, width: int) -> Tensor:
    out = np.zeros((blank.shape[0], blank.shape[2]), np.int64)
    emits, blanks, edges = (x.contiguous().numpy(force=True) for x in (emit, blank, boundary))
    bests, scores = np.full(out.shape, -np.inf, blanks.dtype), np.empty(out.shape[1], blanks.dtype)
    _best_windows(emits, blanks, edges, width, bests, scores, out)
    return torch.from_numpy(out).to(blank.device)


def rehearsals(dtype: torch.dtype) -> list[list[Callable[[], object]]]:
    """For `runtime.ahead`: the kernels that follow the first in a pruned step."""
    x, band = torch.zeros(1, 1, 1, dtype=dtype), torch.zeros(1, 1, 1, dtype=torch.float64)
    labels, edges = torch.zeros(1, 1, 1, dtype=torch.int64), torch.tensor([[0, 0, 0, 1]])
    softmax, given = Softmax(x[None], labels, 0, 0), Weighted(band, band, band)
    return [
        [lambda: sums(Lattice(band, band, None, edges, 0, True, False), True, None)],
        [
            lambda: weigh(band, band[0, 0]),
            lambda: softmax_gradient(softmax, given, None),
            lambda: pair_gradients(Pairs(x, x, labels[0], edges, 0), given),
        ],
    ]
