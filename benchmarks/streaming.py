"""The fallback's searches over streams, beside real k2's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import workloads
from measure import Step, Workload
from torch import Tensor
from workloads import noise, on_both, scaled

STREAMS, CLASSES, BEAM, STATES, CONTEXTS = 32, 500, 20.0, 64, 8
WORDS, ONLINE_STREAMS, CHUNK = 5000, 4, 10


def sources(library: Any, scale: float, tokens: int) -> list[Any]:
    texts = workloads.hlg_sources(scaled(WORDS, scale), tokens)
    return [library.Fsa.from_openfst(text, acceptor=False) for text in texts]


def transducer_search(has_words: bool, frames: int, scale: float) -> Workload:
    """The joiner takes no time: its outputs are made beforehand, for the most contexts."""
    count = scaled(frames, scale)
    outputs = noise(min(count, 200), STREAMS * CONTEXTS, CLASSES).detach()

    def step(library: Any) -> Step:
        graph = library.trivial_graph(CLASSES - 1)
        if has_words:
            graph = workloads.compile_lg(
                library, *sources(library, scale, CLASSES - 1), CLASSES - 1
            )
        config = library.RnntDecodingConfig(CLASSES, 2, BEAM, STATES, CONTEXTS)

        def search() -> Tensor:
            each = [library.RnntDecodingStream(graph) for _ in range(STREAMS)]
            streams = library.RnntDecodingStreams(each, config)
            for frame in range(count):
                streams.advance(outputs[frame % len(outputs), : len(streams.get_contexts()[1])])
            streams.terminate_and_flush_to_streams()
            lattices = streams.format_output([count] * STREAMS, True)
            return torch.tensor([lattices.num_arcs, lattices.scores.double().sum()])

        return search

    return on_both(step)


def online(chunks: int, scale: float) -> Workload:
    """Every chunk's lattices are written out. The last ones' best paths are compared."""
    values = noise(scaled(chunks, scale), ONLINE_STREAMS, CHUNK, 41, spread=6).detach()
    spans = workloads.segments([CHUNK] * ONLINE_STREAMS)

    def step(library: Any) -> Step:
        graph = library.create_fsa_vec(
            [workloads.compile_hlg(library, *sources(library, scale, 40))]
        )

        def search() -> Tensor:
            intersecter = library.OnlineDenseIntersecter(graph, ONLINE_STREAMS, BEAM, 8, 30, 10000)
            is_old_k2 = not hasattr(intersecter, "num_streams")
            states = [None if is_old_k2 else library.DecodeStateInfo()] * ONLINE_STREAMS
            for chunk in values:
                lattices, states = intersecter.decode(library.DenseFsaVec(chunk, spans), states)
            return lattices.get_tot_scores(True, False)

        return search

    workload = on_both(step)
    workload.tolerances["k2"] = 0.2  # k2 1.23.4 prunes otherwise at the end of a chunk
    return workload


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "rnnt-search": partial(transducer_search, False, 200),
    "rnnt-search-lg": partial(transducer_search, True, 200),
    "rnnt-search-10x": partial(transducer_search, True, 2000),
    "online": partial(online, 150),
}
