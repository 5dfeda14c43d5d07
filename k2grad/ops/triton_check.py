"""Compares the Triton kernels with the plain torch ones, on a small case that runs each of them."""

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cuda import ctc_sweeps
from k2grad.kernels.cuda import route as triton_route
from k2grad.kernels.interface import Kernels, Request, Targets, Topology
from k2grad.kernels.plain import route as plain_route

# Enough tokens and states that values pass between warps.
_FRAMES, _TOKENS, _STATES, _CLASSES = 40, 35, 70, 5


def _compare(found: list[Tensor], expected: list[Tensor]) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


def _check_ctc(log_probs: Tensor) -> None:
    segments = np.array([[0, 0, _FRAMES], [1, 0, 4]], np.int64)
    tokens = np.append(np.arange(_TOKENS) % 4 + 1, [2, 2]).astype(np.int64)
    starts, lengths = np.array([[0, _TOKENS], [_TOKENS, 2]], np.int64)
    targets = Targets(tokens, starts, lengths, 0)
    request = Request(log_probs, segments, _FRAMES, _CLASSES, posteriors=True, counts=False)
    loss, expected = ctc_sweeps.Loss(request, targets), plain_route.sum_ctc(request, targets)
    losses = loss.value("none", zero_infinity=False)
    grad = loss.gradient(torch.ones_like(losses))
    # The first row uses every class, so its slots are its classes.
    _compare(
        [losses, loss.posteriors, grad[0]],
        [-expected.totals.float(), expected.posteriors, -expected.posteriors[0]],
    )
    arguments = (log_probs, segments, targets)
    _compare([*triton_route.align(*arguments)], [*plain_route.align(*arguments)])


def _check_graph(log_probs: Tensor, rng: np.random.Generator) -> None:
    sources = np.arange(4 * _STATES) // 4
    dests = np.where(np.arange(len(sources)) % 4, rng.integers(0, _STATES, len(sources)), _STATES)
    arcs = np.stack([sources, dests, np.where(dests < _STATES, dests % _CLASSES, -1)], axis=1)
    graph = Topology(arcs, np.array([[_STATES + 1, len(arcs)]], np.int64))
    scores = torch.from_numpy(rng.standard_normal(len(arcs))).to(log_probs.device)
    segments = np.array([[0, 0, 5], [1, 1, 2]], np.int64)
    request = Request(log_probs, segments, 5, 0, posteriors=True, counts=True)

    def results(kernels: Kernels) -> list[Tensor]:
        passes = (kernels.sum_graphs(request, graph, scores, is_log) for is_log in (True, False))
        return [part for each in passes for part in each]

    _compare(results(triton_route), results(plain_route))


def check_triton(device: torch.device) -> None:
    """Raises if the kernels do not build, do not run or disagree."""
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    log_probs = torch.from_numpy(rng.standard_normal((2, _FRAMES, _CLASSES), np.float32)).to(device)
    _check_ctc(log_probs)
    _check_graph(log_probs, rng)
