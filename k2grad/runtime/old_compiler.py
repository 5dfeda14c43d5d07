"""Loads the package's lazy names before the torch.compile of torch 2.0 to 2.3 can look for them.

It reads a module's `__dict__`, and raises where Python would go on to `__getattr__`.
"""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_COMPILER = "torch._dynamo"


def _load_names() -> None:
    package = sys.modules["k2grad"]
    for name in package.__all__:
        with contextlib.suppress(Exception):  # must not fail torch's import; the first use will
            getattr(package, name)


class _CompilerLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COMPILER else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _load_names()


def _torch_is_old() -> bool:
    """From torch's files, since importing k2grad must not import torch."""
    origin = getattr(PathFinder.find_spec("torch"), "origin", None) or ""
    try:
        with open(os.path.join(os.path.dirname(origin), "version.py"), "rb") as file:
            return bool(origin and re.search(rb"__version__ = .2\.[0-3]\.", file.read()))
    except OSError:
        return False


def load_names_with_the_compiler() -> None:
    if not _torch_is_old():
        return
    if _COMPILER in sys.modules:
        _load_names()
    else:
        sys.meta_path.insert(0, _CompilerLoader)
