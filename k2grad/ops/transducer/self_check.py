"""Compares the Triton kernels with the torch ones on the CPU, on small cases.

A *part* of the kernels compiles in a form that depends on the dtype and the size of a last axis.
The parts "logits loss", "pairs loss" and "smoothed loss", which has a unigram, are whole eager
losses. "logits", "pairs" and "recursion" are the same kernels as separate steps. "pruning" is
`do_rnnt_pruning`, and "picks" is CTC's softmax.
"""

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer import checks, inputs, torch_kernels, totals, triton_kernels
from k2grad.ops.transducer.bands import log_unigram
from k2grad.ops.transducer.lattice import Lattice, Options, Pairs, Softmax, Targets
from k2grad.ops.transducer.operations import picked_scores
from k2grad.runtime.function import Tensors

# Enough frames for several tiles, and enough symbols that values pass between warps.
_FRAMES, _SYMBOLS, _RANGE = 35, 40, 5
_BOUNDARY = [[0, 0, _SYMBOLS, _FRAMES], [1, 1, 3, 3]]


def check(device: torch.device) -> None:
    """Runs every kernel, in the forms of icefall's step."""
    for part, size in (("pairs loss", 500), ("logits loss", 500), ("pruning", 520)):
        check_form(device, part, torch.float32, size, 0)
    px, py = (_noise(torch.float32, 2, _SYMBOLS + n, _FRAMES + 1 - n).exp() for n in (0, 1))
    results = []
    for kernels, target in ((triton_kernels, device), (torch_kernels, torch.device("cpu"))):
        boundary = torch.tensor(_BOUNDARY, device=target)
        wanted = kernels.best_windows(px.to(target), py.to(target), boundary, _RANGE)
        ranges = kernels.connected_ranges(wanted, boundary, _RANGE, _RANGE - 1)
        results.append([wanted, ranges, kernels.weigh(py.to(target), px[:, 0, 0].to(target))])
    torch.testing.assert_close(*results, check_device=False)


def check_form(
    device: torch.device, part: str, dtype: torch.dtype, size: int, durations: int
) -> None:
    starts = torch.arange(_FRAMES) * (_SYMBOLS + 1 - _RANGE) // (_FRAMES - 1)
    ranges = (starts[:, None] + torch.arange(_RANGE)).repeat(2, 1, 1)
    if part == "pruning":
        cases = [_pruning(device, _noise(dtype, 2, _SYMBOLS + 1, size), ranges)]
    elif part == "recursion":
        cases = [_recursion(device, dtype, width, durations) for width in (3, _SYMBOLS + 1)]
    elif part == "picks":
        cases = [_picks(device, _noise(dtype, 2, _FRAMES, 1, size))]
    elif not part.startswith("logits"):
        am, lm = _noise(dtype, 2, _FRAMES, size), _noise(dtype, 2, _SYMBOLS + 1, size)
        am[0, 1, 0] = lm[0, 1, -1] = 800.0  # a cell whose product underflows
        cases = [_loss(device, part, (am, lm), None, 0)]
    else:
        full = _noise(dtype, 2, 6, _SYMBOLS + 1, size + durations)
        cases = [_loss(device, part, (full,), None, durations)]
        if not durations:
            cases += [_loss(device, part, (_noise(dtype, *ranges.shape, size),), ranges, 0)]
    for found, expected in cases:
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = max(
                2 * torch.finfo(ours.dtype).eps, 1e-10 if dtype == torch.float64 else 1e-4
            )
            torch.testing.assert_close(
                ours.cpu().double(), theirs.double(), rtol=tolerance, atol=tolerance
            )


def _noise(dtype: torch.dtype, *shape: int) -> Tensor:
    """NumPy's, which leaves torch's random state alone."""
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape)).to(dtype)


def _pruning(device: torch.device, lm: Tensor, ranges: Tensor) -> tuple[Tensors, Tensors]:
    moved, exact = lm.to(device, copy=True).requires_grad_(), lm.double().requires_grad_()
    ours = triton_kernels.pruned_lm(moved, ranges.to(device))
    theirs, grad = exact[torch.arange(2)[:, None, None], ranges], _noise(lm.dtype, *ours.shape)
    return (
        (ours, *torch.autograd.grad(ours, moved, grad.to(device))),
        (theirs, *torch.autograd.grad(theirs, exact, grad.double())),
    )


