"""The one place that chooses the fused operations' kernels: K2GRAD_KERNELS, or else the device."""

import functools
import importlib
import os
import warnings

import torch

from k2grad.kernels.interface import Kernels
from k2grad.ops.function import untransformed

_PACKAGES = {"numba": "cpu", "triton": "cuda", "torch": "plain"}


@functools.cache
def _load(name: str) -> Kernels:
    """Late, so that no route needs another's library."""
    route: Kernels = importlib.import_module(f"k2grad.kernels.{_PACKAGES[name]}.route")
    return route


@functools.cache
def _import_error(library: str) -> Exception | None:
    try:
        importlib.import_module(library)
    except Exception as error:  # a broken install fails in many ways
        return error
    return None


def has_numba() -> bool:
    return _import_error("numba") is None


def _fall_back(reason: str, error: Exception) -> str:
    warnings.warn(
        f"k2grad: {reason}, so the slower kernels in plain torch are used. K2GRAD_KERNELS=torch "
        f"chooses them without this warning. The cause: {type(error).__name__}: {error}",
        RuntimeWarning,
        stacklevel=2,
    )
    return "torch"


def _guarded_triton(device: torch.device) -> str:
    """Triton compiles for the GPU at hand, which may be one that these kernels have never met."""
    error = _import_error("triton")
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return "torch"
    try:
        from k2grad.ops.triton_check import check_triton

        untransformed(lambda: check_triton(device))
    except torch.cuda.OutOfMemoryError:
        raise  # says nothing of the kernels, so the next call checks again
    except Exception as failure:
        return _fall_back(f"the Triton kernels failed their check on {device}", failure)
    return "triton"


@functools.cache
def _best_for(device: torch.device) -> str:
    if device.type != "cpu":
        return _guarded_triton(device) if device.type == "cuda" else "torch"
    error = _import_error("numba")
    return "numba" if error is None else _fall_back("Numba does not import", error)


@functools.cache
def _forced(name: str, device: torch.device) -> str:
    if name not in _PACKAGES:
        raise ValueError(f"K2GRAD_KERNELS must be auto, numba, triton or torch, not {name!r}")
    if error := _import_error(name):
        raise ImportError(f"K2GRAD_KERNELS is {name}, which does not import: {error}") from error
    if name == "triton" and device.type != "cuda":
        from k2grad.kernels.cuda.launch import IS_INTERPRETED

        if not (IS_INTERPRETED and device.type == "cpu"):
            raise ValueError(
                f"K2GRAD_KERNELS is triton, but the tensors are on {device}; Triton needs CUDA "
                "tensors, or CPU tensors with TRITON_INTERPRET=1 set before it is imported"
            )
    return name


def kernels_name(device: torch.device) -> str:
    """Which of "numba", "triton" and "torch" serves tensors on this device."""
    name = os.environ.get("K2GRAD_KERNELS") or "auto"
    return _best_for(device) if name == "auto" else _forced(name, device)


def kernels_for(device: torch.device) -> Kernels:
    return _load(kernels_name(device))


def is_worth_fusing(device: torch.device) -> bool:
    """False on a GPU with no Triton, where k2's own lattices may beat a loop over frames."""
    return device.type == "cpu" or kernels_name(device) == "triton"
