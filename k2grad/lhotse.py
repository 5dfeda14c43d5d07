"""Between lhotse's seconds and a model's frames: segments one way, and word times the other."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.checks import checked_arrays
from k2grad.backend.lookup import backend_of
from k2grad.decoding.batches import check_positive
from k2grad.decoding.results import DIGITS, timed_words
from k2grad.ops.index.functions import ragged_parts
from k2grad.runtime.checks import Integers, as_int, as_integers, check_floats, one_per_row
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import eager_on_old_torch

if TYPE_CHECKING:
    from lhotse import SupervisionSegment, SupervisionSet
    from lhotse.cut import Cut
    from lhotse.supervision import AlignmentItem

__all__ = [
    "aligned_items",
    "decoded_items",
    "recording_supervisions",
    "supervision_segments",
    "with_alignments",
]

Batch: TypeAlias = Mapping[str, Any]
"""What lhotse's `K2SpeechRecognitionDataset` returns."""
# The keys of a start and a duration, and the time axis of the inputs that go with them.
_UNITS = (("start_frame", "num_frames", -2), ("start_sample", "num_samples", -1))
_MOST_PADDING = 1.25  # a model may give so many times the frames that its input accounts for


class Symbols(Protocol):
    """The symbol of each label: a list, a dict or a SymbolTable."""

    def __getitem__(self, label: int, /) -> object: ...


@eager_on_old_torch
def supervision_segments(
    batch: Batch, subsampling_factor: float, output_lengths: Integers, *, allow_truncate: int = 3
) -> Tensor:
    """A batch of B rows and S supervisions -> (S, 3) segments of the model's output frames.

    Each start and duration is divided by the factor, rounded down, and clipped to its row's output
    length. A supervision that is shorter than a frame has duration 0.

    Args:
        batch: The dict from a `K2SpeechRecognitionDataset`, of features or of samples. Its cuts may
            be concatenated.
        subsampling_factor: The input frames or samples for one output frame, such as 320 for
            wav2vec2. It is at least 1, and need not be whole.
        output_lengths: (B,): the output frames of each row, without padding.
        allow_truncate: How many output frames a supervision may run past its row.

    Returns:
        Int32, on the CPU: a row, a start and a duration for each supervision, in the batch's order.

    Raises:
        ValueError: A supervision runs further than that, or the outputs are far longer than the
            inputs over the factor. The message suggests the right factor.
        TypeError: `batch` is not such a dict.

    Examples:
        >>> import k2grad
        >>> spans = {"sequence_idx": [0, 0], "start_frame": [20, 140], "num_frames": [100, 160]}
        >>> k2grad.lhotse.supervision_segments({"supervisions": spans}, 4, [74]).tolist()
        [[0, 5, 25], [0, 35, 39]]
    """
    factor = _as_factor(subsampling_factor)
    if as_int("allow_truncate", allow_truncate) < 0:
        raise ValueError(f"allow_truncate cannot be negative, but is {allow_truncate}")
    rows, starts, durations, time_axis = _intervals(batch)
    lengths = _checked_lengths(batch, output_lengths, rows)

    limits = lengths[rows]
    firsts, sizes = (
        (x * factor.denominator).div(factor.numerator, rounding_mode="floor")
        for x in (starts, durations)
    )
    ends = firsts + sizes
    inputs = batch.get("inputs")
    for i in (ends - limits > allow_truncate).nonzero().flatten().tolist():
        size = inputs.shape[time_axis] if isinstance(inputs, Tensor) else (starts + durations).max()
        raise ValueError(
            f"{_describe(batch, i)} ends at output frame {int(ends[i])}, but row {int(rows[i])} "
            f"has only {int(limits[i])}, and allow_truncate is {allow_truncate}; "
            + _advice(float(factor), int(size), int(lengths.max()))
        )
    if isinstance(inputs, Tensor) and len(rows):
        # A factor that is too large overruns nothing: it leaves the end of every row unscored.
        size = max(*inputs.shape[1:], int((starts + durations).max()))
        if lengths.max() > _MOST_PADDING * size / factor + max(allow_truncate, 3):
            raise ValueError(_advice(float(factor), size, int(lengths.max())))
    firsts, ends = firsts.clamp(min=0).minimum(limits), ends.clamp(min=0).minimum(limits)
    # k2 wants even an empty segment to start on a frame.
    inside = firsts.minimum((limits - 1).clamp(min=0))
    return torch.stack([rows, inside, ends - firsts], dim=1).int()


