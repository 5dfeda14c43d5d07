"""Spreads jobs over worker threads, whose work a Ctrl-C in the waiting thread calls off.

Python handles signals on the main thread, between its own instructions. So whatever is long runs
on a worker, and so does a kernel that returns arrays: Numba runs Python to hand them over, and
crashes if a signal handler raises there. ThreadPoolExecutor will not do, since an interrupt can
leave one of its locks held.
"""

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch

from k2grad.runtime.arrays import Array

_T = TypeVar("_T")
_P = ParamSpec("_P")

# A signal that another thread receives does not end a wait.
_SECONDS_BETWEEN_LOOKS = 0.1
# Waking a thread costs about as much as this many inner-loop steps.
_MIN_PARALLEL_WORK = 100_000
# This many take well under a second, so a Ctrl-C can wait for fewer.
_LONG_WORK = 30_000_000
# In float64 values: 64 MB. Sweeps that need more keep checkpoints and recompute.
SCRATCH_BUDGET = 8 << 20


class CalledOff(BaseException):
    """Ends work that nobody waits for. Not an Exception, which the compiler would catch."""


class _Local(threading.local):
    stop = np.zeros(1, np.uint8)  # of the task at hand; this one is never set
    scratch: Array | None = None


class _Task:
    def __init__(self, work: Callable[[], None], stop: Array) -> None:
        self.unclaimed, self.stop = [work], stop
        self.outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def claim(self) -> Callable[[], None] | None:
        with contextlib.suppress(IndexError):
            return self.unclaimed.pop()
        return None

    def attempt(self) -> BaseException | None:
        _local.stop = self.stop
        try:
            if work := self.claim():
                work()
        except CalledOff:
            pass
        except BaseException as error:
            self.stop[0] = 1
            return error
        return None

    def wait(self) -> BaseException | None:
        while True:
            with contextlib.suppress(Empty):
                return self.outcome.get(timeout=_SECONDS_BETWEEN_LOOKS)


_local = _Local()
_idle: list[SimpleQueue[_Task]] = []  # the last to finish goes first, as its memory is warm
_running: set[_Task] = set()


def _serve(inbox: SimpleQueue[_Task]) -> None:
    while True:
        task = inbox.get()
        _running.add(task)
        error = task.attempt()
        _running.discard(task)
        _idle.append(inbox)
        task.outcome.put(error)
        del task, error


def _send(task: _Task) -> bool:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="k2grad", daemon=True).start()
        except RuntimeError:  # at a limit on threads, or while Python exits
            return False
    inbox.put(task)
    return True


def _share(work: Callable[[], None], threads: int, spare_main: bool) -> None:
    """Call `work` on up to `threads` threads, each of which takes jobs until none is left."""
    only_waits = spare_main and threading.current_thread() is threading.main_thread()
    if threads <= 1 and not only_waits:
        work()
        return
    stop = np.zeros(1, np.uint8)
    try:
        tasks = [_Task(work, stop) for _ in range(threads - (not only_waits))]
        tasks = [task for task in tasks if _send(task)]
        if not (only_waits and tasks):
            work()
            tasks = [task for task in tasks if task.claim() is None]
        for task in tasks:
            if error := task.wait():
                raise error
    finally:
        stop[0] = 1


def off_main(call: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call on a worker, unless this thread is one that gets no signals either."""
    results: list[_T] = []
    _share(lambda: results.append(call(*args, **kwargs)), 1, spare_main=True)
    return results.pop()


def end_if_called_off() -> None:
    if _local.stop[0]:
        raise CalledOff


def stoppably(
    kernel: Callable[Concatenate[Array, _P], _T], *args: _P.args, **kwargs: _P.kwargs
) -> _T:
    """Call a kernel whose first argument is a flag. Once that is set, it may return anything."""
    result = kernel(_local.stop, *args, **kwargs)
    end_if_called_off()
    return result


def thread_count(work: int) -> int:
    """How many threads are worth using for `work` inner-loop steps."""
    return torch.get_num_threads() if work >= _MIN_PARALLEL_WORK else 1


def dealt_rows(frames: Array, symbols: Array, work: int) -> list[Array]:
    """The rows' numbers in a few jobs for each thread, with about as many cells in each."""
    if (threads := min(thread_count(work), len(frames))) <= 1:
        return [np.arange(len(frames))]
    largest_first, count = np.argsort(-frames * (symbols + 1)), min(4 * threads, len(frames))
    return [largest_first[job::count].copy() for job in range(count)]


def run_jobs(
    run: Callable[[_T], object], jobs: Iterable[_T], work: int, spare_main: bool = False
) -> None:
    """Call `run` on each job. Jobs write to separate places, so their order cannot matter.

    `work` is their inner-loop steps in all. Kernels that return arrays need `spare_main`.
    """
    if work < _MIN_PARALLEL_WORK and not spare_main:
        for job in jobs:
            run(job)
        return
    queue = deque(jobs)

    def drain() -> None:
        while True:
            end_if_called_off()
            try:
                job = queue.popleft()
            except IndexError:
                return
            run(job)

    if queue:
        _share(drain, min(thread_count(work), len(queue)), spare_main or work >= _LONG_WORK)


def run_one(call: Callable[..., object], *arguments: object, work: int) -> None:
    """`run_jobs` for a single job, which leaves the main thread only if it is long."""
    run_jobs(lambda given: call(*given), [arguments], work)


def run_in_parts(run: Callable[[int, int], None], count: int, work: int, most: int = 0) -> None:
    """Call `run(begin, end)` on `count` items: a part for each thread, or parts of `most` items."""
    if work < _MIN_PARALLEL_WORK:
        return run(0, count)
    size = min(-(-count // thread_count(work)), most or count)
    run_jobs(lambda begin: run(begin, min(begin + size, count)), range(0, count, size), work)


def scratch(size: int) -> Array:
    """Uninitialised float64 memory on a cache line, valid until this thread's next call.

    It is kept between calls, because faulting fresh pages in costs as much as a sweep.
    """
    kept = _local.scratch
    if kept is None or len(kept) < size:
        raw = np.empty(size + 8)
        kept = raw[-raw.ctypes.data % 64 // 8 :]
        if size <= SCRATCH_BUDGET:
            _local.scratch = kept
    return kept[:size]


@atexit.register
def _let_workers_finish() -> None:
    """The compiler's libraries must not be unloaded under a thread that is using them."""
    for task in list(_running):
        while task.stop[0] and task in _running:
            with contextlib.suppress(Empty):
                task.outcome.get(timeout=_SECONDS_BETWEEN_LOOKS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_running.clear)
