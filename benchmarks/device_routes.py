"""The routes of CUDA tensors, measured on CPU ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
import workloads
from measure import Workload
from torch import Tensor
from workloads import CHAR, differentiated, k2, noise, scaled, segments

import k2grad


@contextmanager
def as_device(patches: bool = True, fuse: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch("k2grad.runtime.devices._as_device", True))
        if patches:
            stack.enter_context(k2grad.patch(fuse))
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


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "device-ctc": partial(training_step, "ctc"),
    "device-mmi": partial(training_step, "mmi"),
}
