"""Finds an object's backend by its type."""

import sys

from k2grad.backend.interface import Backend
from k2grad.backend.real_k2 import RealK2

_BY_FSA_TYPE: dict[type, Backend] = {}


def register(backend: Backend) -> Backend:
    return _BY_FSA_TYPE.setdefault(backend.fsa_type, backend)


def _find(value: object, is_dense: bool) -> Backend | None:
    for backend in list(_BY_FSA_TYPE.values()):
        if isinstance(value, backend.dense_type if is_dense else backend.fsa_type):
            return backend
    k2 = sys.modules.get("k2")  # whoever holds one of k2's objects has imported it
    if isinstance(value, getattr(k2, "DenseFsaVec" if is_dense else "Fsa", ())):
        return register(RealK2(k2, sys.modules["_k2"]))
    return None


def backend_of(name: str, fsa: object) -> Backend:
    backend = _BY_FSA_TYPE.get(type(fsa)) or _find(fsa, is_dense=False)
    if backend is None:
        hint = "; create_fsa_vec joins a list of them" if isinstance(fsa, list | tuple) else ""
        raise TypeError(f"{name} must be an Fsa, not {type(fsa).__name__}{hint}")
    return backend


def backend_of_dense(name: str, dense: object) -> Backend:
    backend = _find(dense, is_dense=True)
    if backend is None:
        raise TypeError(f"{name} must be a DenseFsaVec, not {type(dense).__name__}")
    return backend
