"""The decorators that compile every CPU kernel."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
# Makes a literal an ordinary integer, or Numba compiles the callee once for each value.
int64: Any = np.int64
_F = TypeVar("_F", bound=Callable[..., Any])


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:10]


_DIGEST = _source_digest()
# No fastmath: the kernels rely on infinities. No parallel=True: its pool dies in a fork.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: _F) -> _F:
    """Compile a function that Python calls, and cache it on disk where that is possible."""
    # Numba names cache files by this, and would miss an edit to a helper in another file.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder
        compiled.enable_caching()
    return cast(_F, compiled)


def helper(function: _F) -> _F:
    """Compile a function that only kernels call."""
    return cast(_F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: _F) -> _F:
    """Compile a helper into its callers' inner loops."""
    return cast(_F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
