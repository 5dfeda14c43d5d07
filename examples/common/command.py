"""How the scripts meet the shell: checked numbers, progress, problems and the exit status."""

import argparse
import contextlib
import math
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

_Item = TypeVar("_Item")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def weight(text: str) -> float:
    return 0.0 if float(text) == 0 else positive(text)


def device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {cause}") from None


def progress(items: Iterable[_Item], title: str, hidden: bool = False) -> Iterable[_Item]:
    from tqdm import tqdm

    # In a log file, every redrawing stays.
    interval = 0.1 if sys.stderr.isatty() else 10.0
    bar: Iterable[_Item] = tqdm(items, desc=title, disable=hidden, mininterval=interval)
    return bar


def say(message: str) -> None:
    """Print to stderr, clear of any progress bar. Only results go to stdout."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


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


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with main's status, or with 2 and one message if the whole run is impossible."""
    try:
        sys.exit(main())
    except ImportError as error:
        extra = shlex.quote(f"{Path(__file__).resolve().parents[2]}[examples]")
        print(f"error: {error}; the examples need: pip install {extra}", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"error: {cause_of(error)}", file=sys.stderr)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(2)
