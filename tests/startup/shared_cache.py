"""One Numba cache for all of tox's environments, in which each kernel compiles once.

Numba names a cache after the source's full path, which differs between environments.
"""

import os
import sys
import sysconfig
from pathlib import Path

import filelock
import numba
from numba.core.caching import InTreeCacheLocator
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

INSTALLED = Path(sysconfig.get_path("purelib"))
SHARED = Path(sys.prefix).parent / f"numba-{numba.__version__}"
_compile = Dispatcher.compile


class Locator(InTreeCacheLocator):
    def __init__(self, function, source):
        super().__init__(function, source)
        self.folder = SHARED / Path(source).parent.relative_to(INSTALLED)

    def get_cache_path(self):
        return str(self.folder)

    @classmethod
    def from_function(cls, function, source):
        is_ours = Path(source).is_relative_to(INSTALLED / "k2grad")
        return super().from_function(function, source) if is_ours else None


def compile_in_turn(dispatcher, signature):
    """A process that needs a kernel which another is compiling waits, and then loads it."""
    folder = dispatcher.stats.cache_path
    if not (folder and Path(folder).is_relative_to(SHARED)):
        return _compile(dispatcher, signature)
    name = os.path.join(folder, f"{dispatcher.py_func.__name__}.lock")
    # Numba's lock comes first, as it does where one kernel calls another.
    with global_compiler_lock, filelock.FileLock(name, is_singleton=True):
        return _compile(dispatcher, signature)


Dispatcher.compile = compile_in_turn
