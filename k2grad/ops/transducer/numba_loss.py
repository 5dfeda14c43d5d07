"""The passes of `whole.py` on the CPU, for the joiner am + lm with no unigram.

With few classes, each further pass over the lattice would cost as much as a kernel.
"""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer.checks import cell_labels
from k2grad.ops.transducer.inputs import Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Lattice, Options, Pairs, Softmax, Weighted
from k2grad.ops.transducer.numba_pairs import band_gradients, pair_bands
from k2grad.ops.transducer.numba_softmax import softmax_gradient, softmax_scores
from k2grad.ops.transducer.numba_sweeps import sums, weigh
from k2grad.ops.transducer.whole import pairs_of
from k2grad.runtime.function import Tensors
from k2grad.runtime.fused import Reduction
from k2grad.runtime.numba.frames import array_of


def _pairs(given: Smoothed) -> Pairs:
    pairs, dtype = pairs_of(given), result_dtype(*given.scores)
    return pairs._replace(am=pairs.am.to(dtype), lm=pairs.lm.to(dtype))


def _lm_alone(pairs: Pairs) -> Softmax:
    """As a lattice of one frame."""
    labels, edges = pairs.labels.numpy(), pairs.boundary.numpy() * [1, 0, 1, 0] + [0, 0, 0, 1]
    cells = torch.from_numpy(cell_labels(labels, edges, 1, labels.shape[1], None))
    return Softmax(pairs.lm.unsqueeze(1), cells, pairs.blank, 0)


def forward(given: Smoothed, options: Options, needs_gradient: bool) -> tuple[Tensors, Tensors]:
    pairs, weight, more = _pairs(given), given.lm_only_scale, []
    (rows, width), dtype = pairs.labels.shape, pairs.am.dtype
    extras = np.zeros((rows, 2, width))
    if weight:
        *alone, normalizers = softmax_scores(softmax := _lm_alone(pairs))
        extras, more = weight * np.hstack([x.numpy() for x in alone]), [softmax.labels, normalizers]
    emit, blank, normalizers = map(torch.from_numpy, pair_bands(pairs, 1 - weight, extras))
    is_regular, is_double = options.rnnt_type == "regular", dtype == torch.float64
    lattice = Lattice(emit, blank, None, pairs.boundary, width - 1, is_regular, is_double)
    totals, emit, blank = sums(lattice, needs_gradient or options.with_occupancies, None)
    results = [Reduction(options.reduction, dtype).loss(totals)]
    if options.with_occupancies:
        for band, count, late in (emit, width - 1, is_regular), (blank, width, 0):
            out = np.zeros((rows, count, band.shape[1] + late), f"f{pairs.am.element_size()}")
            with np.errstate(under="ignore"):
                out[:, :, : band.shape[1]] = band.numpy()[:, :, :count].transpose(0, 2, 1)
            results.append(torch.from_numpy(out))
    return tuple(results), (emit, blank, normalizers, *more)


def backward(given: Smoothed, weighted: Weighted, *more: Tensor) -> Tensors:
    pairs, weight = _pairs(given), given.lm_only_scale
    assert weighted.weights is not None
    factors = np.full(len(pairs.am), weighted.scale) * weighted.weights.numpy(force=True)
    bands = [array_of(x, np.float64) for x in weighted[:3]]
    if not math.isfinite(sum(factors.tolist())):  # an occupancy of 0 must still give 0
        bands[:2] = (weigh(*map(torch.from_numpy, (x, factors))).numpy() for x in bands[:2])
        factors = np.ones_like(factors)
    to_am, to_lm, to_extras = band_gradients(pairs, bands, factors * (1 - weight))
    grads = torch.from_numpy(to_am), torch.from_numpy(to_lm)
    if weight:
        to_emit, to_blank = torch.from_numpy(to_extras * (weight * factors)[:, None, None]).chunk(
            2, 1
        )
        softmax = Softmax(pairs.lm.unsqueeze(1), more[0], pairs.blank, 0)
        alone = softmax_gradient(softmax, Weighted(to_emit, to_blank, more[1]), None)
        grads[1].add_(alone.squeeze(1))
    return grads
