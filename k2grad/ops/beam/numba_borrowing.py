"""Arrays whose references Numba does not count.

It counts them atomically at each call of a helper, which costs more than a step of the search, and
makes threads that share a network wait for each other.
"""

from typing import Any

from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic


def _without_owner(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    for i, member in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
        own = _without_owner(context, builder, member, builder.extract_value(value, i))
        value = builder.insert_value(value, own, i)
    return value


def _lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
    return _without_owner(context, builder, called.args[0], values[0])


# For a kernel's argument, which outlives the call: an array, or a tuple of arrays and numbers.
borrowed: Any = intrinsic(lambda _, value: (signature(value, value), _lower))
