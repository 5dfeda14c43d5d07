"""Runs as each Python starts under `k2grad run`, and waits there for the first use of k2.

Until then it imports neither k2grad nor torch, so a script can still set their environment
variables, and a process that has no use for k2 pays nothing. Other installations' Pythons may
start under it too, so it keeps to the syntax of Python 3.6.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _FirstUse:
    """The finder and loader of whichever of k2, _k2 and k2grad is imported first."""

    def __init__(self, fuse: bool) -> None:
        self._fuse = fuse

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in ("k2", "_k2", "k2grad"):
            return None
        spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        found = PathFinder.find_spec(name, [os.path.dirname(_PACKAGE), *sys.path])
        if found is not None:  # for callers that only ask where it is
            spec.origin = found.origin
            spec.submodule_search_locations = found.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                _set_up_k2(self._fuse)
            except BaseException:
                sys.meta_path.insert(0, self)
                raise
        module = importlib.import_module(spec.name)
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        # The module has run already. The import system has only put our spec in place of its own.
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__ = module.__spec__.loader_state


class _OtherPython:
    """Says so if k2 is imported in another installation, whose packages k2grad may not suit."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._has_warned = prefix, False

    def find_spec(self, name: str, *_: object) -> None:
        if name == "k2" and not self._has_warned:
            self._has_warned = True
            sys.stderr.write(
                f"k2grad: warning: `k2grad run` belongs to the Python in {self._prefix}, and has "
                f"no effect on {sys.executable}. Install k2grad there, and run that one.\n"
            )


def _load(name: str, folders: "list[str]") -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _set_up_k2(fuse: bool) -> None:
    # The k2grad that started the script, which may have been found only in the working folder.
    if "k2grad" not in sys.modules:
        _load("k2grad", [os.path.dirname(_PACKAGE)])
    from k2grad import get_backend, patch

    library = get_backend()
    if library.__name__ != "k2":
        library.install()
    patch(fuse)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _mode, _, _prefix = os.environ.get("_K2GRAD_RUN", "").partition(":")
    try:
        _load("sitecustomize", sys.path)  # the one that this file hides
    finally:
        if _prefix and os.path.realpath(_prefix) == os.path.realpath(sys.prefix):
            sys.meta_path.insert(0, _FirstUse(_mode == "fuse"))
        elif _prefix:
            sys.meta_path.insert(0, _OtherPython(_prefix))
