"""Compares the Triton kernels with the plain torch ones, on a small case that runs each of them."""

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cuda import ctc_sweeps
from k2grad.kernels.cuda import route as triton_route
from k2grad.kernels.interface import Request, Targets, Topology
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
    grad, ones = loss.gradient(torch.ones_like(losses)), torch.ones_like(expected.totals)
    # The first row uses every class, so its slots are its classes.
    _compare(
        [losses, loss.posteriors, grad[0]],
        [-expected.totals.float(), expected.posteriors, -expected.posteriors[0]],
    )
    if (
        spread := triton_route.spread(expected.posteriors, ones, *expected[3:], log_probs)
    ) is not None:
        _compare([spread], [-grad])
    arguments = (log_probs, segments, targets)
    _compare([*triton_route.align(*arguments)], [*plain_route.align(*arguments)])


def _check_graph(log_probs: Tensor, rng: np.random.Generator, is_large: bool) -> None:
    """The large graph takes the largest programs, and has several labels into a state."""
    degree = 64 if is_large else 4
    sources, others = np.divmod(np.arange(degree * _STATES), degree)
    dests = np.where(others, rng.integers(0, _STATES, len(sources)), _STATES)
    labels = np.where(others, (dests + is_large * others) % _CLASSES, -1)
    sizes = np.array([[_STATES + 1, len(sources)]], np.int64)
    graph = Topology(np.stack([sources, dests, labels], axis=1), sizes)
    scores = torch.from_numpy(rng.standard_normal(len(sources))).to(log_probs.device)
    segments = np.array([[0, 0, 3], [1, 1, 1]], np.int64)
    request = Request(log_probs, segments, 3, 0, posteriors=True, counts=True)
    arguments = (request, graph, scores, is_large)  # one semiring each
    _compare([*triton_route.sum_graphs(*arguments)], [*plain_route.sum_graphs(*arguments)])


def check_triton(device: torch.device) -> None:
    """Raises if the kernels do not build, do not run or disagree."""
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    log_probs = torch.from_numpy(rng.standard_normal((2, _FRAMES, _CLASSES), np.float32)).to(device)
    _check_ctc(log_probs)
    for is_large in (False, True):
        _check_graph(log_probs, rng, is_large)
