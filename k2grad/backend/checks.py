"""Users can edit arcs, row splits and scores in place, and the kernels check no bounds."""

import functools
import math
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.interface import Arcs, Dense, HostArcs, Magnitude
from k2grad.backend.questions import survey
from k2grad.ops.graph.topology import label_error
from k2grad.runtime.arrays import Array, row_of
from k2grad.runtime.checks import check_tensor
from k2grad.runtime.devices import has_numba, on_host, to_host

_HINT = "were they edited in place?"
ANY_LABELS = -1


@functools.cache
def _kernels() -> ModuleType:
    from k2grad.backend import numba_checks  # late, as the CUDA path needs no Numba

    return numba_checks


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


def checked_magnitude(arcs: Arcs, num_classes: int) -> Magnitude | None:
    """`checked_arrays`. The same pass tells of the arcs' score bits, if all are tame."""
    arrays = host_arrays(arcs)
    if not has_numba() or (bits := _largest_bits(arrays, num_classes)) < 0:
        _explain(*arrays, num_classes)
        return None
    largest = float(np.int32(bits).view(np.float32))
    return Magnitude(largest, largest) if largest < math.inf else None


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
