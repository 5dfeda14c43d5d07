"""Intersection and composition of two graphs."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import combine
from k2grad.backend.arcs import MAX_INT32, as_arcs, join_graphs
from k2grad.backend.checks import check_arcs
from k2grad.backend.interface import Arcs, HostArcs
from k2grad.fallback.algorithms.unary import arc_sort
from k2grad.fallback.algorithms.wiring import Wiring, arc_limit, arcs_of
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.fallback.graphs.fsa_properties import ARC_SORTED
from k2grad.fallback.kernels import product
from k2grad.fallback.kernels.growing import FIRST_ROWS, run_growing, shortened
from k2grad.ops.index.rows import row_order
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_integers, check_same_device
from k2grad.runtime.numba.threads import run_jobs, thread_count

# The kernel's arcs, two arc maps, arc splits, pairs of states and hash table.
_FIRST_SHAPES = [(FIRST_ROWS, *row) for row in ((4,), (), (), (), (2,), ())]


def _search_pairs(
    a: HostArcs, b: HostArcs, partners: Array, mode: int
) -> tuple[Arcs, Tensor, Tensor]:
    """The products of graphs partners[0, i] and partners[1, i], and their two arc maps."""
    work, count = len(a[0]) + len(b[0]), partners.shape[1]
    jobs = max(min(4 * threads, count), 1) if (threads := thread_count(work)) > 1 else 1
    made, found = [0] * jobs, dict[int, tuple[Arcs, Tensor, Tensor]]()

    def check(job: int, wanted: Array) -> None:
        made[job] = wanted.item(0)
        if sum(made) > arc_limit(0):
            sizes = np.diff(a[2][a[1]])[partners[0]], np.diff(b[2][b[1]])[partners[1]]
            if sum(made) > (limit := arc_limit(inputs := int(np.sum(sizes, dtype=np.int64)))):
                raise ValueError(
                    f"the result would have over {limit} arcs, the limit for inputs of {inputs}; "
                    "connect, prune or determinize them, or take fewer graphs at a time"
                )

    def run(job: int) -> None:
        own = partners[:, count * job // jobs : count * (job + 1) // jobs].copy()
        buffers = [np.empty(shape, np.int32) for shape in _FIRST_SHAPES]
        splits, buffers[3][0] = np.zeros(own.shape[1] + 1, np.int32), 0
        kernel = partial(product.intersect, a, b, own, mode, splits, np.zeros(5, np.int64))
        run_growing(kernel, buffers, partial(check, job))
        values, a_map, b_map = (shortened(buffer, made[job]) for buffer in buffers[:3])
        arcs = as_arcs(values, splits, shortened(buffers[3], splits.item(-1) + 1))
        found[job] = arcs, torch.from_numpy(a_map), torch.from_numpy(b_map)

    run_jobs(run, range(jobs), work)
    if jobs == 1:
        return found[0]
    graphs, a_maps, b_maps = zip(*(found[job] for job in range(jobs)), strict=True)
    return join_graphs(graphs), torch.cat(a_maps), torch.cat(b_maps)


def _product(a: Wiring, b: Wiring, partners: Array, mode: int, ret_arc_maps: bool) -> Any:
    check_same_device("a_fsa", a.fsa.scores, "b_fsa", b.fsa.scores)
    if mode == product.A_FIRST and not b.properties & ARC_SORTED:
        order = row_order(b.arc_splits, b.labels.view(np.uint32).astype(np.uint64))
        by_label = b.values.take(order, 0), b.state_splits, b.arc_splits
        arcs, a_map, b_map = _search_pairs(a.arrays, by_label, partners, mode)
        b_map = torch.from_numpy(order.take(b_map.numpy()))
    else:
        arcs, a_map, b_map = _search_pairs(a.arrays, b.arrays, partners, mode)
    device, single = a.fsa.device, mode < product.A_FIRST and a.single and b.single
    a_map, b_map = a_map.to(device), b_map.to(device)
    result = combine(a.fsa, b.fsa, arcs.to(device), a_map, b_map, single)
    return (result, a_map.clone(), b_map.clone()) if ret_arc_maps else result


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
    a, b = Wiring(a_fsas, "a_fsas", MAX_INT32), Wiring(b_fsas, "b_fsas", MAX_INT32)
    partners = as_integers("b_to_a_map", b_to_a_map)
    if partners.shape != (b.num_graphs,):
        raise ValueError(
            f"b_to_a_map must have shape ({b.num_graphs},), but has {tuple(partners.shape)}"
        )
    for i, partner in enumerate(chosen := partners.tolist()):
        if not 0 <= partner < a.num_graphs:
            raise IndexError(f"b_to_a_map[{i}] is {partner}, but a_fsas has {a.num_graphs} graphs")
    if sorted_match_a and not a.properties & ARC_SORTED:
        raise ValueError(
            "with sorted_match_a, a_fsas must be arc-sorted; call arc_sort on it first"
        )
    mode = product.B_FIRST if sorted_match_a else product.A_FIRST
    return _product(a, b, np.array([chosen, range(len(chosen))], np.int64), mode, ret_arc_maps)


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
    a, b = Wiring(a_fsa, "a_fsa", MAX_INT32), Wiring(b_fsa, "b_fsa", MAX_INT32)
    for name, graphs in (("a_fsa", a), ("b_fsa", b)):
        if not graphs.properties & ARC_SORTED:
            raise ValueError(f"{name} is not arc-sorted; call arc_sort on it first")
    if a.num_graphs != b.num_graphs and 1 not in (a.num_graphs, b.num_graphs):
        raise ValueError(f"a_fsa has {a.num_graphs} graphs, but b_fsa has {b.num_graphs}")
    numbers = np.arange(b.num_graphs if a.num_graphs == 1 else a.num_graphs)
    partners = numbers % np.array([[a.num_graphs], [b.num_graphs]])
    mode = product.SPECIAL_EPSILONS if treat_epsilons_specially else product.PLAIN
    return _product(a, b, partners, mode, ret_arc_maps)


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
    check_fsa("b_fsa", b_fsa)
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
