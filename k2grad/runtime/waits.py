"""Keeps the waits for a device to one a call.

A check queues its arithmetic on the device, and becomes a *question*. A call asks all its
questions together.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from torch import Tensor

from k2grad.runtime.devices import to_host

_T = TypeVar("_T", covariant=True)


class Question(Generic[_T]):
    """Some small tensors, and a function that reads them on the host. It may raise."""

    def __init__(self, read: Callable[..., _T], *tensors: Tensor) -> None:
        self._read, self._tensors = read, tensors
        self._answers: list[_T] = []

    @property
    def answer(self) -> _T:
        """If the question has not been asked with others, it is asked alone."""
        if not self._answers:
            ask(self)
        return self._answers[0]


def ask(*questions: Question[object]) -> None:
    """Answer them in order, after one wait."""
    unanswered = [each for each in (*questions, *_thread.riders) if not each._answers]
    fetched = iter(to_host(*(tensor for each in unanswered for tensor in each._tensors)))
    for question in unanswered:
        question._answers.append(question._read(*(next(fetched) for _ in question._tensors)))


class _Thread(threading.local):
    is_trusted = False
    riders: tuple[Question[object], ...] = ()


_thread = _Thread()


def is_trusted() -> bool:
    return _thread.is_trusted


@contextmanager
def trusting() -> Iterator[None]:
    """For code whose inputs are checked: the graphs it makes, and a device's maps, need no look."""
    before = _thread.is_trusted
    try:
        _thread.is_trusted = True
        yield
    finally:
        _thread.is_trusted = before


@contextmanager
def asked_along(question: Question[object]) -> Iterator[None]:
    """The first wait in this block answers the question too."""
    before = _thread.riders
    try:
        _thread.riders = (*before, question)
        yield
    finally:
        _thread.riders = before
