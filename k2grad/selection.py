"""Chooses the FSA library that `get_backend` returns."""

import functools
import importlib
import os
import sys
import warnings
from types import ModuleType

from k2grad.diagnosis import k2_faults, trial
from k2grad.diagnosis.k2_build import K2Build, find_build

_WARNED_VARIABLE = "_K2GRAD_WARNED"  # tells worker processes that their parent has warned
_REFUSED = "K2GRAD_BACKEND=k2, but k2 does not import"
_warned = False


def get_backend() -> ModuleType:
    """Import the FSA library: real k2 if it works, or else k2grad's fallback.

    The environment variable `K2GRAD_BACKEND` can ask for `k2` or `fallback`. With `auto`, the
    default, a k2 that is installed but broken gives the fallback, and one warning with the cause.
    k2grad's functions on graphs ignore the variable, and go by the type of their arguments.

    Returns:
        The module `k2` or `k2grad.fallback`.

    Raises:
        ImportError: The variable asks for k2, which does not import. The message says why.
        ValueError: The variable has an unknown value.

    Examples:
        >>> import k2grad
        >>> k2 = k2grad.get_backend()
        >>> k2.linear_fsa([1, 2]).labels.tolist()
        [1, 2, -1]
    """
    choice = backend_choice()
    if choice == "fallback":
        return importlib.import_module("k2grad.fallback")
    try:
        k2 = import_k2()
    except (Exception, SystemExit) as error:  # a broken k2 fails in many ways
        text = _as_text(error)
        if choice == "k2":
            raise ImportError(refusal(text)) from error
    else:
        if choice == "k2" and k2.__name__ != "k2":
            raise ImportError(f"{_REFUSED}: the fallback is installed in its place")
        return k2
    fallback = importlib.import_module("k2grad.fallback")  # first, in case torch is what is broken
    if not trial.is_absent("k2", text) and not _warned:
        fallback.installing.allow_loading()
        _warn(text)
    return fallback


def backend_choice() -> str:
    choice = os.environ.get("K2GRAD_BACKEND") or "auto"
    if choice not in ("auto", "k2", "fallback"):
        raise ValueError(f"K2GRAD_BACKEND must be auto, k2 or fallback, not {choice!r}")
    return choice


def refusal(error: str) -> str:
    """What to say when k2 was asked for, and its import ended in `error`."""
    if trial.is_absent("k2", error):
        return f"{_REFUSED}: it is not installed ({error})"
    return f"{_REFUSED}: {k2_faults.describe(error)}"


def notice(error: str) -> str:
    """What to say when the fallback stands in for a k2 whose import ended in `error`."""
    return (
        f"k2grad uses its fallback: k2 does not import: {k2_faults.describe(error)}. "
        "K2GRAD_BACKEND=fallback silences this."
    )


class _Crash(ImportError):
    """Importing k2 ended a trial process."""


def _as_text(error: BaseException) -> str:
    """The error as a trial would report it."""
    if isinstance(error, ModuleNotFoundError) and error.name == "k2":  # whoever blocked it
        return "ModuleNotFoundError: No module named 'k2'"
    text = str(error) if isinstance(error, _Crash) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def import_k2() -> ModuleType:
    """`import k2`, but a k2 that would crash the process raises ImportError."""
    if "k2" in sys.modules:
        return _checked_import()
    if crash := _crash_of(find_build()):
        raise _Crash(crash)
    before = set(sys.modules)
    try:
        return _checked_import()
    except BaseException:
        # What did load would pass for real k2, and stand in the way of fallback.install().
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in ("k2", "_k2"):
                del sys.modules[name]
        raise


def _checked_import() -> ModuleType:
    k2 = importlib.import_module("k2")
    if not hasattr(k2, "Fsa"):  # a folder of that name, say
        raise ImportError(f"{k2} is not the k2 library")
    return k2


@functools.cache
def _crash_of(build: K2Build) -> str | None:
    # A trial costs an import of torch, so a k2 that fails only by raising is spared one.
    if build.folder is None or build.is_safe or getattr(sys, "frozen", False):
        return None
    result = trial.try_import("k2", "Fsa")
    return result.error if result.crashed else None


def _warn(error: str) -> None:
    global _warned
    _warned = True
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing and multiprocessing.current_process().name != "MainProcess"
    if not (is_worker and os.environ.get(_WARNED_VARIABLE)):
        os.environ[_WARNED_VARIABLE] = "1"
        warnings.warn(notice(error), stacklevel=3)
