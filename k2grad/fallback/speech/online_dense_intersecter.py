"""k2.OnlineDenseIntersecter: the beam search of `intersect_dense_pruned`, a chunk at a time."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import carry_attributes
from k2grad.autograd.dense import with_borders
from k2grad.autograd.phantom import Source, attach
from k2grad.autograd.requests import Request, beam_search, make_request
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.backend.checks import host_magnitude
from k2grad.backend.search import segments_in
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.speech.streams import check_one_graph, graph_sources, loaded_graph
from k2grad.ops.search import segments as searching
from k2grad.ops.search.numba_kernels import Beam
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_int
from k2grad.runtime.function import needs_autograd


class _Block(NamedTuple):
    """Some arcs of a stream's lattice."""

    values: Array = np.empty((0, 4), np.int32)
    sources: Array = np.empty(0, np.int32)  # the graph's arc whose score each one took
    carried: Array = sources  # the same, but -1 for a made-up final arc, which has no attributes
    frames: Array = sources
    weights: Tensor | None = None  # the graph's scores at the time


class DecodeStateInfo(PartOfK2):
    """What `OnlineDenseIntersecter` knows of one stream. A new object is a stream with no frames.

    Decoding returns new states and never changes those that it is given. So one object can start
    several streams, and an earlier state can be taken up again. A pickle or a deep copy is cut off
    from the gradients of the chunks so far.
    """

    def __init__(self) -> None:
        self._progress: searching.Progress | None = None
        self._sizes: tuple[int, ...] | None = None  # the graph's states and arcs, and the classes
        self._settled: tuple[_Block, ...] = ()
        self._tracked: tuple[tuple[int, Tensor], ...] = ()  # (first frame, rows with a history)
        self._num_frames, self._is_poisoned = 0, False

    def __getstate__(self) -> dict[str, object]:
        settled = tuple(block._replace(weights=None) for block in self._settled)
        return {**vars(self), "_settled": settled, "_tracked": ()}

    def __copy__(self) -> "DecodeStateInfo":
        other = DecodeStateInfo()
        vars(other).update(vars(self))
        return other


class OnlineDenseIntersecter(PartOfK2):
    """Intersects one graph with streams whose log-probabilities come in chunks.

    The intersecter keeps nothing of a stream, so streams can join, leave and change places
    between chunks. The search costs the same for every chunk; only writing the lattice out grows.

    Args:
        decoding_graph: An Fsa, or an FsaVec of one graph.
        num_streams: The most streams that one call decodes.
        search_beam: How far below a frame's best state a state may score, and stay active.
        output_beam: How far a path may score below the best one into the same state, and be kept.
        min_active_states: The search beam widens while fewer states than this are active.
        max_active_states: It narrows while more than this are.
        allow_partial: Whether a stream that can take no final arc ends anyway, as in
            `intersect_dense_pruned`. That affects the lattice only, and not the next chunk.

    Raises:
        ValueError: If there is not exactly one graph, `num_streams` or a beam is not positive, or
            `max_active_states` is not above `min_active_states`.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> intersecter = k2.OnlineDenseIntersecter(k2.ctc_topo(2), 1, 20, 8, 1, 100)
        >>> states = [k2.DecodeStateInfo()]
        >>> for token in (2, 1):
        ...     log_probs = (5 * torch.eye(3)[None, [token, 0]]).log_softmax(dim=2)
        ...     chunk = k2.DenseFsaVec(log_probs, torch.tensor([[0, 0, 2]]))
        ...     lattices, states = intersecter.decode(chunk, states)
        ...     k2.get_aux_labels(k2.one_best_decoding(lattices))
        [[2]]
        [[2, 1]]
    """

    def __init__(
        self,
        decoding_graph: Fsa,
        num_streams: int,
        search_beam: float,
        output_beam: float,
        min_active_states: int,
        max_active_states: int,
        allow_partial: bool = True,
    ) -> None:
        check_one_graph("decoding_graph", decoding_graph)
        if as_int("num_streams", num_streams) < 1:
            raise ValueError(f"num_streams must be at least 1, but is {num_streams}")
        self.decoding_graph, self.device = decoding_graph, decoding_graph.device
        self._num_streams = int(num_streams)
        self._search = beam_search(
            search_beam, output_beam, min_active_states, max_active_states, allow_partial
        )

    @property
    def num_streams(self) -> int:
        """The most streams that one call decodes."""
        return self._num_streams

    def decode(
        self, dense_fsas: DenseFsaVec, decode_states: Sequence[DecodeStateInfo | None]
    ) -> tuple[Fsa, list[DecodeStateInfo]]:
        """A chunk for each of S streams, and their states -> S lattices, and the next states.

        A lattice covers all of its stream's frames so far, and has the graph's attributes. It can
        have dead ends, which are paths that a later chunk may continue. Its gradients reach the
        graph's scores and every chunk that needs one, so a state keeps such chunks alive.

        Args:
            dense_fsas: The chunks. Their lengths may differ, and may be 0.
            decode_states: The state of each chunk's stream. None or `DecodeStateInfo()` is new.

        Returns:
            An FsaVec, and the states. Once a class of the graph has had NaN or +inf, that stream's
                final arcs score NaN.

        Raises:
            ValueError: If there are more than `num_streams` chunks or not a state for each, the
                graph has a label beyond the classes, or a state is of a graph of another size.
        """
        request = make_request(self.decoding_graph, dense_fsas, None, None)
        graph, states = loaded_graph(request.checked), self._copies(request, decode_states)
        dense = with_borders(request.dense)
        chunks = segments_in(dense)
        if (request.magnitude or host_magnitude(dense.scores)).has_poison:
            columns = np.flatnonzero(np.bincount(graph.values[:, 2] + 1))
            for state, chunk in zip(states, chunks, strict=True):
                state._is_poisoned |= not (chunk[:, columns] < np.inf).all()
            # The search must go on, to have a path that carries the NaN.
            chunks = [np.where(chunk < np.inf, chunk, np.float32(0)) for chunk in chunks]

        search = self._search
        beam = Beam(search.search_beam, search.min_active_states, search.max_active_states, True)
        pasts = [x._progress or searching.start(beam, dense.scores.shape[1]) for x in states]
        prune = partial(searching.prune_a_chunk, search.output_beam)
        found = searching.search_segments(graph, chunks, beam, search.allow_partial, prune, pasts)

        is_tracked, first_rows = needs_autograd(request.dense.scores), dense.row_splits.tolist()
        blocks = []
        for state, past, each, first, chunk in zip(
            states, pasts, found, first_rows, chunks, strict=False
        ):
            if is_tracked:
                rows = request.dense.scores[first : first + len(chunk)]
                state._tracked += ((state._num_frames, rows),)
            state._num_frames += len(chunk) - 1
            blocks.append(_take_in(state, graph, self.decoding_graph.scores, past, each))
        return _lattices(request, states, blocks, [each.num_states for each in found]), states

    def _copies(
        self, request: Request, given: Sequence[DecodeStateInfo | None]
    ) -> list[DecodeStateInfo]:
        count, arcs = request.num_segments, request.graphs
        if count > self.num_streams:
            raise ValueError(
                f"dense_fsas has {count} chunks, but num_streams is {self.num_streams}"
            )
        if not isinstance(given, Sequence):
            raise TypeError(f"decode_states must be a list of states, not {type(given).__name__}")
        if len(given) != count:
            raise ValueError(f"dense_fsas has {count} chunks, but there are {len(given)} states")
        sizes = len(arcs.arc_splits) - 1, len(arcs.values), request.dense.scores.shape[1] - 1
        states = [DecodeStateInfo() if state is None else copy.copy(state) for state in given]
        for i, state in enumerate(states):
            if not isinstance(state, DecodeStateInfo):
                raise TypeError(
                    f"decode_states[{i}] must be a DecodeStateInfo or None, "
                    f"not {type(state).__name__}"
                )
            if state._sizes not in (None, sizes):
                raise ValueError(
                    f"decode_states[{i}] comes from another graph or model: its states, arcs and "
                    f"classes number {state._sizes}, and these {sizes}"
                )
            state._sizes = sizes
        return states


