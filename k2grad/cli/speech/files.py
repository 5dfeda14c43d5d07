"""Where outputs go, and writing them whole or not at all."""

import gzip
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from k2grad.decoding.saved import replacing

# These cannot be replaced. /dev/stdout may lead to a log file that the shell holds open.
_STREAM = re.compile(r"-|/dev/(null|stdout|stderr|fd/\d+)")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before the work is done, a file that cannot or must not be written."""
    taken = {path.resolve() for path in inputs if path}
    for path in (path for path in outputs if path and not _STREAM.fullmatch(str(path))):
        if path.resolve() in taken:
            raise ValueError(f"{path}: an output cannot also be an input, or another output")
        taken.add(path.resolve())
        if path.exists() and not path.is_file():
            raise ValueError(f"{path}: an output must be a plain file")
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{path}: {folder} is not a folder that can be written to")


def write_text(path: Path, text: str) -> None:
    """In UTF-8 whatever the locale, gzipped for a .gz, and to stdout for `-`."""
    data = text.encode()
    if str(path) in ("-", "/dev/stdout"):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    elif _STREAM.fullmatch(str(path)):
        with path.open("ab") as stream:
            stream.write(data)
    else:
        with replacing(path) as scratch:
            scratch.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
