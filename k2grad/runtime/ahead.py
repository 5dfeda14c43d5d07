"""Compiles a loss's later kernels on other cores, while this process compiles its first.

Numba compiles one function at a time in a process. So forks do the work, and leave their results
in its cache. A fork runs only the compiler, and whatever it fails to do is done here.
"""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch

# Tiny calls, each of which reaches one kernel as the loss will. A group of them is one fork's work.
Rehearsals = Callable[[], Sequence[Sequence[Callable[[], object]]]]
Task = tuple[Callable[..., object], Hashable]  # Numba's own `compile` of a kernel, and a signature

_expected: list["expecting"] = []
_waiters: dict[Task, threading.Thread] = {}  # each ends when the task's fork has
_forks: set[int] = set()


class Rehearsed(BaseException):
    """Ends a rehearsal where it would compile. Its arguments are the task."""


class _Thread(threading.local):
    is_rehearsing = False


this_thread = _Thread()


class expecting:
    """Within it, the first kernel that is not in the cache starts the forks."""

    def __init__(self, rehearsals: Rehearsals) -> None:
        self.rehearsals: Rehearsals | None = rehearsals

    def __enter__(self) -> None:
        _expected.append(self)

    def __exit__(self, *_: object) -> None:
        _expected.remove(self)


def start(own: Task) -> None:
    """Call it with the compiler's lock, when the kernel that is `own` has to be compiled."""
    if not _expected or not (rehearsals := _expected[0].rehearsals):
        return
    _expected[0].rehearsals = None
    # A fork has only one thread, so no other may be at work in some library.
    is_alone = all(
        x is threading.main_thread() or x.name == "k2grad" for x in threading.enumerate()
    )
    has_cores = sys.platform == "linux" and torch.get_num_threads() > 1
    if not (is_alone and has_cores) or torch.cuda.is_initialized():
        return
    groups: list[list[Task]] = []
    with contextlib.suppress(OSError, RuntimeError):  # at a limit on memory, threads or processes
        _in_thread(_rehearse, rehearsals, groups).join()
        for group in groups:
            if tasks := [task for task in group if task != own and task not in _waiters]:
                _waiters.update(dict.fromkeys(tasks, _in_thread(_reap, _fork(tasks))))


def wait_for(task: Task, look: Callable[[], None]) -> None:
    """Until any fork that has the task ends, or for half a minute. `look` may end it by raising."""
    for _ in range(300):
        if (waiter := _waiters.get(task)) is None or not waiter.is_alive():
            return
        waiter.join(0.1)
        look()


def _in_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="k2grad", daemon=True)
    thread.start()
    return thread


def _rehearse(rehearsals: Rehearsals, groups: list[list[Task]]) -> None:
    """In a new thread, which has none of the caller's modes and its own scratch memory."""
    this_thread.is_rehearsing = True
    for calls in rehearsals():
        groups.append([])
        for call in calls:
            try:
                call()
            except Rehearsed as stop:
                groups[-1].append(stop.args)


def _fork(tasks: list[Task]) -> int:
    # No handler of the program's may run in the fork.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's about threads
            if fork := os.fork():
                _forks.add(fork)
                return fork
            try:
                _let_go()
                gc.disable()
                for compile, signature in tasks:
                    compile(signature)
            finally:
                os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _let_go() -> None:
    """A fork must end when the program is told to, and must keep none of its pipes open."""
    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    for ending in endings:
        signal.signal(ending, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, endings)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in os.listdir("/proc/self/fd"):
        os.dup2(nothing, int(descriptor))  # if it were closed, a cache file could get its number


def _reap(fork: int) -> None:
    with contextlib.suppress(ChildProcessError):  # the program has waited for it
        os.waitpid(fork, 0)
    _forks.discard(fork)


@atexit.register
def _end_forks() -> None:
    for fork in list(_forks):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)
    for waiter in list(_waiters.values()):
        waiter.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forks.clear)
    os.register_at_fork(after_in_child=_waiters.clear)
