"""Intersection and composition of two graphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import combine
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.backend.interface import Arcs
from k2grad.fallback import fsa_properties
from k2grad.fallback.algorithms import arc_sort, arcs_of
from k2grad.fallback.fsa import Fsa
from k2grad.kernels.cpu import product
from k2grad.kernels.cpu.jit import Array
from k2grad.ops.checks import check_same_device
from k2grad.ops.function import eager


def states_of(state_splits: Array, arc_splits: Array, graph: int) -> Array:
    """The arc splits of one graph. A vector of one graph serves every index."""
    graph %= len(state_splits) - 1
    return arc_splits[state_splits[graph] : state_splits[graph + 1] + 1]


def stack_results(rows: list[Array], state_counts: list[int]) -> tuple[Arcs, Tensor, Tensor]:
    """Kernels' rows of (source, destination, label, x, y) -> arcs with no scores yet, x and y."""
    table = np.concatenate([np.empty((0, 5), np.int32), *rows])
    arcs = arcs_from_sizes(table[:, :4].copy(), state_counts, np.fromiter(map(len, rows), np.int64))
    return arcs, torch.from_numpy(table[:, 3].copy()), torch.from_numpy(table[:, 4].copy())


@eager
def intersect(
    a_fsa: Fsa, b_fsa: Fsa, treat_epsilons_specially: bool = True, ret_arc_maps: bool = False
) -> Any:
    """The paths that two arc-sorted graphs share. A single graph pairs with each of a vector.

    As in k2, special epsilons have no filter: if both graphs have some, a path can appear more
    than once, which keeps best paths right but raises log totals.
    """
    a, b = arcs_of("a_fsa", a_fsa), arcs_of("b_fsa", b_fsa)
    check_same_device("a_fsa", a.values, "b_fsa", b.values)
    for name, fsa in (("a_fsa", a_fsa), ("b_fsa", b_fsa)):
        if not fsa.properties & fsa_properties.ARC_SORTED:
            raise ValueError(f"{name} is not arc-sorted; call arc_sort on it first")
    if a.num_graphs != b.num_graphs and 1 not in (a.num_graphs, b.num_graphs):
        raise ValueError(f"a_fsa has {a.num_graphs} graphs, but b_fsa has {b.num_graphs}")
    (a_values, *a_splits), (b_values, *b_splits) = a.arrays(), b.arrays()
    rows, state_counts = [], []
    for i in range(b.num_graphs if a.num_graphs == 1 else a.num_graphs):
        a_states, b_states = (
            states_of(a_splits[0], a_splits[1], i),
            states_of(b_splits[0], b_splits[1], i),
        )
        found, states = product.intersect(
            a_values, a_states, b_values, b_states, bool(treat_epsilons_specially)
        )
        rows.append(found)
        state_counts.append(states)
    arcs, a_map, b_map = stack_results(rows, state_counts)
    arcs = arcs.to(a_fsa.device)
    a_map, b_map = a_map.to(a_fsa.device), b_map.to(a_fsa.device)
    single = len(a_fsa.shape) == len(b_fsa.shape) == 2
    result: Fsa = combine(a_fsa, b_fsa, arcs, a_map, b_map, single)
    return (result, a_map.clone(), b_map.clone()) if ret_arc_maps else result


@eager
def compose(
    a_fsa: Fsa, b_fsa: Fsa, treat_epsilons_specially: bool = True, inner_labels: str | None = None
) -> Fsa:
    """Feed the aux_labels of `a_fsa` to the arc-sorted `b_fsa`.

    `inner_labels` names an attribute in which to keep the labels that were matched.
    """
    arcs_of("a_fsa", a_fsa), arcs_of("b_fsa", b_fsa)
    if not isinstance(getattr(a_fsa, "aux_labels", None), Tensor):
        raise ValueError("a_fsa must have aux_labels, as a plain tensor")
    is_transducer = hasattr(b_fsa, "aux_labels")
    if inner_labels is not None and not is_transducer:
        raise ValueError("b_fsa has no aux_labels, so the inner labels are the result's aux_labels")
    by_output = arc_sort(a_fsa.invert()).rename_tensor_attribute_("aux_labels", "__inputs")
    result: Fsa = intersect(by_output, b_fsa, treat_epsilons_specially)
    matched = inner_labels if is_transducer else "aux_labels"
    if matched is not None:
        result.rename_tensor_attribute_("labels", matched)
    return result.rename_tensor_attribute_("__inputs", "labels")
