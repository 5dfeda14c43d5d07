"""The union of graphs."""

from collections.abc import Sequence

import torch

from k2grad.autograd.attributes import derive, join
from k2grad.backend.arcs import graph_of_arcs, splits_from_sizes
from k2grad.backend.interface import Arcs, Fsa
from k2grad.backend.lookup import backend_of
from k2grad.ops.function import eager


@eager
def union(fsas: Fsa | Sequence[Fsa]) -> Fsa:
    """An FsaVec, or a list of graphs -> one Fsa with the paths of them all.

    As in k2, a new start state has an epsilon arc to each graph, and the final states merge.
    """
    vector = join(fsas) if isinstance(fsas, list | tuple) else fsas
    arcs = backend_of("fsas", vector).read_arcs(vector)
    graph, sizes = graph_of_arcs(arcs), arcs.state_splits.diff()
    kept_sizes = (sizes - 1).clamp(min=0)
    starts = splits_from_sizes(kept_sizes) + 1
    final = int(starts[-1])

    # Arcs that leave a final state are on no path.
    kept = (arcs.values[:, 0] < kept_sizes[graph]).nonzero()[:, 0]
    moved = arcs.values[kept]
    moved[:, :2] += starts[graph[kept], None]
    moved[:, 1].masked_fill_(moved[:, 2] == -1, final)
    entries = moved.new_zeros((int((kept_sizes > 0).sum()), 4))
    entries[:, 1] = starts[:-1][kept_sizes > 0]

    values = torch.cat([entries, moved])
    arc_splits = splits_from_sizes(torch.bincount(values[:, 0], minlength=final + 1))
    arc_map = torch.cat([entries.new_full((len(entries),), -1), kept.int()])
    united = Arcs(values, values.new_tensor([0, final + 1]), arc_splits)
    return derive(vector, united, arc_map, single=True)
