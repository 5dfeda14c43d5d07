"""The bands of a full lattice from a joiner, which runs on one piece of a row at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.bands import Bands, result_dtype
from k2grad.ops.transducer.operations import softmax_scores
from k2grad.runtime.checks import Integers, as_int, check_floats, check_same_device
from k2grad.runtime.devices import to_host
from k2grad.runtime.versions import is_compiling, is_transformed

Joiner = Callable[[Tensor, Tensor], Tensor]

_NAMES = "targets target_lengths input_lengths"
# A CPU's pieces should stay in its cache, and a GPU's be worth their launches.
_CPU_CELLS, _GPU_CELLS = 1 << 11, 1 << 15


@contextlib.contextmanager
def _no_shared_casts() -> Iterator[None]:
    """With autocast's cache, the pieces' gradients for a weight would be summed in a half type."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)


def _logits(joiner: Joiner, frames: Tensor, positions: Tensor, classes: int | None) -> Tensor:
    with contextlib.nullcontext() if is_compiling() else _no_shared_casts():
        logits = joiner(frames[None, :, None], positions[None, None])
    check_floats("the joiner's result", logits)
    sizes = 1, frames.shape[0], positions.shape[0]
    if logits.dim() != 4 or logits.shape[:3] != sizes or classes not in (None, logits.shape[3]):
        raise ValueError(
            f"the joiner must return (n, t, u, C) = {(*sizes, classes or 'C')} logits for this "
            f"piece, but returned {tuple(logits.shape)}"
        )
    return logits


def _split(values: Tensor, most: int) -> tuple[Tensor, ...]:
    """Into parts of about one size."""
    return values.chunk(-(-values.shape[0] // most))


class _Pieces:
    """Scores pieces. The first shows how many classes there are, and so which targets are valid."""

    def __init__(self, joiner: Joiner, blank: int, targets: Tensor, boundary: Tensor, frames: int):
        self.joiner, self.blank, self.frames = joiner, blank, frames
        self.targets, self.boundary, self.classes = targets, boundary, 0

    def _begin(self, logits: Tensor) -> None:
        self.classes, self.dtype = logits.shape[3], result_dtype(logits)
        checks.check_size(self.frames, self.targets.shape[1] + 1, self.classes)
        self.blank = checks.checked_blank("blank", self.blank, self.classes)
        self.labels, self.boundary = checks.checked_targets(
            self.targets, self.boundary, None, self.frames, self.classes, self.blank, _NAMES,
            logits.device,
        )  # fmt: skip
        if isinstance(self.joiner, DistributedDataParallel):  # each call talks to the other ranks
            self.joiner = self.joiner.module

    def _of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        cells = labels.expand(logits.shape[:3]).contiguous()
        return torch.cat(list(softmax_scores(logits, cells, self.blank, 0, -1.0)))

    def _of_inputs(self, frames: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        return self._of_logits(_logits(self.joiner, frames, positions, self.classes), labels)

    def scores(self, frames: Tensor, positions: Tensor, row: int, first: int) -> Tensor:
        """(2, t, u): emit and blank."""
        place = row, slice(first, first + positions.shape[0])
        if not self.classes:
            logits = _logits(self.joiner, frames, positions, None)
            self._begin(logits)
            return self._of_logits(logits, self.labels[place])
        # torch.func has no checkpoints.
        if not torch.is_grad_enabled() or (not is_compiling() and is_transformed()):
            return self._of_inputs(frames, positions, self.labels[place])
        scores: Tensor = checkpoint(
            self._of_inputs, frames, positions, self.labels[place], use_reentrant=False
        )
        return scores

    def nothing(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        """A 0 that gives the joiner a gradient when there are no frames, as other ranks expect."""
        frame, position = (pad(x.flatten(0, 1)[:0], (0, 0, 0, 1)) for x in (encoded, decoded))
        logits = _logits(self.joiner, frame, position, None)
        self._begin(logits)
        return logits[:0].sum(dtype=self.dtype)


def _without_padding(encoded: Tensor, decoded: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros in the padding, for when the lengths cannot decide the pieces."""
    frames, positions = (torch.arange(x.shape[1], device=x.device) for x in (encoded, decoded))
    ends = boundary.to(encoded.device)
    return (
        encoded.masked_fill((frames >= ends[:, 3:])[:, :, None], 0.0),
        decoded.masked_fill((positions > ends[:, 2:3])[:, :, None], 0.0),
    )


def _row_scores(pieces: _Pieces, row: int, frames: Tensor, positions: Tensor, most: int) -> Tensor:
    columns, first = [], 0
    for some in _split(positions, most):
        parts = _split(frames, most // some.shape[0])
        columns.append(torch.cat([pieces.scores(part, some, row, first) for part in parts], 1))
        first += some.shape[0]
    return torch.cat(columns, 2)


def of_joiner(
    encoded: Tensor,
    decoded: Tensor,
    joiner: Joiner,
    targets: Integers,
    lengths: tuple[Integers, Integers],
    blank: int,
    piece_cells: Any,
) -> Bands:
    check_floats("encoder_out", encoded, 3, "(N, T, E)")
    check_floats("decoder_out", decoded, 3, "(N, U + 1, D)")
    check_same_device("decoder_out", decoded, "encoder_out", encoded)
    (rows, frames, _), width = encoded.shape, decoded.shape[1]
    if decoded.shape[0] != rows or not width:
        raise ValueError(
            f"decoder_out must have shape ({rows}, U + 1, D), but has {tuple(decoded.shape)}"
        )
    checks.check_size(frames, width)
    default = _CPU_CELLS if encoded.device.type == "cpu" else _GPU_CELLS
    if (most := default if piece_cells is None else as_int("piece_cells", piece_cells)) < 1:
        raise ValueError(f"piece_cells must be at least 1, not {most}")
    targets = checks.shaped_integers("targets", targets, "(N, U)", rows, width - 1)
    boundary = checks.boundary_from_lengths(_NAMES, *lengths, encoded)
    if is_compiling() or is_transformed():
        ends = [[width - 1, frames]] * rows
        encoded, decoded = _without_padding(encoded, decoded, boundary)
    else:
        targets, boundary = to_host(targets, boundary)
        ends = checks.host_boundary(boundary.numpy(), rows, width - 1, frames, _NAMES)[
            :, 2:
        ].tolist()

    pieces, by_row = _Pieces(joiner, blank, targets, boundary, frames), {}
    # unbind and split, unlike indexing, make one gradient for all of their parts.
    inputs = zip(encoded.unbind(), decoded.unbind(), ends, strict=True)
    for row, (x, y, (count, length)) in enumerate(inputs):
        if length:
            scores = _row_scores(pieces, row, x[:length], y[: count + 1], most)
            by_row[row] = pad(scores, (0, width - count - 1, 0, frames - length))
    if by_row:
        unused = torch.zeros_like(next(iter(by_row.values())))
        both = torch.stack([by_row.get(row, unused) for row in range(rows)], 1)
    else:
        both = pieces.nothing(encoded, decoded).expand(2, rows, frames, width)
    starts = pieces.boundary.new_zeros((rows, frames))
    emit, stay = both.unbind()
    return Bands(emit, stay, starts, pieces.boundary, pieces.dtype)
