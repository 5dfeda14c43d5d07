"""How every Triton kernel is declared and launched, and the constants that they share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from k2grad.runtime import scores

IS_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
# Before Triton 3.3 a compiled kernel takes other arguments, so each launch is left to Triton.
_CAN_LAUNCH_COMPILED = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3)
HAS_GATHER = hasattr(tl, "gather")  # from Triton 3.3

# -inf is a finite score here, so that no difference is NaN. It is far below what any sum of
# poisons can make up, and the sum of 2 ** 25 of them is still finite.
ZERO = tl.constexpr(-1e280)
POISON = tl.constexpr(scores.POISON)
EXTREME = tl.constexpr(scores.EXTREME)
LOWEST = tl.constexpr(scores.LOWEST)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return triton.jit(function)


@functools.cache
def _native_warps(device: int, warps: int) -> int:
    """The current GPU's warps for as many threads. AMD's may have 64 lanes."""
    lanes: int = triton.runtime.driver.active.get_current_target().warp_size
    return max(warps * 32 // lanes, 1)


class Kernel:
    """Declares a kernel whose parameters are tensors, then int64 sizes, then constants.

    It compiles once for its dtypes and constants, whatever the sizes and addresses. So a launch
    can skip Triton's own look-up, which can outlast the kernel. The interpreter ignores the
    sizes' type, so a kernel casts one factor of a product of sizes that can pass 32 bits.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        kinds = {n: p.annotation for n, p in inspect.signature(function).parameters.items()}
        names = [name for name, kind in kinds.items() if kind is not tl.constexpr]
        options = {"do_not_specialize_on_alignment": names} if _CAN_LAUNCH_COMPILED else {}
        self._jit = triton.jit(function, do_not_specialize=names, **options)
        self._num_tensors = sum(kind is tl.tensor for kind in kinds.values())
        self._first_constant = len(names)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, *args: Any, tasks: int = 1, warps: int = 4) -> None:
        """Launch a grid of (programs, tasks) on the first tensor's GPU. A warp is 32 threads."""
        grid = (programs, tasks, 1)
        if not programs:
            return
        if IS_INTERPRETED:
            self._jit[grid](*args, num_warps=warps)
            return
        device = args[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(programs, *args, tasks=tasks, warps=warps)
        warps = _native_warps(device, warps)
        if not _CAN_LAUNCH_COMPILED:
            self._jit[grid](*args, num_warps=warps)
            return
        dtypes = [getattr(tensor, "dtype", None) for tensor in args[: self._num_tensors]]
        key = (device, warps, *dtypes, *args[self._first_constant :])
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = self._jit.warmup(*args, grid=grid, num_warps=warps)
        compiled[grid](*args)


def power_of_2(size: int) -> int:
    """The first one from `size` up."""
    return 1 << max(size - 1, 0).bit_length()
