"""`k2grad run`: becomes the script, module or command, with a hook on each first `import k2`.

Python itself runs a script, so `__main__`, sys.path, tracebacks, signals and the exit status are
those of `python script.py`. The hook travels in the environment, and so reaches every worker, and
every Python that a command starts.
"""

import errno
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from k2grad import selection
from k2grad.diagnosis import trial

_STARTUP = Path(__file__).resolve().parent / "startup"
_USAGE_ERROR = 2


def run(target: str, arguments: Sequence[str], fuse: bool, is_module: bool) -> int:
    flags, environment = _interpreter()
    python, folder = [sys.executable, *flags], Path()
    try:
        choice = selection.backend_choice()
        if is_module:
            command = [*python, "-m", target]
        elif _is_python_script(target):
            command = [*python, *["--"] * target.startswith("-"), target]
            path = Path(target).resolve()
            folder = path if path.is_dir() else path.parent
        else:
            command = [_find_program(target)]
    except (ValueError, OSError) as error:
        return _fail(str(error), _USAGE_ERROR)

    # Tried once here, so that a broken k2 is reported once and can crash no worker.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(folder.resolve())  # as the script will have it
    failure = None if choice == "fallback" else trial.try_import("k2", "Fsa").error
    if failure and choice == "k2":
        return _fail(selection.refusal(failure), 1)
    if failure and not trial.is_absent("k2", failure):
        print(f"k2grad: warning: {selection.notice(failure)}", file=sys.stderr, flush=True)
        environment["K2GRAD_BACKEND"] = "fallback"

    search_path = [str(_STARTUP), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    environment[trial.RUN_VARIABLE] = f"{'fuse' if fuse else 'patch'}:{sys.prefix}"
    try:
        return _become([*command, *arguments], environment)
    except OSError as error:
        is_first_line = error.errno in (errno.ENOEXEC, errno.ENOENT)
        reason = "its first line must be #! and a program that exists" if is_first_line else error
        return _fail(f"{target!r} does not start: {reason}", _USAGE_ERROR)


def _is_python_script(target: str) -> bool:
    """Whether it is for this Python to run. Any file is, unless it shows that it is a program."""
    path = Path(target)
    if os.path.isdir(target):  # a folder named python must not hide the command
        return any(path.glob("__main__.py*")) or not shutil.which(target)
    if not path.is_file():  # a pipe is not opened, since that would use it up
        return target == "-" or os.path.exists(target)
    if path.suffix in (".py", ".pyw", ".pyc") or zipfile.is_zipfile(path):
        return True
    with path.open("rb") as file:
        line = file.readline(256)
    if line.startswith(b"#!"):
        return b"python" in line
    return b"\0" not in line and path.suffix not in (".sh", ".bat", ".cmd")


def _find_program(target: str) -> str:
    is_file = os.path.isfile(target)
    if found := shutil.which(os.path.join(os.curdir, target) if is_file else target):
        return found
    if is_file:
        raise ValueError(f"{target!r} is not executable: use chmod +x, or put its shell before it")
    raise ValueError(f"there is no file or command {target!r}")


def _become(command: list[str], environment: dict[str, str]) -> int:
    if os.name == "nt":  # where exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C itself
        return subprocess.call(command, env=environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment)


def _fail(message: str, status: int) -> int:
    print(f"k2grad run: error: {message}", file=sys.stderr)
    return status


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
