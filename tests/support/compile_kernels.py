"""Runs every Triton kernel on simgpu, and compiles each launch for a GPU too, if one is named.

The host's code sees that GPU, such as sm_90 or gfx942, and makes its choices for it. The output is
Triton's version, and then each kernel with where it ran or compiled.
"""

import importlib
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import k2grad
import simgpu
from k2grad.runtime.triton.launch import Kernel

GPU = "".join(sys.argv[1:])
OTHER = SimpleNamespace(
    get_current_device=lambda: 1,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: (
        GPUTarget("hip", GPU, 64) if "gfx" in GPU else GPUTarget("cuda", int(GPU[3:]), 32)
    ),
)
drivers, launch, run = triton.runtime.driver, Kernel.__call__, triton.runtime.JITFunction.run


def launch_on_both(*args, **options):
    drivers.set_active(simulated)
    launch(*args, **options)
    drivers.set_active(OTHER)
    with (
        mock.patch("torch.cuda.current_device", lambda: 1),
        mock.patch("torch.Tensor.get_device", lambda _: 1),
    ):
        launch(*args, **options)


def run_or_compile(kernel, *args, warmup, **options):
    is_other = drivers.active is OTHER
    binary = run(kernel, *args, warmup=warmup or is_other, **options)
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", GPU if is_other else "simgpu", flush=True)
    if not is_other:
        return binary
    assert binary.asm["hsaco" if "gfx" in GPU else "cubin"].startswith(b"\x7fELF")
    assert binary.metadata.num_warps * binary.metadata.target.warp_size <= 1024
    assert binary.metadata.shared <= 64 << 10
    return defaultdict(lambda: lambda *_: None)  # on any grid, its launch does nothing


print("triton", triton.__version__)
triton.runtime.JITFunction.run = run_or_compile
with simgpu.device():
    if GPU:
        simulated, Kernel.__call__ = drivers.active, launch_on_both
        drivers.set_active(OTHER)
    for path in sorted(Path(k2grad.__file__).parent.glob("ops/*/self_check.py")):
        checks = importlib.import_module(f"k2grad.ops.{path.parent.name}.self_check")
        checks.check(torch.device("cuda", 0))
    scores = torch.zeros(1, 3, 3, device="cuda", requires_grad=True)
    k2grad.mutual_information_recursion(scores[:, :2], scores).backward()
