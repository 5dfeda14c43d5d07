"""What the two searches over streams ask of their graphs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.phantom import Source
from k2grad.backend.interface import CheckedGraphs
from k2grad.backend.search import host_graphs
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.ops.search.segments import HostGraphs
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.function import needs_autograd


def check_one_graph(name: str, fsa: Fsa) -> None:
    check_fsa(name, fsa)
    if len(fsa.shape) == 3 and fsa.shape[0] != 1:
        raise ValueError(f"{name} must be one graph, but is a vector of {fsa.shape[0]}")


def loaded_graph(checked: CheckedGraphs) -> HostGraphs:
    if checked.magnitude.has_poison:
        raise ValueError("the decoding graph has a score that is NaN or +inf")
    return host_graphs(checked)


def graph_sources(parts: Sequence[tuple[Tensor | None, Array]]) -> list[Source]:
    """The source of a lattice's gradient for its graphs, if it needs one.

    Each part maps some arcs into the scores that they were searched with. A graph may have been
    given others since.
    """
    wanted = {id(x): x for x, _ in parts if x is not None and needs_autograd(x)}
    if not wanted:
        return []
    tensors = list(wanted.values())
    firsts = dict(zip(wanted, splits_of(list(map(len, tensors))), strict=False))
    maps = [
        np.where((arcs >= 0) & (id(x) in firsts), arcs + firsts.get(id(x), 0), -1)
        for x, arcs in parts
    ]
    scores = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return [Source(scores, torch.from_numpy(np.concatenate(maps)).to(scores.device))]
