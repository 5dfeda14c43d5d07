"""The transducer's Triton kernels. None of them waits for the device."""

from k2grad.ops.transducer import torch_kernels
from k2grad.ops.transducer import triton_loss as passes
from k2grad.ops.transducer.lattice import Lattice
from k2grad.ops.transducer.triton_pair_gradients import pair_gradients
from k2grad.ops.transducer.triton_pairs import pair_scores
from k2grad.ops.transducer.triton_pruning import best_windows, connected_ranges, pruned_lm
from k2grad.ops.transducer.triton_slots import sweep, weigh
from k2grad.ops.transducer.triton_softmax import softmax_gradient, softmax_scores
from k2grad.ops.transducer.triton_targets import flagged_targets
from k2grad.runtime.function import Tensors

__all__ = [
    "best_windows",
    "connected_ranges",
    "flagged_targets",
    "pair_gradients",
    "pair_scores",
    "passes",
    "pruned_lm",
    "softmax_gradient",
    "softmax_scores",
    "sums",
    "weigh",
]


def sums(lattice: Lattice, with_occupancies: bool, direction: Tensors | None) -> Tensors:
    if direction is not None:  # with totals rounded as the first pass's were
        products = torch_kernels.sums(lattice, with_occupancies, direction)[1:]
        return sweep(lattice, False).totals, *products
    swept = sweep(lattice, with_occupancies)
    occupancies = lattice.empty_occupancies(with_occupancies)
    if with_occupancies:
        swept.collect(None, 0, *occupancies, None, None)
    return swept.totals, *occupancies
