"""How every Triton kernel is declared and launched, and the constants that they share."""

import functools
import inspect
import struct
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


def helper(function: Callable[..., object]) -> Any:
    """A function that only kernels call."""
    return triton.jit(function)


@functools.cache
def _options(device: int, warps: int) -> dict[str, Any]:
    """A warp of AMD's may have 64 lanes. Whether to fuse multiply-adds depends on the Triton."""
    lanes: int = triton.runtime.driver.active.get_current_target().warp_size
    return {"num_warps": max(warps * 32 // lanes, 1), "enable_fp_fusion": True}


@functools.cache
def dot_precision(device: int) -> str:
    """Three TF32 products are about as precise as one in float32. Neither heeds torch's setting."""
    if device < 0:  # the interpreter's tensors
        return "ieee"
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return dot_precision(device)
    target = triton.runtime.driver.active.get_current_target()
    return "tf32x3" if target.backend == "cuda" and target.arch >= 80 else "ieee"


class Kernel:
    """Declares a kernel whose parameters are tensors, then int64 sizes, then constants.

    It compiles once for its constants, its dtypes, and which tensors start on 16 bytes, as vector
    loads need. Sizes play no part, so a launch can skip Triton's own look-up, which can outlast the
    kernel. The interpreter ignores the sizes' type, so a kernel casts one factor of a product of
    sizes that can pass 32 bits.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        kinds = {n: p.annotation for n, p in inspect.signature(function).parameters.items()}
        sizes = [name for name, kind in kinds.items() if kind is tl.int64]
        options = {"do_not_specialize_on_alignment": sizes} if _CAN_LAUNCH_COMPILED else {}
        self._jit = triton.jit(function, do_not_specialize=sizes, **options)
        self._num_tensors = sum(kind is tl.tensor for kind in kinds.values())
        self._first_constant = self._num_tensors + len(sizes)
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
        if not _CAN_LAUNCH_COMPILED:
            self._jit[grid](*args, **_options(device, warps))
            return
        kinds = [
            x if x is None else (x.dtype, not x.data_ptr() & 15) for x in args[: self._num_tensors]
        ]
        key = (device, warps, *kinds, *args[self._first_constant :])
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._jit.warmup(*args, grid=grid, **_options(device, warps))
            self._compiled[key] = compiled
        compiled[grid](*args)


def bits_of(number: float) -> int:
    """A float64 as a kernel's int64 argument, since Triton would round it to float32."""
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


@helper
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


def power_of_2(size: int) -> int:
    """The first one from `size` up."""
    return 1 << max(size - 1, 0).bit_length()
