"""Spreads jobs over torch's number of threads, and keeps each thread's scratch memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch

from k2grad.kernels.cpu import workers
from k2grad.kernels.interface import Array

_T = TypeVar("_T")

# Waking a thread costs about as much as this many inner-loop steps.
_MIN_PARALLEL_WORK = 100_000
# This many take well under a second, so a Ctrl-C can wait for fewer.
_LONG_WORK = 30_000_000
# In float64 values: 64 MB. Sweeps that need more keep checkpoints and recompute.
SCRATCH_BUDGET = 8 << 20

_local = threading.local()


def thread_count(work: int) -> int:
    """How many threads are worth using for `work` inner-loop steps."""
    return torch.get_num_threads() if work >= _MIN_PARALLEL_WORK else 1


def run_jobs(
    run: Callable[[_T], None], jobs: Iterable[_T], work: int, spare_main: bool = False
) -> None:
    """Call `run` on each job. Jobs write to separate places, so their order cannot matter.

    `work` is their inner-loop steps in all. Kernels that return arrays need `spare_main`.
    """
    queue = deque(jobs)

    def drain() -> None:
        while True:
            workers.end_if_called_off()
            try:
                job = queue.popleft()
            except IndexError:
                return
            run(job)

    if queue:
        workers.share(drain, min(thread_count(work), len(queue)), spare_main or work >= _LONG_WORK)


def scratch(size: int) -> Array:
    """Uninitialised float64 memory on a cache line, valid until this thread's next call.

    It is kept between calls, because faulting fresh pages in costs as much as a sweep.
    """
    kept: Array | None = getattr(_local, "scratch", None)
    if kept is None or len(kept) < size:
        raw = np.empty(size + 8)
        kept = raw[-raw.ctypes.data % 64 // 8 :]
        if size <= SCRATCH_BUDGET:
            _local.scratch = kept
    return kept[:size]
