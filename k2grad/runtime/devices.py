"""What serves a device: each operation's kernels, and the copies to it and from it."""

import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.isolation import run_isolated
from k2grad.runtime.versions import eager, variable_reader

_Kernels = TypeVar("_Kernels")
# CUDA queues a copy of up to this size from any memory; a larger one waits unless it is pinned.
_MAX_UNPINNED_BYTES = 1 << 16
_OLDEST_TRITON = 3  # which torch 2.4 brings
# For tests: CPU tensors take the routes of CUDA ones. K2GRAD_KERNELS still chooses fused kernels.
_as_device = os.environ.get("_K2GRAD_AS_DEVICE") == "1"
_asked_kernels = variable_reader("K2GRAD_KERNELS")


class _Thread(threading.local):
    is_checking = False


_thread, _one_check = _Thread(), threading.Lock()


@functools.cache
def _import_error(library: str) -> Exception | None:
    try:
        importlib.import_module(library)
    except Exception as error:  # a broken install fails in many ways
        return error
    return None


def has_numba() -> bool:
    return _import_error("numba") is None


def _fall_back(reason: str) -> tuple[str, str]:
    warnings.warn(
        f"k2grad: {reason}. So the slower kernels in plain torch are used. K2GRAD_KERNELS=torch "
        "chooses them without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return "torch", reason


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@functools.cache
def _best_for_the_cpu() -> tuple[str, str]:
    if error := _import_error("numba"):
        return _fall_back(f"Numba does not import ({_described(error)})")
    return "numba", "Numba imports"


@functools.cache
def _without_triton() -> tuple[str, str] | None:
    """The choice for every GPU, if there is no Triton to try."""
    error = _import_error("triton")
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return "torch", "Triton is not installed"
    if error:
        return _fall_back(f"Triton does not import ({_described(error)})")
    version = sys.modules["triton"].__version__
    if int(version.partition(".")[0]) >= _OLDEST_TRITON:
        return None
    return _fall_back(
        f"Triton {version} is older than the {_OLDEST_TRITON}.0 that torch 2.4 brings"
    )


def _check_forced(name: str, device: torch.device) -> None:
    if name not in ("numba", "triton", "torch"):
        raise ValueError(f"K2GRAD_KERNELS must be auto, numba, triton or torch, not {name!r}")
    if error := _import_error(name):
        raise ImportError(f"K2GRAD_KERNELS is {name}, which does not import: {error}") from error
    if name == "triton" and device.type != "cuda":
        from k2grad.runtime.triton.launch import IS_INTERPRETED

        if not (IS_INTERPRETED and device.type == "cpu"):
            raise ValueError(
                f"K2GRAD_KERNELS is triton, but the tensors are on {device}; Triton needs CUDA "
                "tensors, or CPU tensors with TRITON_INTERPRET=1 set before it is imported"
            )


class KernelChoice(Generic[_Kernels]):
    """Chooses one operation's kernels: by K2GRAD_KERNELS, or else by the device.

    The operation's `folder` has the modules numba_kernels, triton_kernels and torch_kernels, and
    self_check, whose `check(device)` raises unless the Triton ones work. Each loads when it is
    first needed, so that no set of kernels needs another's library. A set that is slower than it
    could be says why in its `CAVEAT`.

    A check runs in a thread of its own, where this object gives the Triton kernels. It must draw
    from no generator but its own.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._asked = folder, "auto"  # as at the last choice
        self._chosen: dict[tuple[str, torch.device], tuple[_Kernels, str, str]] = {}
        self._verdicts: dict[tuple[Hashable, ...], tuple[str, str]] = {}

    def __call__(self, device: torch.device) -> _Kernels:
        return self._choice(device)[0]

    def name(self, device: torch.device) -> str:
        """Which of "numba", "triton" and "torch" serves tensors on this device."""
        return self._choice(device)[1]

    def reason(self, device: torch.device) -> str:
        """Why those do."""
        module, _, reason = self._choice(device)
        return ", ".join(filter(None, [reason, getattr(module, "CAVEAT", None)]))

    def passes(self, device: torch.device, *form: Hashable) -> bool:
        """Whether the Triton kernels may run in one of the forms that they compile in.

        The first call for a form runs the folder's `check_form(device, *form)`. So every form in
        use is checked, and no other is compiled.
        """
        if self._asked == "triton":
            return True
        return (self._verdicts.get((device, *form)) or self._verdict(device, *form))[0] == "triton"

    def _choice(self, device: torch.device) -> tuple[_Kernels, str, str]:
        self._asked = asked = _asked_kernels() or "auto"
        return self._chosen.get((asked, device)) or self._choose(asked, device)

    def _load(self, name: str) -> Any:
        return importlib.import_module(f"{self._folder}.{name}")

    @eager
    def _choose(self, asked: str, device: torch.device) -> tuple[_Kernels, str, str]:
        is_settled = True
        if asked != "auto":
            _check_forced(asked, device)
            name, reason = asked, "K2GRAD_KERNELS names them"
        elif device.type == "cpu":
            name, reason = _best_for_the_cpu()
        elif device.type != "cuda":
            name, reason = "torch", "no others run there"
        elif absent := _without_triton():
            name, reason = absent
        else:
            name, reason = self._verdict(device)
            is_settled = (device,) in self._verdicts
        choice = self._load(f"{name}_kernels"), name, reason
        if is_settled:
            self._chosen[asked, device] = choice
        return choice

    @eager
    def _verdict(self, device: torch.device, *form: Hashable) -> tuple[str, str]:
        if _thread.is_checking:
            return "triton", "they are being checked"
        key = (device, *form)
        with _one_check:
            if key not in self._verdicts:
                if torch.cuda.is_current_stream_capturing():  # a wait in any thread would end it
                    return _fall_back(
                        f"the Triton kernels of {self._folder} cannot be checked while a CUDA "
                        "graph is captured; make the same call once before the capture"
                    )
                self._verdicts[key] = self._guarded_triton(device, *form)
            return self._verdicts[key]

    def _guarded_triton(self, device: torch.device, *form: Hashable) -> tuple[str, str]:
        """Triton compiles for the GPU at hand, which these kernels may never have met."""

        def check() -> None:
            _thread.is_checking = True
            checks = self._load("self_check")
            (checks.check_form if form else checks.check)(device, *form)

        try:
            run_isolated(check, device)
        except torch.cuda.OutOfMemoryError:
            raise  # says nothing of the kernels, so the next call checks again
        except Exception as failure:
            return _fall_back(
                f"the Triton kernels of {self._folder} failed their check on {device}"
                f"{f' in the form {form}' if form else ''} ({_described(failure)})"
            )
        return "triton", f"they passed their check on Triton {sys.modules['triton'].__version__}"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read with no wait for a device."""
    return tensor.is_cpu and not _as_device


def move(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None, copy: bool = False
) -> Tensor:
    """`tensor.to`, which does not wait for a GPU that it copies to."""
    return tensor.to(device, dtype, non_blocking=_as_device or device.type == "cuda", copy=copy)


def upload(array: Array, device: torch.device) -> Tensor:
    """An array that nobody will edit, as a tensor on the device."""
    tensor = torch.from_numpy(array)
    if not _as_device and device.type == "cpu":
        return tensor
    if array.nbytes > _MAX_UNPINNED_BYTES and device.type == "cuda":
        tensor = tensor.pin_memory()
    return move(tensor, device)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """The tensors on the CPU, after one wait for all of those on a GPU."""
    fetched = list(tensors)
    # One copy from each GPU is made last, and so waits for the others, which are only queued.
    lasts: dict[int, int] = {}
    for i, tensor in enumerate(tensors):
        if _as_device or tensor.is_cuda:
            if (gpu := tensor.get_device()) not in lasts and tensor.numel():
                lasts[gpu] = i
            else:
                fetched[i] = tensor.to("cpu", non_blocking=True)
        elif not tensor.is_cpu:
            fetched[i] = tensor.cpu()
    for i in lasts.values():
        fetched[i] = tensors[i].cpu()
    return fetched
