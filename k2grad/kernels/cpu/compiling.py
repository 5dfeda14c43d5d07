"""What the kernels add to Numba: a cache that mends itself, and ways to be interrupted."""

import contextlib
import functools
from typing import Any

from numba.core import caching, event, sigutils, types
from numba.extending import intrinsic

from k2grad.kernels.cpu import workers


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """A file that cannot be read or written costs a compilation, and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):  # a damaged pickle fails in many ways
            found = super().load_overload(signature, context)
            # Processes that fill the cache together can give two signatures one file.
            if found is None or found.signature.args == sigutils.normalize_signature(signature)[0]:
                return found
        with contextlib.suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that is read-only
            super().save_overload(signature, compiled)


def add_cache(dispatcher: Any) -> None:
    with contextlib.suppress(RuntimeError):  # no writable folder
        dispatcher._cache = _Cache(dispatcher.py_func)


def make_interruptible(dispatcher: Any) -> None:
    """On the main thread, the compiler can swallow a Ctrl-C or be left broken by one."""
    dispatcher.compile = functools.partial(workers.off_main, dispatcher.compile)


class _EndCalledOffCompilation(event.Listener):  # type: ignore[misc]
    def on_start(self, _: Any) -> None:
        workers.end_if_called_off()

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:run_pass", _EndCalledOffCompilation())


def _load_flag(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.load_atomic(data, "monotonic", 1)  # or it would be read once, before the loop


is_set: Any = intrinsic(lambda _, flag: (types.uint8(flag), _load_flag))
