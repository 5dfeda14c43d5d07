"""Keeps torch.compile out of the fallback, as it stays out of k2's C++.

It would trace the fallback's NumPy code, and raise where its own NumPy differs.
"""

import functools
import inspect
import sys
from typing import Any

from k2grad.runtime.versions import HAS_COMPILE, eager

_PACKAGE = "k2grad.fallback"
# Like the properties, these are too simple to go wrong, and too often called to wrap.
_TRACEABLE = ("__getattr__", "__repr__", "__hash__", "__eq__")


@functools.cache
def _wrapped(value: Any) -> Any:
    if isinstance(value, classmethod | staticmethod):
        return type(value)(eager(value.__func__))
    return value if hasattr(value, "__wrapped__") else eager(value)


def _wrap_methods(cls: type) -> None:
    for name, value in list(vars(cls).items()):
        is_public = (name[0] != "_" or name.endswith("__")) and name not in _TRACEABLE
        is_code = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
        if is_public and is_code:
            setattr(cls, name, _wrapped(value))


def keep_compiler_out(public: list[Any]) -> None:
    """Wrap these functions, these classes' methods, and the same within these modules."""
    if not HAS_COMPILE:
        return
    for module in filter(inspect.ismodule, list(public)):
        public += [value for name, value in vars(module).items() if name[0] != "_"]
    own = {x for x in public if callable(x) and getattr(x, "__module__", "").startswith(_PACKAGE)}
    for cls in {base for each in filter(inspect.isclass, own) for base in each.__mro__}:
        if cls.__module__.startswith(_PACKAGE):
            _wrap_methods(cls)
    for module in [each for name, each in list(sys.modules.items()) if name.startswith(_PACKAGE)]:
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value in own:
                setattr(module, name, _wrapped(value))
