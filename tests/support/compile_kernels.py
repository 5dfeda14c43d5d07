"""Runs every Triton kernel on simgpu, and compiles those launches for a GPU, if one is named.

For that GPU, such as sm_90 or gfx942, Triton binds the arguments as it does for a launch. The
output is Triton's version, and then each kernel with where it ran or compiled.
"""

import importlib
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import k2grad
import simgpu
from k2grad.runtime.triton.launch import Kernel

GPU = "".join(sys.argv[1:])
launch, run = Kernel.__call__, triton.runtime.JITFunction.run
launches, place = [], "simgpu"


def recorded_launch(*args, **options):
    launches.append((args, options))
    launch(*args, **options)


def run_or_compile(kernel, *args, warmup, **options):
    binary = run(kernel, *args, warmup=warmup or place != "simgpu", **options)
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", place, flush=True)
    if place == "simgpu":
        return binary
    assert binary.asm["hsaco" if "gfx" in place else "cubin"].startswith(b"\x7fELF")
    assert binary.metadata.num_warps * binary.metadata.target.warp_size <= 1024
    assert binary.metadata.shared <= 64 << 10
    return defaultdict(lambda: lambda *_: None)  # on any grid, its launch does nothing


def compile_for(target):
    driver = SimpleNamespace(
        get_current_device=lambda: 1,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = torch.Tensor.get_device = lambda *_: 1
    for args, options in launches:
        launch(*args, **options)


print("triton", triton.__version__)
Kernel.__call__, triton.runtime.JITFunction.run = recorded_launch, run_or_compile
with simgpu.device():
    # The host's code must make the choices that it would for that GPU.
    if "gfx" in GPU:
        torch.version.hip, target = "6.0", GPUTarget("hip", GPU, 64)
    elif GPU:
        target = GPUTarget("cuda", int(GPU.removeprefix("sm_")), 32)
        torch.cuda.get_device_capability = lambda *_: divmod(target.arch, 10)
    for path in sorted(Path(k2grad.__file__).parent.glob("ops/*/self_check.py")):
        checks = importlib.import_module(f"k2grad.ops.{path.parent.name}.self_check")
        checks.check(torch.device("cuda", 0))
    scores = torch.zeros(1, 3, 3, device="cuda", requires_grad=True)
    k2grad.mutual_information_recursion(scores[:, :2], scores).backward()
    if place := GPU:
        compile_for(target)
