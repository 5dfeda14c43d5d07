"""Linear graphs, CTC graphs and graphs of frames, numbered as k2 numbers them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from k2grad.backend.arcs import arcs_from_sizes, as_arcs, check_total
from k2grad.backend.checks import check_row_splits
from k2grad.backend.interface import Arcs
from k2grad.fallback.algorithms.wiring import expand
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.kernels import chains
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_int

_Device = torch.device | str | None
_LISTS = (list, tuple)
_MAX_TOPOLOGY_ARCS = 2**28


def _build(
    columns: Sequence[Array], state_counts: ArrayLike, arc_counts: ArrayLike, single: bool
) -> Fsa:
    """From sources, destinations, labels and, if there is a fourth column, aux_labels."""
    values = np.zeros((len(columns[0]), 4), np.int32)
    values[:, 0], values[:, 1], values[:, 2] = columns[:3]
    return unscored(arcs_from_sizes(values, state_counts, arc_counts), single, *columns[3:])


def unscored(arcs: Arcs, single: bool, outputs: Array | None = None) -> Fsa:
    """The Fsa on the CPU with these arcs, scores of 0, and any aux_labels."""
    fsa = adopt(arcs, single, torch.from_numpy(np.zeros(arcs.values.shape[0], np.float32)))
    if outputs is not None:
        fsa._tensor_attr["aux_labels"] = torch.from_numpy(outputs.astype(np.int32, copy=False))
    return fsa


def follow_lists(
    name: str, lists: object, kernel: Callable[..., int], option: bool = False
) -> tuple[Arcs, Array]:
    """The arcs and the aux labels that a kernel of `chains` makes of lists of labels."""
    ragged = lists if isinstance(lists, RaggedTensor) else RaggedTensor(lists)
    if ragged.num_axes != 2 or ragged.dtype != torch.int32:
        raise TypeError(f"{name} must be lists of int32 labels")
    splits, labels = ragged.shape._splits[0].cpu().numpy(), ragged.values.cpu().numpy()
    if ragged is lists:
        check_row_splits(splits, len(labels), "labels")
    if len(labels) and (least := labels[labels.argmin()]) < 0:
        raise ValueError(f"{name} cannot be negative, but one is {least}")
    return follow_labels(labels, splits, kernel, option)


def follow_labels(
    labels: Array, splits: Array, kernel: Callable[..., int], option: bool = False
) -> tuple[Arcs, Array]:
    steps = len(labels) + len(splits) - 1
    most_arcs = steps * (5 if kernel is chains.ctc else 3 if option else 1)
    check_total(max(most_arcs, 2 * steps))
    values, outputs = np.zeros((most_arcs, 4), np.int32), np.empty(most_arcs, np.int32)
    state_splits, arc_splits = np.zeros(len(splits), np.int32), np.zeros(2 * steps + 1, np.int32)
    count = kernel(labels, splits, bool(option), (values, outputs, state_splits, arc_splits))
    arcs = as_arcs(values[:count], state_splits, arc_splits[: state_splits.item(-1) + 1])
    return arcs, outputs[:count]


def moved(fsa: Fsa, source: object, device: _Device) -> Fsa:
    """Move a graph that was built on the CPU to the device of its source, or else to `device`."""
    device = source.device if isinstance(source, RaggedTensor) else device
    return fsa.to(device) if device and device != "cpu" else fsa


def trivial_graph(max_token: int, device: _Device = None) -> Fsa:
    """Build the transducer that passes any sequence of tokens through unchanged.

    Args:
        max_token: The highest token. Tokens start at 1.
        device: The device of the result. None stands for the CPU.

    Returns:
        A single Fsa of two states, with a self-loop on the start for each token. All scores are 0.

    Raises:
        ValueError: If `max_token` is negative, or is 2^28 or more.
    """
    if not 0 <= as_int("max_token", max_token) < _MAX_TOPOLOGY_ARCS:
        raise ValueError(f"max_token is {max_token}, but must be from 0 to {_MAX_TOPOLOGY_ARCS}")
    labels = np.arange(1, max_token + 2)
    labels[-1] = -1
    columns = [np.zeros_like(labels), labels == -1, labels, labels]
    return moved(_build(columns, [2], [len(labels)], single=True), None, device)


def convert_dense_to_fsa_vec(dense_fsa_vec: DenseFsaVec) -> Fsa:
    """Spell out a DenseFsaVec as ordinary graphs, differentiably.

    Args:
        dense_fsa_vec: S segments with C classes.

    Returns:
        An FsaVec of S chains of states. Each frame has C parallel arcs, with labels 0 to C - 1 and
            its log-probabilities as scores, and a final arc follows the last frame.
    """
    scores, sizes = dense_fsa_vec.scores, dense_fsa_vec.duration.numpy().astype(np.int64) + 1
    graph, frame = expand(sizes)
    exists = (frame == sizes[graph] - 1)[:, None] == (np.arange(scores.shape[1]) == 0)
    rows, columns = np.nonzero(exists)
    arc_counts = np.bincount(graph[rows], minlength=len(sizes))
    fsa = _build([frame[rows], frame[rows] + 1, columns - 1], sizes + 1, arc_counts, False)
    return adopt(fsa._arcs._flat.to(scores.device), False, scores[torch.from_numpy(exists)])


def linear_fsa(
    labels: Sequence[int] | Sequence[Sequence[int]] | RaggedTensor, device: _Device = None
) -> Fsa:
    """Build the graph with one path, which accepts a sequence of labels.

    Args:
        labels: A list of labels, or several lists, or an int32 ragged tensor with 2 axes. Leave out
            the final -1, which is added.
        device: The device of the result. None stands for the CPU. A ragged tensor's own device
            takes its place.

    Returns:
        A single Fsa for one list, and otherwise an FsaVec. All scores are 0.

    Raises:
        TypeError: If the labels are not int32, or are nested too deep.
        ValueError: If a label is negative.

    Examples:
        >>> from k2grad import fallback as k2
        >>> print(k2.to_str(k2.linear_fsa([5, 7])), end="")
        0 1 5 0
        1 2 7 0
        2 3 -1 0
        3
        >>> k2.linear_fsa([[5, 7], [9]]).shape
        (2, None, None)
    """
    single = isinstance(labels, _LISTS) and not (labels and isinstance(labels[0], _LISTS))
    arcs, _ = follow_lists("labels", [labels] if single else labels, chains.linear)
    return moved(unscored(arcs, single), labels, device)


def ctc_graph(
    symbols: Sequence[Sequence[int]] | RaggedTensor, modified: bool = False, device: _Device = "cpu"
) -> Fsa:
    """Build, for each transcript, the graph that accepts its CTC alignments.

    Args:
        symbols: Lists of tokens, or an int32 ragged tensor with axes `[transcript][token]`. Tokens
            start at 1, since 0 is the blank.
        modified: Whether a repeated token can follow itself with no blank between.
        device: The device of the result. A ragged tensor's own device takes its place.

    Returns:
        An FsaVec in which a transcript of n tokens has 2n + 2 states, and all scores are 0. Its
            `aux_labels` hold each token on the arcs where it starts, and 0 on blanks and repeats.

    Raises:
        TypeError: If `symbols` is not lists of int32 tokens.
        ValueError: If a token is negative.

    Examples:
        >>> from k2grad import fallback as k2
        >>> graphs = k2.ctc_graph([[1], [1, 2]])
        >>> graphs.shape
        (2, None, None)
        >>> print(k2.to_str(graphs[0]), end="")  # source, destination, label, aux label, score
        0 0 0 0 0
        0 1 1 1 0
        1 2 0 0 0
        1 1 1 0 0
        1 3 -1 -1 0
        2 2 0 0 0
        2 3 -1 -1 0
        3
    """
    arcs, outputs = follow_lists("symbols", symbols, chains.ctc, modified)
    return moved(unscored(arcs, False, outputs), symbols, device)


def ctc_topo(max_token: int, modified: bool = False, device: _Device = None) -> Fsa:
    """Build the transducer from any CTC alignment to its tokens.

    Its labels are the classes of frames, where 0 is the blank. Its `aux_labels` hold a token where
    it starts, and 0 on blanks and repeats.

    Args:
        max_token: The highest token, which is the number of classes less 1.
        modified: Whether a repeated token can follow itself with no blank between. The standard
            graph has about `max_token ** 2` arcs, and the modified one about `4 * max_token`.
        device: The device of the result. None stands for the CPU.

    Returns:
        A single Fsa in which all scores are 0. Only the standard one is arc-sorted.

    Raises:
        ValueError: If `max_token` is negative, or would give over 2^28 arcs.

    Examples:
        >>> from k2grad import fallback as k2
        >>> topo = k2.ctc_topo(max_token=2)
        >>> alignment = k2.linear_fsa([1, 1, 0, 1, 2])
        >>> path = k2.connect(k2.intersect(topo, alignment, treat_epsilons_specially=False))
        >>> path.aux_labels.tolist()
        [1, 0, 0, 1, 2, -1]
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
        source = np.concatenate([[0], zeros, zeros, [0], twice])
        dest = np.concatenate([[0], zeros, tokens, [count], np.array([tokens, zeros]).T.ravel()])
        label = np.concatenate([[0], tokens, tokens, [-1], twice])
        output = np.where(source == 0, label, 0)
    else:
        source, dest = np.divmod(np.arange(count * (count + 1), dtype=np.int32), count + 1)
        label = np.where(dest == count, -1, dest)
        output = np.where(dest == source, 0, label)
    fsa = _build([source, dest, label, output], [count + 1], [len(source)], single=True)
    return moved(fsa, None, device)
