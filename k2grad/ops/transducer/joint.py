"""The bands of a full lattice from a joiner, which runs on one piece of the batch at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.bands import Bands
from k2grad.ops.transducer.inputs import result_dtype
from k2grad.ops.transducer.joiner import Joiner, Record, Watch, logits_of
from k2grad.ops.transducer.operations import softmax_scores
from k2grad.runtime.checks import Integers, as_int, check_floats, check_same_device
from k2grad.runtime.devices import move, to_host
from k2grad.runtime.function import Context, as_function
from k2grad.runtime.versions import TRACES_MODES, is_compiling, is_transformed

_Region = tuple[slice, slice, slice]  # a piece's rows, frames and positions

_NAMES = checks.Names("targets", "target_lengths", "input_lengths")
# A CPU's pieces should stay in its cache, and a GPU's be worth their launches.
_CPU_CELLS, _GPU_CELLS = 1 << 11, 1 << 15


class _Setting(NamedTuple):
    """What can be known once the first piece has shown how many classes there are."""

    joiner: Joiner
    classes: int
    dtype: torch.dtype
    blank: int
    labels: Tensor
    boundary: Tensor
    options: tuple[Any, ...]  # the softmax's last three

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(2, n, t, u), with an axis more for any durations: emit and blank."""
        cells = labels[:, None].expand(logits.shape[:3]).contiguous()
        return torch.stack(list(softmax_scores(logits, cells, self.blank, 0, *self.options)))

    def scores(self, frames: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        return self.of_logits(logits_of(self.joiner, frames, positions, self.classes), labels)


class _Call(NamedTuple):
    joiner: Joiner
    blank: int
    targets: Tensor
    boundary: Tensor
    frames: int
    durations: list[int]
    fastemit_lambda: float

    def first(self, frames: Tensor, positions: Tensor, watch: Any) -> tuple[Tensor, _Setting]:
        """The first piece's logits, and the setting that they decide. It keeps its activations."""
        with watch:
            logits = logits_of(self.joiner, frames, positions, None)
        classes, joiner = checks.token_count(logits.shape[3], self.durations), self.joiner
        checks.check_size(self.frames, self.targets.shape[1] + 1, classes)
        blank = checks.checked_blank("blank", self.blank, classes)
        labels, boundary, _, _ = checks.checked_targets(
            self.targets,
            self.boundary,
            None,
            [self.frames, 0, classes, blank],
            _NAMES,
            logits.device,
        )
        # Each call of the wrapper talks to the other ranks, which have other numbers of pieces.
        if not is_compiling() and isinstance(joiner, DistributedDataParallel):
            joiner = joiner.module
        dtype, options = result_dtype(logits), (len(self.durations), -1.0, self.fastemit_lambda)
        return logits, _Setting(joiner, logits.shape[3], dtype, blank, labels, boundary, options)


class _Replay:
    """Scores a piece. When backward calls it again, it makes sure that the joiner did the same."""

    def __init__(self, setting: _Setting, record: Record, region: _Region) -> None:
        self.setting, self.record, self.region = setting, record, region
        self.number = record.note_random_state()

    def __call__(self, frames: Tensor, positions: Tensor) -> Tensor:
        setting, labels = self.setting, self.setting.labels[self.region[0], self.region[2]]
        if self.record.scores is None:
            return setting.scores(frames, positions, labels)
        with self.record.repeating(self.number):
            logits = logits_of(setting.joiner, frames, positions, setting.classes)
        scores = setting.of_logits(logits, labels)
        self.record.compare(self.region, scores, logits, setting.blank)
        return scores


class _Write:
    """Puts a piece's scores in their place. Torch's own assignment would copy each gradient."""

    @staticmethod
    def forward(ctx: Context, bands: Tensor, scores: Tensor, region: _Region) -> Tensor:
        ctx.region = (slice(None), *region)
        ctx.mark_dirty(bands)
        bands[ctx.region] = scores
        return bands

    backward = staticmethod(lambda ctx, grad: (grad, grad[ctx.region], None))


_write: Callable[[Tensor, Tensor, _Region], Tensor] = as_function(_Write)


def _groups(ends: list[list[int]], most: int) -> Iterator[tuple[slice, int, int]]:
    """Single rows, or runs of them within `most` cells and with little padding; and their sizes.

    The first row is alone, as the first piece keeps its activations.
    """
    start, frames, width, cells = 0, 0, 0, 0
    for row, (symbols, length) in enumerate(ends):
        longer, wider = max(frames, length), max(width, symbols + 1)
        cells += length * (symbols + 1)
        is_full = (row + 1 - start) * longer * wider >= min(most, cells + most // 8)
        if row == 1 or (row > start and is_full):
            yield slice(start, row), frames, width
            start, longer, wider, cells = row, length, symbols + 1, length * (symbols + 1)
        frames, width = longer, wider
    if ends:
        yield slice(start, len(ends)), frames, width


def _runs(size: int, most: int) -> list[slice]:
    """Of about one length."""
    step = -(-size // -(-size // most)) if size else 1
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _parts(values: Tensor, runs: list[slice], axis: int) -> tuple[Tensor, ...]:
    """`split`, unlike indexing, makes one gradient for all of its parts."""
    sizes = [run.stop - run.start for run in runs]
    if sizes == [values.shape[axis]]:
        return (values,)
    return torch.split(values, [*sizes, values.shape[axis] - sum(sizes)], axis)[:-1]


def _pieces(
    encoded: Tensor, decoded: Tensor, groups: list[tuple[slice, int, int]], most: int
) -> Iterator[tuple[_Region, Tensor, Tensor]]:
    runs = [rows for rows, _, _ in groups]
    by_group = zip(groups, _parts(encoded, runs, 0), _parts(decoded, runs, 0), strict=True)
    for (rows, frames, width), x, y in by_group:
        columns = _runs(width, most)
        for across, positions in zip(columns, _parts(y, columns, 1), strict=True):
            times = _runs(frames, most // positions.shape[1])
            for down, some in zip(times, _parts(x, times, 1), strict=True):
                yield (rows, down, across), some, positions


def _without_padding(encoded: Tensor, decoded: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros in the padding, for pieces that hold some."""
    frames, positions = (torch.arange(x.shape[1], device=x.device) for x in (encoded, decoded))
    ends = move(boundary, encoded.device)
    return (
        encoded.masked_fill((frames >= ends[:, 3:])[:, :, None], 0.0),
        decoded.masked_fill((positions > ends[:, 2:3])[:, :, None], 0.0),
    )


def _no_scores(call: _Call, encoded: Tensor, decoded: Tensor) -> tuple[Tensor, _Setting]:
    """No row has a frame, but other ranks still expect a gradient for the joiner."""
    frame, position = (pad(x.flatten(0, 1)[:0], (0, 0, 0, 1))[None] for x in (encoded, decoded))
    logits, setting = call.first(frame, position, contextlib.nullcontext())
    columns = [len(call.durations)] if call.durations else []
    shape = 2, *encoded.shape[:2], decoded.shape[1], *columns
    return logits[:0].sum(dtype=setting.dtype).expand(shape), setting


def _eager_scores(
    call: _Call, encoded: Tensor, decoded: Tensor, most: int
) -> tuple[Tensor, _Setting]:
    (rows, frames, _), width = encoded.shape, decoded.shape[1]
    targets, boundary = to_host(call.targets, call.boundary)
    call = call._replace(targets=targets, boundary=boundary)
    ends = checks.host_boundary(boundary.numpy(), rows, width - 1, frames, _NAMES)[:, 2:].tolist()
    groups = list(_groups(ends, 0 if encoded.is_cpu else most))
    if any(end != [wide - 1, long] for run, long, wide in groups for end in ends[run]):
        encoded, decoded = _without_padding(encoded, decoded, boundary)
    pieces = list(_pieces(encoded, decoded, groups, most))
    if not pieces:
        return _no_scores(call, encoded, decoded)
    record, watch, (region, *piece) = (
        Record(len(pieces), encoded.device),
        Watch(call.joiner),
        pieces[0],
    )
    logits, setting = call.first(piece[0], piece[1], watch)
    scores = setting.of_logits(logits, setting.labels[region[0], region[2]])
    bands = _write(scores.new_zeros((2, rows, frames, width, *scores.shape[4:])), scores, region)
    del logits
    # From torch 2.1, a replay would end before its check.
    with getattr(checkpoint, "set_checkpoint_early_stop", contextlib.nullcontext)(False):
        for region, *piece in pieces[1:]:
            scores = checkpoint.checkpoint(
                _Replay(setting, record, region), *piece,
                use_reentrant=False, preserve_rng_state=not encoded.is_cpu,
            )  # fmt: skip
            bands = _write(bands, scores, region)
    record.close(bands, watch)
    return bands, setting


def _traced_scores(
    call: _Call, encoded: Tensor, decoded: Tensor, most: int
) -> tuple[Tensor, _Setting]:
    """The lengths cannot decide the pieces here, so each is a run of frames of all the rows.

    Each number of pieces is a compiled graph, so there are only three.
    """
    if not encoded.shape[0] or not call.frames:
        return _no_scores(call, encoded, decoded)
    encoded, decoded = _without_padding(encoded, decoded, call.boundary)
    cells = encoded.shape[0] * call.frames * decoded.shape[1]
    wanted = min((cells + most - 1) // most, call.frames // 4)
    count = 1 if wanted < 3 else 16 if wanted < 64 else 64
    step = call.frames if count == 1 else max((call.frames + count - 1) // count, 2)
    times = torch.arange(count * step, device=encoded.device)
    pieces = encoded[:, times.clamp(max=call.frames - 1).view(count, step)].unbind(1)
    watch = Watch(call.joiner) if TRACES_MODES or not is_compiling() else contextlib.nullcontext()
    logits, setting = call.first(pieces[0], decoded, watch)
    scores = [setting.of_logits(logits, setting.labels)]
    for piece in pieces[1:]:
        arguments = piece, decoded, setting.labels
        if is_compiling() and torch.is_grad_enabled():
            scores.append(checkpoint.checkpoint(setting.scores, *arguments, use_reentrant=False))
        else:  # torch.func has no checkpoints
            scores.append(setting.scores(*arguments))
    real = torch.arange(call.frames, device=encoded.device)
    return torch.cat(scores, 2).index_select(2, real), setting


def of_joiner(
    encoded: Tensor,
    decoded: Tensor,
    joiner: Joiner,
    targets: Integers,
    lengths: tuple[Integers, Integers],
    blank: int,
    piece_cells: object,
    durations: list[int],
    fastemit_lambda: float,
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
    fastemit_lambda = checks.checked_weight("fastemit_lambda", fastemit_lambda)
    call = _Call(joiner, blank, targets, boundary, frames, durations, fastemit_lambda)
    if is_compiling() or is_transformed():
        scores, setting = _traced_scores(call, encoded, decoded, most)
    else:
        scores, setting = _eager_scores(call, encoded, decoded, most)
    emit, stay = scores.unbind()
    return Bands(emit, stay, None, setting.boundary, width - 1, setting.dtype, durations)
