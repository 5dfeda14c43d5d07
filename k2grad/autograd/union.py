"""The union of graphs."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from k2grad.autograd.attributes import derive, join
from k2grad.backend.arcs import as_arcs, check_total
from k2grad.backend.checks import checked_arrays
from k2grad.backend.lookup import backend_of
from k2grad.backend.numba_kernels import unite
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
    arrays = checked_arrays(graphs)
    check_total(most := len(arrays[0]) + graphs.num_graphs)
    values, arc_map = np.zeros((most, 4), np.int32), np.empty(most, np.int32)
    count, num_states = unite(
        arrays, values, splits := np.zeros(len(arrays[2]) + 2, np.int32), arc_map
    )
    united = as_arcs(values[:count], np.array([0, num_states], np.int32), splits[: num_states + 1])
    return derive(vector, united, torch.from_numpy(arc_map[:count]), single=True)
