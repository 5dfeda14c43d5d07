"""Intersection and composition of two graphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import combine
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.backend.interface import Arcs
from k2grad.fallback import fsa_properties
from k2grad.fallback.algorithms import arc_sort
from k2grad.fallback.fsa import Fsa
from k2grad.fallback.wiring import Wiring, arcs_of
from k2grad.kernels.cpu import product
from k2grad.kernels.cpu.jit import Array
from k2grad.kernels.cpu.threads import run_jobs, thread_count
from k2grad.ops.checks import as_integers, check_same_device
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


def _product(
    a_fsa: Fsa, b_fsa: Fsa, pairs: list[tuple[int, int]], mode: int, ret_arc_maps: bool
) -> Any:
    check_same_device("a_fsa", a_fsa.scores, "b_fsa", b_fsa.scores)
    a_values, a_graphs, a_states = arcs_of("a_fsa", a_fsa).arrays()
    b_values, b_graphs, b_states = arcs_of("b_fsa", b_fsa).arrays()
    by_label = None
    if mode == product.A_FIRST and not b_fsa.properties & fsa_properties.ARC_SORTED:
        by_label = np.lexsort((b_values[:, 2].view(np.uint32), Wiring(b_fsa).source))
        b_values = b_values[by_label]
    found: list[Any] = [None] * len(pairs)

    def run(i: int) -> None:
        a_splits, b_splits = (
            states_of(a_graphs, a_states, pairs[i][0]),
            states_of(b_graphs, b_states, pairs[i][1]),
        )
        found[i] = product.intersect(a_values, a_splits, b_values, b_splits, mode)

    run_jobs(run, range(len(pairs)), thread_count(len(a_values) + len(b_values)))
    arcs, a_map, b_map = stack_results([rows for rows, _ in found], [size for _, size in found])
    b_map = b_map if by_label is None else torch.from_numpy(by_label[b_map.numpy()]).int()
    a_map, b_map = a_map.to(a_fsa.device), b_map.to(a_fsa.device)
    single = mode < product.A_FIRST and len(a_fsa.shape) == len(b_fsa.shape) == 2
    result = combine(a_fsa, b_fsa, arcs.to(a_fsa.device), a_map, b_map, single)
    return (result, a_map.clone(), b_map.clone()) if ret_arc_maps else result


@eager
def intersect_device(
    a_fsas: Fsa,
    b_fsas: Fsa,
    b_to_a_map: Tensor,
    sorted_match_a: bool = False,
    ret_arc_maps: bool = False,
) -> Any:
    """Intersect graph i of `b_fsas` with graph b_to_a_map[i] of `a_fsas`. Label 0 is ordinary.

    `sorted_match_a` is for an arc-sorted `a_fsas`, and is faster where it has many arcs a state.
    """
    a, b = arcs_of("a_fsas", a_fsas), arcs_of("b_fsas", b_fsas)
    partners = as_integers("b_to_a_map", b_to_a_map)
    if partners.shape != (b.num_graphs,):
        raise ValueError(
            f"b_to_a_map must have shape ({b.num_graphs},), but has {tuple(partners.shape)}"
        )
    pairs = [(partner, i) for i, partner in enumerate(partners.tolist())]
    for partner, i in pairs:
        if not 0 <= partner < a.num_graphs:
            raise IndexError(f"b_to_a_map[{i}] is {partner}, but a_fsas has {a.num_graphs} graphs")
    if sorted_match_a and not a_fsas.properties & fsa_properties.ARC_SORTED:
        raise ValueError(
            "with sorted_match_a, a_fsas must be arc-sorted; call arc_sort on it first"
        )
    mode = product.B_FIRST if sorted_match_a else product.A_FIRST
    return _product(a_fsas, b_fsas, pairs, mode, ret_arc_maps)


@eager
def intersect(
    a_fsa: Fsa, b_fsa: Fsa, treat_epsilons_specially: bool = True, ret_arc_maps: bool = False
) -> Any:
    """The paths that two arc-sorted graphs share. A single graph pairs with each of a vector.

    As in k2, special epsilons have no filter: if both graphs have some, a path can appear more
    than once, which keeps best paths right but raises log totals.
    """
    a, b = arcs_of("a_fsa", a_fsa), arcs_of("b_fsa", b_fsa)
    for name, fsa in (("a_fsa", a_fsa), ("b_fsa", b_fsa)):
        if not fsa.properties & fsa_properties.ARC_SORTED:
            raise ValueError(f"{name} is not arc-sorted; call arc_sort on it first")
    if a.num_graphs != b.num_graphs and 1 not in (a.num_graphs, b.num_graphs):
        raise ValueError(f"a_fsa has {a.num_graphs} graphs, but b_fsa has {b.num_graphs}")
    pairs = [(i, i) for i in range(b.num_graphs if a.num_graphs == 1 else a.num_graphs)]
    mode = product.SPECIAL_EPSILONS if treat_epsilons_specially else product.PLAIN
    return _product(a_fsa, b_fsa, pairs, mode, ret_arc_maps)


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
