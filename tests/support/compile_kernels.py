"""Compiles every Triton kernel that the operations launch, for the GPUs named, and runs none."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import k2grad
from k2grad.runtime.triton import launch

TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}
TYPES[torch.bfloat16] = "*bf16"
seen = set()


def compile_only(kernel, *args, grid, warmup, num_warps):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, args, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = TYPES[value.dtype] if torch.is_tensor(value) else "i64"
    name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
    if (key := repr((name, signature, constants))) in seen:
        return
    seen.add(key)
    for capability in map(int, sys.argv[1:]):
        target, options = GPUTarget("cuda", capability, 32), {"num_warps": num_warps}
        binary = triton.compile(ASTSource(kernel, signature, constants), target, options)
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        print(name, capability, flush=True)


triton.runtime.JITFunction.run = compile_only
launch.IS_INTERPRETED = True  # lets CPU tensors through, to `run`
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
