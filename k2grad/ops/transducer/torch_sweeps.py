"""The recursion in torch operations, on log scores.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. From one step to the
next, blank keeps the position and emit adds one.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer.lattice import Lattice
from k2grad.runtime.devices import widest_float
from k2grad.runtime.fused import Tensors
from k2grad.runtime.scores import LOWEST

# A difference of sums above this would have lost digits that an occupancy needs.
_LARGE = 1e5


class _Layout:
    """Places the arcs in tensors (steps, B, positions), where each row starts at [0, :, 0]."""

    def __init__(self, lattice: Lattice) -> None:
        emit, blank, starts, boundary, _, is_regular, _ = lattice
        first, begin, last, end = boundary[:, :, None, None].unbind(1)
        self.last_position = (last - first).flatten()
        self.last_step = (end - begin).flatten() + is_regular * self.last_position
        self.dtype, self.rows = (
            widest_float(blank.device),
            torch.arange(len(blank), device=blank.device),
        )
        sizes = torch.stack([self.last_step, self.last_position]).amax(1).tolist()
        self.shape = sizes[0] + 1, len(blank), sizes[1] + 1
        late_emits = emit.shape[1] - blank.shape[1]
        self.places = []
        for band, top, stop in ((emit, last - 1, end + late_emits), (blank, last, end)):
            frames, offsets = (torch.arange(n, device=band.device) for n in band.shape[1:])
            frames, positions = (
                frames[:, None],
                offsets if starts is None else starts[..., None] + offsets,
            )
            is_arc = (begin <= frames) & (frames < stop) & (first <= positions) & (positions <= top)
            steps = frames - begin + is_regular * (positions - first)
            places = (steps * len(band) + self.rows[:, None, None]) * self.shape[2]
            self.places.append(torch.where(is_arc, places + positions - first + 1, 0))

    def by_step(self, bands: Tensors, fill: float) -> Tensors:
        size = 1 + math.prod(self.shape)  # place 0 takes the padding
        return [
            band.new_full((size,), fill).index_put_((at,), band)[1:].view(self.shape).to(self.dtype)
            for band, at in zip(bands, self.places, strict=True)
        ]

    def as_band(self, kind: int, values: Tensor) -> Tensor:
        return pad(values.flatten(), (1, 0))[self.places[kind]]


def _sweep(history: Tensor, emit: Tensor, blank: Tensor, is_forward: bool) -> None:
    """Add all paths into `history`, which holds 0 where they start."""
    order = range(len(history) - 1) if is_forward else range(len(history) - 2, -1, -1)
    for step in order:
        if is_forward:
            old, new = history[step], history[step + 1]
            torch.add(old, blank[step], out=new)
            torch.logaddexp(new[:, 1:], old[:, :-1] + emit[step, :, :-1], out=new[:, 1:])
        else:
            old, new = history[step + 1], history[step]
            torch.logaddexp(new, old + blank[step], out=new)
            torch.logaddexp(new[:, :-1], old[:, 1:] + emit[step, :, :-1], out=new[:, :-1])


def _derivatives(shares: Tensors, direction: Tensors) -> Tensors:
    """The occupancies' derivatives: their covariance with a path's sum along the direction."""
    (emit, blank), (emit_gain, blank_gain) = shares, direction
    tiny = torch.finfo(emit.dtype).tiny
    leaving = (emit + blank).clamp(min=tiny)
    entering = (blank + pad(emit[..., :-1], (1, 0))).clamp(min=tiny)
    # A path's expected sum before each cell, and after it.
    before, after = torch.zeros_like(emit), torch.zeros_like(emit)
    for step in range(len(emit) - 1):
        by_emit = pad((emit[step] * (before[step] + emit_gain[step]))[:, :-1], (1, 0))
        by_blank = blank[step] * (before[step] + blank_gain[step])
        before[step + 1] = (by_emit + by_blank) / entering[step]
    for step in range(len(emit) - 2, -1, -1):
        by_emit = emit[step] * (pad(after[step + 1, :, 1:], (0, 1)) + emit_gain[step])
        after[step] = (by_emit + blank[step] * (after[step + 1] + blank_gain[step])) / leaving[step]
    before, after = before - after[0, :, :1], after.roll(-1, 0)
    return emit * (before + emit_gain + after.roll(-1, 2)), blank * (before + blank_gain + after)


def sums(lattice: Lattice, slopes: bool, direction: Tensors | None) -> Tensors:
    if not len(lattice.boundary):
        wide = widest_float(lattice.blank.device)
        return lattice.blank.new_empty(0, dtype=wide), *lattice.empty_slopes(slopes)
    layout = _Layout(lattice)
    # NaN and +inf become a poison that only -inf absorbs, and that sums cannot overflow.
    poison = torch.finfo(layout.dtype).max ** 0.65
    emit, blank = (
        torch.where(x < poison, x, poison).masked_fill_(x < LOWEST, -math.inf)
        for x in layout.by_step(lattice[:2], -math.inf)
    )
    ends = layout.last_step, layout.rows, layout.last_position
    forward = torch.full_like(blank, -math.inf)
    forward[0, :, 0] = 0.0
    _sweep(forward, emit, blank, is_forward=True)
    potentials = forward.masked_fill(~(forward.abs() < poison / 2), 0.0).round_()
    is_large = bool(potentials.abs().max() > _LARGE)
    if is_large:  # weight pushing, which changes no occupancy and leaves every sum small
        blank[:-1] += potentials[:-1] - potentials[1:]
        emit[:-1, :, :-1] += potentials[:-1, :, :-1] - potentials[1:, :, 1:]
        _sweep(forward, emit, blank, is_forward=True)
    totals = forward[ends].masked_fill(forward[ends] > poison / 2, math.nan)
    whole_totals = totals + potentials[ends] if is_large else totals
    if not slopes:
        return whole_totals, *lattice.empty_slopes(False)
    backward = torch.full_like(blank, -math.inf)
    backward[ends] = 0.0
    _sweep(backward, emit, blank, is_forward=False)
    forward -= totals.masked_fill(totals == -math.inf, 0.0)[:, None]
    after = pad(backward[1:], (0, 1, 0, 0, 0, 1), value=-math.inf)
    shares: Tensors = [
        (forward + arcs + rest).clamp_(max=0.0).exp_()
        for arcs, rest in ((emit, after[..., 1:]), (blank, after[..., :-1]))
    ]
    if direction is not None:
        shares = _derivatives(shares, layout.by_step(direction, 0.0))
    return whole_totals, *(layout.as_band(kind, shares[kind]).to(lattice[kind]) for kind in (0, 1))
