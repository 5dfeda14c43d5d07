"""Rearranges flat arcs on any device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.interface import Arcs
from k2grad.ops.index.routes import row_kernels
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import move, on_host, upload
from k2grad.runtime.versions import is_transformed

MAX_INT32 = 2**31 - 1


def check_total(total: int) -> None:
    if total > MAX_INT32:
        raise ValueError(f"the result would have {total} entries; the limit is {MAX_INT32}")


def array_splits(sizes: Any) -> Array:
    splits = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=splits[1:])
    check_total(splits[-1])
    return splits.astype(np.int32)


def splits_from_sizes(sizes: Tensor, total: int | None = None) -> Tensor:
    """Here and below, a total that the caller knows spares a wait for a device."""
    splits = torch.cat([sizes.new_zeros(1, dtype=torch.int64), sizes.cumsum(0)])
    check_total(int(splits[-1]) if total is None else total)
    return splits.int()


def as_arcs(values: Array, state_splits: Array, arc_splits: Array) -> Arcs:
    return Arcs(
        torch.from_numpy(values), torch.from_numpy(state_splits), torch.from_numpy(arc_splits)
    )


def one_graph(values: Tensor, arc_splits: Tensor) -> Arcs:
    state_splits = np.array([0, arc_splits.shape[0] - 1], np.int32)
    return Arcs(values, upload(state_splits, values.device), arc_splits)


def row_ids(splits: Tensor, total: int | None = None) -> Tensor:
    """The row of each entry, in int64."""
    if on_host(splits) and not is_transformed():  # torch would wake its threads
        array = splits.numpy()
        return torch.from_numpy(np.arange(len(array) - 1).repeat(array[1:] - array[:-1]))
    return torch.repeat_interleave(splits.diff().long(), output_size=total)


def select_rows(splits: Tensor, rows: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """The splits of the given rows, and where their entries come from. Row -1 is empty."""
    if kernels := row_kernels(splits):
        arrays = splits.numpy(), rows.numpy().astype(np.int32, copy=False)
        chosen = np.empty(len(arrays[1]) + 1, np.int32)
        if (count := kernels.selected_splits(*arrays, chosen)) < 0:
            raise ValueError("the row splits are out of order; were they edited in place?")
        check_total(count)
        kernels.selected_entries(*arrays, chosen, sources := np.empty(count, np.int32))
        # From NumPy, an empty tensor would have a stride of 0, which k2 refuses.
        entries = torch.from_numpy(sources) if count else splits.new_empty(0)
        return torch.from_numpy(chosen), entries
    rows = rows.long()
    begins = splits[rows.clamp(min=0)]
    new_splits = splits_from_sizes(splits[rows + 1] - begins, total)
    shifts = (begins - new_splits[:-1]).repeat_interleave(
        new_splits.diff().long(), output_size=total
    )
    shifts += torch.arange(len(shifts), dtype=torch.int32, device=splits.device)
    return new_splits, shifts


def check_selection(arcs: Arcs, graphs: Tensor) -> None:
    """Refuse, before any is copied, a choice of graphs that has too many arcs in all."""
    if len(graphs) * len(arcs.values) > MAX_INT32:  # or else spare a device the wait
        sizes = arcs.arc_splits[arcs.state_splits.long()].diff()
        check_total(int(sizes[graphs[graphs >= 0].to(sizes.device).long()].sum()))


def select_graphs(arcs: Arcs, graphs: Tensor, times: int | None = None) -> tuple[Arcs, Tensor]:
    """The given graphs, and their arc map. `times` says that each is chosen just that often."""
    totals = [times and times * count for count in (len(arcs.arc_splits) - 1, len(arcs.values))]
    device = arcs.values.device
    if times is None:
        check_selection(arcs, graphs)
    else:
        check_total(times * len(arcs.values))
    state_splits, states = select_rows(
        arcs.state_splits, move(graphs, device) if graphs.is_cpu else graphs.to(device), totals[0]
    )
    arc_splits, arc_map = select_rows(arcs.arc_splits, states, totals[1])
    return Arcs(arcs.values.index_select(0, arc_map), state_splits, arc_splits), arc_map


def join_splits(parts: Sequence[Tensor], total: int | None = None) -> Tensor:
    if on_host(parts[0]):
        joined = torch.cat(list(parts)).numpy()
        is_row = np.ones(len(joined), bool)
        is_row[[end - 1 for end in accumulate(map(Tensor.numel, parts))]] = False
        return torch.from_numpy(array_splits((joined[1:] - joined[:-1])[is_row[:-1]]))
    return splits_from_sizes(torch.cat([part.diff() for part in parts]), total)


def stateless_graphs(count: int) -> Arcs:
    sizes = np.zeros(count, np.int64)
    return arcs_from_sizes(np.empty((0, 4), np.int32), sizes, sizes)


def join_graphs(parts: Sequence[Arcs]) -> Arcs:
    values, by_graph, by_state = zip(*parts, strict=True)
    check_total(total := sum(part.shape[0] for part in values))
    arc_splits = join_splits(by_state, total)
    return Arcs(torch.cat(values), join_splits(by_graph, len(arc_splits) - 1), arc_splits)


def graph_of_arcs(arcs: Arcs) -> Tensor:
    return row_ids(arcs.arc_splits[arcs.state_splits.long()], len(arcs.values))


def score_column(values: Tensor) -> Tensor:
    return values.view(torch.float32).select(1, 3)


def shares_scores(values: Tensor, scores: Tensor) -> bool:
    """Whether these scores are the very memory of the arcs' score bits."""
    return scores.data_ptr() == values.data_ptr() + 12 and scores.stride() == (4,)  # past 3 int32


def holds_scores(values: Tensor, scores: Tensor) -> bool:
    """Whether the arcs' score bits equal these scores."""
    return shares_scores(values, scores) or torch.equal(
        scores.detach().view(torch.int32), values[:, 3]
    )


def rescored(arcs: Arcs, scores: Tensor) -> Arcs:
    """`arcs` with these scores, in a copy of their values."""
    values = arcs.values.clone()
    if not shares_scores(arcs.values, scores):
        score_column(values).copy_(scores.detach())
    return arcs._replace(values=values)


def with_scores(arcs: Arcs, scores: Tensor) -> Arcs:
    """`arcs` with these scores, copied only if it has others."""
    return arcs if holds_scores(arcs.values, scores) else rescored(arcs, scores)


def arcs_from_sizes(values: Array, state_counts: Any, arc_counts: Any) -> Arcs:
    """Arcs that are ordered by graph and source, given each graph's number of states and arcs."""
    state_splits = array_splits(state_counts)
    sources = values[:, 0]
    if len(state_splits) > 2:
        sources = sources + state_splits[:-1].repeat(arc_counts)
    arc_splits = array_splits(np.bincount(sources, minlength=state_splits[-1]))
    return as_arcs(values, state_splits, arc_splits)
