"""Takes tensors out of nested lists, tuples and dicts, and puts them back."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Nest(NamedTuple):
    """A container's structure. A leaf is None."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple["Nest | None", ...]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple) or type(value) is dict:
        return any(map(_holds_tensors, value.values() if type(value) is dict else value))
    return isinstance(value, Tensor)


def _split(value: Any, leaves: list[Any], is_root: bool = False) -> Nest | None:
    # A container of other things, such as a size, is one plain argument.
    is_blank = type(value) is list and all(item is None for item in value)
    if isinstance(value, Tensor) or not (is_root or is_blank or _holds_tensors(value)):
        leaves.append(value)
        return None
    keys = tuple(value if type(value) is dict else range(len(value)))
    return Nest(type(value), keys, tuple(_split(value[key], leaves) for key in keys))


def flatten(values: tuple[Any, ...]) -> tuple[list[Any], Nest | None]:
    leaves: list[Any] = []
    return leaves, _split(values, leaves, is_root=True)


def _join(nest: Nest | None, leaves: Iterator[Any]) -> Any:
    if nest is None:
        return next(leaves)
    children = [_join(child, leaves) for child in nest.children]
    if hasattr(nest.kind, "_fields"):  # a named tuple
        return nest.kind(*children)
    return dict(zip(nest.keys, children, strict=True)) if nest.kind is dict else nest.kind(children)


def unflatten(nest: Nest | None, leaves: Iterable[Any]) -> Any:
    return _join(nest, iter(leaves))


def flatten_like(nest: Nest | None, value: Any) -> list[Any]:
    """The leaves of `value` in the places of `nest`, where None may stand for a whole part.

    Raises LookupError if the two differ.
    """
    if nest is None:
        if _holds_tensors(value) and not isinstance(value, Tensor):
            raise LookupError
        return [value if isinstance(value, Tensor) or not isinstance(value, list | tuple) else None]
    if value is None:
        value = dict.fromkeys(nest.keys)
    elif not isinstance(value, dict if nest.kind is dict else list | tuple):
        raise LookupError
    if len(value) != len(nest.keys):
        raise LookupError
    parts = (
        flatten_like(child, value[key]) for key, child in zip(nest.keys, nest.children, strict=True)
    )
    return [leaf for part in parts for leaf in part]


def outline(value: Any) -> str:
    """A structure as text, such as `([Tensor, Tensor], int)`."""
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {outline(part)}" for key, part in value.items()) + "}"
    if type(value) in (list, tuple):
        parts = ", ".join(map(outline, value))
        return f"[{parts}]" if type(value) is list else f"({parts})"
    return (
        "None" if value is None else "Tensor" if isinstance(value, Tensor) else type(value).__name__
    )
