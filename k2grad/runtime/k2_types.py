"""Names for the arguments that may be objects of real k2 or of the fallback.

k2 ships no type hints and the two libraries share no base class, so type checkers accept anything.
"""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    Fsa: TypeAlias = Any
    DenseFsaVec: TypeAlias = Any
    RaggedTensor: TypeAlias = Any
else:

    class Fsa(Protocol):
        """A `k2.Fsa` or a `k2grad.fallback.Fsa`: one graph, or a vector of them (an FsaVec)."""

    class DenseFsaVec(Protocol):
        """A `k2.DenseFsaVec` or the fallback's: segments of log-probabilities."""

    class RaggedTensor(Protocol):
        """A `k2.RaggedTensor` or the fallback's: rows of unequal length."""
