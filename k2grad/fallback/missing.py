"""The error for a part of k2 that the fallback does not have."""

from typing import TYPE_CHECKING, NoReturn


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(
        f"k2grad's fallback has no {owner}.{name}; if k2 has that name, install k2 to use it"
    )


class PartOfK2:
    """Makes an unknown attribute say that it may be one of k2's."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse(type(self).__name__, name)
