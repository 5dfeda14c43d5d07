"""k2.fsa_properties: the bits of `Fsa.properties`."""

from k2grad.backend.arcs import MAX_INT32
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.fallback.kernels import arcs as _kernels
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
    return _kernels.properties_of(*checked_arrays(arcs, MAX_INT32))
