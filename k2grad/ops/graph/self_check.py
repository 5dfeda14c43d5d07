"""Compares the Triton kernels with the torch ones, on small cases that run each of them."""

import numpy as np
import torch

from k2grad.ops.graph import torch_kernels, triton_kernels
from k2grad.ops.graph.topology import GraphRequest, Topology
from k2grad.runtime.frames import Request, spread_by_torch
from k2grad.runtime.triton.spread import spread_atomically

_CLASSES = 5


def check(device: torch.device) -> None:
    """In the form of most numerators, and for their best paths."""
    for log_semiring in (True, False):
        check_form(device, torch.float32, log_semiring, False, False, True)


def check_form(
    device: torch.device,
    dtype: torch.dtype,
    log_semiring: bool,
    is_large: bool,
    has_nodes: bool,
    counts: bool,
) -> None:
    """A graph `has_nodes` if several labels enter one state."""
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    # More states than a program sums at once, and groups of arcs of each class of size.
    states, degree = (600, 8) if is_large else (300, 4)
    sources, ranks = np.divmod(np.arange(degree * states), degree)
    dests = np.where(ranks, rng.integers(0, states, len(sources)), states)
    dests[1 : 100 * degree : degree], sources[: 150 * degree] = 1, 0
    labels = np.where(ranks, (dests + has_nodes * ranks) % _CLASSES, -1)
    sizes = np.array([[states + 1, len(sources)]], np.int64)
    graph = Topology(np.stack([sources, dests, labels], axis=1), sizes)
    scores = torch.from_numpy(rng.standard_normal(len(sources)))
    values = torch.from_numpy(rng.standard_normal((2, 3, _CLASSES))).to(dtype)
    values[1, 1] = -(2.0**39)  # which makes a large row
    segments, results = np.array([[0, 0, 3], [1, 1, 2]], np.int64), []
    for kernels, spread, target in (
        (triton_kernels, spread_atomically, device),
        (torch_kernels, spread_by_torch, torch.device("cpu")),
    ):
        frames = Request(values.to(target), segments, 3, posteriors=True)
        request = GraphRequest(frames, graph, scores.to(target), log_semiring, counts)
        found = kernels.sums(request)
        weights = found.totals.new_tensor([0.5, -2.0])
        grad = spread(found.posteriors, weights, found.columns, found.segments, frames.log_probs)
        results.append([*found, grad])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6, check_device=False)
