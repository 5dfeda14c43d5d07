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
        help="run an unchanged k2 script",
        usage="k2grad run [-h] [--fuse] script [args ...]",
        description="Run a script as Python would, with `import k2` giving patched real k2, or "
        "else the fallback, in its worker processes too. All that follows the script is its own.",
        allow_abbrev=False,
    )
    runner.add_argument(
        "--fuse",
        action="store_true",
        help="take the totals of intersect_dense and ctc_loss with no lattice, and unpruned",
    )
    runner.add_argument("script", help="a Python file, or a folder or zip file with a __main__.py")
    return parser


def _count_own_words(words: Sequence[str]) -> int:
    """The words up to the script's name. argparse would take `--` and our flags from the rest."""
    if words[:1] == ["run"]:
        for i in range(1, len(words)):
            if words[i - 1] == "--" or words[i] == "-" or not words[i].startswith("-"):
                return i + 1
    return len(words)


def _run_speech_command(name: str, arguments: list[str]) -> int:
    from k2grad.cli.speech.command import status_of

    return status_of(lambda: importlib.import_module(f"k2grad.cli.{name}").main(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words and words[0] in _SPEECH_COMMANDS:
            return _run_speech_command(words[0], words[1:])
        own = _count_own_words(words)
        options = _parser().parse_args(words[:own])
        if options.command == "doctor":
            return doctor()
        return run(options.script, words[own:], options.fuse)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
