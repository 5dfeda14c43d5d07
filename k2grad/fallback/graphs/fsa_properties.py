"""k2.fsa_properties: the bits of `Fsa.properties`."""

import numpy as np

from k2grad.backend.arcs import MAX_INT32
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.ops.dag.numba_kernels import global_ends
from k2grad.runtime.versions import eager

VALID = 1
NONEMPTY = 2
TOPSORTED = 4
TOPSORTED_AND_ACYCLIC = 8
ARC_SORTED = 16
ARC_SORTED_AND_DETERMINISTIC = 32
EPSILON_FREE = 64
ACCESSIBLE = 128
COACCESSIBLE = 256
ALL = 511

_NAMES = (
    "Valid Nonempty TopSorted TopSortedAndAcyclic ArcSorted ArcSortedAndDeterministic "
    "EpsilonFree MaybeAccessible MaybeCoaccessible"
)


def to_str(p: int) -> str:
    return '"' + "|".join(name for bit, name in enumerate(_NAMES.split()) if p >> bit & 1) + '"'


@eager
def _compute(arcs: Arcs) -> int:
    """The properties that all of some graphs have."""
    values, state_splits, arc_splits = checked_arrays(arcs, MAX_INT32)
    source, dest, _ = global_ends(values, state_splits, arc_splits)
    labels = values[:, 2].view(np.uint32).astype(np.int64)
    same_state = source[1:] == source[:-1]
    label_steps, dest_steps = np.diff(labels)[same_state], np.diff(dest)[same_state]
    # As in k2, a state counts as accessible if any other state has an arc to it.
    entered, left = np.zeros((2, len(arc_splits) - 1), bool)
    entered[dest[source != dest]] = left[source[source != dest]] = True
    has_arcs = np.diff(arc_splits[state_splits]) > 0
    entered[state_splits[:-1][has_arcs]] = left[state_splits[1:][has_arcs] - 1] = True
    holds = {
        NONEMPTY: has_arcs.all(),
        TOPSORTED: (dest >= source).all(),
        TOPSORTED_AND_ACYCLIC: (dest > source).all(),
        ARC_SORTED: ((label_steps > 0) | ((label_steps == 0) & (dest_steps >= 0))).all(),
        ARC_SORTED_AND_DETERMINISTIC: (label_steps > 0).all(),
        EPSILON_FREE: labels.all(),
        ACCESSIBLE: entered.all(),
        COACCESSIBLE: left.all(),
    }
    return VALID + sum(bit for bit, is_true in holds.items() if is_true)
