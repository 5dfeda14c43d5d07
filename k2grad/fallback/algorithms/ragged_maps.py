"""Builds an Fsa whose arcs each stand for a list of another's."""

import torch
from torch import Tensor

from k2grad.autograd.attributes import plain_attributes
from k2grad.autograd.phantom import phantom_index_and_sum_scores
from k2grad.backend.arcs import array_splits, as_arcs, select_rows
from k2grad.backend.interface import HostArcs
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_splits
from k2grad.ops.index.functions import gather, index_and_sum
from k2grad.ops.index.rows import Rows
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import needs_autograd


def chosen_lists(sizes: Array, arcs: Array, rows: Array) -> RaggedTensor:
    """Of lists of int32 arcs with these sizes, a row for each row of choices, where -1 is none."""
    lists, chosen = torch.from_numpy(array_splits(sizes)), torch.from_numpy(rows.ravel())
    splits, entries = select_rows(lists, chosen)
    shape = shape_from_splits([splits[:: rows.shape[1]].contiguous()])
    return RaggedTensor(shape, gather(torch.from_numpy(arcs), entries))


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
    return dest


def derive_sums(src: Fsa, arcs: HostArcs, arc_map: RaggedTensor, remove_filler: bool = True) -> Fsa:
    """The Fsa with these arcs, each scored by the sum over its row of the map."""
    arc_map, scores = arc_map.to(src.device), src.scores
    terms = gather(scores.detach(), arc_map.values).double()
    sums = Rows(arc_map.shape, terms).sum().float()
    dest = adopt(as_arcs(*arcs).to(src.device), src._arcs._is_single, sums)
    if needs_autograd(scores):
        phantom_index_and_sum_scores(dest, scores, arc_map)
    return carry_through(src, dest, arc_map, remove_filler)
