"""Compares the Triton kernels with the torch ones, on small cases that run each of them."""

import numpy as np
import torch

from k2grad.ops.graph import torch_kernels, triton_kernels
from k2grad.ops.graph.topology import GraphRequest, Topology
from k2grad.runtime.frames import Request

_STATES, _CLASSES = 70, 5  # enough states that values pass between warps


def _request(rng: np.random.Generator, device: torch.device, is_large: bool) -> GraphRequest:
    """The large graph takes the largest programs, and has several labels into a state."""
    degree = 64 if is_large else 4
    sources, others = np.divmod(np.arange(degree * _STATES), degree)
    dests = np.where(others, rng.integers(0, _STATES, len(sources)), _STATES)
    labels = np.where(others, (dests + is_large * others) % _CLASSES, -1)
    sizes = np.array([[_STATES + 1, len(sources)]], np.int64)
    graph = Topology(np.stack([sources, dests, labels], axis=1), sizes)
    scores = torch.from_numpy(rng.standard_normal(len(sources))).to(device)
    log_probs = torch.from_numpy(rng.standard_normal((2, 3, _CLASSES), np.float32)).to(device)
    frames = Request(log_probs, np.array([[0, 0, 3], [1, 1, 1]], np.int64), 3, posteriors=True)
    return GraphRequest(frames, graph, scores, log_semiring=is_large, counts=True)


def check(device: torch.device) -> None:
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    for is_large in (False, True):
        request, results = _request(rng, device, is_large), []
        for kernels in (triton_kernels, torch_kernels):
            totals, posteriors, counts, *places = kernels.sums(request)
            grad = kernels.spread(posteriors, -totals / 8, *places, request.frames.log_probs)
            results.append([totals, posteriors, counts, grad, *places])
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
