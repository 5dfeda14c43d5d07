"""k2's transducer search, which icefall calls fast_beam_search."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import MAX_INT32
from k2grad.backend.edits import read_graphs, record
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.speech import rnnt_lattice
from k2grad.fallback.speech.streams import check_one_graph, loaded_graph
from k2grad.fallback.tensors.shape import RaggedShape, shape_from_splits
from k2grad.ops.search import transducer
from k2grad.ops.search.numba_transducer import Limits
from k2grad.runtime.checks import as_int, check_floats, check_score_count, one_per_row
from k2grad.runtime.devices import on_host, upload


def _listed(title: str, values: dict[str, object]) -> str:
    lines = [f"  {name} : {value}" for name, value in values.items()]
    return "\n".join([title + " : {", *lines, "}"])


@dataclasses.dataclass(eq=False)
class RnntDecodingConfig:
    """The sizes and limits of a transducer search. They are attributes too, and can be assigned.

    A *context* is the last few symbols of a path. A *state* is a context with a state of the graph.

    Args:
        vocab_size: The number of classes, with the blank, which is class 0.
        decoder_history_len: The number of symbols in a context. `vocab_size` to this power must be
            below 2^63.
        beam: How far below a frame's best state a state may score, and be kept.
        max_states: The most states that a stream keeps in a frame. 0 or less is no limit.
        max_contexts: The same for contexts.
    """

    vocab_size: int
    decoder_history_len: int
    beam: float
    max_states: int
    max_contexts: int

    def __post_init__(self) -> None:
        self._limits()

    def __str__(self) -> str:
        return _listed("RnntDecodingConfig", {**vars(self), "beam": f"{self.beam:g}"})

    def _limits(self) -> Limits:
        classes, history, states, contexts = (
            as_int(name, getattr(self, name))
            for name in ("vocab_size", "decoder_history_len", "max_states", "max_contexts")
        )
        for name in ("vocab_size", "decoder_history_len"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, but is {getattr(self, name)}")
        if history > 63 or classes**history >= 2**63:
            raise ValueError(
                f"vocab_size ** decoder_history_len must be below 2 ** 63, but is "
                f"{classes} ** {history}"
            )
        if not hasattr(self.beam, "__float__"):
            raise TypeError(f"beam must be a number, not {self.beam!r}")
        if not self.beam >= 0:
            raise ValueError(f"beam must be 0 or more, but is {self.beam}")
        most = [limit if 0 < limit < MAX_INT32 else MAX_INT32 for limit in (states, contexts)]
        return Limits(classes, history, classes ** (history - 1), float(self.beam), *most)


class _Graph:
    """A graph as the search reads it: its own memory on the CPU, and otherwise a copy."""

    def __init__(self, fsa: Fsa, num_classes: int) -> None:
        self._fsa, self._arcs, self.scores = fsa, fsa._arcs._flat, fsa.scores
        check_score_count(self.scores, fsa.num_arcs)
        self.host = loaded_graph(read_graphs(self._arcs, self.scores, num_classes))
        self._address = self.scores.data_ptr()
        self._copy = None if on_host(self.scores) else record(self._arcs, self.scores, None)

    def is_current(self) -> bool:
        if self._fsa.scores is not self.scores or self.scores.data_ptr() != self._address:
            return False
        return self._copy is None or self._copy.describes(self._arcs, self.scores).answer


class RnntDecodingStream(PartOfK2):
    """One utterance of a transducer search. It keeps its frames from one chunk to the next.

    Args:
        fsa: The graph to decode with, such as `trivial_graph(vocab_size - 1)` or an LG. Its labels
            are classes. Every state but the final one can also stay where it is, on a blank.

    Raises:
        ValueError: If `fsa` is not one graph, or has no states.
    """

    def __init__(self, fsa: Fsa) -> None:
        check_one_graph("fsa", fsa)
        self._sizes = fsa._arcs.shape().tot_sizes()[-2:]
        if not self._sizes[0]:
            raise ValueError("fsa has no states, so there is nowhere to start")
        self.fsa, self.device = fsa, fsa.device
        self._frontier = transducer.start()
        self._chunks: tuple[tuple[transducer.Frames, Tensor], ...] = ()  # with the graph's scores
        self._digits: tuple[int, int] | None = None  # of its contexts: their base and their number

    @property
    def _num_frames(self) -> int:
        return sum(len(frames.facts) for frames, _ in self._chunks)

    def __str__(self) -> str:
        values: dict[str, object] = {
            "num graph states": self._sizes[0],
            "num graph arcs": self._sizes[1],
            "num contexts": len(np.unique(self._frontier.contexts)),
            "num states": len(self._frontier.states),
            "num prev frames": self._num_frames,
        }
        return f"{_listed('RnntDecodingStream', values)}, device : {self.device}\n"


class RnntDecodingStreams(PartOfK2):
    """Decodes a chunk of several streams together, with at most one symbol a frame.

    For each frame, call `get_contexts`, run the decoder and the joiner on them, and call `advance`.
    Then call `terminate_and_flush_to_streams`, and `format_output`. For the next chunk, put any of
    the streams, with any new ones, into a new `RnntDecodingStreams`.

    Args:
        src_streams: The streams. Each can have a graph of its own.
        config: The sizes and limits. A stream must keep its `vocab_size` and `decoder_history_len`.

    Raises:
        ValueError: If there is no stream, one is given twice, the graphs are on several devices, or
            one has a label beyond the vocabulary.
        TypeError: If a stream or the config is of another type.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> config = k2.RnntDecodingConfig(3, 2, beam=4.0, max_states=8, max_contexts=4)
        >>> streams = k2.RnntDecodingStreams([k2.RnntDecodingStream(k2.trivial_graph(2))], config)
        >>> for symbol in (2, 0, 1, 0):
        ...     shape, contexts = streams.get_contexts()
        ...     logits = 9 * torch.eye(3)[symbol].expand(len(contexts), 3)  # the joiner's work
        ...     streams.advance(logits.log_softmax(dim=1))
        >>> streams.terminate_and_flush_to_streams()
        >>> k2.get_aux_labels(k2.one_best_decoding(streams.format_output([4])))
        [[2, 1]]
    """

    _graphs: Sequence[_Graph] = ()  # an older pickle has none, and searches its own copies

    def __init__(
        self, src_streams: Sequence[RnntDecodingStream], config: RnntDecodingConfig
    ) -> None:
        if not isinstance(config, RnntDecodingConfig):
            raise TypeError(f"config must be an RnntDecodingConfig, not {type(config).__name__}")
        self._limits = config._limits()
        self._digits = int(config.vocab_size), int(config.decoder_history_len)
        self.src_streams, self.num_streams = list(src_streams), len(src_streams)
        self._check_streams()
        self.device = self.src_streams[0].device
        self._search: transducer.Search | None = None
        self._read_graphs()

    def _check_streams(self) -> None:
        if not self.src_streams:
            raise ValueError("src_streams is empty")
        indices: dict[int, int] = {}
        for i, stream in enumerate(self.src_streams):
            if not isinstance(stream, RnntDecodingStream):
                kind = type(stream).__name__
                raise TypeError(f"src_streams[{i}] must be an RnntDecodingStream, not {kind}")
            if (first := indices.setdefault(id(stream), i)) != i:
                raise ValueError(f"streams {first} and {i} are one object; make one for each")
            if stream.device != (device := self.src_streams[0].device):
                raise ValueError(f"stream {i} is on {stream.device}, but stream 0 is on {device}")
            if stream.fsa._arcs.shape().tot_sizes()[-2:] != stream._sizes:
                raise ValueError(f"the graph of stream {i} was replaced; make a new stream")
            if stream._digits not in (None, self._digits):
                raise ValueError(
                    f"stream {i} was decoded with vocab_size and decoder_history_len "
                    f"{stream._digits}, but config has {self._digits}"
                )

    def _read_graphs(self) -> None:
        """Go on from here with the graphs as they are now."""
        read: dict[int, _Graph] = {}
        for i, fsa in enumerate(stream.fsa for stream in self.src_streams):
            if id(fsa) not in read:
                try:
                    read[id(fsa)] = _Graph(fsa, self._digits[0])
                except ValueError as error:
                    raise ValueError(
                        f"stream {i}, with vocab_size {self._digits[0]}: {error}"
                    ) from None
        self.terminate_and_flush_to_streams()  # the frames so far keep the scores that they had
        graphs = [read[id(stream.fsa)] for stream in self.src_streams]
        self._graphs, self._weights = list(read.values()), [graph.scores for graph in graphs]
        self._starts = [stream._frontier for stream in self.src_streams]
        self._search = transducer.Search([x.host for x in graphs], self._starts, self._limits)

    def __str__(self) -> str:
        streams = [f"stream[{i}] : {stream}" for i, stream in enumerate(self.src_streams)]
        return "".join([f"num_streams : {self.num_streams}\n", *streams])

    def _running(self) -> transducer.Search:
        if self._search is None:
            raise RuntimeError(
                "these streams were terminated; to go on, put them into a new RnntDecodingStreams"
            )
        return self._search

    def get_contexts(self) -> tuple[RaggedShape, Tensor]:
        """List the contexts for which the next frame needs the joiner's output.

        Returns:
            A shape with axes `[stream][context]`, and an int32 tensor (contexts,
                decoder_history_len) with the oldest symbol first. A stream starts with blanks.

        Raises:
            RuntimeError: If the streams were terminated.
        """
        search = self._running()
        splits = upload(search.row_splits.astype(np.int32), self.device)
        return shape_from_splits([splits]), upload(search.contexts.copy(), self.device)

    def advance(self, logprobs: Tensor) -> None:
        """Decode one frame of every stream.

        Args:
            logprobs: (contexts, vocab_size), of any floating-point dtype: a row for each of the
                contexts that `get_contexts` gives. If the search reads a NaN or +inf, that stream's
                lattice, where it includes this frame, scores NaN on its final arcs.

        Raises:
            ValueError: If the shape is wrong, or an edit has made an arc invalid.
            RuntimeError: If the streams were terminated.
        """
        search = self._running()
        check_floats("logprobs", logprobs, 2, "(contexts, vocab_size)")
        if logprobs.shape != (expected := (len(search.contexts), self._digits[0])):
            raise ValueError(
                f"logprobs must have shape {expected}, with a row for each context of get_contexts "
                f"and vocab_size columns, but has {tuple(logprobs.shape)}"
            )
        if not all(graph.is_current() for graph in self._graphs):
            self._read_graphs()
        frame = logprobs.detach().to("cpu", torch.float32).contiguous().numpy()
        if not self._running().advance(frame):
            self._read_graphs()  # which names the fault
            raise ValueError("a graph was edited in place while it was being searched")

    def terminate_and_flush_to_streams(self) -> None:
        """End this chunk, and store its frames in the streams. A second call does nothing.

        Raises:
            RuntimeError: If another `RnntDecodingStreams` has flushed to one of them meanwhile.
        """
        if self._search is None:
            return
        for i, (stream, start) in enumerate(zip(self.src_streams, self._starts, strict=True)):
            if stream._frontier is not start:
                raise RuntimeError(
                    f"stream {i} has since been decoded in another RnntDecodingStreams; flush one "
                    "before you make the next"
                )
        for i, (frontier, frames) in enumerate(self._search.by_stream()):
            if len(frames.facts):
                stream = self.src_streams[i]
                stream._frontier, stream._digits = frontier, self._digits
                stream._chunks += ((frames, self._weights[i]),)
        self._search = None

    def format_output(
        self,
        num_frames: Sequence[int] | Tensor,
        allow_partial: bool = False,
        log_probs: Tensor | None = None,
        t2s2c_shape: RaggedShape | None = None,
    ) -> Fsa:
        """Write out each stream's lattice, with every attribute that any of the graphs has.

        As in k2, a stream's last frame is spent on the final arcs. They score 0 and have no
        attributes, so a symbol in that frame is lost, and so is the graph's final score.
        Gradients reach the graphs' scores, and `log_probs` if it is given.

        Args:
            num_frames: For each stream, how many of its frames to take, counted from its first
                chunk. Later frames, such as padding, have no effect.
            allow_partial: Whether a stream that takes no final arc in its last frame ends anyway.
            log_probs: (contexts of all frames, vocab_size): all that `advance` was given for these
                streams, concatenated.
            t2s2c_shape: With `log_probs`, the shape `[frame][stream][context]` of its rows.

        Returns:
            An FsaVec. A lattice can have dead ends, and one of 0 frames has no arcs.

        Raises:
            ValueError: If a stream has fewer frames than are asked for, or `log_probs` and its
                shape are not what was decoded.
            RuntimeError: If the streams were not terminated.
        """
        if self._search is not None:
            raise RuntimeError("call terminate_and_flush_to_streams before format_output")
        if (log_probs is None) != (t2s2c_shape is None):
            raise ValueError("give both log_probs and t2s2c_shape, or neither")
        self._check_streams()
        ended = []
        for i, count in enumerate(one_per_row("num_frames", num_frames, self.num_streams).tolist()):
            stream = self.src_streams[i]
            if not 0 <= count <= stream._num_frames:
                raise ValueError(
                    f"num_frames[{i}] is {count}, but stream {i} has {stream._num_frames} frames"
                )
            ended.append(rnnt_lattice.ended(stream._chunks, count, allow_partial))
        emitted = None
        if log_probs is not None and t2s2c_shape is not None:
            emitted = rnnt_lattice.emissions(ended, log_probs, t2s2c_shape, self._digits[0])
        return rnnt_lattice.write_lattices([x.fsa for x in self.src_streams], ended, emitted)
