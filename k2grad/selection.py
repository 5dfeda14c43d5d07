"""Chooses the FSA library that `get_backend` returns."""

import importlib
import os
import warnings
from types import ModuleType

_warned = False


def get_backend() -> ModuleType:
    """`k2` or `k2grad.fallback`, by K2GRAD_BACKEND: auto (the default), k2 or fallback.

    Every other function goes by the type of its arguments.
    """
    global _warned
    choice = os.environ.get("K2GRAD_BACKEND") or "auto"
    if choice not in ("auto", "k2", "fallback"):
        raise ValueError(f"K2GRAD_BACKEND must be auto, k2 or fallback, not {choice!r}")
    if choice != "fallback":
        try:
            k2 = importlib.import_module("k2")
            if not hasattr(k2, "Fsa"):  # a folder of that name, say
                raise ImportError(f"{k2} is not the k2 library")
            if choice == "k2" and k2.__name__ != "k2":
                raise ImportError("the fallback is installed in its place")
            return k2
        except Exception as error:  # a k2 built for another torch fails in many ways
            if choice == "k2":
                raise ImportError(f"K2GRAD_BACKEND=k2, but k2 does not import: {error}") from error
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == "k2"
            if not is_absent and not _warned:
                _warned = True
                warnings.warn(
                    f"k2grad uses its fallback: k2 does not import: {error}", stacklevel=2
                )
    return importlib.import_module("k2grad.fallback")
