"""Wrote the stored files in tests/data, on torch 1.13.1, with a commit and its examples at hand.

    K2GRAD_BACKEND=fallback python tests/support/release.py tests/data/release 1    # 7e16861
    K2GRAD_BACKEND=fallback python tests/support/release.py tests/data/format-2 2   # 16b8d7c

Those files stand for what users have stored, so they are never written again.
"""

import gzip
import inspect
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import k2grad
import k2grad.fallback as k2

MODULES = """k2grad k2grad.nn k2grad.nn.functional k2grad.lhotse k2grad.library k2grad.fallback"""
FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / "data" / x for x in ("release", "format-2"))
DENOMINATOR = "0 0 1 1 -0.5\n0 0 2 2 -1\n0 1 -1 -1 -0.25\n1"
FRAMES = torch.arange(24.0).sin().view(2, 4, 3)


def objects():
    graph = k2.Fsa.from_str(DENOMINATOR, acceptor=False)
    graph.words, graph.title = k2.RaggedTensor([[7, 8], [], [9]]), "a graph"
    graph.labels_sym = k2.SymbolTable.from_str("<eps> 0\na 1\né 2")
    paths = k2.linear_fsa([[1], [2, 1]])
    return {
        "prepared": k2grad.prepare_graphs(k2.ctc_graph([[1], [2, 1]])),
        "ctc": k2grad.nn.CTCLoss(blank=2, reduction="sum", zero_infinity=True),
        "mmi": k2grad.nn.LFMMILoss(graph, den_scale=0.5, reduction="none"),
        "learned_mmi": k2grad.nn.LFMMILoss(graph, learn_den=True),
        "graph": graph,
        "vector": paths,
        "graph_dict": graph.as_dict(),
        "dense": k2.DenseFsaVec(FRAMES, torch.tensor([[0, 0, 4], [1, 1, 3]], dtype=torch.int32)),
        "ragged": k2.RaggedTensor([[[0.5], []], [[1.5, 2.5]]]),
        "shape": k2.RaggedShape("[ [x x] [] [x] ]"),
        "arcs": paths.arcs,
        "nbest": k2.Nbest(paths, k2.RaggedShape("[ [x x] ]")),
        "k2_ctc": k2.CtcLoss(4.0, "none"),
        "mwer": k2.MWERLoss(2.0),
        "pushing": k2.DeterminizeWeightPushingType.kLogWeightPushing,
    }


def decode_chunk(state, row):
    decoder = k2.OnlineDenseIntersecter(k2.ctc_topo(2), 1, 20.0, 8.0, 1, 100)
    return decoder.decode(k2.DenseFsaVec(FRAMES, torch.tensor([[row, 0, 4]])), [state])


def advance(streams, row):
    for frame in FRAMES[row]:
        streams.advance(frame.expand(len(streams.get_contexts()[1]), 3))
    return streams


def newer_objects():
    """Those that format 2 adds. Each stream has had the first row of FRAMES."""
    config = k2.RnntDecodingConfig(3, 2, 8.0, 16, 4)
    flushed, running = (
        advance(k2.RnntDecodingStreams([k2.RnntDecodingStream(k2.trivial_graph(2))], config), 0)
        for _ in range(2)
    )
    flushed.terminate_and_flush_to_streams()
    return {
        "rnnt": k2grad.nn.RNNTLoss(blank=0, clamp=0.5, reduction="sum"),
        "online_state": decode_chunk(None, 0)[1][0],
        "config": config,
        "stream": flushed.src_streams[0],
        "streams": running,
    }


def save_graph(path, backend):
    """Of the words A and AB, over the tokens <blk>, |, A and B."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokens.txt").write_text("<blk> 0\n| 1\nA 2\nB 3\n")
        Path(folder, "list.txt").write_text("A\nAB\n")
        torch.save(torch.zeros(3, 4), Path(folder, "x.pt"))
        command = [sys.executable, "-m", "k2grad", "decode", "x.pt", "--words", "list.txt"]
        options = {"cwd": folder, "env": {**os.environ, "K2GRAD_BACKEND": backend}}
        subprocess.run([*command, "--save-hlg", path.resolve()], check=True, **options)


def parameters(function):
    """Each is its name, its kind, and its default if it has one."""
    return [
        [each.name, each.kind.name] + [repr(each.default)] * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
    ]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("k2grad")


def _signatures(path, value):
    if inspect.isclass(value):
        yield path, None
        for name, member in vars(value).items():
            if name[0] != "_" or (name.endswith("__") and inspect.isfunction(member)):
                yield from _signatures(f"{path}.{name}", getattr(value, name))
    else:
        yield path, parameters(value) if inspect.isroutine(value) and is_ours(value) else None


def signatures():
    for path in MODULES.split():
        module = __import__(path, fromlist=["_"])
        names = getattr(module, "__all__", ["make_function", "supports_tensorlist"])
        for name in names:
            yield from _signatures(f"{path}.{name}", getattr(module, name))
    for part in "autograd_utils fsa_properties ops ragged sparse utils version".split():
        module = getattr(k2, part)
        own = [n for n, x in vars(module).items() if getattr(x, "__module__", 0) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            if name not in k2.__all__ or not inspect.isclass(getattr(module, name)):
                yield from _signatures(f"k2grad.fallback.{part}.{name}", getattr(module, name))


def checkpoint(loss):
    """That of one epoch, with each tensor set to its length so that the file packs small."""
    import train

    def save(path, epoch, settings, model, optimizer):
        moments = [x for state in optimizer.state.values() for x in state.values() if x.dim()]
        for tensor in [*model.state_dict().values(), *moments]:
            tensor.fill_(len(tensor) / 1024)
        original(path, epoch, settings, model=model, optimizer=optimizer)

    original = train.checkpoints.save
    with tempfile.TemporaryDirectory() as folder, mock.patch("train.checkpoints.save", save):
        train.main(["--epochs", "1", "--loss", loss, "--exp-dir", folder])
        return Path(folder, "checkpoint.pt").read_bytes()


if __name__ == "__main__":
    out = Path(sys.argv[1])
    (out / "objects.pickle").write_bytes(pickle.dumps(objects()))
    torch.save(objects()["learned_mmi"].state_dict(), out / "state_dict.pt")
    with k2.install():
        torch.save(objects(), out / "objects_installed.pt")
    (out / "checkpoint.pt.gz").write_bytes(gzip.compress(checkpoint("ctc"), mtime=0))
    if sys.argv[2] == "1":
        found = dict(signatures()).items()
        lines = [f"{json.dumps(path)}: {json.dumps(each)}" for path, each in found]
        (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        (out / "checkpoint-rnnt.pt.gz").write_bytes(gzip.compress(checkpoint("rnnt"), mtime=0))
        (out / "newer_objects.pickle").write_bytes(pickle.dumps(newer_objects()))
        save_graph(out / "hlg" / "HLG.pt", "fallback")
        save_graph(out / "hlg-k2" / "HLG.pt", "k2")
