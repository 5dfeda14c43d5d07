"""Intersection and composition of two graphs."""

import threading
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import combine
from k2grad.backend.arcs import MAX_INT32, stack_results
from k2grad.backend.checks import check_arcs, checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.fallback.algorithms.unary import arc_sort
from k2grad.fallback.algorithms.wiring import Wiring, arc_limit, arcs_of
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels import product
from k2grad.ops.search.segments import states_of
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_integers, check_same_device
from k2grad.runtime.numba.threads import run_jobs, stoppably
from k2grad.runtime.versions import eager


def _search_pairs(
    a: tuple[Array, Array, Array],
    b: tuple[Array, Array, Array],
    pairs: list[tuple[int, int]],
    mode: int,
) -> tuple[Arcs, Tensor, Tensor]:
    splits = [(states_of(*a[1:], i), states_of(*b[1:], j)) for i, j in pairs]
    input_arcs = sum(int(each[-1] - each[0]) for pair in splits for each in pair)
    limit, made_by_thread = arc_limit(input_arcs), Counter[int]()
    rows, sizes = [np.empty(0)] * len(pairs), [0] * len(pairs)

    def run(i: int) -> None:
        left = limit - sum(list(made_by_thread.values()))
        rows[i], sizes[i] = stoppably(
            product.intersect, a[0], splits[i][0], b[0], splits[i][1], mode, left
        )
        made_by_thread[threading.get_ident()] += len(rows[i])
        if sizes[i] < 0 or sum(list(made_by_thread.values())) > limit:
            raise ValueError(
                f"the result would have over {limit} arcs, the limit for inputs of {input_arcs}; "
                "connect, prune or determinize them, or take fewer graphs at a time"
            )

    run_jobs(run, range(len(pairs)), len(a[0]) + len(b[0]), spare_main=True)
    return stack_results(rows, sizes)


def _product(
    a_fsa: Fsa, b_fsa: Fsa, pairs: list[tuple[int, int]], mode: int, ret_arc_maps: bool
) -> Any:
    check_same_device("a_fsa", a_fsa.scores, "b_fsa", b_fsa.scores)
    a = checked_arrays(arcs_of("a_fsa", a_fsa), MAX_INT32)
    b_values, b_graphs, b_states = checked_arrays(arcs_of("b_fsa", b_fsa), MAX_INT32)
    by_label = None
    if mode == product.A_FIRST and not b_fsa.properties & fsa_properties.ARC_SORTED:
        by_label = np.lexsort((b_values[:, 2].view(np.uint32), Wiring(b_fsa).source))
        b_values = b_values[by_label]
    arcs, a_map, b_map = _search_pairs(a, (b_values, b_graphs, b_states), pairs, mode)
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
    check_arcs(arcs_of("a_fsa", a_fsa), MAX_INT32)
    arcs_of("b_fsa", b_fsa)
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
