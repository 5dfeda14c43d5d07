"""Scores of acyclic graphs: k2's Fsa methods as functions, with no cache to go stale.

Each takes an Fsa or an FsaVec in any state order, and has derivatives of every order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.backend.arcs import graph_of_arcs
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Magnitude
from k2grad.backend.lookup import backend_of
from k2grad.backend.questions import magnitude
from k2grad.ops.dag.k2_kernels import MAX_SCORE, DeviceDag
from k2grad.ops.dag.numba_kernels import is_large
from k2grad.ops.dag.sweep import Dag, make_dag
from k2grad.ops.index.functions import gather
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import on_host
from k2grad.runtime.function import untransformed
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.scores import LARGE_OFFSET
from k2grad.runtime.versions import eager, is_transformed
from k2grad.runtime.waits import Question, asked_along

# Each gains 16 digits, and float32 scores reach 1e38.
_REWEIGHTINGS = 2
_UNROUNDED = "_k2grad_unrounded"


class _Scorer(NamedTuple):
    graphs: Dag | DeviceDag
    weights: Tensor
    log_semiring: bool
    dtype: torch.dtype
    device: torch.device
    may_be_large: bool | None  # whether its sums may; None where a look at them is free

    def sweep(self) -> Tensor:
        return self.graphs.sweep(self.weights, self.log_semiring, self.dtype)

    def with_small_sums(self) -> tuple["_Scorer", Tensor, Tensor | None]:
        """A scorer with the same posteriors, its forward scores, and what they lack of this one's.

        A weight gains its tail's potential and loses its head's, so all paths between two states
        change alike. With the forward scores for potentials, the paths that matter get small sums,
        in which a second sweep sees what the first rounded away.
        """
        scorer, scores, taken = self, self.sweep(), None
        for _ in range(_REWEIGHTINGS):
            large = self.may_be_large
            if not (is_large(scores.numpy(force=True)) if large is None else large):
                break
            graphs, potentials = scorer.graphs, scores.detach().nan_to_num(0.0, 0.0, 0.0)
            before, after = _at(potentials, graphs.tail), _at(potentials, graphs.head)
            step = before - after
            part = step - before  # Knuth's two-sum finds what the step rounds away
            weights = scorer.weights + step + ((before - (step - part)) - (after + part))
            graphs = graphs.rescored(weights) if isinstance(graphs, DeviceDag) else graphs
            scorer = scorer._replace(graphs=graphs, weights=weights)
            scores, taken = scorer.sweep(), potentials if taken is None else taken + potentials
        return scorer, scores, taken

    def reversed(self) -> "_Scorer":
        return self._replace(graphs=self.graphs.reversed())

    def forward(self) -> Tensor:
        _, scores, taken = self.with_small_sums()
        return scores if taken is None else scores + taken

    def finish(self, result: Tensor) -> Tensor:
        return result.to(self.device, self.dtype)

    def totals(self) -> Tensor:
        if isinstance(self.graphs, DeviceDag) and not self.may_be_large:
            return self.finish(self.graphs.totals(self.weights, self.log_semiring, self.dtype))
        return self.finish(_at(self.forward(), self.graphs.ends))


def keep_unrounded(scores: Tensor, unrounded: Tensor) -> None:
    """Beside a frame's huge score, float32 rounds a graph's weight away. The sweeps put it back."""
    vars(scores)[_UNROUNDED] = unrounded


def _widened(scores: Tensor, device: torch.device | str) -> Tensor:
    wide, exact = scores.to(device, torch.float64), vars(scores).get(_UNROUNDED)
    if exact is None:
        return wide
    exact = exact.to(device)
    is_as_made = (exact.float() == wide) & exact.isfinite()
    return wide + torch.where(is_as_made, exact - wide.detach(), 0.0)


def _scorer(
    fsas: Fsa, use_double_scores: bool, log_semiring: bool, largest_score: float = math.inf
) -> _Scorer:
    backend, scores = backend_of("fsas", fsas), fsas.scores
    options = bool(log_semiring), torch.float64 if use_double_scores else torch.float32
    is_wide = bool(log_semiring or use_double_scores)  # else best paths are compared as k2 does
    if not (on_host(scores) or is_transformed()):
        is_private = largest_score < MAX_SCORE
        size = Question(lambda: Magnitude(0.0, largest_score)) if is_private else magnitude(scores)
        with asked_along(size):
            in_place = backend.device_dag(fsas, is_private)
        if in_place:
            weights, is_huge = _widened(scores, scores.device), size.answer.largest >= LARGE_OFFSET
            return _Scorer(in_place, weights, *options, scores.device, is_wide and is_huge)
    graphs = untransformed(lambda: make_dag(*checked_arrays(backend.read_arcs(fsas))))
    may_be_large = None if is_wide and not is_transformed() else is_wide
    return _Scorer(graphs, _widened(scores, "cpu"), *options, scores.device, may_be_large)


def _at(scores: Tensor, states: Array | Tensor) -> Tensor:
    index = states if isinstance(states, Tensor) else torch.from_numpy(states)
    return gather(scores, index, -math.inf)


def log_totals(lattices: Fsa, use_double_scores: bool, largest_score: float) -> Tensor:
    """`get_tot_scores` in the log semiring, of lattices that are private to the caller.

    A finite bound on the size of their scores spares a device their checks.
    """
    return _scorer(lattices, use_double_scores, True, largest_score).totals()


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
    return scorer.finish(scorer.reversed().forward())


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
    scorer, forward, _ = _scorer(fsas, use_double_scores, log_semiring).with_small_sums()
    graphs, backward = scorer.graphs, scorer.reversed().forward()
    before, after = _at(forward, graphs.tail), _at(backward, graphs.head)
    # The two are equal. Their mean shares the gradient between tied paths as k2 does.
    totals = (_at(forward, graphs.ends) + _at(backward, graphs.starts)) / 2
    graph = graph_of_arcs(backend_of("fsas", fsas).read_arcs(fsas)).to(forward.device)
    post = before + scorer.weights + after - gather(totals, graph)
    unused = (before == -math.inf) | (scorer.weights == -math.inf) | (after == -math.inf)
    return scorer.finish(post.masked_fill(unused, -math.inf))