def _take_in(
    state: DecodeStateInfo,
    graph: searching.HostGraphs,
    weights: Tensor,
    past: searching.Progress,
    found: searching.Found,
) -> list[_Block]:
    """Move a state past a chunk, and return all the arcs of its lattice."""
    if found.progress is None:  # the graph is empty
        return []
    labels, sources, times = (found.rows[:, column].copy() for column in (2, 3, 4))
    is_made_up = labels != graph.values[sources, 2]
    scores = graph.scores[sources] + np.where(is_made_up, 0, found.frames[times, labels + 1])
    if state._is_poisoned:
        scores[labels == -1] = math.nan
    values = found.rows[:, :4].copy()
    values.view(np.float32)[:, 3] = scores
    parts = values, sources, np.where(is_made_up, -1, sources), times + past.num_settled
    count = parts[3].searchsorted(found.progress.num_settled)
    blocks = [*state._settled, _Block(*parts, weights)]
    if count:
        values, sources, carried, times = (part[:count].copy() for part in parts)
        state._settled += (_Block(values, sources, carried, times, weights),)
    state._progress = found.progress
    return blocks


def _joined(blocks: list[list[_Block]], part: str) -> Array:
    return np.concatenate([getattr(x, part) for each in ([_Block()], *blocks) for x in each])


def _lattices(
    request: Request, states: list[DecodeStateInfo], blocks: list[list[_Block]], sizes: list[int]
) -> Fsa:
    graph, device = request.a_fsas, request.dense.scores.device
    counts = np.array([sum(len(block.values) for block in each) for each in blocks], np.int64)
    values = _joined(blocks, "values")
    arcs = arcs_from_sizes(values, np.array(sizes, np.int64), counts)
    lattices = adopt(arcs.to(device), single=False)
    carry_attributes(graph, lattices, torch.from_numpy(_joined(blocks, "carried")).to(device))
    sources = graph_sources([(x.weights, x.sources) for each in blocks for x in each])
    if torch.is_grad_enabled() and any(state._tracked for state in states):
        sources.append(_chunks_as_source(states, blocks, values[:, 2]))
    if sources:
        attach(lattices, sources)
    return lattices


def _chunks_as_source(
    states: list[DecodeStateInfo], blocks: list[list[_Block]], labels: Array
) -> Source:
    scores = torch.cat([chunk for state in states for _, chunk in state._tracked])
    rows, taken = [], 0
    for state, each in zip(states, blocks, strict=True):
        row_of_frame = np.full(state._num_frames + 1, -1)
        for first, chunk in state._tracked:  # the next chunk's first row replaces a final one
            row_of_frame[first : first + len(chunk)] = np.arange(taken, taken + len(chunk))
            taken += len(chunk)
        rows.append(row_of_frame[_joined([each], "frames")])
    row = np.concatenate(rows)
    is_read = (row >= 0) & (_joined(blocks, "carried") >= 0)
    arc_map = np.where(is_read, row * scores.shape[1] + labels + 1, -1)
    return Source(scores, torch.from_numpy(arc_map).to(scores.device))
