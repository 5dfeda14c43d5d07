"""Algorithms on one Fsa or FsaVec in which each new arc has at most one source."""

import math
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from k2grad.autograd.scores import get_arc_post
from k2grad.backend.arcs import MAX_INT32, array_splits, check_total
from k2grad.fallback.algorithms.wiring import Columns, Wiring, assemble, copied, label_order
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels import paths
from k2grad.fallback.kernels.arcs import ADD_LOOPS, CLOSE, DROP_LOOPS, NO_EDIT
from k2grad.fallback.kernels.growing import FIRST_ROWS, run_growing, shortened
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_splits
from k2grad.ops.dag.numba_kernels import topological_order
from k2grad.ops.dag.sweep import make_dag
from k2grad.ops.index.rows import row_order
from k2grad.runtime.arrays import row_of, splits_of
from k2grad.runtime.checks import as_int


def unchanged(fsa: Fsa, ret_arc_map: bool) -> Any:
    """As in k2, an algorithm with nothing to do returns its input itself."""
    if ret_arc_map:
        return fsa, torch.arange(fsa.num_arcs, dtype=torch.int32, device=fsa.device)
    return fsa


def arc_sort(fsa: Fsa, ret_arc_map: bool = False) -> Any:
    """Order each state's arcs by label, with -1 last, and then by destination.

    `intersect` needs both of its graphs sorted, and `compose` its second.

    Args:
        fsa: A single Fsa or an FsaVec.
        ret_arc_map: Whether to return the arc map too.

    Returns:
        The sorted graph, which is `fsa` itself if it was sorted already. With `ret_arc_map`, a pair
            of that and the arc map: int32 (num_arcs,), the input arc that each arc comes from.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fsa = k2.Fsa.from_str('''
        ...     0 1 2 0
        ...     0 1 1 0
        ...     1 2 -1 0
        ...     2
        ... ''')
        >>> ordered, arc_map = k2.arc_sort(fsa, ret_arc_map=True)
        >>> ordered.labels.tolist(), arc_map.tolist()
        ([1, 2, -1], [1, 0, 2])
    """
    old = Wiring(fsa, label_limit=MAX_INT32)
    if old.properties & fsa_properties.ARC_SORTED:
        return unchanged(fsa, ret_arc_map)
    order = label_order(old.values, old.arc_splits)
    return old.derive(*copied(old.arrays, order, NO_EDIT), ret_arc_map)


def connect(fsa: Fsa) -> Fsa:
    """Keep only the states that lie on a path from the start to the final state, in their order.

    As in k2, a graph whose properties include `ACCESSIBLE` and `COACCESSIBLE` is returned itself.
    It can then still have a cycle of states that is on no path.

    Args:
        fsa: A single Fsa or an FsaVec.

    Returns:
        The trimmed graph. One with no path has no states.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fsa = k2.Fsa.from_str('''
        ...     0 1 1 0
        ...     0 2 2 0
        ...     1 3 -1 0
        ...     3
        ... ''')
        >>> connected = k2.connect(fsa)  # state 2 is a dead end
        >>> connected.shape, connected.labels.tolist()
        ((3, None), [1, -1])
    """
    looks_connected = fsa_properties.ACCESSIBLE | fsa_properties.COACCESSIBLE
    if Wiring(fsa, label_limit=MAX_INT32).properties & looks_connected == looks_connected:
        return fsa
    old = Columns(fsa)
    kept = paths.reachable(old.source, old.dest, old.starts, old.num_states)
    kept &= paths.reachable(old.dest, old.source, old.finals, old.num_states)
    states = kept.nonzero()[0].astype(np.int32)
    return cast(Fsa, old.derive(*copied(old.arrays, old.arcs, NO_EDIT, states)))


def top_sort(fsa: Fsa) -> Fsa:
    """Renumber the states so that no arc leads to a lower one.

    Args:
        fsa: A single Fsa or an FsaVec. Self-loops are allowed.

    Returns:
        A graph with the same states and arcs, in the new order.

    Raises:
        ValueError: If a graph has a longer cycle, or an arc from another state into its start.
    """
    old = Columns(fsa)
    _, depths, is_stuck = topological_order(old.dest, old.arc_splits)
    is_stuck[old.starts] |= depths[old.starts] > 0
    is_stuck[old.finals], depths[old.finals] = False, MAX_INT32  # it comes last
    is_stuck[old.dest[depths[old.source] > depths[old.dest]]] = True
    if is_stuck.any():
        graph = row_of(is_stuck.argmax(), old.sizes)
        raise ValueError(
            f"graph {graph} has a cycle, or an arc into its start; it cannot be sorted"
        )
    order = row_order(old.state_splits, depths)
    return cast(Fsa, old.derive(*copied(old.arrays, old.arcs, NO_EDIT, order)))


def add_epsilon_self_loops(fsa: Fsa, ret_arc_map: bool = False) -> Any:
    """Give every state but the final one a self-loop with label 0 and score 0, as its first arc.

    The loops let a graph wait while another takes its epsilon arcs, in an intersection that treats
    label 0 as ordinary.

    Args:
        fsa: A single Fsa or an FsaVec.
        ret_arc_map: Whether to return the arc map too.

    Returns:
        The graph with the loops, on which attributes have their fillers. With `ret_arc_map`, a pair
            of that and the arc map: int32 (num_arcs,), the input arc that each arc comes from, or
            -1 for a loop.
    """
    return Wiring(fsa).edited(ADD_LOOPS, ret_arc_map)


def remove_epsilon_self_loops(fsa: Fsa) -> Fsa:
    """Drop the self-loops that have label 0.

    Args:
        fsa: A single Fsa or an FsaVec.

    Returns:
        A graph with the same states and all other arcs.
    """
    return cast(Fsa, Wiring(fsa).edited(DROP_LOOPS))


