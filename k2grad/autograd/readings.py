"""What a search needs to know of its graphs, kept while a large graph stays as it is."""

import dataclasses
import functools
import math
import operator
import weakref
from typing import Any

from torch import Tensor

from k2grad.backend.checks import check_arcs
from k2grad.backend.interface import MIN_KEPT_ARCS, Arcs, Backend
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import edit_mark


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

    def with_scores(self, scores: Tensor) -> "Reading":
        return dataclasses.replace(self, scores=scores)

    @functools.cached_property
    def has_poison(self) -> bool:
        return has_poison(self.scores)

    @functools.cached_property
    def loaded(self) -> Any:
        return self.backend.load_graphs(self.arcs, self.scores)


def new_reading(backend: Backend, fsa: Fsa, num_classes: int) -> Reading:
    arcs = backend.read_arcs(fsa)
    check_arcs(arcs, num_classes)
    return Reading(backend, arcs, backend.read_scores(fsa).detach(), num_classes)


# By the Fsa's id, which is quick to look up. The reference's callback removes the entry.
_kept: dict[int, tuple[Reading, Stamp, object]] = {}


def forget(fsa: Fsa) -> None:
    _kept.pop(id(fsa), None)


def kept_reading(backend: Backend, fsa: Fsa, num_classes: int) -> Reading:
    """The last reading of `fsa`, unless it may have been edited since."""
    if backend.read_scores(fsa).numel() < MIN_KEPT_ARCS:
        return new_reading(backend, fsa, num_classes)
    stamp = Stamp(backend, fsa)
    reading, old_stamp, _ = _kept.get(id(fsa), (None, None, None))
    if reading and reading.num_classes <= num_classes and stamp.matches(old_stamp):
        return reading
    forget(fsa)
    reading = new_reading(backend, fsa, num_classes)
    if stamp.is_telling:
        _kept[id(fsa)] = reading, stamp, weakref.ref(fsa, functools.partial(_kept.pop, id(fsa)))
    return reading
