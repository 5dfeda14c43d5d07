"""Algorithms that turn an arc into several, with their new states right after its source."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from k2grad.autograd.attributes import combine
from k2grad.backend.arcs import as_arcs, check_total
from k2grad.fallback.algorithms.unary import fix_final_outputs, unchanged
from k2grad.fallback.algorithms.wiring import Columns, assemble, expand
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.arrays import Array, splits_of


def _make_room(old: Columns, extra: Array) -> tuple[Array, Array, Array]:
    """The old states' new numbers, each arc's first new state, and the new state splits."""
    before = splits_of(extra)
    numbers = np.arange(old.num_states + 1) + before[old.arc_splits]
    return numbers, old.source + 1 + before[:-1], numbers[old.state_splits]


def _lists_before_final(old: Columns, lists: RaggedTensor) -> tuple[Array, Array, Array]:
    """A ragged attribute's values, splits, and lengths without the -1 that ends a final arc's."""
    values, splits = lists.values.cpu().numpy(), lists.shape.row_splits(1).cpu().numpy()
    sizes = np.diff(splits)
    is_ended = (old.labels == -1) & (sizes > 0) & (np.r_[0, values][splits[1:]] == -1)
    return values, splits, sizes - is_ended


def expand_ragged_attributes(
    fsas: Fsa, ret_arc_map: bool = False, ragged_attribute_names: Sequence[str] | None = None
) -> Any:
    """Turn ragged attributes into plain ones, by making each arc a chain with one value an arc.

    The first arc of a chain has the old arc's score, label and other attributes, and the rest are
    epsilon arcs. Only label -1 moves to the end of its chain. Shorter lists are padded with 0.

    Args:
        fsas: A single Fsa or an FsaVec.
        ret_arc_map: Whether to return the arc map too.
        ragged_attribute_names: The attributes to expand. None stands for all ragged ones.

    Returns:
        The expanded graph, which is `fsas` itself if there is no attribute to expand. With
            `ret_arc_map`, a pair of that and the arc map: int32 (num_arcs,), the input arc that
            each arc comes from, or -1 after the first arc of a chain.

    Raises:
        ValueError: If one of the attributes is not a ragged int32 tensor with 2 axes.
    """
    old = Columns(fsas, "fsas")
    ragged = {name: v for name, v in fsas.named_tensor_attr() if isinstance(v, RaggedTensor)}
    names = list(ragged if ragged_attribute_names is None else ragged_attribute_names)
    for name in names:
        if name not in ragged or ragged[name].num_axes != 2 or ragged[name].dtype != torch.int32:
            raise ValueError(f"{name!r} is not a ragged int32 attribute with 2 axes")
    if not names:
        return unchanged(fsas, ret_arc_map)
    lists, is_final = [_lists_before_final(old, ragged[name]) for name in names], old.labels == -1
    lengths = np.maximum(np.max([sizes for _, _, sizes in lists], axis=0) + is_final, 1)
    numbers, firsts, state_splits = _make_room(old, lengths - 1)
    arc, step = expand(lengths)
    is_last = step == lengths[arc] - 1
    source = np.where(step == 0, numbers[old.source][arc], firsts[arc] + step - 1)
    dest = np.where(is_last, numbers[old.dest][arc], firsts[arc] + step)
    labels = np.where(np.where(is_final[arc], is_last, step == 0), old.labels[arc], 0)
    arcs, order = assemble(source, dest, labels, state_splits)
    result, arc_map = old.derive(arcs, np.where(step == 0, arc, -1)[order], ret_arc_map=True)

    for name, (values, splits, sizes) in zip(names, lists, strict=True):
        plain, has_value = np.where(labels == -1, -1, 0).astype(np.int32), step < sizes[arc]
        plain[has_value] = values[(splits[arc] + step)[has_value]]
        setattr(result, name, torch.from_numpy(plain[order]).to(fsas.device))
    fix_final_outputs(result)
    return (result, arc_map) if ret_arc_map else result


def invert(fsa: Fsa, ret_arc_map: bool = False) -> Any:
    """Swap the `labels` and `aux_labels` of a transducer, and their symbol tables.

    Args:
        fsa: A single Fsa or an FsaVec with `aux_labels`. Ragged ones are first expanded, as by
            `expand_ragged_attributes`, which can add states and arcs.
        ret_arc_map: Whether to return the arc map too.

    Returns:
        A new graph with plain `aux_labels`. With `ret_arc_map`, a pair of that and the arc map:
            int32 (num_arcs,), the input arc that each arc comes from, or -1 for an added arc.

    Raises:
        ValueError: If `fsa` has no `aux_labels`.
    """
    check_fsa("fsa", fsa)
    if not isinstance(getattr(fsa, "aux_labels", None), RaggedTensor):
        return unchanged(fsa.invert(), ret_arc_map)
    result, arc_map = expand_ragged_attributes(fsa, True, ["aux_labels"])
    return (result.invert_(), arc_map) if ret_arc_map else result.invert_()


def replace_fsa(
    src: Fsa, index: Fsa, symbol_begin_range: int = 1, ret_arc_map: bool = False
) -> Any:
    """Replace the arcs that have certain labels by whole graphs.

    An arc of `index` with label `symbol_begin_range + i` becomes an epsilon arc, with the same
    score, into a copy of graph i of `src`. The final arcs of the copy become epsilon arcs to the
    old arc's destination. Arcs with other labels stay as they are.

    Args:
        src: The FsaVec of graphs to insert.
        index: The single Fsa or FsaVec to insert them into.
        symbol_begin_range: The label that stands for graph 0 of `src`.
        ret_arc_map: Whether to return the arc maps too.

    Returns:
        A graph with the axes of `index` and the attributes of both. With `ret_arc_map`, a triple of
            that, the arc map into `index`, and the arc map into `src`. Each map is int32
            (num_arcs,), with -1 for the arcs that come from the other input.

    Raises:
        ValueError: If `symbol_begin_range` is negative, a graph to insert is empty, or both inputs
            have a tensor attribute of the same name that is not floating-point.
    """
    parts, old = Columns(src, "src"), Columns(index, "index")
    if symbol_begin_range < 0:
        raise ValueError(f"symbol_begin_range cannot be negative, but is {symbol_begin_range}")
    chosen = old.labels - symbol_begin_range
    replaced = np.flatnonzero((chosen >= 0) & (chosen < len(parts.sizes)))
    chosen = chosen[replaced]
    if (parts.sizes[chosen] < 2).any():
        raise ValueError(f"graph {chosen[parts.sizes[chosen] < 2][0]} of src is used, but is empty")
    extra = np.zeros(len(old.values), np.int64)
    extra[replaced] = parts.sizes[chosen] - 1
    numbers, firsts, state_splits = _make_room(old, extra)

    first_arcs = parts.arc_splits[parts.state_splits]
    sizes = parts.arc_splits[parts.state_splits[chosen + 1] - 1] - first_arcs[chosen]
    check_total(len(old.values) + int(sizes.sum(dtype=np.int64)))
    use, step = expand(sizes)
    inner, host = first_arcs[chosen][use] + step, replaced[use]
    tails, heads, inner_labels = parts.values[inner, :3].T
    arcs, order = assemble(
        np.r_[numbers[old.source], firsts[host] + tails],
        np.r_[
            np.where(extra > 0, firsts, numbers[old.dest]),
            np.where(inner_labels == -1, numbers[old.dest][host], firsts[host] + heads),
        ],
        np.r_[np.where(extra > 0, 0, old.labels), np.maximum(inner_labels, 0)],
        state_splits,
    )
    maps = np.r_[np.full(len(extra), -1), inner], np.r_[old.arcs, np.full(len(inner), -1)]
    src_map, index_map = (torch.from_numpy(m[order]).to(index.device, torch.int32) for m in maps)
    result = combine(src, index, as_arcs(*arcs).to(index.device), src_map, index_map, old.single)
    return (result, index_map.clone(), src_map.clone()) if ret_arc_map else result
