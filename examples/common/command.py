"""What training shares with the `k2grad` command: its readers, its messages and its error rate.

These are private to k2grad and may move, so the other files take them only from here.
"""

import sys
from collections.abc import Callable
from typing import NoReturn

from k2grad.cli.speech.audio import Audio, check_files_of
from k2grad.cli.speech.command import (
    Problems,
    cause_of,
    count,
    positive,
    progress,
    say,
    status_of,
    torch_device,
)
from k2grad.cli.speech.files import check_outputs
from k2grad.cli.speech.manifests import add_commands_flag, read_cuts
from k2grad.cli.speech.scoring import ErrorRate
from k2grad.decoding.saved import load_saved, replacing

__all__ = [
    "Audio",
    "ErrorRate",
    "Problems",
    "add_commands_flag",
    "cause_of",
    "check_files_of",
    "check_outputs",
    "count",
    "load_saved",
    "positive",
    "progress",
    "read_cuts",
    "replacing",
    "run",
    "say",
    "torch_device",
    "whole",
]


def whole(text: str) -> int:
    return 0 if text == "0" else count(text)


def run(main: Callable[[], int]) -> NoReturn:
    sys.exit(status_of(main))