def _picks(device: torch.device, logits: Tensor) -> tuple[Tensors, Tensors]:
    picks = torch.arange(0, logits.shape[3], 1 + logits.shape[3] // 50).expand(2, _FRAMES, -1)
    labels, grad = (
        torch.zeros(2, _FRAMES, 1, dtype=torch.int64),
        _noise(torch.float32, *picks.shape),
    )
    moved, exact = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    ours = picked_scores(moved, labels.to(device), picks.to(device), 0)[0][:, :, 0]
    theirs = exact[:, :, 0].log_softmax(2).gather(2, picks)
    return (
        (ours, *torch.autograd.grad(ours, moved, grad.to(device))),
        (theirs, *torch.autograd.grad(theirs, exact, grad)),
    )


def _recursion(
    device: torch.device, dtype: torch.dtype, width: int, durations: int
) -> tuple[Tensors, Tensors]:
    emit, blank = _noise(dtype, 2, 2, _FRAMES, width, *[durations][:durations])
    boundary, results = torch.tensor([[0, 0, width - 1, _FRAMES], [1, 1, 2, 3]]), []
    for kernels, target in ((triton_kernels, device), (torch_kernels, torch.device("cpu"))):
        bands = emit.to(target), blank.to(target)
        lattice = Lattice(
            *bands,
            None,
            boundary.to(target),
            width - 1,
            True,
            dtype == torch.float64,
            range(durations),
        )
        sums, *occupancies = kernels.sums(lattice, True, None)
        results.append([sums, *occupancies, kernels.weigh(occupancies[0], sums / 64)])
    return results[0], results[1]


def _smoothed(pairs: Pairs, lm_scale: float, am_scale: float) -> Tensors:
    given = inputs.Smoothed(pairs[:2], Targets(*pairs[2:4], *pairs[2:4]), 0, lm_scale, am_scale)
    terms = [(1 - lm_scale - am_scale, pairs), (lm_scale, pairs._replace(am=0 * pairs.am))]
    if am_scale:
        terms += [(am_scale, pairs._replace(lm=log_unigram(given).expand_as(pairs.lm)))]
    found = [scale * torch.stack([*torch_kernels.pair_scores(each)]) for scale, each in terms]
    return torch.stack(found).sum(0).unbind()


def _loss(
    device: torch.device, part: str, scores: Tensors, ranges: Tensor | None, durations: int
) -> tuple[Tensors, Tensors]:
    (_, frames, *_, classes), is_pairs = scores[0].shape, len(scores) == 2
    symbols = torch.from_numpy(
        np.random.default_rng(0).integers(0, classes - durations, (2, _SYMBOLS))
    )
    boundary = torch.tensor([[0, 0, _SYMBOLS, frames], _BOUNDARY[1]])

    exact = [x.double().clone().requires_grad_() for x in scores]
    labels = torch.nn.functional.pad(symbols, (0, 1))
    scales = 0.25, 0.1 * (part == "smoothed loss")
    if is_pairs:
        bands = _smoothed(Pairs(exact[0], exact[1], labels, boundary, 0), *scales)
    else:
        kept, width = None if ranges is None else ranges.numpy(), exact[0].shape[2]
        cells = torch.from_numpy(
            checks.cell_labels(labels.numpy(), boundary.numpy(), frames, width, kept)
        )
        bands = torch_kernels.softmax_formula(Softmax(exact[0], cells, 0, 0, durations))
    starts = None if ranges is None else ranges[:, :, 0]
    lattice = Lattice(
        bands[0].detach(),
        bands[1].detach(),
        starts,
        boundary,
        _SYMBOLS,
        True,
        True,
        range(durations),
    )
    sums, *occupancies = torch_kernels.sums(lattice, True, None)
    grads = torch.autograd.grad(bands[:2], exact, [-x for x in occupancies])

    moved = [x.to(device, copy=True).requires_grad_() for x in scores]
    rest = symbols.to(device), 0, boundary.to(device)
    given: inputs.Logits | inputs.Smoothed
    if is_pairs:
        given = inputs.of_pairs(moved[1], moved[0], *rest, *scales)
    else:
        given = inputs.of_logits(
            moved[0],
            *rest,
            None if ranges is None else ranges.to(device),
            durations=[*range(durations)],
        )
    finish = totals.loss if part.endswith("loss") else totals.by_steps
    loss, *shares = finish(given, Options("regular", 0.0, "sum", is_pairs))
    found = [loss, *torch.autograd.grad(loss, moved), *shares[1:]]
    return found, [-sums.sum(), *grads, *[occupancies[1].mT] * is_pairs]
