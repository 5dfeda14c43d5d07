"""Best paths."""

import numpy as np
import torch

from k2grad.autograd.attributes import derive
from k2grad.backend.arcs import as_arcs
from k2grad.backend.checks import checked_arrays
from k2grad.backend.lookup import backend_of
from k2grad.ops.dag.numba_kernels import trace_paths
from k2grad.ops.dag.sweep import best_arcs, make_dag
from k2grad.runtime.devices import on_host
from k2grad.runtime.k2_types import FsaT
from k2grad.runtime.versions import eager


@eager
def shortest_path(fsa: FsaT, use_double_scores: bool) -> FsaT:
    """Acyclic graphs -> the best path of each, as a linear graph.

    Args:
        fsa: An Fsa or FsaVec, such as lattices, with its states in any order.
        use_double_scores: Whether paths are compared in float64, and not float32.

    Returns:
        A graph for each one, with its attributes and gradients. With no path, it has no states.

    Raises:
        ValueError: A graph has a cycle.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fsa = k2.Fsa.from_str("0 1 1 0.5 \\n 0 1 2 2.0 \\n 1 2 -1 0 \\n 2")
        >>> k2.shortest_path(fsa, use_double_scores=True).labels.tolist()
        [2, -1]
    """
    backend, single = backend_of("fsa", fsa), len(fsa.shape) == 2
    graphs, dtype = backend.read_arcs(fsa), torch.float64 if use_double_scores else torch.float32
    if not on_host(graphs.values) and (found := backend.device_paths(fsa, dtype)):
        return derive(fsa, *found, single)
    arrays = checked_arrays(graphs)
    dag = make_dag(*arrays)
    chosen = best_arcs(dag, fsa.scores, dtype)[1]
    values, path = np.empty((len(chosen), 4), np.int32), np.empty_like(chosen)
    state_splits, arc_splits = (np.zeros(len(splits), np.int32) for splits in arrays[1:])
    count = trace_paths(
        chosen, dag.tail, dag.ends, arrays[0], (values, state_splits, arc_splits, path)
    )
    arcs = as_arcs(values[:count].copy(), state_splits, arc_splits[: state_splits[-1] + 1].copy())
    return derive(fsa, arcs, torch.from_numpy(path[:count].copy()), single)
