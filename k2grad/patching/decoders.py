"""k2's streaming decoders, whose C++ goes on using the arcs that it was first given.

Patched, a graph gets other arcs when its scores change. So each decoder keeps the arcs that it
points to, and catches up with its graph before it searches.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from k2grad.autograd.readings import Stamp, kept_reading
from k2grad.autograd.requests import read_dense
from k2grad.backend.lookup import backend_of
from k2grad.backend.real_k2 import active_limits, stored_arcs
from k2grad.patching.mends import OUTGROWN, outgrown_arcs, present_arcs
from k2grad.runtime.k2_types import DenseFsaVec, Fsa

_Function = Callable[..., Any]


def _write_through(graph: Fsa, held: Iterable[Any]) -> None:
    """Bring arcs that the graph once had up to date, as k2's own assignments would have."""
    present = present_arcs(graph)
    for arcs in held:
        if arcs is not present:
            arcs.values().copy_(present.values())


def _has_no_version(graph: Fsa) -> bool:
    """Then an edit of its scores in place leaves no trace, and k2's C++ reads only the arcs."""
    return bool(graph.scores.is_inference())


def _count_states(name: str, graph: Fsa) -> int:
    arcs = backend_of(name, graph).read_arcs(graph)
    if len(arcs.arc_splits) < 2:  # k2 would crash
        raise ValueError(f"{name} has no states, so there is nothing to decode with")
    return len(arcs.arc_splits) - 1


def holding_intersecter(original: _Function) -> _Function:
    """OnlineDenseIntersecter.__init__."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        options = signature.bind(self, *args, **kwargs).arguments
        del options["self"]
        graph, streams = options["decoding_graph"], options["num_streams"]
        states = _count_states("decoding_graph", graph)
        limits = options["min_active_states"], options["max_active_states"]
        if (fitting := active_limits(*limits, states, streams)) is None:
            raise ValueError(
                f"k2 cannot keep {limits[1]} states active in each of {streams} streams; "
                "lower max_active_states"
            )
        options["min_active_states"], options["max_active_states"] = fitting
        original(self, **options)
        self._k2grad_init = functools.partial(original, **options)
        self._k2grad_arcs = stored_arcs(graph)

    return init


def decoding_present_graph(original: _Function) -> _Function:
    """OnlineDenseIntersecter.decode."""

    @functools.wraps(original)
    def decode(self: Any, dense_fsas: DenseFsaVec, *args: Any, **kwargs: Any) -> Any:
        graph = self.decoding_graph
        backend = backend_of("decoding_graph", graph)
        classes = read_dense(backend, "dense_fsas", dense_fsas).scores.shape[1] - 1
        reading = kept_reading(backend, graph, classes)
        if _has_no_version(graph) or reading is not getattr(self, "_k2grad_reading", None):
            if not hasattr(self, "_k2grad_arcs"):  # made before the patch
                _write_through(graph, outgrown_arcs(self, graph))
            elif (arcs := present_arcs(graph)) is not self._k2grad_arcs:
                self._k2grad_init(self, decoding_graph=graph)  # the streams' states are outside it
                self._k2grad_arcs = arcs
            self._k2grad_reading = reading
        return original(self, dense_fsas, *args, **kwargs)

    return decode


def holding_stream(original: _Function) -> _Function:
    """RnntDecodingStream.__init__."""

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _count_states("fsa", self.fsa)
        self._k2grad_arcs = stored_arcs(self.fsa)
        self._k2grad_stamp = Stamp(backend_of("fsa", self.fsa), self.fsa)

    return init


def advancing_present_graphs(original: _Function) -> _Function:
    """RnntDecodingStreams.advance. A stream's state is inside it, so it cannot be made anew."""

    @functools.wraps(original)
    def advance(self: Any, *args: Any, **kwargs: Any) -> Any:
        stamps: dict[tuple[int, ...], Stamp] = {}  # most streams share a graph
        for stream in self.src_streams:
            graph, held = stream.fsa, getattr(stream, "_k2grad_arcs", None)
            if (key := (id(graph), id(held), id(vars(stream).get(OUTGROWN)))) not in stamps:
                stamps[key] = Stamp(backend_of("fsa", graph), graph)
                old = getattr(stream, "_k2grad_stamp", None)
                if _has_no_version(graph) or not stamps[key].matches(old):
                    _write_through(graph, outgrown_arcs(stream, graph) if held is None else [held])
            stream._k2grad_stamp = stamps[key]
        return original(self, *args, **kwargs)

    return advance
