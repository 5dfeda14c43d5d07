"""What the two searches over streams ask of their graphs."""

from k2grad.autograd.readings import Reading
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.ops.search.segments import HostGraphs


def check_one_graph(name: str, fsa: Fsa) -> None:
    if not isinstance(fsa, Fsa):
        kind = f"{type(fsa).__module__}.{type(fsa).__name__}"
        raise TypeError(f"{name} must be an Fsa of k2grad's fallback, not {kind}")
    if len(fsa.shape) == 3 and fsa.shape[0] != 1:
        raise ValueError(f"{name} must be one graph, but is a vector of {fsa.shape[0]}")


def loaded_graph(reading: Reading) -> HostGraphs:
    if reading.has_poison:
        raise ValueError("the decoding graph has a score that is NaN or +inf")
    graph: HostGraphs = reading.loaded
    return graph
