"""The decorators that compile every CPU kernel.

Where Numba does not import they leave plain Python, so the fallback can still build graphs.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from k2grad.runtime import scores
from k2grad.runtime.arrays import Array

try:
    from numba import njit
except Exception:  # a broken install fails in many ways
    njit = None
else:
    from k2grad.runtime.numba import compiling

int64: Any = np.int64
_F = TypeVar("_F", bound=Callable[..., Any])


def stamped_files(folder: Path) -> list[Path]:
    """All that a kernel in `folder` may compile: that folder, and what all kernels share."""
    shared = Path(__file__).parent
    return [*sorted(folder.glob("*.py")), *sorted(shared.glob("*.py")), Path(scores.__file__)]


@functools.cache
def _cache_stamp(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in stamped_files(folder))
    return hashlib.sha256(sources).hexdigest()[:10]


def _without_counting() -> dict[str, bool]:
    return dict.fromkeys({} if njit is None else compiling.known_options("_nrt"), False)


def kernel(function: _F, **options: bool) -> _F:
    """Compile a function that Python calls, and cache it on disk where that is possible.

    One that returns more than numbers must be called off the main thread: see `threads`.
    """
    if njit is None:
        return function
    # Numba names cache files by this, and would miss an edit to a helper in another file.
    function.__qualname__ += f"_{_cache_stamp(Path(function.__code__.co_filename).parent)}"
    compiled = njit(**options, **compiling.OPTIONS)(function)
    compiling.add_cache(compiled)
    compiling.make_interruptible(compiled)
    return cast(_F, compiled)


def _called_by_kernels(function: _F, **options: bool) -> _F:
    if njit is None:
        return function
    unwrapped = compiling.known_options("no_cpython_wrapper")
    compiled = njit(**unwrapped, **options, **compiling.OPTIONS)(function)
    compiling.ignore_literals(compiled)
    return cast(_F, compiled)


def helper(function: _F) -> _F:
    """Compile a function that only kernels call."""
    return _called_by_kernels(function)


def inlined(function: _F) -> _F:
    """Compile a helper into its callers' inner loops."""
    return _called_by_kernels(function, forceinline=True)


def borrowing(function: _F) -> _F:
    """Compile a helper that makes and returns no array, and so counts no references.

    That counting is atomic, and costs more than an inner loop that passes tuples of arrays on.
    """
    return _called_by_kernels(function, **_without_counting())


def borrowing_kernel(function: _F) -> _F:
    """A `kernel` that is `borrowing`. It also compiles faster."""
    return kernel(function, **_without_counting())


# Whether the flag that `threads.stoppably` gave a kernel is set.
is_set: Callable[[Array], bool] = np.ndarray.item if njit is None else compiling.is_set
