"""Builds an Fsa whose arcs each stand for a list of another's."""

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import plain_attributes
from k2grad.autograd.phantom import phantom_index_and_sum_scores
from k2grad.backend.arcs import score_column
from k2grad.backend.interface import Arcs
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import unflatten
from k2grad.fallback.tensors.shape import shape_from_sizes
from k2grad.ops.index.functions import index_and_sum
from k2grad.runtime.arrays import Array


def ragged_map(sizes: Array, arcs: Array) -> RaggedTensor:
    return RaggedTensor(shape_from_sizes(sizes), torch.from_numpy(arcs.astype(np.int32)))


def carry_through(src: Fsa, dest: Fsa, arc_map: RaggedTensor, remove_filler: bool) -> Fsa:
    """Floats add up. Integers become lists, without their fillers, and lists are joined."""
    for name, value in src.named_tensor_attr(include_scores=False):
        if not isinstance(value, Tensor):
            joined = value.index(arc_map)
            setattr(dest, name, joined.remove_axis(joined.num_axes - 2))
        elif value.is_floating_point():
            setattr(dest, name, index_and_sum(value, arc_map))
        elif remove_filler:
            filler = src.get_filler(name)
            value = value.masked_fill((src.labels == -1) & (value == -1), filler)
            setattr(dest, name, ragged.index(value, arc_map, filler).remove_values_eq(filler))
        else:
            setattr(dest, name, ragged.index(value, arc_map))
    for name, value in plain_attributes(src).items():
        setattr(dest, name, value)
    phantom_index_and_sum_scores(dest, src.scores, arc_map)
    return dest


def derive_sums(src: Fsa, arcs: Arcs, arc_map: RaggedTensor, remove_filler: bool = True) -> Fsa:
    """The Fsa with these arcs, each scored by the sum over its row of the map."""
    arcs, arc_map = arcs.to(src.device), arc_map.to(src.device)
    score_column(arcs.values).copy_(index_and_sum(src.scores.detach().double(), arc_map))
    return carry_through(src, adopt(unflatten(arcs, len(src.shape) == 2)), arc_map, remove_filler)
