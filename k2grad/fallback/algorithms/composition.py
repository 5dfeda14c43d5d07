"""Intersection and composition of two graphs."""

import threading
from collections import defaultdict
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
    a_splits = {i: states_of(*a[1:], i) for i in {i for i, _ in pairs}}
    b_splits = {j: states_of(*b[1:], j) for j in {j for _, j in pairs}}
    splits = [(a_splits[i], b_splits[j]) for i, j in pairs]
    input_arcs = sum(each.item(-1) - each.item(0) for pair in splits for each in pair)
    limit, made_by_thread = arc_limit(input_arcs), defaultdict[int, int](int)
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
    """Intersect each graph of `b_fsas` with a chosen graph of `a_fsas`.

    Label 0 is a label like any other, and the graphs need not be arc-sorted. Scores and attributes
    combine as in `intersect`. The name is k2's; here the work is done on the CPU.

    Args:
        a_fsas: An FsaVec.
        b_fsas: An FsaVec on the same device.
        b_to_a_map: An integer tensor with an entry for each graph of `b_fsas`, which is the number
            of its partner in `a_fsas`.
        sorted_match_a: Whether to make use of an arc-sorted `a_fsas`. This is faster where it has
            many arcs a state.
        ret_arc_maps: Whether to return the arc maps too.

    Returns:
        An FsaVec with as many graphs as `b_fsas`. With `ret_arc_maps`, a triple of that and two
            int32 tensors (num_arcs,), with each arc's source in `a_fsas` and in `b_fsas`.

    Raises:
        IndexError: If an entry of `b_to_a_map` is out of range.
        ValueError: If `b_to_a_map` has another length, if `sorted_match_a` is set and `a_fsas` is
            not arc-sorted, or for a shared attribute or too large a result, as in `intersect`.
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
    """Build the graph of the label sequences that two graphs share, with their scores added.

    The result has the attributes of both graphs, and float attributes that both have add up. It may
    have states that are on no path, which `connect` removes.

    As in k2, special epsilons have no filter: if both graphs have some, a path can appear more than
    once, which keeps best paths right but raises log totals.

    Args:
        a_fsa: An arc-sorted Fsa or FsaVec.
        b_fsa: Another, on the same device. Graphs pair up in order, and a single graph pairs with
            each of a vector.
        treat_epsilons_specially: Whether a graph can take an arc with label 0 while the other
            stands still. Otherwise 0 is a label like any other.
        ret_arc_maps: Whether to return the arc maps too.

    Returns:
        A single Fsa if both inputs are single, and otherwise an FsaVec. With `ret_arc_maps`, a
            triple of that and two int32 tensors (num_arcs,), with each arc's source in `a_fsa` and
            in `b_fsa`, or -1 where that graph stood still.

    Raises:
        ValueError: If an input is not arc-sorted, if the numbers of graphs do not pair up, if both
            have a tensor attribute of the same name that is not floating-point, or if the result
            would have more arcs than 30 million plus 20 for each input arc.

    Examples:
        >>> from k2grad import fallback as k2
        >>> one_or_two = k2.Fsa.from_str('''
        ...     0 1 1 0.5
        ...     0 1 2 1.5
        ...     1 2 -1 0
        ...     2
        ... ''')
        >>> both = k2.intersect(one_or_two, k2.linear_fsa([2]))
        >>> both.labels.tolist(), both.scores.tolist()
        ([2, -1], [1.5, 0.0])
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
    """Feed the outputs of one transducer to another graph, by matching `aux_labels` with `labels`.

    Graphs pair up, and scores, attributes and epsilons combine, as in `intersect`.

    Args:
        a_fsa: A single Fsa or an FsaVec whose `aux_labels` are a plain tensor. It need not be
            arc-sorted.
        b_fsa: An arc-sorted Fsa or FsaVec. It can have `aux_labels`, plain or ragged.
        treat_epsilons_specially: Whether a graph can take an arc whose matched label is 0 while the
            other stands still. Otherwise 0 is a label like any other.
        inner_labels: The name of an attribute in which to keep the labels that were matched.

    Returns:
        A transducer with the `labels` of `a_fsa` and the `aux_labels` of `b_fsa`. If `b_fsa` has
            none, they are the labels that were matched.

    Raises:
        ValueError: If `a_fsa` has no plain `aux_labels`, if `inner_labels` is given and `b_fsa` has
            no `aux_labels`, or as in `intersect`.

    Examples:
        >>> from k2grad import fallback as k2
        >>> first = k2.linear_fst([1, 2], [10, 20])
        >>> second = k2.linear_fst([10, 20], [100, 200])
        >>> both = k2.compose(first, second, inner_labels="middle")
        >>> both.labels.tolist(), both.middle.tolist(), both.aux_labels.tolist()
        ([1, 2, -1], [10, 20, -1], [100, 200, -1])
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
