"""Linear graphs and CTC graphs, numbered as k2 numbers them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from k2grad.backend.arcs import arcs_from_sizes
from k2grad.fallback.fsa import Fsa, adopt
from k2grad.fallback.ragged import RaggedTensor
from k2grad.fallback.ragged_arc import unflatten
from k2grad.kernels.cpu.jit import Array
from k2grad.ops.checks import as_int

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


def _ended(name: str, lists: Any) -> tuple[Array, Array, Array]:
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


def _place(fsa: Fsa, source: Any, device: _Device) -> Fsa:
    return fsa.to(source.device if isinstance(source, RaggedTensor) else device or "cpu")


def linear_fsa(labels: Any, device: _Device = None) -> Fsa:
    """A list of labels -> the Fsa that accepts it. Several lists -> an FsaVec."""
    single = isinstance(labels, list | tuple) and not any(
        isinstance(x, list | tuple) for x in labels
    )
    ended, positions, sizes = _ended("labels", [labels] if single else labels)
    return _place(
        _build([positions, positions + 1, ended], sizes + 1, sizes, single), labels, device
    )


def ctc_graph(symbols: Any, modified: bool = False, device: _Device = "cpu") -> Fsa:
    """Lists of tokens -> an FsaVec that accepts each one's CTC alignments.

    A modified graph needs no blank between repeated tokens.
    """
    token, position, sizes = _ended("symbols", symbols)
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
    ).transpose(1, 2, 0)
    exists = candidates[4].astype(bool)
    graph = np.repeat(np.arange(len(sizes)), sizes)
    arc_counts = np.bincount(graph, exists.sum(1), len(sizes)).astype(np.int64)
    columns = [column[exists] for column in candidates[:4]]
    return _place(_build(columns, 2 * sizes, arc_counts, single=False), symbols, device)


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
