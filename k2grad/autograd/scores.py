"""Scores of acyclic graphs: k2's Fsa methods as functions, with no cache to go stale.

Each takes an Fsa or an FsaVec in any state order, and has derivatives of every order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.backend.arcs import graph_of_arcs
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Fsa
from k2grad.backend.lookup import backend_of
from k2grad.ops.dag.sweep import Dag, make_dag, sweep
from k2grad.ops.index.functions import gather
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import untransformed
from k2grad.runtime.versions import eager


class _Scorer(NamedTuple):
    graphs: Dag
    weights: Tensor
    log_semiring: bool
    dtype: torch.dtype
    device: torch.device

    def forward(self) -> Tensor:
        return sweep(self.weights, self.graphs, self.log_semiring, self.dtype)

    def backward(self) -> Tensor:
        return sweep(self.weights, self.graphs.reversed(), self.log_semiring, self.dtype)

    def finish(self, result: Tensor) -> Tensor:
        return result.to(self.device, self.dtype)


def _scorer(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> _Scorer:
    backend = backend_of("fsas", fsas)
    graphs = untransformed(lambda: make_dag(*checked_arrays(backend.read_arcs(fsas))))
    dtype = torch.float64 if use_double_scores else torch.float32
    weights = fsas.scores.to("cpu", torch.float64)
    return _Scorer(graphs, weights, bool(log_semiring), dtype, fsas.scores.device)


def _at(scores: Tensor, states: Array) -> Tensor:
    return gather(scores, torch.from_numpy(states), -math.inf)


@eager
def get_forward_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """(states,): the score of the paths from the start to each state."""
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    return scorer.finish(scorer.forward())


@eager
def get_backward_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """(states,): the score of the paths from each state to the final one."""
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    return scorer.finish(scorer.backward())


@eager
def get_tot_scores(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """(graphs,): the log-sum of all paths' scores, or the best one's; -inf with no path."""
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    return scorer.finish(_at(scorer.forward(), scorer.graphs.ends))


@eager
def get_arc_post(fsas: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    """(arcs,): the score of the paths through each arc, less the total; -inf with no path."""
    scorer = _scorer(fsas, use_double_scores, log_semiring)
    graphs, forward, backward = scorer.graphs, scorer.forward(), scorer.backward()
    before, after = _at(forward, graphs.tail), _at(backward, graphs.head)
    # The two are equal. Their mean shares the gradient between tied paths as k2 does.
    totals = (_at(forward, graphs.ends) + _at(backward, graphs.starts)) / 2
    graph = graph_of_arcs(backend_of("fsas", fsas).read_arcs(fsas)).cpu()
    post = before + scorer.weights + after - gather(totals, graph)
    unused = (before == -math.inf) | (scorer.weights == -math.inf) | (after == -math.inf)
    return scorer.finish(post.masked_fill(unused, -math.inf))
