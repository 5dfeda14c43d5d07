"""The union of graphs."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from k2grad.autograd.attributes import derive, join
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.backend.checks import checked_arrays
from k2grad.backend.lookup import backend_of
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.devices import on_host
from k2grad.runtime.k2_types import FsaT
from k2grad.runtime.versions import eager


@eager
def union(fsas: FsaT | Sequence[FsaT]) -> FsaT:
    """N graphs -> one Fsa that has the paths of them all.

    As in k2, a new start state has an epsilon arc to each graph, and the final states merge.

    Args:
        fsas: An FsaVec, or a list of graphs.

    Returns:
        One graph with their attributes, whose gradients reach their scores.

    Raises:
        TypeError: `fsas` is neither an Fsa nor a list of them.

    Examples:
        >>> import k2grad
        >>> k2grad.union(k2grad.get_backend().linear_fsa([[1], [2, 3]])).labels.tolist()
        [0, 0, 1, -1, 2, 3, -1]
    """
    vector = join(fsas) if isinstance(fsas, list | tuple) else cast(FsaT, fsas)
    backend = backend_of("fsas", vector)
    graphs = backend.read_arcs(vector)
    if not on_host(graphs.values) and (found := backend.device_union(graphs)):
        return derive(vector, *found, single=True)
    values, state_splits, arc_splits = checked_arrays(graphs)
    sizes, arc_counts = np.maximum(np.diff(state_splits) - 1, 0), np.diff(arc_splits[state_splits])
    starts, final = splits_of(sizes)[:-1] + 1, sizes.sum() + 1

    # Arcs that leave a final state are on no path.
    kept = np.flatnonzero(values[:, 0] < np.repeat(sizes, arc_counts))
    entries = np.count_nonzero(sizes)
    united = np.zeros((entries + len(kept), 4), np.int32)
    united[:entries, 1] = starts[sizes > 0]
    moved = values.take(kept, axis=0, out=united[entries:])
    moved[:, :2] += np.repeat(starts, arc_counts)[kept, None]
    moved[moved[:, 2] == -1, 1] = final
    arc_map = torch.from_numpy(np.concatenate([np.full(entries, -1), kept]))
    return derive(vector, arcs_from_sizes(united, [final + 1], [len(united)]), arc_map, single=True)
