"""The part of `k2grad doctor` that needs torch: the kernels, the threads and one gradient."""

import os
import warnings
from collections.abc import Callable

import torch

import k2grad
from k2grad.ops.ctc import totals as ctc
from k2grad.ops.graph import totals as graph
from k2grad.ops.swoosh import functions as swoosh
from k2grad.ops.transducer import lattice as transducer

_Tell = Callable[[str, str], None]

_HOMES = {"CTC": ctc, "graphs": graph, "transducers": transducer, "swoosh": swoosh}
_TARGETS, _LENGTHS, _CLASSES = [[1, 2, 2], [3, 1, 4]], [12, 9], 5
_TOLERANCE = 1e-4  # wide enough for a kernel that works in float32


def check(tell: _Tell) -> None:
    """Tell each finding as it is made, and raise at the first fault."""
    devices = _served_devices(tell)
    tell("threads", f"{torch.get_num_threads()}, of {os.cpu_count()} CPUs")
    errors = {name: _gradient_error(device) for name, device in devices.items()}
    found = ", ".join(f"{error:.0e} on {name}" for name, error in errors.items())
    if not all(error < _TOLERANCE for error in errors.values()):
        raise ArithmeticError(f"a CTC gradient differs from torch's by {found}")
    tell("gradient", f"ok: a CTC gradient differs from torch's by {found}")


def _served_devices(tell: _Tell) -> dict[str, torch.device]:
    devices = {"the CPU": torch.device("cpu")}
    if torch.cuda.is_available():
        if os.environ.get("K2GRAD_KERNELS") == "triton":  # which refuses CPU tensors
            devices.clear()
        devices[torch.cuda.get_device_name(0)] = torch.device("cuda", 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the reasons say the same
        tell("kernels", ", ".join(f"{_kernels_on(d)} on {name}" for name, d in devices.items()))
    for operation, home in _HOMES.items():
        choices = (
            f"{home.kernels.name(device)} on {name}, as {home.kernels.reason(device)}"
            for name, device in devices.items()
        )
        tell(f"  {operation}", " ".join("; ".join(choices).split()))
    if torch.cuda.is_available():
        where = "by way of the CPU, as the fallback has no kernels for a GPU"
        if (k2 := k2grad.get_backend()).__name__ == "k2":
            where = "on the CPU alone, as this k2 has no CUDA"
            where = "k2's own, on the GPU" if k2.with_cuda else where
        tell("  lattices", where)
    return devices


def _kernels_on(device: torch.device) -> str:
    names = {operation: home.kernels.name(device) for operation, home in _HOMES.items()}
    if len(set(names.values())) == 1:
        return str(names["CTC"])
    return " and ".join(f"{name} for {operation}" for operation, name in names.items())


def _gradient_error(device: torch.device) -> float:
    """The largest difference from torch's CTC, in the loss or its gradient."""
    shape = (len(_TARGETS), max(_LENGTHS), _CLASSES)
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    log_probs = logits.requires_grad_().log_softmax(-1)
    graphs = k2grad.get_backend().ctc_graph(_TARGETS).to(device)
    ours = -k2grad.intersect_tot_scores(graphs, log_probs.to(device), _LENGTHS).sum().cpu()
    targets, lengths, sizes = map(torch.tensor, (_TARGETS, _LENGTHS, [*map(len, _TARGETS)]))
    theirs = torch.nn.functional.ctc_loss(
        log_probs.transpose(0, 1), targets, lengths, sizes, 0, "sum"
    )
    (difference,) = torch.autograd.grad(ours - theirs, logits)
    return float(torch.maximum(difference.abs().max(), (ours - theirs).detach().abs()))
