"""Tries code in a new Python process, where a crash does no harm."""

import ast
import os
import signal
import subprocess
import sys
from typing import NamedTuple

# Set by `k2grad run` and read by its sitecustomize. A trial must see k2 as it is installed.
RUN_VARIABLE = "_K2GRAD_RUN"

_TIMEOUT_SECONDS = 600
_MARK = "k2grad-trial:"
# Marked lines on a descriptor of their own, since the code on trial may print or redirect.
_PROGRAM = """
import os, sys
sys.path[:] = sys.argv[3:]
channel = os.dup(1)
def tell(key, value):
    os.write(channel, f"\\n{sys.argv[1]}{ascii((key, str(value)))}\\n".encode())
tell("_started", "")
try:
    exec(sys.argv[2], {"tell": tell})
except BaseException as error:
    tell("_error", f"{type(error).__name__}: {error}")
tell("_ended", "")
os._exit(0)
"""
_IMPORT = """
import {name} as module
tell("version", getattr(module, "__dev_version__", None) or getattr(module, "__version__", ""))
if not hasattr(module, {attribute!r}):
    raise ImportError(f"{{module}} is not the {name} library")
"""


class Trial(NamedTuple):
    facts: dict[str, str]  # what the code passed to `tell(key, value)`, in order
    error: str | None = None
    crashed: bool = False


def try_code(code: str) -> Trial:
    """Run `code` on this process's sys.path."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    try:
        child = subprocess.run(
            [sys.executable, "-c", _PROGRAM, _MARK, code, *path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={name: value for name, value in os.environ.items() if name != RUN_VARIABLE},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Trial({}, f"Python hangs: no result in {_TIMEOUT_SECONDS} s", crashed=True)
    except OSError as error:
        return Trial({}, f"Python does not start: {error}")
    lines = child.stdout.decode(errors="replace").splitlines()
    facts = dict(ast.literal_eval(line[len(_MARK) :]) for line in lines if line.startswith(_MARK))
    if facts.pop("_started", None) is None:
        return Trial({}, f"Python does not start: {_last_words(child)}")
    if facts.pop("_ended", None) is None:
        return Trial(facts, f"Python crashes: {_last_words(child)}", crashed=True)
    error_text = facts.pop("_error", None)
    return Trial(facts, error_text and " ".join(error_text.split()))


def try_import(name: str, attribute: str) -> Trial:
    """Import `name`, which `attribute` tells from a stray folder. Its fact is the "version"."""
    return try_code(_IMPORT.format(name=name, attribute=attribute))


def is_absent(name: str, error: str | None) -> bool:
    return error == f"ModuleNotFoundError: No module named {name!r}"


def _last_words(child: "subprocess.CompletedProcess[bytes]") -> str:
    names = {-number.value: number.name for number in signal.Signals}
    ending = names.get(child.returncode, f"exit status {child.returncode}")
    printed = child.stderr.decode(errors="replace").strip().splitlines()
    return f"{ending}, after {printed[-1].strip()!r}" if printed else ending