def _as_factor(value: float) -> Fraction:
    """Exact, because in floats 33 / 1.1 is just under 30."""
    try:
        is_valid = 1 <= value < math.inf
    except TypeError:
        raise TypeError(f"subsampling_factor must be a number, not {value!r}") from None
    if not is_valid:
        raise ValueError(
            "subsampling_factor is the input frames or samples for one output frame, so it must "
            f"be finite and at least 1, but is {value}"
        )
    return Fraction(float(value)).limit_denominator(10**6)


def _supervisions(batch: Batch) -> Batch:
    found = batch.get("supervisions") if isinstance(batch, Mapping) else None
    if not isinstance(found, Mapping) or "sequence_idx" not in found:
        raise TypeError(
            "batch must be the whole dict from a K2SpeechRecognitionDataset, which has "
            "batch['supervisions']['sequence_idx']"
        )
    return found


def _intervals(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each supervision's row, start and duration, in the inputs' units; and their time axis."""
    supervisions = _supervisions(batch)
    for start, duration, time_axis in _UNITS:
        if start in supervisions and duration in supervisions:
            keys = ("sequence_idx", start, duration)
            rows, starts, durations = (as_integers(k, supervisions[k]).cpu().long() for k in keys)
            if rows.dim() != 1 or not rows.shape == starts.shape == durations.shape:
                raise ValueError(
                    f"{', '.join(keys)} must have one entry a supervision; "
                    "does the DataLoader have batch_size=None?"
                )
            return rows, starts, durations.clamp(min=0), time_axis
    raise ValueError(
        "batch['supervisions'] must have start_frame and num_frames, or start_sample and "
        f"num_samples, but has {', '.join(supervisions)}"
    )


def _checked_lengths(batch: Batch, output_lengths: Integers, rows: Tensor) -> Tensor:
    lengths, inputs = as_integers("output_lengths", output_lengths), batch.get("inputs")
    count = len(inputs) if isinstance(inputs, Tensor) else lengths.numel()
    lengths = one_per_row("output_lengths", lengths, count).cpu().long()
    for row in (lengths < 0).nonzero().flatten().tolist():
        raise ValueError(f"output_lengths[{row}] is {int(lengths[row])}; it cannot be negative")
    for i in ((rows < 0) | (rows >= count)).nonzero().flatten().tolist():
        raise IndexError(
            f"{_describe(batch, i)} is in row {int(rows[i])}, but output_lengths has {count} rows"
        )
    return lengths


def _indexes_in_cuts(batch: Batch) -> list[int]:
    """Which of its cut's supervisions each of the batch's is."""
    rows = as_integers("sequence_idx", _supervisions(batch)["sequence_idx"]).tolist()
    firsts: dict[int, int] = {}
    return [i - firsts.setdefault(row, i) for i, row in enumerate(rows)]


def _describe(batch: Batch, i: int) -> str:
    supervisions = _supervisions(batch)
    if "cut" in supervisions:
        cut = supervisions["cut"][i]
        own = cut.supervisions[_indexes_in_cuts(batch)[i]]
        return f"supervision {i} ({own.id!r}, of cut {cut.id!r})"
    if "text" in supervisions:
        return f"supervision {i} ({str(supervisions['text'][i])[:60]!r})"
    return f"supervision {i}"


def _advice(factor: float, num_inputs: int, num_outputs: int) -> str:
    if not num_outputs:
        return "output_lengths must be the number of frames that the model gave for each row"
    if not (likely := num_inputs / num_outputs).is_integer():
        # Convolutions lose up to three frames at the edges, so take the roundest factor that fits.
        lowest, highest = num_inputs / (num_outputs + 3), num_inputs // max(num_outputs - 1, 1)
        rounded = round(likely, 0 if math.isclose(likely, round(likely), rel_tol=0.1) else 1)
        likely = max(range(math.ceil(lowest), highest + 1), key=lambda n: n & -n, default=rounded)
    likely = max(likely, 1)
    evidence = f"an input of length {num_inputs} gave {num_outputs} output frames"
    if likely == factor:
        return (
            f"subsampling_factor={factor:g} looks right ({evidence}), so check the supervision's "
            "times and the order of output_lengths"
        )
    return f"{evidence}: should subsampling_factor be {likely:g}, not {factor:g}?"


def _lhotse_supervision() -> Any:
    try:
        from lhotse import supervision
    except ImportError as error:
        raise ImportError(
            f"this needs lhotse ({error}); in k2grad's clone, run: pip install '.[lhotse]'"
        ) from error
    return supervision


def _symbol(name: str, table: Symbols, label: int) -> str:
    try:
        return str(table[label])
    except (KeyError, IndexError):
        raise IndexError(f"{name} has no symbol for label {label}") from None


def _item(symbol: str, start: float, end: float, score: float | None = None) -> AlignmentItem:
    if symbol.split() != [symbol]:
        raise ValueError(f"the symbol {symbol!r} is empty or has a space, which would break a CTM")
    times = round(float(start), DIGITS), round(float(end - start), DIGITS)
    return _lhotse_supervision().AlignmentItem(symbol, *times, score)


@eager_on_old_torch
def aligned_items(
    labels: Tensor,
    tokens: Symbols,
    frame_shift: float,
    *,
    log_probs: Tensor | None = None,
    blank: int = 0,
    word_boundary: str | None = None,
) -> list[list[AlignmentItem]]:
    """(N, T) labels from `forced_align` -> each row's tokens or words, with their times.

    Args:
        labels: (N, T): a class for each frame, and -1 on padding.
        tokens: The symbol of each class.
        frame_shift: The seconds in an output frame.
        log_probs: (N, T): the second result of `forced_align`. With it, an item's score is the mean
            probability on its non-blank frames.
        blank: The class of the blank.
        word_boundary: The model's mark, such as "|" or "▁". With it the items are words, and a new
            one begins at each token that is, or starts with, the mark.

    Returns:
        A list of items for each row, timed from its first frame. With no path, it is empty.

    Raises:
        IndexError: A label has no symbol.
        ValueError: A shape is wrong, or a symbol has a space, which would break a CTM file.
        ImportError: lhotse is not installed.
    """
    check_positive("frame_shift", frame_shift)
    paths = as_integers("labels", labels).cpu().numpy()
    if paths.ndim != 2:
        raise ValueError(f"labels must have shape (N, T), but has {paths.shape}")
    if log_probs is not None:
        check_floats("log_probs", log_probs)
        if log_probs.shape != paths.shape:
            raise ValueError(
                f"log_probs must have the shape of labels, {paths.shape}, as forced_align returns "
                f"it, but has {tuple(log_probs.shape)}"
            )
    scores = 0.0 * paths if log_probs is None else log_probs.detach().cpu().double().numpy()

    result = []
    for path, row in zip(paths, scores, strict=True):
        edges = np.flatnonzero(np.diff(np.r_[-2, np.maximum(path, -1), -2]))
        texts, owners = [""], np.full(len(path), -1)
        for first, end in itertools.pairwise(edges.tolist()):
            if path[first] < 0 or path[first] == blank:
                continue
            symbol = _symbol("tokens", tokens, int(path[first]))
            if not word_boundary or symbol.startswith(word_boundary):
                texts.append("")
            if text := symbol.removeprefix(word_boundary or ""):
                texts[-1] += text
                owners[first:end] = len(texts) - 1
        frames = np.flatnonzero(owners >= 0)
        words = timed_words(texts, owners[frames], frames, row[frames], frame_shift)
        spans = (word for word in words if word.text)
        result.append([_item(*x[:3], None if log_probs is None else x.confidence) for x in spans])
    return result


@eager_on_old_torch
def decoded_items(
    paths: Fsa, words: Symbols, frame_shift: float, *, silent: Sequence[int] = (0,)
) -> list[list[AlignmentItem]]:
    """N best paths, with an arc for each frame -> each one's words, with their times.

    A word lasts from the frame that outputs it to the last frame, before the next word, whose label
    is not `silent`. So the times are exact for a graph that outputs each word on its first token,
    and can be late for a determinized one.

    Args:
        paths: An FsaVec from `shortest_path`, whose `aux_labels` are words.
        words: The symbol of each word.
        frame_shift: The seconds in an output frame.
        silent: The labels that are no part of a word, such as the blank.

    Returns:
        A list of items for each path, timed from its first frame. They have no score.

    Raises:
        ValueError: The graphs are not linear, or have no `aux_labels`.
        IndexError: A word has no symbol.
        ImportError: lhotse is not installed.
    """
    check_positive("frame_shift", frame_shift)
    values, state_splits, arc_splits = checked_arrays(backend_of("paths", paths).read_arcs(paths))
    if (np.diff(arc_splits) > 1).any() or (values[:, 1] != values[:, 0] + 1).any():
        raise ValueError("paths must be linear graphs; call shortest_path on the lattices first")
    outputs = getattr(paths, "aux_labels", None)
    if outputs is None:
        raise ValueError("paths has no aux_labels, so the decoding graph outputs no words")
    if isinstance(outputs, Tensor):
        arcs = torch.arange(len(outputs))
    else:
        outputs, arcs, _ = ragged_parts("aux_labels", outputs)
    starts, ids = (x[(outputs > 0).to(x.device)].cpu().numpy() for x in (arcs, outputs))
    sounding = np.r_[-1, np.flatnonzero(~np.isin(values[:, 2], [-1, *silent]))]

    result = []
    for origin, stop in itertools.pairwise(arc_splits[state_splits].tolist()):
        own = slice(*np.searchsorted(starts, [origin, stop]))
        firsts = starts[own]
        nexts = np.r_[firsts, stop - 1][1:]  # the final arc takes no frame
        ends = np.maximum(sounding[np.searchsorted(sounding, nexts) - 1] + 1, firsts)
        spans = (np.column_stack([firsts, ends]) - origin) * frame_shift
        symbols = (_symbol("words", words, word) for word in ids[own].tolist())
        result.append([_item(symbol, *span) for symbol, span in zip(symbols, spans, strict=True)])
    return result


def recording_supervisions(cut: Cut) -> list[SupervisionSegment]:
    """A cut -> its supervisions, each timed from the start of its own recording.

    Args:
        cut: Any cut. It may be padded, mixed or concatenated.

    Returns:
        Copies of `cut.supervisions`, in their order.
    """
    if not hasattr(cut, "tracks"):
        return [supervision.with_offset(cut.start) for supervision in cut.supervisions]
    audible = [track for track in cut.tracks if not getattr(track, "mute", False)] or cut.tracks
    return [supervision for track in audible for supervision in recording_supervisions(track.cut)]


@eager_on_old_torch
def with_alignments(
    batch: Batch,
    segments: Tensor,
    items: Sequence[Sequence[AlignmentItem]],
    frame_shift: float,
    *,
    kind: str = "word",
) -> SupervisionSet:
    """A batch and S lists of items -> its S supervisions, with the items as their alignments.

    Args:
        batch: From a `K2SpeechRecognitionDataset` with `return_cuts=True`. It does not change.
        segments: (S, 3), from `supervision_segments`.
        items: For each segment, items that are timed from its start.
        frame_shift: The seconds in an output frame.
        kind: The key of the items in each supervision's `alignment`.

    Returns:
        New supervisions. They and their items are timed from the recordings, as lhotse's CTM writer
            expects, and each item is clipped to its supervision.

    Raises:
        ValueError: The batch has no cuts, or the segments or items do not fit its supervisions.
    """
    check_positive("frame_shift", frame_shift)
    cuts = _supervisions(batch).get("cut")
    if cuts is None:
        raise ValueError("the batch has no cuts; make the dataset with return_cuts=True")
    spans = as_integers("segments", segments)
    if spans.shape != (len(cuts), 3) or len(items) != len(cuts):
        raise ValueError(
            f"the batch has {len(cuts)} supervisions, but segments has shape {tuple(spans.shape)} "
            f"and items has {len(items)} lists"
        )
    result = []
    for cut, index, first, own in zip(
        cuts, _indexes_in_cuts(batch), spans[:, 1].tolist(), items, strict=True
    ):
        if index == 0:
            in_cut, in_recording = cut.supervisions, recording_supervisions(cut)
        supervision = in_recording[index]
        origin = first * frame_shift + supervision.start - in_cut[index].start
        bounds, moved = (max(supervision.start, 0.0), supervision.end), []
        for item in own:
            start, end = np.clip([origin + item.start, origin + item.end], *bounds)
            moved.append(_item(item.symbol, start, end, item.score))
        alignment = {**(supervision.alignment or {}), kind: moved}
        result.append(dataclasses.replace(supervision, alignment=alignment))
    return _lhotse_supervision().SupervisionSet.from_segments(result)
