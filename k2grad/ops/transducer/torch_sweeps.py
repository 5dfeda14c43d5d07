"""The recursion in torch operations, on log scores.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. Scores are tensors
(steps, B, positions), in which each row starts at [0, :, 0], with one for each kind of arc.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer.lattice import Kind, Lattice
from k2grad.runtime.devices import widest_float
from k2grad.runtime.function import Tensors
from k2grad.runtime.scores import LOWEST

# A difference of sums above this would have lost digits that an occupancy needs.
_LARGE = 1e5


class _Layout:
    """Places each arc at the step and the position that it leaves."""

    def __init__(self, lattice: Lattice) -> None:
        first, begin, last, end = lattice.boundary[:, :, None, None].unbind(1)
        device, self.kinds = lattice.blank.device, lattice.kinds()
        self.dtype, rows = widest_float(device), torch.arange(len(first), device=device)
        last_position = (last - first).flatten()
        last_step = (end - begin).flatten() + lattice.is_regular * last_position
        self.ends = last_step, rows, last_position
        sizes = torch.stack([last_step, last_position]).amax(1).tolist()
        self.shape = sizes[0] + 1, len(rows), sizes[1] + 1
        self.indices = []
        for kind in self.kinds:
            band = kind.among(lattice[:2])
            frames, positions = (torch.arange(size, device=device) for size in band.shape[1:])
            if lattice.starts is not None:
                positions = lattice.starts[..., None] + positions
            is_arc = (begin <= frames[:, None]) & (frames[:, None] + kind.room <= end)
            is_arc = is_arc & (first <= positions) & (positions + kind.rise <= last)
            steps = frames[:, None] - begin + lattice.is_regular * (positions - first)
            indices = (steps * len(rows) + rows[:, None, None]) * self.shape[2]
            self.indices.append(torch.where(is_arc, indices + positions - first + 1, 0))

    def by_step(self, bands: Tensors, fill: float) -> list[Tensor]:
        size, found = 1 + math.prod(self.shape), []  # index 0 takes the padding
        for kind, at in zip(self.kinds, self.indices, strict=True):
            flat = bands[0].new_full((size,), fill).index_put_((at,), kind.among(bands))
            found.append(flat[1:].view(self.shape).to(self.dtype))
        return found

    def write(self, values: Tensors, bands: Tensors) -> None:
        for kind, at, by_step in zip(self.kinds, self.indices, values, strict=True):
            kind.among(bands).copy_(pad(by_step.flatten(), (1, 0))[at])


def _at_end(values: Tensor, kind: Kind, fill: float) -> Tensor:
    """For each arc of a kind, the value of the cell that it enters."""
    padded = pad(values, (0, kind.rise, 0, 0, 0, kind.steps), value=fill)
    return padded[kind.steps :, :, kind.rise :]


def _turns(
    kinds: list[Kind], history: Tensor, is_forward: bool, *arcs: Tensors
) -> Iterator[Tensors]:
    """In a sweep's order: cells that are complete, those that they add to, and the arcs between."""
    steps, _, width = history.shape
    for step in range(1, steps) if is_forward else range(steps - 2, -1, -1):
        for kind, *own in zip(kinds, *arcs, strict=True):
            start = step - kind.steps * is_forward
            if 0 <= start < steps - kind.steps:
                leaving = start, slice(None), slice(width - kind.rise)
                cells = history[leaving], history[start + kind.steps, :, kind.rise :]
                yield *(cells if is_forward else cells[::-1]), *(x[leaving] for x in own)


def _sweep(kinds: list[Kind], arcs: Tensors, start: Any, is_forward: bool) -> Tensor:
    history = torch.full_like(arcs[0], -math.inf)
    history[start] = 0.0
    for old, new, scores in _turns(kinds, history, is_forward, arcs):
        torch.logaddexp(new, old + scores, out=new)
    return history


def _derivatives(kinds: list[Kind], shares: Tensors, gains: Tensors) -> Tensors:
    """The occupancies' derivatives: their covariance with a path's sum along the direction."""
    leaving, entering = torch.zeros_like(shares[0]), torch.zeros_like(shares[0])
    for kind, share in zip(kinds, shares, strict=True):
        leaving += share
        arriving = entering[kind.steps :, :, kind.rise :]
        arriving += share[: len(arriving), :, : arriving.shape[2]]
    tiny = torch.finfo(leaving.dtype).tiny
    # A path's expected sum before each cell, and after it.
    before, after = torch.zeros_like(leaving), torch.zeros_like(leaving)
    for sums, is_forward in ((before, True), (after, False)):
        masses = [_at_end(entering, kind, 0.0) if is_forward else leaving for kind in kinds]
        odds = [x / mass.clamp(min=tiny) for x, mass in zip(shares, masses, strict=True)]
        for old, new, chance, gain in _turns(kinds, sums, is_forward, odds, gains):
            new += chance * (old + gain)
    before = before - after[0, :, :1]
    return [
        share * (before + gain + _at_end(after, kind, 0.0))
        for kind, share, gain in zip(kinds, shares, gains, strict=True)
    ]


def sums(lattice: Lattice, with_occupancies: bool, direction: Tensors | None) -> Tensors:
    results = [band.zero_() for band in lattice.empty_occupancies(with_occupancies)]
    if not len(lattice.boundary):
        return lattice.blank.new_empty(0, dtype=widest_float(lattice.blank.device)), *results
    layout = _Layout(lattice)
    # NaN and +inf become a poison that only -inf absorbs, and that sums cannot overflow.
    kinds, poison = layout.kinds, torch.finfo(layout.dtype).max ** 0.65
    arcs = [
        torch.where(x < poison, x, poison).masked_fill_(x < LOWEST, -math.inf)
        for x in layout.by_step(lattice[:2], -math.inf)
    ]
    forward = _sweep(kinds, arcs, (0, slice(None), 0), True)
    potentials = forward.masked_fill(~(forward.abs() < poison / 2), 0.0).round_()
    if potentials.abs().max() > _LARGE:  # weight pushing, which changes no occupancy
        for kind, scores in zip(kinds, arcs, strict=True):
            scores += potentials - _at_end(potentials, kind, 0.0)
        forward = _sweep(kinds, arcs, (0, slice(None), 0), True)
    else:
        potentials.zero_()
    totals = forward[layout.ends].masked_fill(forward[layout.ends] > poison / 2, math.nan)
    if with_occupancies:
        backward = _sweep(kinds, arcs, layout.ends, False)
        forward -= totals.masked_fill(totals == -math.inf, 0.0)[:, None]
        shares: Tensors = [
            (forward + scores + _at_end(backward, kind, -math.inf)).clamp_(max=0.0).exp_()
            for kind, scores in zip(kinds, arcs, strict=True)
        ]
        if direction is not None:
            shares = _derivatives(kinds, shares, layout.by_step(direction, 0.0))
        layout.write(shares, results)
    return totals + potentials[layout.ends], *results
