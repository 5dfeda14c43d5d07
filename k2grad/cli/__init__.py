"""The `k2grad` command. It imports no torch, so that it can speak of a broken one."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from k2grad import __version__
from k2grad.cli.doctor import doctor
from k2grad.cli.run import run

# Each has a module of that name, with its own parser, which needs torch.
_SPEECH_COMMANDS = {
    "decode": "transcribe speech with a CTC model",
    "align": "find when each word of a transcript is said",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="k2grad",
        description="True, fast gradients for speech lattices, with k2 or without it.",
        epilog="K2GRAD_BACKEND=auto|k2|fallback chooses the library.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"k2grad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _SPEECH_COMMANDS.items():
        commands.add_parser(name, help=purpose)
    commands.add_parser(
        "doctor",
        help="check this installation, and say how to mend it",
        description="Print the versions, backend, kernels and threads, and check one gradient. "
        "The exit status is 0 if k2grad works, else 1.",
    )
    runner = commands.add_parser(
        "run",
        help="run an unchanged k2 script, module or recipe",
        usage="k2grad run [-h] [--fuse] (script | -m module | command) [args ...]",
        description="Run a script or a module as Python would, or any other command. In each "
        "Python that starts, `import k2` gives patched real k2, or else the fallback. All that "
        "follows the name is passed on.",
        allow_abbrev=False,
    )
    runner.add_argument(
        "--fuse",
        action="store_true",
        help="take the totals of intersect_dense and ctc_loss with no lattice, and unpruned",
    )
    target = runner.add_mutually_exclusive_group(required=True)
    target.add_argument("-m", dest="module", metavar="module", help="a module, as for python -m")
    target.add_argument(
        "script",
        nargs="?",
        help="a Python file, a folder or zip file with a __main__.py, or any other command",
    )
    return parser


def _count_own_words(words: Sequence[str]) -> int:
    """The words up to the script's name. argparse would take `--` and our flags from the rest."""
    if words[:1] == ["run"]:
        for i in range(1, len(words)):
            is_name = words[i - 1] == "--" or words[i] == "-" or not words[i].startswith("-")
            if is_name or (words[i].startswith("-m") and words[i] != "-m"):
                return i + 1
    return len(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words and words[0] in _SPEECH_COMMANDS:
            from k2grad.cli.speech.command import status_of

            module = f"k2grad.cli.{words[0]}"
            return status_of(lambda: importlib.import_module(module).main(words[1:]))
        own = _count_own_words(words)
        options = _parser().parse_args(words[:own])
        if options.command == "doctor":
            return doctor()
        is_module = options.module is not None
        target = options.module if is_module else options.script
        return run(target, words[own:], options.fuse, is_module)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
