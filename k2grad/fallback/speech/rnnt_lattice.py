"""Writes out the lattices that the transducer search found, with attributes and gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import plain_attributes, select_attribute
from k2grad.autograd.phantom import Source, attach
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.speech.streams import graph_sources
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.ops.index.functions import gather
from k2grad.ops.search.numba_transducer import (
    CONTEXT_ROW,
    DEST,
    EMISSION,
    GRAPH_ARC,
    IS_POISONED,
    LABEL,
    NUM_ARCS,
    NUM_CONTEXTS,
    NUM_STATES,
    SCORE,
)
from k2grad.ops.search.transducer import Frames, joined
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.checks import check_floats, check_same_device
from k2grad.runtime.scores import LOWEST

# Leaves room for log-probabilities that were computed a second time, in a half type.
_SLACK = 0.05


class Ended(NamedTuple):
    """The lattice of one stream."""

    arcs: Array
    num_states: int
    num_arcs: Array  # for each frame but the last, whose arcs are final ones
    num_contexts: Array  # for each frame
    weights: list[tuple[Tensor, Array]]  # for each chunk: the graph's scores then, and an arc map


def ended(chunks: Sequence[tuple[Frames, Tensor]], count: int, allow_partial: bool) -> Ended:
    """The first `count` frames. As in k2, the last of them is spent on the final arcs."""
    frames = joined([each for each, _ in chunks])
    facts = frames.facts[:count]
    counts = facts[:-1, NUM_ARCS], facts[:, NUM_CONTEXTS]
    if count == 0:
        return Ended(frames.arcs[:0], 1, *counts, [])
    begin, final = counts[0].sum(), facts[-1, NUM_STATES]
    last = frames.arcs[begin : begin + facts[-1, NUM_ARCS]]
    is_final = last[:, LABEL] == -1
    if is_final.any() or not allow_partial:
        last = last[is_final]
    arcs = np.concatenate([frames.arcs[:begin], last])
    np.maximum(arcs[:, LABEL], 0, out=arcs[:, LABEL])  # a final arc that came early spent a blank
    arcs[begin:, [DEST, LABEL, GRAPH_ARC]] = final, -1, -1
    arcs.view(np.float32)[begin:, SCORE] = math.nan if facts[:, IS_POISONED].any() else 0.0
    maps = np.split(arcs[:, GRAPH_ARC], splits_of([len(each.arcs) for each, _ in chunks])[1:-1])
    return Ended(arcs, final + 1, *counts, [(x, y) for (_, x), y in zip(chunks, maps, strict=True)])


def _filled(graph: Fsa, name: str, value: object, count: int) -> Any:
    """An attribute of `graph`, for arcs that come from a graph without it."""
    return select_attribute(graph, name, value, torch.full((count,), -1, device=graph.device).int())


def _carry_attributes(runs: list[tuple[Fsa, Tensor]], lattices: Fsa) -> None:
    """The lattices get every attribute that any of the graphs has."""
    owned = [dict(graph.named_tensor_attr(include_scores=False)) for graph, _ in runs]
    for name in dict.fromkeys(itertools.chain(*owned)):
        owner = next(i for i, each in enumerate(owned) if name in each)
        parts = [
            select_attribute(graph, name, own[name], arc_map)
            if name in own
            else _filled(runs[owner][0], name, owned[owner][name], len(arc_map))
            for (graph, arc_map), own in zip(runs, owned, strict=True)
        ]
        if len({(type(part), part.dtype) for part in parts}) > 1:
            raise ValueError(f"the streams' graphs have attributes {name!r} of different types")
        is_ragged = isinstance(parts[0], RaggedTensor)
        setattr(lattices, name, ragged.cat(parts, axis=0) if is_ragged else torch.cat(parts))
    for graph, _ in runs:
        for name, value in plain_attributes(graph).items():
            setattr(lattices, name, value)


def _first_rows(shape: RaggedShape, streams: list[Ended], num_rows: int) -> Array:
    """(frames, streams): where the contexts of each start, among the stacked rows."""
    if not isinstance(shape, RaggedShape) or shape.num_axes != 3:
        raise ValueError("t2s2c_shape must be a RaggedShape with the axes [frame][stream][context]")
    by_frame, splits = (shape.row_splits(axis).cpu().numpy().astype(np.int64) for axis in (1, 2))
    if (np.diff(by_frame) != len(streams)).any() or splits[-1] != num_rows:
        raise ValueError(
            f"t2s2c_shape must have {len(streams)} streams in each frame, and a context for each "
            f"of the {num_rows} rows of log_probs; its sizes are {shape.tot_sizes()}"
        )
    counts = np.diff(splits).reshape(-1, len(streams))
    for i, stream in enumerate(streams):
        if not np.array_equal(counts[: len(stream.num_contexts), i], stream.num_contexts):
            raise ValueError(
                f"t2s2c_shape does not have the contexts that stream {i} had in its first "
                f"{len(stream.num_contexts)} frames; stack the shapes that get_contexts returned"
            )
    return splits[:-1].reshape(-1, len(streams))


def emissions(
    streams: list[Ended], log_probs: Tensor, shape: RaggedShape, vocab_size: int
) -> Source:
    """Where each arc took its log-probability from."""
    check_floats("log_probs", log_probs, 2, "(contexts of all frames, vocab_size)")
    if log_probs.shape[1] != vocab_size:
        raise ValueError(
            f"log_probs has {log_probs.shape[1]} columns, but vocab_size is {vocab_size}"
        )
    maps = []
    for stream, firsts in zip(streams, _first_rows(shape, streams, len(log_probs)).T, strict=True):
        rows = np.repeat(firsts[: len(stream.num_arcs)], stream.num_arcs)
        arcs = stream.arcs[: len(rows)]
        maps.append((rows + arcs[:, CONTEXT_ROW]) * vocab_size + arcs[:, LABEL])
        maps.append(np.full(len(stream.arcs) - len(rows), -1))
    indices = np.concatenate(maps)
    arc_map = torch.from_numpy(indices).to(log_probs.device)
    given = gather(log_probs.detach().reshape(-1), arc_map).cpu().float().numpy()
    searched = np.concatenate([stream.arcs[:, EMISSION] for stream in streams]).view(np.float32)
    is_same = np.isclose(np.where(given < LOWEST, -np.inf, given), searched, _SLACK, _SLACK)
    if (~is_same & (given < np.inf) & (indices >= 0)).any():
        raise ValueError(
            "log_probs differs from what advance was given, so the gradient would be wrong; "
            "concatenate the very tensors, from each stream's first frame on"
        )
    return Source(log_probs, arc_map)


def write_lattices(graphs: list[Fsa], streams: list[Ended], emitted: Source | None) -> Fsa:
    device, counts = graphs[0].device, [len(stream.arcs) for stream in streams]
    values = np.concatenate([stream.arcs[:, :4] for stream in streams])
    arcs = arcs_from_sizes(values, [stream.num_states for stream in streams], counts)
    lattices = adopt(arcs.to(device), False)
    arc_map = torch.from_numpy(np.concatenate([x.arcs[:, GRAPH_ARC] for x in streams])).to(device)
    firsts = [
        next(run) for _, run in itertools.groupby(range(len(graphs)), lambda i: id(graphs[i]))
    ]
    maps = arc_map.tensor_split(splits_of(counts)[firsts[1:]].tolist())
    runs = [(graphs[first], part) for first, part in zip(firsts, maps, strict=True)]
    _carry_attributes(runs, lattices)
    sources = graph_sources([part for stream in streams for part in stream.weights])
    if emitted is not None:
        check_same_device("log_probs", emitted.scores, "the graphs", lattices.scores)
        sources.append(emitted)
    if sources:
        attach(lattices, sources)
    return lattices
