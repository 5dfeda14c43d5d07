"""Finds the sources of the final arcs that k2's allow_partial makes up."""

import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.interface import Arcs


def with_made_up_sources(graphs: Arcs, lattice: Arcs, arc_map: Tensor) -> Tensor:
    """`arc_map`, with each -1 replaced by the graph's arc whose score that arc took.

    The made-up arcs of a lattice's state are the best of those that leave its state in the graph,
    in the graph's order.
    """
    is_made_up = arc_map < 0
    if not is_made_up.any():
        return arc_map
    rows, real = flat.graph_of_arcs(lattice), ~is_made_up
    sources, dests = (lattice.values[:, :2] + lattice.state_splits[rows, None]).long().T
    in_graph = graphs.state_splits[flat.row_ids(lattice.state_splits) % graphs.num_graphs]
    steps = torch.zeros_like(in_graph)  # from the start state, which no arc of a lattice enters
    steps[dests[real]] = graphs.values[arc_map[real].long(), 1]
    states, counts = sources[is_made_up].unique_consecutive(return_counts=True)

    splits, leaving = flat.select_rows(graphs.arc_splits, (in_graph + steps)[states])
    owners = flat.row_ids(splits)
    order = flat.score_column(graphs.values)[leaving.long()].sort(descending=True, stable=True)[1]
    order = order[owners[order].sort(stable=True)[1]]
    ranks = torch.arange(len(order), device=order.device) - splits[owners]
    return arc_map.masked_scatter(is_made_up, leaving[order[ranks < counts[owners]].sort()[0]])
