import importlib
from typing import NamedTuple

import numpy as np
import pytest
import torch

from support import ROOT

DATA = ROOT / "examples" / "data"


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    for module in ("kaldialign", "lhotse", "matplotlib", "praatio", "scipy", "tqdm"):
        pytest.importorskip(module, reason="needs the examples extra")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(capsys):
    """Runs a script as the shell would, but in this process, to spare the imports."""

    def run_script(name, *arguments):
        from common import command

        with pytest.raises(SystemExit) as stopped:
            command.run(lambda: importlib.import_module(name).main(list(map(str, arguments))))
        return Result(stopped.value.code, *capsys.readouterr())

    return run_script


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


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
