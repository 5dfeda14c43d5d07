"""k2.fsa_properties: the bits of `Fsa.properties`."""

import numpy as np

from k2grad.backend.arcs import MAX_INT32
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.ops.dag.numba_kernels import global_ends
from k2grad.runtime.versions import eager

VALID = 1
"""The arcs are well formed. It is always set, since invalid arcs raise an error."""
NONEMPTY = 2
"""Every graph has an arc."""
TOPSORTED = 4
"""No arc leads to a lower state. Self-loops are allowed."""
TOPSORTED_AND_ACYCLIC = 8
"""Every arc leads to a higher state."""
ARC_SORTED = 16
"""Each state's arcs are ordered by label, with -1 last, and then by destination."""
ARC_SORTED_AND_DETERMINISTIC = 32
"""The arcs are sorted, and no state has two with the same label."""
EPSILON_FREE = 64
"""No arc has label 0."""
ACCESSIBLE = 128
"""Every state but the start has an arc from another state. It may still be unreachable."""
COACCESSIBLE = 256
"""Every state but the final one has an arc to another state. It may still be a dead end."""
ALL = 511
"""All of the bits together."""

_NAMES = (
    "Valid Nonempty TopSorted TopSortedAndAcyclic ArcSorted ArcSortedAndDeterministic "
    "EpsilonFree MaybeAccessible MaybeCoaccessible"
)


def to_str(p: int) -> str:
    """Name the bits of a properties value.

    Args:
        p: A value of `Fsa.properties`.

    Returns:
        The names, joined by `|` and within double quotes, such as `"Valid|Nonempty"`.
    """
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
