"""k2.ops: indexing and joining graphs and arc maps."""

from collections.abc import Sequence

from torch import Tensor

from k2grad.autograd.attributes import derive, join_arcs, plain_attributes
from k2grad.backend.arcs import MAX_INT32, select_graphs
from k2grad.backend.checks import check_arcs
from k2grad.fallback.algorithms.wiring import arcs_of
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.ops.index.functions import check_index, compose_arc_maps, index_add, index_select
from k2grad.ops.index.routes import checked_copy

__all__ = ["cat", "compose_arc_maps", "index_add", "index_fsa", "index_select"]


def index_fsa(src: Fsa, indexes: Tensor) -> Fsa:
    """Select graphs of an FsaVec, with their attributes, differentiably.

    Args:
        src: An FsaVec. A single Fsa counts as a vector of one.
        indexes: A 1-D int32 or int64 tensor of graph numbers, on the device of `src`. They can
            repeat, and -1 gives a graph with no states.

    Returns:
        An FsaVec with a graph for each index.

    Raises:
        IndexError: If an index is out of range.
    """
    arcs = arcs_of("src", src)
    check_arcs(arcs, MAX_INT32)
    check_index("indexes", indexes, "src", arcs.values)
    selected = select_graphs(arcs, checked_copy("indexes", indexes, arcs.num_graphs))
    return derive(src, *selected, single=False)


def cat(srcs: Sequence[Fsa]) -> Fsa:
    """Join FsaVecs into one, differentiably.

    Args:
        srcs: One or more FsaVecs on one device. A single Fsa counts as a vector of one.

    Returns:
        An FsaVec of all the graphs, in order. It has the tensor attributes that all inputs have.
            Any other attribute takes its value from the first input that has it.

    Raises:
        ValueError: If the list is empty, the devices differ, or an attribute is ragged in only some
            inputs.
    """
    if not (srcs := list(srcs)):
        raise ValueError("srcs must hold at least one FsaVec")
    for i, src in enumerate(srcs):
        check_fsa(f"graph {i}", src)
    common = set.intersection(*(set(src._tensor_attr) for src in srcs))
    result = join_arcs(srcs, [name for name in srcs[0]._tensor_attr if name in common])
    for src in srcs:
        for name, value in plain_attributes(src).items():
            if not hasattr(result, name):
                setattr(result, name, value)
    return result
