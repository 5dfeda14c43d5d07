"""What the kernels add to Numba: a cache that mends itself, and ways to be interrupted."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from k2grad.runtime import ahead
from k2grad.runtime.numba import threads

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Signature


@functools.cache
def known_options(*names: str) -> dict[str, bool]:
    """Switch on those of some undocumented options that this Numba has. They only save time."""
    with contextlib.suppress(AttributeError):
        known = njit(lambda: None).targetdescr.options
        return {name: True for name in names if hasattr(known, name)}
    return {}


# No fastmath: the kernels rely on infinities. No parallel=True: its pool dies in a fork.
OPTIONS: dict[str, object] = {"nogil": True, "error_model": "numpy"}
OPTIONS.update(known_options("no_cfunc_wrapper"))
with contextlib.suppress(ImportError, AttributeError):
    from k2grad.runtime.numba.pipeline import Pipeline

    OPTIONS["pipeline_class"] = Pipeline


def ignore_literals(dispatcher: Any) -> None:
    """Or a helper would compile again for each constant that it is called with."""
    with contextlib.suppress(AttributeError):
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda kinds, named: resolve(
            tuple(map(types.unliteral, kinds)), named
        )


def add_cache(dispatcher: Any) -> None:
    """A file that cannot be read or written costs a compilation, and no more."""

    def load_overload(signature: Signature, context: BaseContext) -> Any:
        with contextlib.suppress(Exception):  # a damaged pickle fails in many ways
            if (found := load(signature, context)) is None:
                ahead.start((compile, signature))
                return None
            # Processes that fill the cache together can give two signatures one file.
            if found.signature.args == tuple(signature):
                return found
        with contextlib.suppress(OSError):
            flush()
        return None

    def save_overload(signature: Signature, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that is read-only
            save(signature, compiled)

    # RuntimeError: no folder is writable. AttributeError: this Numba keeps its cache otherwise,
    # and then it serves as it is.
    with contextlib.suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
        cache, compile = dispatcher._cache, dispatcher.compile
        load, save, flush = cache.load_overload, cache.save_overload, cache.flush
        cache.load_overload, cache.save_overload = load_overload, save_overload


class _Notice:
    """Tells a person at a terminal, once, why the program has stood still."""

    patience = 2.0  # the seconds that are left until then

    def say(self) -> None:
        self.patience = math.inf
        print("k2grad: compiling kernels, which later runs load from a cache", file=sys.stderr)

    def during(self, compile: Callable[..., object], *arguments: object) -> object:
        timer, start = threading.Timer(self.patience, self.say), time.monotonic()
        timer.name = "k2grad"
        try:
            if self.patience < math.inf and os.isatty(2):
                timer.start()
            return compile(*arguments)
        finally:
            timer.cancel()
            self.patience -= time.monotonic() - start


_notice = _Notice()
_paused: list[bool] = []


def _resume_collecting() -> None:
    if _paused:
        gc.enable()
        _paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collecting)


def make_interruptible(dispatcher: Any) -> None:
    """On the main thread, the compiler can swallow a Ctrl-C or be left broken by one."""

    def in_turn(signature: Signature) -> object:
        ahead.wait_for((original, signature), threads.end_if_called_off)
        if not gc.isenabled():
            return original(signature)
        try:  # its walks over all of torch's objects would take a fifth of the time
            _paused.append(True)
            gc.disable()
            return original(signature)
        finally:
            _resume_collecting()

    def off_main(signature: Signature) -> object:
        if ahead.this_thread.is_rehearsing:
            raise ahead.Rehearsed(original, signature)
        return threads.off_main(_notice.during, in_turn, signature)

    with contextlib.suppress(AttributeError):  # then a Ctrl-C must wait for the compiler
        original: Callable[..., object] = dispatcher.compile
        dispatcher.compile = off_main


# Without Numba's events, a compilation that was interrupted runs to its end on its own thread.
with contextlib.suppress(ImportError, AttributeError, ValueError):
    from numba.core import event

    class _EndCalledOffCompilation(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            threads.end_if_called_off()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:run_pass", _EndCalledOffCompilation())


def _load_flag(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.load_atomic(data, "monotonic", 1)  # or it would be read once, before the loop


is_set: Any = intrinsic(lambda _, flag: (types.uint8(flag), _load_flag))
