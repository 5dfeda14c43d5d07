"""How k2grad keeps up with a graph that is edited in place.

Most edits leave no trace: one of `.data`, of a view that was fetched earlier, or of another graph
on the same memory. So no flag or version is trusted, and there are two rules.

- Each call checks the graph's own memory, with `read_graphs`. The result serves that call only.
- What costs more to work out again than to compare, such as a layout, is kept in a `Record` with
  a copy of the arcs. It is used only while the record `describes` the graph.

Real k2 remembers things about a graph by itself, and `forget` drops those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import rescored, score_column
from k2grad.backend.checks import checked_arrays, checked_magnitude
from k2grad.backend.interface import Arcs, CheckedGraphs
from k2grad.backend.questions import magnitude, same_scores, survey
from k2grad.runtime.devices import on_host
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.waits import Question, ask

_Kept = TypeVar("_Kept")


def read_graphs(
    arcs: Arcs, scores: Tensor, num_classes: int, along: Sequence[Question[object]] = ()
) -> CheckedGraphs:
    """Check every arc. On a device, the one wait for that answers the questions `along` too."""
    scores = scores.detach()
    if on_host(scores):
        return CheckedGraphs(arcs, scores, checked_magnitude(arcs, scores, num_classes))
    graphs, sizes = survey(arcs, with_labels=True), magnitude(scores)
    ask(*along, graphs, sizes, is_current := same_scores(arcs.values, scores))
    if not graphs.answer.fits(num_classes):
        checked_arrays(arcs, num_classes, by_numba=False)  # fetches them, to name the fault
    if not is_current.answer:
        arcs = rescored(arcs, scores)
    return CheckedGraphs(arcs, score_column(arcs.values), sizes.answer, graphs.answer)


@dataclass
class Record(Generic[_Kept]):
    """Arcs that nobody else can edit, and what was worked out from them."""

    arcs: Arcs
    kept: _Kept

    def describes(self, arcs: Arcs, scores: Tensor | None = None) -> Question[bool]:
        """Whether these arcs have the recorded states and labels, and the scores if given."""
        old = self.arcs
        if any(x.shape != y.shape or x.device != y.device for x, y in zip(old, arcs, strict=True)):
            return Question(lambda: False)
        pairs = [(old.values[:, :3], arcs.values[:, :3]), *zip(old[1:], arcs[1:], strict=True)]
        if scores is not None:
            pairs.append((old.values[:, 3], scores.detach().view(torch.int32)))
        elif on_host(old.values):  # column by column, NumPy is several times as fast
            same = all(np.equal(x.numpy().T, y.numpy().T, order="C").all() for x, y in pairs)
            return Question(lambda: same)
        return Question(bool, torch.stack([(x == y).all() for x, y in pairs]).all())


def record(arcs: Arcs, scores: Tensor, kept: _Kept) -> Record[_Kept]:
    """Of a graph that a user holds, and so of a copy."""
    return Record(Arcs(rescored(arcs, scores).values, *(x.clone() for x in arcs[1:])), kept)


def forget(fsa: Fsa, with_properties: bool) -> None:
    """Drop the sweeps that real k2 keeps with a graph. Its properties cost a pass to replace."""
    fsa.__dict__["_cache"] = {}  # another thread may be using the old one
    if with_properties:
        fsa.__dict__["_properties"] = None
        for holder in (fsa.__dict__, fsa._non_tensor_attr):
            if "labels_version" in holder:  # or k2 would refuse labels that were edited in place
                holder["labels_version"] = fsa.labels._version
        fsa.properties  # noqa: B018 - k2's `str` fails while there are none
