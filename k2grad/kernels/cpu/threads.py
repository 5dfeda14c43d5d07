"""A fork-safe thread pool, sized by torch's thread count, and each thread's scratch memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from k2grad.kernels.cpu.jit import Array

_T = TypeVar("_T")

# Waking a thread costs about as much as this many inner-loop steps.
_MIN_PARALLEL_WORK = 100_000
_MAX_THREADS = 256
# In float64 values: 64 MB. Sweeps that need more keep checkpoints and recompute.
SCRATCH_BUDGET = 8 << 20

_local = threading.local()
_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MAX_THREADS, "k2grad")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def thread_count(work: int) -> int:
    """How many threads are worth using for `work` inner-loop steps."""
    return torch.get_num_threads() if work >= _MIN_PARALLEL_WORK else 1


def run_jobs(run: Callable[[_T], None], jobs: Iterable[_T], threads: int) -> None:
    """Call `run` on each job. Jobs write to separate places, so their order cannot matter."""
    queue = deque(jobs)

    def drain() -> None:
        while True:
            try:
                job = queue.popleft()
            except IndexError:
                return
            run(job)

    helpers = [_pool.submit(drain) for _ in range(min(threads, len(queue)) - 1)]
    try:
        drain()
    finally:
        queue.clear()
        for future in helpers:
            if not future.cancel():
                future.result()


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
