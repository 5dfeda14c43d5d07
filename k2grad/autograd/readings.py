"""What a search needs to know of its graphs, kept while a large graph stays as it is."""

import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from k2grad.backend.arcs import rescored, score_column
from k2grad.backend.checks import check_arcs, checked_arrays
from k2grad.backend.interface import MIN_KEPT_ARCS, Arcs, Backend
from k2grad.backend.questions import Magnitude, Survey, magnitude, same_scores, survey
from k2grad.runtime.devices import on_host
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import edit_mark
from k2grad.runtime.waits import Question, ask


def has_poison(scores: Tensor) -> bool:
    """Whether there is a NaN or +inf."""
    # On the CPU, torch would wake threads that then spin against those of k2's search.
    values = scores.numpy() if scores.is_cpu else scores
    return bool(scores.numel()) and not float(values.max()) < math.inf


class Stamp:
    """Tells, without reading an Fsa, that it has not been edited. It may mark the Fsa to do so."""

    def __init__(self, backend: Backend, fsa: Fsa) -> None:
        scores = backend.read_scores(fsa)
        # An optimizer may update learned scores in ways that leave no trace.
        self._parts = None if scores.requires_grad else backend.editable_parts(fsa)
        tensors = [x for x in self._parts or () if isinstance(x, Tensor) and not x.is_inference()]
        self._versions = [scores.data_ptr(), *map(edit_mark, tensors)]

    @property
    def is_telling(self) -> bool:
        return self._parts is not None

    def matches(self, other: "Stamp | None") -> bool:
        if other is None or self._parts is None or other._parts is None:
            return False
        return self._versions == other._versions and all(
            map(operator.is_, self._parts, other._parts)
        )


@dataclasses.dataclass
class Reading:
    """Graphs whose arcs are valid, with labels below `num_classes`."""

    backend: Backend
    arcs: Arcs
    scores: Tensor
    num_classes: int
    # What a device has told of them.
    survey: Survey | None = None
    magnitude: Magnitude | None = None

    def with_scores(self, scores: Tensor) -> "Reading":
        return dataclasses.replace(self, scores=scores)

    @functools.cached_property
    def has_poison(self) -> bool:
        return self.magnitude.has_poison if self.magnitude else has_poison(self.scores)

    @functools.cached_property
    def loaded(self) -> Any:
        return self.backend.load_graphs(self.arcs, self.scores)


def new_reading(
    backend: Backend, fsa: Fsa, num_classes: int, along: Sequence[Question[Any]] = ()
) -> Reading:
    """On a device, its one wait answers the questions `along` too."""
    arcs, scores = backend.read_arcs(fsa), backend.read_scores(fsa).detach()
    return reading_of(backend, arcs, scores, num_classes, along)


def reading_of(
    backend: Backend, arcs: Arcs, scores: Tensor, num_classes: int, along: Sequence[Question[Any]]
) -> Reading:
    if on_host(scores):
        check_arcs(arcs, num_classes)
        return Reading(backend, arcs, scores, num_classes)
    graphs, size, is_current = (
        survey(arcs, True),
        magnitude(scores),
        same_scores(arcs.values, scores),
    )
    ask(*along, graphs, size, is_current)
    if not graphs.answer.fits(num_classes):
        checked_arrays(arcs, num_classes, by_numba=False)  # fetches them, to name the fault
    if not is_current.answer:
        arcs = rescored(arcs, scores)
    return Reading(
        backend, arcs, score_column(arcs.values), num_classes, graphs.answer, size.answer
    )


# By the Fsa's id, which is quick to look up. The reference's callback removes the entry.
_kept: dict[int, tuple[Reading, Stamp, object]] = {}


def forget(fsa: Fsa) -> None:
    _kept.pop(id(fsa), None)


def _has_same_scores(reading: Reading, scores: Tensor, along: Sequence[Question[Any]]) -> bool:
    """An edit of `.data` leaves no trace. It may have missed the arcs, or put NaN in them."""
    is_current, size = same_scores(reading.arcs.values, scores), magnitude(scores)
    ask(*along, is_current, size)
    return is_current.answer and size.answer == reading.magnitude


def kept_reading(
    backend: Backend, fsa: Fsa, num_classes: int, along: Sequence[Question[Any]] = ()
) -> Reading:
    """The last reading of `fsa`, unless it may have been edited since."""
    scores = backend.read_scores(fsa)
    if scores.numel() < MIN_KEPT_ARCS:
        return new_reading(backend, fsa, num_classes, along)
    stamp = Stamp(backend, fsa)
    reading, old_stamp, _ = _kept.get(id(fsa), (None, None, None))
    if (
        reading
        and reading.num_classes <= num_classes
        and stamp.matches(old_stamp)
        and (reading.survey is None or _has_same_scores(reading, scores, along))
    ):
        return reading
    forget(fsa)
    reading = new_reading(backend, fsa, num_classes, along)
    if stamp.is_telling:
        _kept[id(fsa)] = reading, stamp, weakref.ref(fsa, functools.partial(_kept.pop, id(fsa)))
    return reading
