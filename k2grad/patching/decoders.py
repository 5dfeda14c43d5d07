"""k2's streaming decoders, whose C++ goes on using the arcs that it was first given.

Patched, a graph gets other arcs when its scores change. So each decoder holds the arcs that it
points to. Before each search, it checks its graph and catches up with it.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from k2grad.autograd.requests import read_dense
from k2grad.backend.arcs import score_column
from k2grad.backend.checks import check_arcs
from k2grad.backend.lookup import backend_of
from k2grad.backend.real_k2 import active_limits, stored_arcs
from k2grad.patching.fixes import first_arcs, present_arcs, renew_arcs
from k2grad.runtime.k2_types import DenseFsaVec, Fsa, RaggedArcs

_Function = Callable[..., Any]
# The graph that first made a stream on the arcs at each address.
_streamed: weakref.WeakValueDictionary[int, Fsa] = weakref.WeakValueDictionary()


def _count_states(name: str, graph: Fsa) -> int:
    arcs = backend_of(name, graph).read_arcs(graph)
    if len(arcs.arc_splits) < 2:  # k2 would crash
        raise ValueError(f"{name} has no states, so there is nothing to decode with")
    return len(arcs.arc_splits) - 1


def _checked_arcs(graph: Fsa, num_classes: int) -> RaggedArcs:
    check_arcs(backend_of("graph", graph).read_arcs(graph), num_classes)
    return present_arcs(graph)


def _held_arcs(decoder: Any, graph: Fsa) -> Any:
    """One that left no record was made before the graph first got other arcs."""
    if not hasattr(decoder, "_k2grad_arcs"):
        decoder._k2grad_arcs = first_arcs.get(graph, stored_arcs(graph))
    return decoder._k2grad_arcs


@contextmanager
def _lent(present: RaggedArcs, held: RaggedArcs) -> Iterator[None]:
    """Arcs that a graph once had get its present scores for one search. Others may share them."""
    if held is present:
        yield
        return
    scores = score_column(held.values())
    own = scores.clone()
    held.values().copy_(present.values())
    try:
        yield
    finally:
        scores.copy_(own)


def _holding_intersecter(original: _Function) -> _Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init(self: Any, *args: object, **kwargs: object) -> None:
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


def _decoding_present_graph(original: _Function) -> _Function:
    @functools.wraps(original)
    def decode(self: Any, dense_fsas: DenseFsaVec, *args: object, **kwargs: object) -> object:
        graph = self.decoding_graph
        dense = read_dense(backend_of("decoding_graph", graph), "dense_fsas", dense_fsas)
        held = _held_arcs(self, graph)
        present = _checked_arcs(graph, dense.scores.shape[1] - 1)
        if not hasattr(self, "_k2grad_init"):  # made before the patch, with unknown options
            with _lent(present, held):
                return original(self, dense_fsas, *args, **kwargs)
        if present is not held:
            self._k2grad_init(self, decoding_graph=graph)  # the streams' states are outside it
            self._k2grad_arcs = present
        return original(self, dense_fsas, *args, **kwargs)

    return decode


def _holding_stream(original: _Function) -> _Function:
    @functools.wraps(original)
    def init(self: Any, fsa: Fsa) -> None:
        _count_states("fsa", fsa)
        if _streamed.setdefault(present_arcs(fsa).values().data_ptr(), fsa) is not fsa:
            renew_arcs(fsa)  # one memory cannot hold two graphs' scores in one search
        original(self, fsa)
        self._k2grad_arcs = stored_arcs(fsa)

    return init


def _advancing_present_graphs(original: _Function) -> _Function:
    """A stream's state is inside it, so it cannot be made anew."""

    @functools.wraps(original)
    def advance(self: Any, logprobs: Tensor) -> object:
        # Most streams share a graph, and its arcs.
        held: dict[Fsa, dict[int, RaggedArcs]] = {}
        for stream in self.src_streams:
            arcs = _held_arcs(stream, stream.fsa)
            held.setdefault(stream.fsa, {})[id(arcs)] = arcs
        presents = [_checked_arcs(graph, logprobs.shape[-1]) for graph in held]
        with ExitStack() as loans:
            for present, each in zip(presents, held.values(), strict=True):
                for arcs in each.values():
                    loans.enter_context(_lent(present, arcs))
            return original(self, logprobs)

    return advance


REPLACEMENTS: dict[str, Callable[[Any], Any]] = {
    "OnlineDenseIntersecter.__init__": _holding_intersecter,
    "OnlineDenseIntersecter.decode": _decoding_present_graph,
    "RnntDecodingStream.__init__": _holding_stream,
    "RnntDecodingStreams.advance": _advancing_present_graphs,
}
