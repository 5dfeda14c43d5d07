"""Inputs for the tests, and plain float64 recursions to check results against."""

import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import k2grad
from k2grad.runtime import blocks
from k2grad.runtime.numba import frames

k2 = k2grad.get_backend()
ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / "tests" / "data" / "release"
INF, NAN = math.inf, math.nan

# The `kernels` fixture sets this: the fused operations' device, and how many random cases.
route = SimpleNamespace(device="cpu", seeds=2**32)
on_all_kernels = pytest.mark.usefixtures("kernels")

rngs = st.none().flatmap(lambda _: st.integers(0, route.seeds - 1)).map(random.Random)
semirings = pytest.mark.parametrize("log_semiring", [True, False])
needs_torch_2 = pytest.mark.skipif(
    not hasattr(torch.library, "register_fake"), reason="needs torch 2.4 or newer"
)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and device files")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork that is safe")
backend_free = pytest.mark.skipif(
    os.environ.get("K2GRAD_BACKEND") == "k2", reason="slow, and real k2 plays no part"
)


def routed(function, place=0):
    """`function` with its log-probs, at `place`, on the route's device, and its results back."""

    def call(*args, **kwargs):
        given = [*args, *kwargs.values()]
        given[place] = given[place].to(route.device)
        result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        parts = result if isinstance(result, tuple) else [result]
        assert all(part.device.type == route.device for part in parts)
        return tuple(part.cpu() for part in parts) if parts is result else result.cpu()

    return call


def use_checkpoints(monkeypatch, wanted=True):
    monkeypatch.setattr(frames, "SCRATCH_BUDGET", 0 if wanted else 10**6)
    monkeypatch.setattr(blocks, "HISTORY_BYTES", 0 if wanted else 10**7)


def close(actual, expected, tol=1e-5):
    actual = torch.as_tensor(actual).detach().cpu().double()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    torch.testing.assert_close(actual, expected, rtol=tol, atol=tol, equal_nan=True)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def segments_of(lengths):
    return ints([[row, 0, length] for row, length in enumerate(lengths)])


def log_probs(*shape, seed=0, scale=2.0, dtype=torch.float32):
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))
    return (scale * noise).log_softmax(-1).to(dtype).requires_grad_()


def grads(output, inputs, weights=None):
    """The gradients of a weighted sum. What it does not depend on gets zeros."""
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    weights = torch.ones_like(output) if weights is None else weights.to(output)
    found = torch.autograd.grad(output, inputs, weights, allow_unused=True, retain_graph=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def same_with_gradients(actual, expected, inputs, tol=1e-5):
    close(actual, expected, tol)
    weights = torch.linspace(0.5, -1.5, actual.numel()).view(actual.shape)
    for got, wanted in zip(
        grads(actual, inputs, weights), grads(expected, inputs, weights), strict=True
    ):
        close(got, wanted, 10 * tol)


def graph_text(rng, states=6, classes=4, acyclic=False, connected=False, lowest=0):
    """A random transducer, which may have no path unless it is `connected`."""
    final, lines = rng.randint(2 if connected else 1, states), []
    for source in range(final):
        count = rng.randint(source == 0, 4)
        dests = [rng.randint(source + 1 if acyclic else 0, final) for _ in range(count)]
        for dest in dests + [source + 1] * connected:
            labels = (-1, -1) if dest == final else (rng.randrange(lowest, classes) for _ in "io")
            lines.append(" ".join(map(str, [source, dest, *labels, round(rng.gauss(0, 1), 4)])))
    return "\n".join([*lines, str(final)])


def transducer(text, library=k2):
    return library.Fsa.from_str(text, acceptor=False)


def random_graph(rng, **options):
    return transducer(graph_text(rng, **options)).requires_grad_(True)


def _combine(values, groups, size, log_semiring):
    """The semiring's sum of `values` within each group, with a gradient of 0 at -inf."""
    table = torch.where(groups == torch.arange(size)[:, None], values, values.new_tensor(-INF))
    table = torch.cat([table, table.new_full((size, 1), -INF)], dim=1)
    empty = (table == -INF).all(1)
    table = table.masked_fill(empty[:, None], 0.0)
    return (table.logsumexp(1) if log_semiring else table.max(1).values).masked_fill(empty, -INF)


def reference_total(graph, values, log_semiring=True, scores=None):
    """One graph's total over (T, C) frames."""
    source, dest, label = graph.arcs.values()[:, :3].long().T
    scores = (graph.scores if scores is None else scores).double()
    size = graph.shape[0]
    alpha = torch.tensor([0.0] + [-INF] * (size - 1), dtype=torch.float64)
    for frame in values.double():
        arriving = (alpha[source] + scores + frame[label]).masked_fill(label < 0, -INF)
        alpha = _combine(arriving, dest, size, log_semiring)
    ending = (alpha[source] + scores).masked_fill(label >= 0, -INF)
    return _combine(ending, dest, size, log_semiring)[-1]


def reference_totals(graphs, values, lengths, log_semiring=True):
    rows = zip(graphs, values, lengths, strict=True)
    return torch.stack([reference_total(g, row[:n], log_semiring) for g, row, n in rows])


def reference_sweep(graph, log_semiring, backward=False):
    """An acyclic graph's forward or backward scores."""
    source, dest = graph.arcs.values()[:, :2].long().T
    size = graph.shape[0]
    tail, head, start = (dest, source, size - 1) if backward else (source, dest, 0)
    result = torch.zeros(size, dtype=torch.float64).masked_fill(torch.arange(size) != start, -INF)
    for _ in range(size):
        arriving = _combine(result[tail] + graph.scores.double(), head, size, log_semiring)
        result = arriving.masked_fill(torch.arange(size) == start, 0.0)
    return result


def speech():
    """The ten clips: names, padded log-probs (N, T, C), lengths and token targets."""
    folder = ROOT / "examples" / "data"
    tokens = dict(map(str.split, (folder / "tokens.txt").read_text().splitlines()))
    lines = [line.split() for line in (folder / "text").read_text().splitlines()]
    with np.load(folder / "log_probs.npz") as arrays:
        clips = [torch.from_numpy(arrays[line[0]]) for line in lines]
    targets = [[int(tokens[c]) for word in line[1:] for c in word + "|"] for line in lines]
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    return [line[0] for line in lines], padded, [len(clip) for clip in clips], targets


def recorded_from_k2_1_24(kind):
    """Inputs, and what k2 1.24.4 returned for them, rounded to four places."""
    return json.loads((ROOT / "tests" / "data" / "k2-1.24" / "cases.json").read_text())[kind]


def pad(targets):
    width = max(map(len, targets))
    return torch.tensor(
        [t + [0] * (width - len(t)) for t in targets], dtype=torch.int64
    ), torch.tensor(list(map(len, targets)))


def run_python(*arguments, cwd=None, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd or ROOT / "examples",
        env={**os.environ, **variables},
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
