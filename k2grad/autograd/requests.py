"""The checked arguments of a dense intersection. On a device, the checks share one wait."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.edits import read_graphs
from k2grad.backend.interface import (
    Arcs,
    Backend,
    BeamSearch,
    Bounds,
    CheckedGraphs,
    Dense,
    ExactSearch,
    Magnitude,
)
from k2grad.backend.lookup import backend_of
from k2grad.backend.questions import magnitude
from k2grad.runtime.checks import as_int, as_integers, check_same_device
from k2grad.runtime.devices import on_host
from k2grad.runtime.k2_types import DenseFsaVec, Fsa
from k2grad.runtime.waits import Question

_Search = TypeVar("_Search", ExactSearch, BeamSearch)


def check_dense_type(backend: Backend, name: str, dense: DenseFsaVec) -> None:
    if not isinstance(dense, backend.dense_type):
        kind = f"{type(dense).__module__}.{type(dense).__name__}"
        raise TypeError(
            f"{name} must be a DenseFsaVec of {backend.name}, like the graphs, not {kind}"
        )


def read_dense(backend: Backend, name: str, dense: DenseFsaVec) -> Dense:
    check_dense_type(backend, name, dense)
    return backend.read_dense(dense)


class Request(NamedTuple):
    """The arguments that both intersections take."""

    backend: Backend
    a_fsas: Fsa
    checked: CheckedGraphs
    dense: Dense
    seqframe_idx_name: str | None
    frame_idx_name: str | None
    integers: Any  # those that were given; from a device, now on the CPU
    magnitude: Magnitude | None  # of the dense scores, on a device

    @property
    def graphs(self) -> Arcs:
        return self.checked.arcs

    @property
    def num_graphs(self) -> int:
        """As given. Of equal copies, only the first may have been checked."""
        if (count := self.graphs.num_graphs) != 1:
            return count
        shape = self.a_fsas.shape
        return int(shape[0]) if len(shape) == 3 else 1

    @property
    def num_segments(self) -> int:
        return self.dense.row_splits.numel() - 1

    @property
    def largest_score(self) -> float:
        """No score in the lattice is larger. It is infinite with a NaN, and where nobody asked."""
        sizes = self.checked.magnitude, self.magnitude
        return sum(size.largest if size and not size.has_poison else math.inf for size in sizes)

    def bounded(self, search: _Search) -> _Search:
        """The search, with what the checks have learned of these inputs."""
        graphs, size = self.checked.survey, self.checked.magnitude
        if not (graphs and self.magnitude):
            return search
        step = size.largest + self.magnitude.largest
        return search._replace(bounds=Bounds(graphs.most_states, graphs.most_arcs, step))


def _check_fit(a_fsas: Fsa, scores: Tensor, dense_scores: Tensor, *names: str | None) -> None:
    check_same_device("a_fsas", scores, "b_fsas", dense_scores)
    if dense_scores.numel() > flat.MAX_INT32:
        raise ValueError(f"b_fsas has {dense_scores.numel()} scores; the limit is {flat.MAX_INT32}")
    for name in names:
        if name is not None and (hasattr(a_fsas, name) or names[0] == names[1]):
            raise ValueError(f"the lattice would have two attributes named {name!r}")


def make_request(
    a_fsas: Fsa,
    b_fsas: DenseFsaVec,
    seqframe_idx_name: str | None,
    frame_idx_name: str | None,
    read: Callable[..., CheckedGraphs] = read_graphs,
    integers: object = None,
) -> Request:
    """`integers` is any other argument that the caller must look at, if there is one."""
    backend, names = backend_of("a_fsas", a_fsas), (seqframe_idx_name, frame_idx_name)
    check_dense_type(backend, "b_fsas", b_fsas)
    if on_host(scores := backend.read_scores(a_fsas)):
        dense = backend.read_dense(b_fsas)
        _check_fit(a_fsas, scores, dense.scores, *names)
        checked = read(backend.read_arcs(a_fsas), scores, dense.scores.shape[1] - 1)
        return Request(backend, a_fsas, checked, dense, *names, integers, None)
    rows = backend.ask_dense(b_fsas)
    _check_fit(a_fsas, scores, b_fsas.scores, *names)
    size = magnitude(b_fsas.scores)
    others = (
        Question(torch.clone, integers) if torch.is_tensor(integers) else Question(lambda: integers)
    )
    checked = read(
        backend.read_arcs(a_fsas), scores, b_fsas.scores.shape[1] - 1, [rows, size, others]
    )
    return Request(backend, a_fsas, checked, rows.answer, *names, others.answer, size.answer)


def check_graph_count(request: Request) -> None:
    if request.num_graphs not in (1, request.num_segments):
        raise ValueError(
            f"a_fsas has {request.num_graphs} graphs, but b_fsas has "
            f"{request.num_segments} segments; give one graph for all, or one for each"
        )


def _beam(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not value > 0:
        raise ValueError(f"{name} must be positive, but is {value}")
    return min(float(value), 1e20)  # k2 cannot take infinity


def _limit(name: str, value: int, lowest: int) -> int:
    if as_int(name, value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, but is {value}")
    return min(int(value), flat.MAX_INT32)


def exact_search(output_beam: float, max_states: int, max_arcs: int) -> ExactSearch:
    limits = _limit("max_states", max_states, 1), _limit("max_arcs", max_arcs, 1)
    return ExactSearch(_beam("output_beam", output_beam), *limits)


def beam_search(
    search_beam: float, output_beam: float, min_active: int, max_active: int, allow_partial: bool
) -> BeamSearch:
    beams = _beam("search_beam", search_beam), _beam("output_beam", output_beam)
    lowest = _limit("min_active_states", min_active, 0)
    highest = _limit("max_active_states", max_active, lowest + 1)
    return BeamSearch(*beams, lowest, highest, bool(allow_partial))


def paired_segments(request: Request, a_to_b_map: Tensor | None) -> Tensor:
    """The segment of each lattice, on the CPU."""
    if a_to_b_map is None:
        check_graph_count(request)
        return torch.arange(request.num_segments)
    segments = as_integers("a_to_b_map", a_to_b_map).to("cpu", torch.int64, copy=True)
    if segments.shape != (request.num_graphs,):
        raise ValueError(
            f"a_to_b_map must have an entry for each of the {request.num_graphs} graphs, "
            f"but has shape {tuple(segments.shape)}"
        )
    for graph, segment in enumerate(segments.tolist()):
        if not 0 <= segment < request.num_segments:
            raise IndexError(
                f"a_to_b_map[{graph}] is {segment}, but b_fsas has {request.num_segments} segments"
            )
    return segments
