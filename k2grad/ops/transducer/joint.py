"""The bands of a full lattice from a joiner, which runs on one piece of a row at a time."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.bands import Bands, result_dtype
from k2grad.ops.transducer.operations import softmax_scores
from k2grad.runtime.checks import Integers, as_int, check_floats, check_same_device
from k2grad.runtime.devices import to_host
from k2grad.runtime.versions import is_compiling, is_transformed

Joiner = Callable[[Tensor, Tensor], Tensor]
_Place = tuple[int, slice, slice]  # a piece's row, frames and positions

_NAMES = checks.Names("targets", "target_lengths", "input_lengths")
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


def _split(values: Tensor, most: int) -> Iterator[tuple[slice, Tensor]]:
    """Parts of about one size, and where each lies."""
    start = 0
    for part in values.chunk(-(-values.shape[0] // most)):
        yield slice(start, start + part.shape[0]), part
        start += part.shape[0]


def _scores(logits: Tensor, labels: Tensor, blank: int) -> Tensor:
    """(2, t, u): emit and blank."""
    cells = labels.expand(logits.shape[:3]).contiguous()
    return torch.cat(list(softmax_scores(logits, cells, blank, 0, -1.0)))


class _Setting(NamedTuple):
    """What can be known once the first piece has shown how many classes there are."""

    joiner: Joiner
    classes: int
    dtype: torch.dtype
    blank: int
    labels: Tensor
    boundary: Tensor

    def scores(self, frames: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        return _scores(_logits(self.joiner, frames, positions, self.classes), labels, self.blank)


class _Record:
    """What the forward call saw. Copies for each piece would lie scattered, and bloat the heap."""

    def __init__(self) -> None:
        self.scores: Tensor | None = None  # (2, N, T, U + 1), once the call has ended
        self._random_state: Any = None

    def random_state(self) -> Any:
        if (state := random.getstate()) != self._random_state:
            self._random_state = state
        return self._random_state


class _Replay:
    """Scores a piece. When backward calls it again, it makes sure that the joiner did the same."""

    def __init__(self, setting: _Setting, record: _Record, place: _Place) -> None:
        self.setting, self.record, self.place = setting, record, place
        self.random_state = record.random_state()

    def __call__(self, frames: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        if self.record.scores is None:
            return self.setting.scores(frames, positions, labels)
        present = random.getstate()  # the checkpoint sees to torch's generators only
        random.setstate(self.random_state)
        try:
            logits = _logits(self.setting.joiner, frames, positions, self.setting.classes)
        finally:
            random.setstate(present)
        scores = _scores(logits, labels, self.setting.blank)
        slack = max(16 * torch.finfo(logits.dtype).eps, 1e-4)
        before = self.record.scores[(slice(None), *self.place)]
        is_same = torch.isclose(scores.detach(), before, slack, slack, equal_nan=True).all()
        if not logits.is_cpu:  # an error would need a wait for each piece
            logits.data[..., self.setting.blank].add_(torch.where(is_same, 0.0, math.nan))
        elif not is_same:
            raise RuntimeError(
                "k2grad: the joiner gave other logits in backward than in the forward call of "
                "joint_rnnt_loss; its weights and its mode must not change in between"
            )
        return scores


def _checkpointed(setting: _Setting, record: _Record, place: _Place, *piece: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or (not is_compiling() and is_transformed()):
        return setting.scores(*piece)  # torch.func has no checkpoints
    if is_compiling():
        scores: Tensor = checkpoint.checkpoint(setting.scores, *piece, use_reentrant=False)
        return scores
    # From torch 2.1, a replay would end before its check.
    with getattr(checkpoint, "set_checkpoint_early_stop", contextlib.nullcontext)(False):
        scores = checkpoint.checkpoint(_Replay(setting, record, place), *piece, use_reentrant=False)
    return scores


class _Pieces:
    """Scores pieces. The first keeps its activations, and the others are run again in backward."""

    def __init__(
        self, joiner: Joiner, blank: int, targets: Tensor, boundary: Tensor, frames: int
    ) -> None:
        self.given = joiner, blank, targets, boundary, frames
        self.setting: _Setting | None = None
        self.record = _Record()

    def first(self, frames: Tensor, positions: Tensor) -> tuple[Tensor, _Setting]:
        """The first piece's logits, and the setting that they decide."""
        joiner, blank, targets, boundary, length = self.given
        logits = _logits(joiner, frames, positions, None)
        classes = logits.shape[3]
        checks.check_size(length, targets.shape[1] + 1, classes)
        blank = checks.checked_blank("blank", blank, classes)
        checked = checks.checked_targets(
            targets, boundary, None, length, classes, blank, list(_NAMES), logits.device
        )
        # Each call of the wrapper talks to the other ranks, which have other numbers of pieces.
        if not is_compiling() and isinstance(joiner, DistributedDataParallel):
            joiner = joiner.module
        self.setting = _Setting(joiner, classes, result_dtype(logits), blank, *checked)
        return logits, self.setting

    def scores(self, frames: Tensor, positions: Tensor, place: _Place) -> Tensor:
        if self.setting is None:
            logits, setting = self.first(frames, positions)
            return _scores(logits, setting.labels[place[0], place[2]], setting.blank)
        labels = self.setting.labels[place[0], place[2]]
        return _checkpointed(self.setting, self.record, place, frames, positions, labels)


def _without_padding(encoded: Tensor, decoded: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros in the padding, for when the lengths cannot decide the pieces."""
    frames, positions = (torch.arange(x.shape[1], device=x.device) for x in (encoded, decoded))
    ends = boundary.to(encoded.device)
    return (
        encoded.masked_fill((frames >= ends[:, 3:])[:, :, None], 0.0),
        decoded.masked_fill((positions > ends[:, 2:3])[:, :, None], 0.0),
    )


def _row_scores(pieces: _Pieces, row: int, frames: Tensor, positions: Tensor, most: int) -> Tensor:
    columns = []
    for across, some in _split(positions, most):
        parts = _split(frames, most // some.shape[0])
        column = [pieces.scores(part, some, (row, down, across)) for down, part in parts]
        columns.append(torch.cat(column, 1))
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
        checked = checks.host_boundary(boundary.numpy(), rows, width - 1, frames, _NAMES)
        ends = checked[:, 2:].tolist()

    pieces, by_row = _Pieces(joiner, blank, targets, boundary, frames), {}
    # unbind and split, unlike indexing, make one gradient for all of their parts.
    inputs = zip(encoded.unbind(), decoded.unbind(), ends, strict=True)
    for row, (x, y, (count, length)) in enumerate(inputs):
        if length:
            scores = _row_scores(pieces, row, x[:length], y[: count + 1], most)
            by_row[row] = pad(scores, (0, width - count - 1, 0, frames - length))
    if pieces.setting is not None:
        setting, unused = pieces.setting, torch.zeros_like(next(iter(by_row.values())))
        both = torch.stack([by_row.get(row, unused) for row in range(rows)], 1)
    else:  # no row has a frame, but other ranks still expect a gradient for the joiner
        frame, position = (pad(x.flatten(0, 1)[:0], (0, 0, 0, 1)) for x in (encoded, decoded))
        logits, setting = pieces.first(frame, position)
        both = logits[:0].sum(dtype=setting.dtype).expand(2, rows, frames, width)
    pieces.record.scores = both.detach()
    emit, stay = both.unbind()
    starts = setting.boundary.new_zeros((rows, frames))
    return Bands(emit, stay, starts, setting.boundary, setting.dtype)
