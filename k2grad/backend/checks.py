"""Users can edit arcs, row splits and scores in place, and the kernels check no bounds."""

import functools
import math
import struct
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import shares_scores
from k2grad.backend.interface import Arcs, Dense, HostArcs, Magnitude
from k2grad.backend.questions import survey
from k2grad.ops.graph.topology import label_error
from k2grad.ops.search.rounding import largest_finite
from k2grad.runtime.arrays import Array, row_of
from k2grad.runtime.checks import check_tensor
from k2grad.runtime.devices import has_numba, on_host, to_host

_HINT = "were they edited in place?"
ANY_LABELS = -1
_INFINITY = 0x7F800000  # its bits in float32, below those of NaN


@functools.cache
def _kernels() -> ModuleType:
    from k2grad.backend import numba_kernels  # late, as the CUDA path needs no Numba

    return numba_kernels


def host_arrays(arcs: Arcs) -> HostArcs:
    """The three tensors as arrays, of which only the types are checked."""
    if not arcs.has_right_types:
        raise ValueError(f"arcs must be (arcs, 4) and their row splits 1-D, all in int32; {_HINT}")
    values, by_graph, by_state = arcs if on_host(arcs.values) else to_host(*arcs)
    return values.contiguous().numpy(), by_graph.contiguous().numpy(), by_state.contiguous().numpy()


def checked_arrays(arcs: Arcs, num_classes: int = ANY_LABELS, by_numba: bool = True) -> HostArcs:
    """The three tensors as arrays for the CPU kernels. With `num_classes`, labels are checked."""
    arrays = host_arrays(arcs)
    if not (by_numba and has_numba()) or _largest_bits(arrays, num_classes) < 0:
        _explain(*arrays, num_classes)
    return arrays


def _largest_bits(arrays: HostArcs, num_classes: int) -> int:
    values, state_splits, arc_splits = arrays
    return int(_kernels().largest_bits(values.ravel(), state_splits, arc_splits, num_classes))


def checked_magnitude(arcs: Arcs, scores: Tensor, num_classes: int) -> Magnitude:
    """`checked_arrays` and `host_magnitude`, in one pass where the arcs hold the scores."""
    arrays = host_arrays(arcs)
    if not has_numba() or (bits := _largest_bits(arrays, num_classes)) < 0:
        _explain(*arrays, num_classes)
        return host_magnitude(scores)
    return host_magnitude(scores, bits if shares_scores(arcs.values, scores) else _INFINITY)


def host_magnitude(scores: Tensor, bits: int = _INFINITY) -> Magnitude:
    """Of float32 scores, whose largest magnitude may be known to have these bits.

    torch would wake threads, which then spin against those of k2's search.
    """
    if bits >= _INFINITY and has_numba():
        bits = _kernels().largest_score_bits(scores.numpy().ravel().view(np.int32))
    if bits < _INFINITY:
        return Magnitude(*struct.unpack("ff", struct.pack("ii", bits, bits)))
    top = float((array := scores.numpy()).max(initial=-math.inf))
    return Magnitude(top, largest_finite(array if top < math.inf else array[array < math.inf]))


def has_borders(dense: Dense) -> bool:
    """True only if each segment's last row is the final label's, and no other row is."""
    if not (on_host(dense.scores) and has_numba()):  # elsewhere, a look would wait for the device
        return False
    return bool(_kernels().has_borders(dense.scores.numpy(), dense.row_splits.numpy()))


def check_row_splits(splits: Array, total: int, what: str) -> None:
    if not len(splits) or splits[0] or splits[-1] != total:
        raise ValueError(f"the row splits must run from 0 to the {total} {what}; {_HINT}")
    if (splits[1:] < splits[:-1]).any():
        raise ValueError(f"the row splits of the {what} are out of order; {_HINT}")


def check_splits(values: Array, state_splits: Array, arc_splits: Array) -> None:
    check_row_splits(arc_splits, len(values), "arcs")
    check_row_splits(state_splits, len(arc_splits) - 1, "states")


def _explain(values: Array, state_splits: Array, arc_splits: Array, num_classes: int) -> None:
    """Raise for the first fault, if there is one."""
    check_splits(values, state_splits, arc_splits)
    arc_counts, (sources, dests, labels, _) = np.diff(arc_splits[state_splits]), values.T
    finals = np.repeat(np.diff(state_splits) - 1, arc_counts)
    rows = np.repeat(np.arange(len(arc_splits) - 1, dtype=np.int32), np.diff(arc_splits))
    rows -= np.repeat(state_splits[:-1], arc_counts)
    is_bad = is_astray = (sources != rows) | (dests < 0) | (dests > finals)
    if num_classes != ANY_LABELS:
        is_bad = is_astray | (labels < -1) | (labels >= num_classes)
        is_bad |= (labels == -1) != (dests == finals)
    if not is_bad.any():
        return
    arc = int(is_bad.argmax())
    graph = row_of(arc, arc_counts)
    fault = f"graph {graph} has an arc from state {sources[arc]} to {dests[arc]}"
    if is_astray[arc]:
        raise ValueError(
            f"{fault}, but it has states 0 to {finals[arc]}, and the row splits put that arc with "
            f"state {rows[arc]}; were the arcs edited in place?"
        )
    if labels[arc] >= num_classes:
        raise label_error(graph, labels[arc], num_classes)
    raise ValueError(
        f"{fault} with label {labels[arc]}; exactly the arcs into the last state must have "
        "label -1, and no label may be lower"
    )


def check_arcs(arcs: Arcs, num_classes: int) -> None:
    """Refuse labels beyond the classes, and arcs that an edit in place has made invalid."""
    if on_host(arcs.values):
        checked_arrays(arcs, num_classes)
    elif not survey(arcs, with_labels=True).answer.fits(num_classes):
        checked_arrays(arcs, num_classes, by_numba=False)  # fetches them, to name the fault


def check_dense_scores(scores: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor("the scores of a DenseFsaVec", scores)
    if scores.dtype != torch.float32:
        raise TypeError(f"the scores of a DenseFsaVec must be torch.float32, not {scores.dtype}")
    if scores.shape != shape:
        raise ValueError(
            f"the scores of this DenseFsaVec must have shape {shape}, but have "
            f"{tuple(scores.shape)}; for other frames or classes, make a new DenseFsaVec"
        )


def checked_dense(scores: Tensor, row_splits: Tensor, shape: tuple[int, int]) -> Dense:
    """`shape` is the one that the scores were made with."""
    check_dense_scores(scores, shape)
    splits = row_splits.tolist()
    if splits[:1] + splits[-1:] != [0, shape[0]] or splits != sorted(set(splits)):
        raise ValueError(f"a DenseFsaVec's row splits must rise from 0 to {shape[0]}; {_HINT}")
    return Dense(scores, row_splits)
