"""How the commands meet the shell: checked numbers, progress, problems and the exit status."""

import argparse
import contextlib
import importlib.util
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from k2grad.decoding.results import Notice

_Item = TypeVar("_Item")
_PACKAGES = {"yaml": "PyYAML", "PIL": "pillow", "webvtt": "webvtt-py"}  # by their modules


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def weight(text: str) -> float:
    return 0.0 if float(text) == 0 else positive(text)


def torch_device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {cause}") from None


def require(**needs: object) -> None:
    """Import each module that is needed, so that a missing one stops the run before its work."""
    for module in (module for module, is_needed in needs.items() if is_needed):
        importlib.import_module(module)


def progress(items: Iterable[_Item], title: str, hidden: bool = False) -> Iterable[_Item]:
    """With a bar, on a terminal where tqdm is installed."""
    if hidden or not sys.stderr.isatty() or not importlib.util.find_spec("tqdm"):
        return items
    from tqdm import tqdm

    bar: Iterable[_Item] = tqdm(items, desc=title)
    return bar


def say(message: str) -> None:
    """Print to stderr, clear of any progress bar. Only results go to stdout."""
    bars = sys.modules.get("tqdm")
    (bars.tqdm.write if bars else print)(message, file=sys.stderr)


def cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    # lhotse appends the arguments of every call on the way, which can fill a screen.
    message = str(error).partition("[extra info]")[0].strip()
    is_worded = isinstance(error, ValueError | OSError) and message
    return message if is_worded else f"{type(error).__name__}: {message}"


class Problems:
    """The inputs that failed. Each is reported once, and the run goes on without it."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}

    def add(self, name: str, cause: str) -> None:
        if name not in self.causes:
            self.causes[name] = cause
            say(f"error: {name}: {cause.removeprefix(f'{name}: ')}")

    @contextlib.contextmanager
    def of(self, name: object) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # the audio and model libraries have many kinds
            self.add(str(name), cause_of(error))

    def exit_status(self) -> int:
        if self.causes:
            say(f"{len(self.causes)} of the inputs failed; see the errors above")
        return int(bool(self.causes))


def status_of(main: Callable[[], int]) -> int:
    """main's status, or 2 and one message if the whole run is impossible."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return main()
    except ImportError as error:
        module, cause = (error.name or "").partition(".")[0], " ".join(str(error).split())
        own = f"pip install {_PACKAGES.get(module, module)}, or for all the extras, " * bool(module)
        say(f"error: {cause}; run: {own}pip install 'k2grad[examples]'")
    except (ValueError, OSError, MemoryError) as error:
        say(f"error: {cause_of(error)}")
    except KeyboardInterrupt:
        return 130
    return 2
