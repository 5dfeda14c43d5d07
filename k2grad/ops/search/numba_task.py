"""How a search reads its graph. A transducer's may be edited between frames."""

from typing import Any, NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import inlined


class Task(NamedTuple):
    arcs: Array  # (arcs, 4) int32, of all graphs
    scores: Array  # float32; that of an arc is at its number times `stride`
    stride: int
    arc_splits: Array  # of this graph's states
    frames: Array  # float32 rows of log-probabilities
    allow_partial: bool = False


# Unsigned indexes spare the inner loops Python's rule for negative ones.
@inlined
def leaving(task: Task, state: int) -> Any:
    return range(np.uint64(task.arc_splits[state]), np.uint64(task.arc_splits[state + 1]))


@inlined
def score_of(task: Task, arc: int) -> Any:
    return task.scores[np.uint64(arc) * np.uint64(task.stride)]


@inlined
def has_sound_splits(task: Task, states: Array) -> bool:
    holds = True
    for state in states:
        holds &= 0 <= task.arc_splits[state] <= task.arc_splits[state + 1] <= len(task.arcs)
    return holds


@inlined
def is_sound(task: Task, arc: int, classes: int) -> Any:
    dest, label, final = task.arcs[arc, 1], task.arcs[arc, 2], len(task.arc_splits) - 2
    is_in_range = (np.uint32(dest) <= final) & (np.uint32(label + 1) <= classes)
    return is_in_range & ((label == -1) == (dest == final)) & (score_of(task, arc) < np.inf)
