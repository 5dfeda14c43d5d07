import numpy as np
import pytest

from k2grad.decoding import Tokens
from support import ROOT

DATA = ROOT / "examples" / "data"


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.fixture
def tokens():
    return Tokens.read(DATA / "tokens.txt")


@pytest.fixture
def clips():
    return dict(np.load(DATA / "log_probs.npz"))


@pytest.fixture
def said(clips):
    lines = dict(line.split(" ", 1) for line in (DATA / "text").read_text().splitlines())
    return {name: lines[name] for name in clips}
