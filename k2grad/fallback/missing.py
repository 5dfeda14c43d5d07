"""The error for a part of k2 that the fallback does not have."""

from typing import TYPE_CHECKING, NoReturn

OUT_OF_SCOPE = frozenset(
    """
    DecodeStateInfo OnlineDenseIntersecter RnntDecodingConfig RnntDecodingStream
    RnntDecodingStreams get_best_matching_stats
    """.split()
)


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(
        f"k2grad's fallback has no {owner}.{name}; if k2 has that name, install k2 to use it"
    )


class PartOfK2:
    """Makes an unknown attribute say that it may be one of k2's."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse(type(self).__name__, name)


def out_of_scope(name: str) -> type:
    """A stand-in that can be imported and named in annotations, but not called."""

    def refuse_call(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"k2.{name} is out of the scope of k2grad's fallback; it needs real k2"
        )

    return type(name, (), {"__new__": refuse_call})
