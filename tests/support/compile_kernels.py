"""Compiles every Triton kernel that the operations launch, for the GPUs named, and runs none.

Triton binds the arguments as it does for a launch. Only its driver is replaced, by one that names
a GPU such as sm_80 or gfx942.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import k2grad
from k2grad.runtime import devices

GPUS = sys.argv[1:]
TARGETS = [
    GPUTarget("hip", gpu, 64)
    if "gfx" in gpu
    else GPUTarget("cuda", int(gpu.removeprefix("sm_")), 32)
    for gpu in GPUS
]
run = triton.runtime.JITFunction.run


class Compiled:
    """What a launch of a compiled kernel must give it: every argument, constants too."""

    def __init__(self, kernel):
        self.count = len(kernel.params)

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *args):
        assert len(args) == self.count


def compile_only(kernel, *args, grid, warmup, **options):
    binary = run(kernel, *args, grid=grid, warmup=True, **options)
    target = TARGETS[current]
    assert binary.asm["hsaco" if target.backend == "hip" else "cubin"].startswith(b"\x7fELF")
    assert binary.metadata.num_warps * target.warp_size <= 1024
    assert binary.metadata.shared <= 64 << 10
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", GPUS[current], flush=True)
    return Compiled(kernel)


def launch_everything():
    k2 = k2grad.get_backend()
    values = torch.zeros(1, 200, 70, requires_grad=True)
    targets = torch.ones(1, 100, dtype=torch.int64)
    k2grad.nn.functional.ctc_loss(values.transpose(0, 1), targets, [200], [100]).backward()
    k2grad.intersect_tot_scores(k2.ctc_topo(69), values).backward()
    k2grad.forced_align(values, targets, [200], [100])
    for graph, log_semiring in ((k2.ctc_topo(69), True), (k2.ctc_topo(3, modified=True), False)):
        k2grad.intersect_tot_scores(graph.requires_grad_(True), values, log_semiring=log_semiring)
    k2grad.rnnt_loss_simple(values[:, :101], values, targets, 0).backward()
    logits = torch.zeros(1, 2, 3, 500, dtype=torch.bfloat16, requires_grad=True)
    k2grad.rnnt_loss(logits, targets[:, :2], 0).backward()
    k2grad.fallback.swoosh_l(values).sum().backward()


triton.runtime.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: current,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[current],
    )
)
# CPU tensors pass for those of the current GPU.
torch.cuda.current_device = torch.Tensor.get_device = lambda *_: current
devices._check_forced = lambda *_: None
print("triton", triton.__version__)
for current in range(len(GPUS)):  # noqa: B007 - the functions above read it
    launch_everything()
