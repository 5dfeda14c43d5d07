"""A file that names code is refused, and the code does not run."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import k2grad.fallback
from k2grad.cli.speech.acoustic import AcousticModel
from k2grad.cli.speech.command import Problems
from k2grad.cli.speech.manifests import read_cuts
from k2grad.decoding import saved
from support import k2, needs_posix

LETTERS = ["<blk>", "|", "A", "B"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save_script(path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(path)


WRITERS = {
    "zip": lambda path: torch.save({"arcs": MakesAFolder()}, path),
    "old format": lambda path: torch.save(
        {"arcs": MakesAFolder()}, path, _use_new_zipfile_serialization=False
    ),
    "plain pickle": lambda path: Path(path).write_bytes(pickle.dumps(MakesAFolder(), 2)),
}


@pytest.fixture(params=["this torch's loader", "that for old torch"])
def loaders(request, monkeypatch):
    if request.param == "that for old torch":
        monkeypatch.setattr(saved, "HAS_SAFE_LOADER", False)


@pytest.mark.parametrize("kind", WRITERS)
def test_code_in_a_saved_file_does_not_run(run, peaked, kind, loaders):
    WRITERS[kind]("bad.pt")
    status, _, err = run("decode", peaked(LETTERS, x="AB"), "--hlg", "bad.pt")
    assert status == 2 and "not safe to load" in err
    assert "not a whole file" in run("decode", "bad.pt").err
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", WRITERS)
def test_code_in_a_checkpoint_does_not_run(kind, loaders):
    from common import checkpoints

    WRITERS[kind]("bad.pt")
    with pytest.raises(ValueError, match="not a checkpoint"):
        checkpoints.resume(Path("bad.pt"), {})
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_not_compiled(loaders):
    save_script("script.pt")
    with pytest.raises((RuntimeError, pickle.UnpicklingError)):
        saved.load_saved(Path("script.pt"))


def test_an_array_of_objects_is_refused(run, peaked):
    peaked(LETTERS, x="AB")
    np.save("bad.npy", np.array([MakesAFolder()]))
    np.savez("bad.npz", x=np.array([MakesAFolder()]))
    assert run("decode", "bad.npy").status and run("decode", "bad.npz").status
    assert not Path("ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_tensors_load(is_zip, loaders):
    values = torch.arange(6.0).view(2, 3)
    given = {"é": values.T, "half": values.bfloat16()[1], "learned": torch.nn.Parameter(values)}
    torch.save(given, "x.pt", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(saved.load_saved(Path("x.pt")), given)


@pytest.mark.parametrize(
    "library", [*dict.fromkeys([k2, k2grad.fallback])], ids=lambda x: x.__name__
)
def test_a_graph_loads_with_its_ragged_words_and_symbols(run, peaked, write, library, loaders):
    graph = library.Fsa.from_str("0 1 2 0\n1 2 3 0\n2 3 -1 0\n3")
    graph.aux_labels = library.RaggedTensor([[1], [], []])
    graph.aux_labels_sym = library.SymbolTable.from_str("<eps> 0\nAB 1")
    torch.save(graph.as_dict(), "HLG.pt")
    write("words.txt", "<eps> 0\nAB 1\n")
    assert run("decode", peaked(LETTERS, x="AB"), "--hlg", "HLG.pt")[:2] == (0, "x AB\n")


@needs_posix
@pytest.mark.parametrize(("kind", "source"), [("command", "cat a.wav"), ("url", "pipe:cat a.wav")])
def test_a_command_in_a_manifest_needs_a_flag(run, write, kind, source):
    soundfile = pytest.importorskip("soundfile")
    pytest.importorskip("lhotse")
    from lhotse import Recording

    soundfile.write("a.wav", np.full(1600, 0.5), 16000)
    cut = Recording.from_file("a.wav").to_cut().to_dict()
    cut["recording"]["sources"][0].update(type=kind, source=source)
    path = write("cuts.jsonl", json.dumps(cut))
    for command in (("decode", path), ("align", path), ("train", "--cuts", path)):
        status, _, err = run(*command)
        assert status == 2 and "--allow-commands" in err
    assert "no supervision" in run("train", "--cuts", path, "--allow-commands").err
    (allowed,) = read_cuts([path], Problems(), allow_commands=True)
    assert allowed.load_audio().mean() == 0.5


@pytest.mark.parametrize(
    ("entry", "is_refused"),
    [
        ({"storage_type": "memory_raw", "storage_key": "a"}, True),
        ({"storage_type": "kaldiio", "storage_path": "a.scp"}, True),
        ({"type": "file", "source": "a;b.SPH"}, True),
        ({"type": "file", "source": "it's.opus"}, True),
        ({"storage_type": "lilcom_chunky", "storage_path": "my a.lca"}, False),
        ({"type": "file", "source": "/données/a-1.sph"}, False),
        ({"type": "file", "source": "it's; a.wav"}, False),
    ],
)
def test_other_ways_from_a_manifest_to_code_need_the_flag(run, write, entry, is_refused):
    pytest.importorskip("lhotse")
    path = write("cuts.jsonl", json.dumps({"type": "MonoCut", "custom": {"x": [entry]}}))
    assert ("--allow-commands" in run("decode", path).err) == is_refused


def test_code_in_a_models_weights_does_not_run(write, loaders):
    pytest.importorskip("transformers", reason="needs the examples extra")
    write("config.json", json.dumps({"model_type": "wav2vec2", "num_hidden_layers": 0}))
    WRITERS["zip"]("pytorch_model.bin")
    original = torch.load
    with pytest.raises(ValueError, match="cannot load"):
        AcousticModel(".", torch.device("cpu"))
    assert not Path("ran").exists() and torch.load is original
