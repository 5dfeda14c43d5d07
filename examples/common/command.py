"""The scripts meet the shell as the `k2grad` command does. Those helpers are private to k2grad."""

import sys
from collections.abc import Callable
from typing import NoReturn

from k2grad.cli.speech.command import Problems as Problems
from k2grad.cli.speech.command import count, status_of


def whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def run(main: Callable[[], int]) -> NoReturn:
    sys.exit(status_of(main))
