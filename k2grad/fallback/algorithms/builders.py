"""Linear graphs, CTC graphs and graphs of frames, numbered as k2 numbers them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from k2grad.backend.arcs import arcs_from_sizes
from k2grad.fallback.algorithms.wiring import expand
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import unflatten
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_int

_Device = torch.device | str | None
_MAX_TOPOLOGY_ARCS = 2**28


def _build(columns: Sequence[Array], state_counts: Any, arc_counts: Any, single: bool) -> Fsa:
    """From sources, destinations, labels and, if there is a fourth column, aux_labels."""
    values = np.zeros((len(columns[0]), 4), np.int32)
    values[:, 0], values[:, 1], values[:, 2] = columns[:3]
    fsa = adopt(unflatten(arcs_from_sizes(values, state_counts, arc_counts), single))
    if len(columns) == 4:
        fsa.aux_labels = torch.from_numpy(columns[3].astype(np.int32))
    return fsa


def ended_lists(name: str, lists: Any) -> tuple[Array, Array, Array]:
    """Lists of labels with -1 after each: the labels, their positions, and the lists' lengths."""
    ragged = lists if isinstance(lists, RaggedTensor) else RaggedTensor(lists)
    if ragged.num_axes != 2 or ragged.dtype != torch.int32:
        raise TypeError(f"{name} must be lists of int32 labels")
    splits, labels = ragged.shape.row_splits(1).cpu().numpy(), ragged.values.cpu().numpy()
    if (labels < 0).any():
        raise ValueError(f"{name} cannot be negative, but one is {labels.min()}")
    sizes = np.diff(splits).astype(np.int64) + 1
    positions = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.insert(labels, splits[1:], -1), positions, sizes


def place(fsa: Fsa, source: Any, device: _Device) -> Fsa:
    return fsa.to(source.device if isinstance(source, RaggedTensor) else device or "cpu")


def from_candidates(
    candidates: Array, sizes: Array, state_counts: Array
) -> tuple[Fsa, torch.Tensor]:
    """(kinds, 5, positions) -> an FsaVec, and each arc's kind.

    The five are source, destination, label, aux label, and whether the arc exists.
    """
    positions, kinds = np.nonzero(candidates[:, 4].T)
    columns = [candidates[kinds, field, positions] for field in range(4)]
    arc_counts = np.diff(np.searchsorted(positions, np.r_[0, sizes.cumsum()]))
    return _build(columns, state_counts, arc_counts, single=False), torch.from_numpy(kinds)


def trivial_graph(max_token: int, device: _Device = None) -> Fsa:
    """The transducer that passes any sequence of tokens 1 to `max_token` through."""
    if not 0 <= as_int("max_token", max_token) < _MAX_TOPOLOGY_ARCS:
        raise ValueError(f"max_token is {max_token}, but must be from 0 to {_MAX_TOPOLOGY_ARCS}")
    labels = np.r_[np.arange(1, max_token + 1), -1]
    columns = [np.zeros_like(labels), labels == -1, labels, labels]
    return _build(columns, [2], [len(labels)], single=True).to(device or "cpu")


def convert_dense_to_fsa_vec(dense_fsa_vec: DenseFsaVec) -> Fsa:
    """Each segment as a chain of states, with an arc for every frame and class."""
    scores, sizes = dense_fsa_vec.scores, dense_fsa_vec.duration.numpy().astype(np.int64) + 1
    graph, frame = expand(sizes)
    exists = (frame == sizes[graph] - 1)[:, None] == (np.arange(scores.shape[1]) == 0)
    rows, columns = np.nonzero(exists)
    arc_counts = np.bincount(graph[rows], minlength=len(sizes))
    fsa = _build([frame[rows], frame[rows] + 1, columns - 1], sizes + 1, arc_counts, False).to(
        scores.device
    )
    fsa.scores = scores[torch.from_numpy(exists)]
    return fsa


def linear_fsa(labels: Any, device: _Device = None) -> Fsa:
    """A list of labels -> the Fsa that accepts it. Several lists -> an FsaVec."""
    single = isinstance(labels, list | tuple) and not any(
        isinstance(x, list | tuple) for x in labels
    )
    ended, positions, sizes = ended_lists("labels", [labels] if single else labels)
    return place(
        _build([positions, positions + 1, ended], sizes + 1, sizes, single), labels, device
    )


def ctc_graph(symbols: Any, modified: bool = False, device: _Device = "cpu") -> Fsa:
    """Lists of tokens -> an FsaVec that accepts each one's CTC alignments.

    A modified graph needs no blank between repeated tokens.
    """
    token, position, sizes = ended_lists("symbols", symbols)
    previous, blank, zero = np.roll(token, 1), 2 * position, np.zeros_like(token)
    follows = position > 0
    # The arcs that lead up to each token: three from the token before, two from the blank between.
    candidates = np.array(
        [
            [blank - 1, blank, zero, zero, follows],
            [blank - 1, blank - 1, previous, zero, follows],
            [blank - 1, blank + 1, token, token, follows & ((token != previous) | bool(modified))],
            [blank, blank, zero, zero, zero + 1],
            [blank, blank + 1, token, token, zero + 1],
        ]
    )
    return place(from_candidates(candidates, sizes, 2 * sizes)[0], symbols, device)


def ctc_topo(max_token: int, modified: bool = False, device: _Device = None) -> Fsa:
    """The transducer from CTC alignments to tokens 1 to `max_token`.

    The standard one has max_token ** 2 arcs, and the modified one 4 * max_token.
    """
    count = as_int("max_token", max_token) + 1
    if count < 1 or count * (4 if modified else count) > _MAX_TOPOLOGY_ARCS:
        raise ValueError(
            f"max_token is {max_token}; it cannot be negative or give over {_MAX_TOPOLOGY_ARCS} "
            "arcs, and modified=True gives far fewer"
        )
    if modified:
        tokens, zeros = np.arange(1, count), np.zeros(count - 1, np.int64)
        twice = np.repeat(tokens, 2)
        source = np.r_[0, zeros, zeros, 0, twice]
        dest = np.r_[0, zeros, tokens, count, np.column_stack([tokens, zeros]).ravel()]
        label = np.r_[0, tokens, tokens, -1, twice]
        output = np.where(source == 0, label, 0)
    else:
        source, dest = np.divmod(np.arange(count * (count + 1), dtype=np.int32), count + 1)
        label = np.where(dest == count, -1, dest)
        output = np.where(dest == source, 0, label)
    fsa = _build([source, dest, label, output], [count + 1], [len(source)], single=True)
    return fsa.to(device or "cpu")
