"""`k2grad run`: becomes a Python that runs the script, with a hook on its first `import k2`.

Python itself runs the script, so `__main__`, sys.path, tracebacks, signals and the exit status are
those of `python script.py`. The hook travels in the environment, and so reaches every worker.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from k2grad import selection
from k2grad.diagnosis import trial

_STARTUP = Path(__file__).resolve().parent / "startup"
_USAGE_ERROR = 2


def run(script: str, arguments: Sequence[str], fuse: bool) -> int:
    if script != "-" and not os.path.exists(script):
        return _fail(f"there is no file {script!r}", _USAGE_ERROR)
    try:
        choice = selection.backend_choice()
    except ValueError as error:
        return _fail(str(error), _USAGE_ERROR)

    flags, environment = _interpreter()
    # Tried once here, so that a broken k2 is reported once and can crash no worker.
    failure = None if choice == "fallback" else _k2_failure(script)
    if failure and choice == "k2":
        return _fail(selection.refusal(failure), 1)
    if failure and not trial.is_absent("k2", failure):
        print(f"k2grad: warning: {selection.notice(failure)}", file=sys.stderr, flush=True)
        environment["K2GRAD_BACKEND"] = "fallback"

    search_path = [str(_STARTUP), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    environment[trial.RUN_VARIABLE] = f"{'fuse' if fuse else 'patch'}:{sys.prefix}"
    command = [sys.executable, *flags, *["--"] * script.startswith("-"), script, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C itself
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def _fail(message: str, status: int) -> int:
    print(f"k2grad run: error: {message}", file=sys.stderr)
    return status


def _k2_failure(script: str) -> str | None:
    """The error of `import k2` as the script would see it, whose folder starts sys.path."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        path = Path(script).resolve()
        sys.path[0] = str(path if path.is_dir() else path.parent)
    return trial.try_import("k2", "Fsa").error


def _interpreter() -> tuple[list[str], dict[str, str]]:
    """This Python's flags and environment, put so that the new one will load the hook."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    if sys.flags.isolated:
        flags += ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (sys.flags.ignore_environment and name.startswith("PYTHON"))
    }
    return [flag for flag in flags if flag not in ("-E", "-I", "-S")], environment
