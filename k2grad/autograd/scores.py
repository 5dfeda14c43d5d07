"""Scores of acyclic graphs: k2's Fsa methods as functions, with no cache to go stale.

Each takes an Fsa or an FsaVec in any state order, and has derivatives of every order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.backend.arcs import graph_of_arcs
from k2grad.backend.checks import checked_arrays
from k2grad.backend.lookup import backend_of
from k2grad.ops.dag.k2_kernels import DeviceDag
from k2grad.ops.dag.sweep import Dag, make_dag
from k2grad.ops.index.functions import gather
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import on_host
from k2grad.runtime.function import untransformed
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import eager, is_transformed


class _Scorer(NamedTuple):
    graphs: Dag | DeviceDag
    weights: Tensor
    log_semiring: bool
    dtype: torch.dtype
    device: torch.device

    def forward(self) -> Tensor:
        return self.graphs.sweep(self.weights, self.log_semiring, self.dtype)

    def backward(self) -> Tensor:
        return self.graphs.reversed().sweep(self.weights, self.log_semiring, self.dtype)

    def finish(self, result: Tensor) -> Tensor:
        return result.to(self.device, self.dtype)

    def totals(self) -> Tensor:
        return self.finish(self.graphs.totals(self.weights, self.log_semiring, self.dtype))


def _scorer(
    fsas: Fsa, use_double_scores: bool, log_semiring: bool, is_private: bool = False
) -> _Scorer:
    backend, scores = backend_of("fsas", fsas), fsas.scores
    options = bool(log_semiring), torch.float64 if use_double_scores else torch.float32
    if not (on_host(scores) or is_transformed()) and (
        in_place := backend.device_dag(fsas, is_private)
    ):
        return _Scorer(in_place, scores.to(torch.float64, copy=True), *options, scores.device)
    graphs = untransformed(lambda: make_dag(*checked_arrays(backend.read_arcs(fsas))))
    return _Scorer(graphs, scores.to("cpu", torch.float64), *options, scores.device)


def _at(scores: Tensor, states: Array | Tensor) -> Tensor:
    index = states if isinstance(states, Tensor) else torch.from_numpy(states)
    return gather(scores, index, -math.inf)


def log_totals(lattices: Fsa, use_double_scores: bool, is_private: bool) -> Tensor:
    """`get_tot_scores` in the log semiring. See `Backend.device_dag` for `is_private`."""
    return _scorer(lattices, use_double_scores, True, is_private).totals()


@eager
def get_forward_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """Acyclic graphs -> (states,): the score of the paths from the start to each state.

    Args:
        fsas: An Fsa or FsaVec, with its states in any order.
        use_double_scores: Whether the result is float64, and not float32.
        log_semiring: True for the log-sum of the paths' scores, and False for the best one's.

    Returns:
        A score for each state, graph after graph. It is -inf where no path arrives.

    Raises:
        ValueError: A graph has a cycle.
    """
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    return scorer.finish(scorer.forward())


@eager
def get_backward_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """Acyclic graphs -> (states,): the score of the paths from each state to the final one.

    Args:
        fsas: An Fsa or FsaVec, with its states in any order.
        use_double_scores: Whether the result is float64, and not float32.
        log_semiring: True for the log-sum of the paths' scores, and False for the best one's.

    Returns:
        A score for each state, graph after graph. It is -inf where no path leads to the end.

    Raises:
        ValueError: A graph has a cycle.
    """
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    return scorer.finish(scorer.backward())


@eager
def get_tot_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """Acyclic graphs -> (graphs,): the score of all the paths of each.

    Unlike k2's method, it reads the scores anew at each call. It has derivatives of every order.

    Args:
        fsas: An Fsa or FsaVec, with its states in any order.
        use_double_scores: Whether the result is float64, and not float32.
        log_semiring: True for the log-sum of the paths' scores, and False for the best one's.

    Returns:
        A total for each graph. With no path, it is -inf.

    Raises:
        ValueError: A graph has a cycle.

    Examples:
        >>> import k2grad
        >>> fsa = k2grad.get_backend().Fsa.from_str("0 1 1 0.5 \\n 0 1 2 2.0 \\n 1 2 -1 0 \\n 2")
        >>> k2grad.get_tot_scores(fsa, use_double_scores=True, log_semiring=False).tolist()
        [2.0]
    """
    return _scorer(fsas, use_double_scores, log_semiring).totals()


@eager
def get_arc_post(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """Acyclic graphs -> (arcs,): the score of the paths through each arc, less the graph's total.

    Args:
        fsas: An Fsa or FsaVec, with its states in any order.
        use_double_scores: Whether the result is float64, and not float32.
        log_semiring: True for log-sums, which make the result each arc's log-posterior. False for
            best paths.

    Returns:
        A value of 0 or less for each arc. It is -inf for an arc that is on no path.

    Raises:
        ValueError: A graph has a cycle.
    """
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    graphs, forward, backward = scorer.graphs, scorer.forward(), scorer.backward()
    before, after = _at(forward, graphs.tail), _at(backward, graphs.head)
    # The two are equal. Their mean shares the gradient between tied paths as k2 does.
    totals = (_at(forward, graphs.ends) + _at(backward, graphs.starts)) / 2
    graph = graph_of_arcs(backend_of("fsas", fsas).read_arcs(fsas)).to(forward.device)
    post = before + scorer.weights + after - gather(totals, graph)
    unused = (before == -math.inf) | (scorer.weights == -math.inf) | (after == -math.inf)
    return scorer.finish(post.masked_fill(unused, -math.inf))
