"""Wrote tests/data/release, with k2grad 0.1.0 and its examples on the path, on torch 1.13.1.

    K2GRAD_BACKEND=fallback python tests/support/release.py FOLDER

Those files stand for what users have stored, so they are never written again.
"""

import gzip
import inspect
import json
import pickle
import sys
import tempfile
from pathlib import Path

import torch

import k2grad
import k2grad.fallback as k2

MODULES = """k2grad k2grad.nn k2grad.nn.functional k2grad.lhotse k2grad.library k2grad.fallback"""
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


def checkpoint():
    """That of one epoch, with each tensor set to its length so that the file packs small."""
    import train

    def save(path, epoch, settings, model, optimizer):
        moments = [x for state in optimizer.state.values() for x in state.values() if x.dim()]
        for tensor in [*model.state_dict().values(), *moments]:
            tensor.fill_(len(tensor) / 1024)
        original(path, epoch, settings, model=model, optimizer=optimizer)

    original, train.checkpoints.save = train.checkpoints.save, save
    with tempfile.TemporaryDirectory() as folder:
        train.main(["--epochs", "1", "--exp-dir", folder])
        return Path(folder, "checkpoint.pt").read_bytes()


if __name__ == "__main__":
    out = Path(sys.argv[1])
    (out / "objects.pickle").write_bytes(pickle.dumps(objects()))
    torch.save(objects()["learned_mmi"].state_dict(), out / "state_dict.pt")
    with k2.install():
        torch.save(objects(), out / "objects_installed.pt")
    lines = [f"{json.dumps(path)}: {json.dumps(each)}" for path, each in dict(signatures()).items()]
    (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (out / "checkpoint.pt.gz").write_bytes(gzip.compress(checkpoint(), mtime=0))
