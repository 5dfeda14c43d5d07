"""patch() and unpatch()."""

import sys
import threading
from typing import Any

from k2grad.patching import table
from k2grad.patching.table import ABSENT, find
from k2grad.selection import get_backend

_lock = threading.RLock()
_originals: list[tuple[Any, str, Any]] = []
_fuse: bool | None = None  # None while nothing is patched


class Restorer:
    """What `patch` returns: leaving its `with` brings back the state before that call."""

    def __init__(self, fuse: bool | None) -> None:
        self._fuse = fuse

    def __enter__(self) -> "Restorer":
        return self

    def __exit__(self, *_: object) -> None:
        _switch(self._fuse)


def patch(fuse: bool = False) -> Restorer:
    """Route the library that `get_backend` returns through k2grad, until `unpatch`.

    k2 code then runs unchanged, with true gradients, and with errors in place of crashes.

    Args:
        fuse: Whether `ctc_loss`, and the totals of `intersect_dense`, skip the lattice. They are
            then faster, and are not pruned.

    Returns:
        A context manager. If it is used in a `with`, leaving that undoes this call.

    Raises:
        RuntimeError: This k2 lacks a name that must be replaced. Nothing has then changed.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> segments = torch.tensor([[0, 0, 1], [0, 0, 2]], dtype=torch.int32)  # in any order
        >>> with k2grad.patch(fuse=True):
        ...     dense = k2.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), segments)
        ...     losses = k2.ctc_loss(k2.ctc_graph([[1], [1]]), dense, reduction="none")
        >>> [round(loss, 4) for loss in losses.tolist()]
        [0.6931, 0.2877]
    """
    with _lock:
        restorer = Restorer(_fuse)
        _switch(bool(fuse))
        return restorer


def unpatch() -> None:
    """Put back the objects that `patch` replaced. With nothing patched, it does nothing.

    k2's streaming decoders stay patched while a graph that got new scores under the patch exists.
    """
    _switch(None)


def _switch(fuse: bool | None) -> None:
    global _fuse
    with _lock:
        if fuse == _fuse:
            return
        if fuse is None:
            library = sys.modules.get("k2")
            rows = table.left_in_place(library)
        else:
            library = get_backend()
            rows = table.replacements(library, fuse)
            missing = [
                path for path in rows if find(library, path) is ABSENT and path not in table.ADDED
            ]
            if missing:
                raise RuntimeError(
                    f"k2grad.patch() changed nothing: this k2 has no {', '.join(missing)}"
                )
        while _originals:
            owner, name, original = _originals.pop()
            if original is ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        prefix = f"{getattr(library, '__name__', '')}."
        modules = [
            library,
            *(m for name, m in list(sys.modules.items()) if name.startswith(prefix)),
        ]
        for path, replace in rows.items():
            original = find(library, path)
            replacement = replace(original)
            for owner, name in _holders(library, modules, path, original):
                _originals.append((owner, name, vars(owner).get(name, ABSENT)))
                setattr(owner, name, replacement)
        _fuse = fuse


def _holders(library: Any, modules: list[Any], path: str, original: Any) -> list[tuple[Any, str]]:
    """A method's class, or each of the library's modules that imported a function by name."""
    parent, _, name = path.rpartition(".")
    owner = find(library, parent) if parent else library
    if isinstance(owner, type):
        return [(owner, name)]
    return [(module, name) for module in modules if vars(module).get(name) is original]