def closure(fsa: Fsa) -> Fsa:
    """Build the Kleene closure, which accepts any number of a graph's paths in a row, even none.

    Each final arc becomes an epsilon arc back to the start, and the start gets a new final arc with
    score 0. Plain `aux_labels` are -1 on exactly the final arcs of the result.

    Args:
        fsa: A single Fsa or an FsaVec.

    Returns:
        A graph with the same states. It is cyclic, and may not be arc-sorted.
    """
    result: Fsa = Wiring(fsa).edited(CLOSE)
    fix_final_outputs(result)
    return result


def fix_final_outputs(fsa: Fsa) -> None:
    """Make plain aux_labels -1 on exactly the final arcs."""
    outputs = fsa._tensor_attr.get("aux_labels")
    if isinstance(outputs, torch.Tensor):
        fsa.aux_labels = outputs.masked_fill(outputs == -1, 0).masked_fill(fsa.labels == -1, -1)


def reverse(fsa: Fsa) -> Fsa:
    """Build the graph that accepts each path backwards, with the same score.

    The start and the final state swap numbers, and a new final state is added. The old final arcs
    become epsilon arcs. As in k2, they keep their attributes, including a -1 in `aux_labels`.

    Args:
        fsa: A single Fsa or an FsaVec.

    Returns:
        The reversed graph, with one more state and one more arc.
    """
    old = Columns(fsa)
    splits = splits_of(old.sizes + (old.sizes > 0))
    numbers = np.arange(old.num_states) + np.repeat((splits - old.state_splits)[:-1], old.sizes)
    numbers[old.starts], numbers[old.finals] = numbers[old.finals], numbers[old.starts]
    lasts, added = numbers[old.starts], np.full(len(old.starts), -1)
    source = np.concatenate([numbers[old.dest], lasts])
    dest = np.concatenate([numbers[old.source], lasts + 1])
    labels = np.concatenate([np.maximum(old.labels, 0), added])
    arcs, order = assemble(source, dest, labels, splits)
    return cast(Fsa, old.derive(arcs, np.concatenate([old.arcs, added])[order]))


def prune_on_arc_post(fsas: Fsa, threshold_prob: float, use_double_scores: bool) -> Fsa:
    """Drop the arcs whose posterior probability is below a threshold.

    Args:
        fsas: An acyclic Fsa or FsaVec, such as lattices.
        threshold_prob: The least probability that an arc must have, strictly between 0 and 1.
        use_double_scores: Whether to compute the posteriors in float64 rather than float32.

    Returns:
        The pruned graph. All states stay; `connect` removes those that are now unused.

    Raises:
        ValueError: If the threshold is out of range, or a graph has a cycle.
    """
    if not 0 < threshold_prob < 1:
        raise ValueError(f"threshold_prob must be between 0 and 1, but is {threshold_prob}")
    old = Wiring(fsas, "fsas")
    with torch.no_grad():
        unlikely = get_arc_post(fsas, use_double_scores, True) < math.log(threshold_prob)
    kept = np.where(unlikely.cpu().numpy(), np.int32(-1), old.arcs)
    return cast(Fsa, old.derive(*copied(old.arrays, kept, NO_EDIT)))


def random_paths(fsas: Fsa, use_double_scores: bool, num_paths: int) -> RaggedTensor:
    """Draw paths from each graph, in proportion to their probability.

    As in k2, the paths lie at evenly spaced points of the distribution, so every call gives the
    same ones. A likely path appears many times.

    Args:
        fsas: An acyclic Fsa or FsaVec, such as lattices.
        use_double_scores: Whether to work in float64 rather than float32.
        num_paths: How many paths to draw from each graph.

    Returns:
        An int32 ragged tensor with axes `[fsa][path][arc]`, whose values number the arcs across all
            graphs. A graph with no path has an empty row.

    Raises:
        ValueError: If `num_paths` is below 1, or a graph has a cycle.
    """
    return draw_paths(Wiring(fsas, "fsas"), 1.0, use_double_scores, num_paths)


def draw_paths(old: Wiring, scale: float, use_double_scores: bool, num_paths: int) -> RaggedTensor:
    """`random_paths`, with a factor on the scores."""
    if (count := as_int("num_paths", num_paths)) < 1:
        raise ValueError(f"num_paths must be at least 1, but is {num_paths}")
    graphs = make_dag(*old.arrays)
    dtype: Any = np.float64 if use_double_scores else np.float32
    scores, least = (old.scores * np.float32(scale)).astype(dtype), np.log(np.finfo(dtype).eps)
    sweeps, shares = np.empty((2, old.num_states), dtype), np.empty((2, len(scores)), dtype)
    has_path = np.empty(old.num_graphs, bool)
    sweep = graphs.order, graphs.tail, graphs.head, old.state_splits, old.arc_splits
    paths.share_states(*sweep, scores, least, sweeps, shares, has_path)
    starts = old.state_splits[:-1][has_path]
    check_total(len(starts) * count)
    splits, counters = np.zeros(len(starts) * count + 1, np.int32), np.zeros(1, np.int64)
    draw = partial(
        paths.sample_paths, graphs.head, old.arc_splits, shares, starts, count, splits, counters
    )
    run_growing(draw, arcs := [np.empty(FIRST_ROWS, np.int32)], lambda rows: check_total(rows[0]))
    shape = shape_from_splits([*map(torch.from_numpy, (array_splits(has_path * count), splits))])
    return RaggedTensor(shape, torch.from_numpy(shortened(arcs[0], splits[-1]))).to(old.fsa.device)
