"""Fixtures for the tests of `k2grad decode`, `k2grad align` and the example scripts."""

import importlib.util
import re
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

from k2grad import cli
from k2grad.cli.speech.command import status_of
from support import ROOT

DATA = ROOT / "examples" / "data"


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(capsys):
    """Runs a command or a script as the shell would, but in this process, to spare the imports.

    The test skips if that asks for a package which is not installed.
    """

    def run_script(name, *arguments):
        words = list(map(str, arguments))
        with pytest.raises(SystemExit) as stopped:
            if name in ("decode", "align"):
                sys.exit(cli.main([name, *words]))
            sys.exit(status_of(lambda: importlib.import_module(name).main(words)))
        result = Result(stopped.value.code, *capsys.readouterr())
        for module in re.findall(r"No module named '(\w+)'", result.err):
            if not importlib.util.find_spec(module):
                pytest.skip(f"needs {module}")
        return result

    return run_script


@pytest.fixture
def clips():
    """The arguments for the ten clips' log-probs and transcripts."""
    return DATA / "log_probs.npz", "--text", DATA / "text"


@pytest.fixture
def references():
    lines = map(str.split, (DATA / "text").read_text().splitlines())
    return {name: words for name, *words in lines}


@pytest.fixture
def word_list(write, references):
    return write("list.txt", "\n".join(word for words in references.values() for word in words))


@pytest.fixture
def peaked(write):
    """Saves log-probs that give each frame's token 0.9, with a tokens.txt beside them."""

    def save(tokens, **utterances):
        write("tokens.txt", "".join(f"{token} {i}\n" for i, token in enumerate(tokens)))
        table = np.log(np.where(np.eye(len(tokens)), 0.9, 0.1 / (len(tokens) - 1)))
        arrays = {name: table[list(map(tokens.index, said))] for name, said in utterances.items()}
        np.savez("peaked.npz", **arrays)
        return "peaked.npz"

    return save
