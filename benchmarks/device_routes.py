"""The routes of CUDA tensors, measured on CPU ones."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import k2_python
import numpy as np
import torch
import workloads
from measure import FLOOR, OURS, Step, Workload
from torch import Tensor
from workloads import CHAR, denominator, differentiated, k2, noise, scaled, segments

import k2grad

# The host's work does not grow with the frames. With so few, that of a device, which torch does on
# the CPU here, is left out too, but for what it does once an arc.
FRAMES = 2
CALLS = 20  # in a step, queued as in training


@contextmanager
def as_device(fuse: bool = False) -> Iterator[None]:
    with mock.patch("k2grad.runtime.devices._as_device", True), k2grad.patch(fuse):
        yield


@contextmanager
def with_no_launches() -> Iterator[None]:
    """Triton's route with none of its kernels, whose results are therefore never written."""
    with (
        mock.patch.dict(os.environ, K2GRAD_KERNELS="triton"),
        mock.patch("k2grad.runtime.devices._check_forced", lambda *_: None),
        mock.patch("k2grad.runtime.triton.launch.Kernel.__call__", lambda *_, **__: None),
        as_device(fuse=True),
    ):
        yield


def training_step(kind: str, scale: float) -> Workload:
    """An unfused loss on k2's own kernels, which take CPU tensors too. The last row is empty."""
    rows, frames, classes, tokens = CHAR
    values = noise(rows, scaled(frames, scale), classes)
    targets = np.random.default_rng(1).integers(1, classes, (rows, scaled(tokens, scale))).tolist()
    graphs, spans = k2.ctc_graph(targets), segments([values.shape[1]] * (rows - 1) + [1])
    den = k2.create_fsa_vec([k2.ctc_topo(classes - 1)])

    def ctc(x: Tensor) -> Tensor:
        return k2.ctc_loss(graphs, k2.DenseFsaVec(x, spans), 10, reduction="none")[:-1]

    def mmi(x: Tensor) -> Tensor:
        dense, copies = k2.DenseFsaVec(x, spans), torch.zeros(rows, dtype=torch.int32)
        num, total = (
            k2.intersect_dense(each, dense, beam).get_tot_scores(True, True)
            for each, beam in ((graphs, 10.0), (k2.index_fsa(den, copies), 3.0))
        )
        return (total - num)[:-1]

    name, step = (
        "k2grad, patch(), as on a device",
        differentiated({"ctc": ctc, "mmi": mmi}[kind], values),
    )
    plain = {"k2": step} if workloads.HAS_K2 else {}
    return Workload({**plain, name: step}, settings={name: as_device})


def host_time(kind: str, scale: float) -> Workload:
    """The floor is torch's CTC on one frame of one row, which is all dispatch and autograd."""
    rows, _, classes, tokens = CHAR
    values = noise(rows, FRAMES, 84 if kind == "copies" else classes)
    targets = np.random.default_rng(1).integers(1, classes, (rows, scaled(tokens, scale)))
    lengths, spans = torch.full((rows,), FRAMES), segments([FRAMES] * rows)
    rest = torch.from_numpy(targets), lengths, torch.full((rows,), targets.shape[1])
    if kind == "copies":
        graphs = k2.create_fsa_vec([denominator()] * scaled(rows, scale))
        spans = spans[: graphs.shape[0]]
    else:
        graphs = k2.ctc_graph(targets.tolist())

    def copies(x: Tensor) -> Tensor:
        return k2.intersect_dense(graphs, k2.DenseFsaVec(x, spans), 8.0).get_tot_scores(True, True)

    def queued(loss: Callable[[Tensor], Tensor], inputs: Tensor) -> Step:
        step = differentiated(loss, inputs)
        return lambda: [step() for _ in range(CALLS)][-1].zero_()  # no kernel gave it a value

    calls = {
        "ctc": (lambda x: k2grad.nn.functional.ctc_loss(x, *rest), values.transpose(0, 1)),
        "graphs": (lambda x: k2grad.intersect_tot_scores(graphs, x, lengths), values),
        "copies": (copies, values),
    }
    one = torch.ones(1, dtype=torch.int64)
    floor = queued(lambda x: torch.nn.functional.ctc_loss(x, one, one, one), noise(1, 1, 2))
    return Workload({OURS: queued(*calls[kind]), FLOOR: floor}, settings={OURS: with_no_launches})


def four_calls(scale: float) -> Workload:
    """icefall's step on 64 rows of one frame, one token and few classes, with its backward pass.

    k2's Python runs on the same tensors, with the two calls of its C++ left out.
    """
    rows, classes = scaled(64, scale), 4
    symbols, boundary = torch.ones(rows, 1).long(), torch.tensor([[0, 0, 1, 1]] * rows)
    am, lm, encoded, decoded = (noise(rows, n, classes).requires_grad_() for n in (1, 2, 1, 2))
    logits, kept = noise(rows, 1, 2, classes).requires_grad_(), torch.arange(2).repeat(rows, 1, 1)
    one, grad = torch.ones(()), torch.ones_like(logits)
    options = {"boundary": boundary, "reduction": "sum"}

    def step(library: Any) -> Tensor:
        for _ in range(CALLS):
            simple, occupancies = library.rnnt_loss_smoothed(
                lm, am, symbols, 0, 0.25, 0.0, return_grad=True, **options
            )
            library.get_rnnt_prune_ranges(*occupancies, boundary, 2)  # no kernel gives it a value
            windows = library.do_rnnt_pruning(encoded, decoded, kept)
            pruned = library.rnnt_loss_pruned(logits, symbols, kept, 0, **options)
            inputs = am, lm, encoded, decoded, logits
            torch.autograd.grad((simple, pruned, *windows), inputs, (one, one, grad, grad))
        return one

    theirs = k2_python.load(
        lambda px, *_: px.new_empty(rows),
        lambda px, py, *_: (torch.zeros_like(px), torch.zeros_like(py)),
    )
    steps = {name: partial(step, library) for name, library in {OURS: k2grad, **theirs}.items()}
    return Workload(steps, settings={OURS: with_no_launches})


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "device-ctc": partial(training_step, "ctc"),
    "device-mmi": partial(training_step, "mmi"),
}
if importlib.util.find_spec("triton"):
    WORKLOADS |= {f"host-{kind}": partial(host_time, kind) for kind in ("ctc", "graphs", "copies")}
    WORKLOADS["host-rnnt"] = four_calls
