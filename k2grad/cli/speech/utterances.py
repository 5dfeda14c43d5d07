"""Finds the utterances in audio files, folders, lhotse manifests and saved log-probabilities."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import k2grad
from k2grad.cli.speech import manifests
from k2grad.cli.speech.audio import Audio, check_files_of
from k2grad.cli.speech.command import Problems
from k2grad.decoding.saved import load_saved

AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".aif", ".aiff")
SAVED = (".npz", ".npy", ".pt")


@dataclasses.dataclass
class Utterance:
    id: str
    load: Callable[[], Audio | Tensor]
    is_saved: bool = False  # as a model's output
    words: list[str] | None = None
    file: Path | None = None  # the file that is this utterance and no other
    supervision: Any = None  # from a manifest, timed from its recording


def one_field(name: str) -> str:
    """Transcript files and CTMs end a name at the first space."""
    return re.sub(r"[\s\ud800-\udfff]", "_", name)


def find_utterances(
    paths: list[Path], problems: Problems, allow_commands: bool = False
) -> list[Utterance]:
    found: list[Utterance] = []
    for path in dict.fromkeys(path for path in paths if not manifests.format_of(path)):
        with problems.of(path):
            found += _in_file_or_folder(path)
    if listed := [path for path in paths if manifests.format_of(path)]:
        for cut in manifests.read_cuts(listed, problems, allow_commands):
            with problems.of(cut.id):
                found += _in_cut(cut)

    counts = Counter(utterance.id for utterance in found)
    unique: dict[str, Utterance] = {}
    for utterance in found:
        if counts[utterance.id] > 1 and utterance.file:
            utterance.id = one_field(str(utterance.file))
        first = unique.setdefault(utterance.id, utterance)
        # lhotse repeats a supervision in each cut that holds a part of it.
        place = first.file or first.supervision
        if first is not utterance and not (
            place and place in (utterance.file, utterance.supervision)
        ):
            problems.add(utterance.id, "a second utterance has this id, and is left out")
    return list(unique.values())


def _in_file_or_folder(path: Path) -> list[Utterance]:
    if path.is_dir():
        files = [
            x for x in sorted(path.rglob("[!.]*")) if x.suffix.lower() in AUDIO and x.is_file()
        ]
        if not files:
            raise ValueError(f"the folder holds no audio files ({', '.join(AUDIO)})")
        found = [utterance for file in files for utterance in _in_file_or_folder(file)]
    elif path.suffix.lower() in SAVED:
        found = _in_saved_file(path)
    else:
        path.stat()
        found = [Utterance(one_field(path.stem), lambda: Audio.read(path), file=path)]
    if not found:
        raise ValueError("it holds no utterances")
    return found


def _in_saved_file(path: Path) -> list[Utterance]:
    try:
        saved = load_saved(path) if path.suffix.lower() == ".pt" else np.load(path)
    except OSError:
        raise
    except Exception:  # each format fails in its own ways
        raise ValueError("this is not a whole file of arrays from numpy or torch") from None
    if not hasattr(saved, "keys"):
        return [Utterance(one_field(path.stem), lambda: _as_scores(saved), True, file=path)]

    def load(key: str) -> Tensor:
        return _as_scores(saved[key])

    return [Utterance(one_field(str(key)), functools.partial(load, key), True) for key in saved]


def _as_scores(array: Any) -> Tensor:
    scores = torch.as_tensor(array).detach()
    scores = scores[0] if scores.dim() == 3 and len(scores) == 1 else scores
    if scores.dim() != 2 or not scores.is_floating_point():
        raise ValueError(
            f"log-probs must be floats of shape (frames, tokens), not {scores.dtype} of shape "
            f"{tuple(scores.shape)}"
        )
    return scores


def _in_cut(cut: Any) -> Iterator[Utterance]:
    from lhotse import SupervisionSegment

    if not cut.has_recording:
        raise ValueError("the cut has no recording, and the model needs audio")
    if cut.supervisions:
        pairs = zip(cut.supervisions, k2grad.lhotse.recording_supervisions(cut), strict=True)
    else:
        name = cut.id if hasattr(cut, "tracks") else cut.recording_id
        whole = SupervisionSegment(cut.id, name, 0.0, cut.duration, getattr(cut, "channel", 0))
        pairs = zip([whole], [whole.with_offset(cut.start)], strict=True)
    for in_cut, placed in pairs:
        placed = dataclasses.replace(
            placed, id=str(placed.id), recording_id=str(placed.recording_id)
        )
        words = None if placed.text is None else str(placed.text).split()
        load = functools.partial(_audio_of, cut, in_cut.start, placed)
        yield Utterance(one_field(placed.id), load, words=words, supervision=placed)


def _audio_of(cut: Any, start_in_cut: float, placed: Any) -> Audio:
    check_files_of(cut)
    if hasattr(cut, "tracks"):
        if start_in_cut < -0.01 or start_in_cut + placed.duration > cut.duration + 0.01:
            raise ValueError(f"it runs outside the mixed cut {cut.id!r}")
        samples = cut.truncate(offset=max(start_in_cut, 0.0), duration=placed.duration).load_audio()
    else:
        # From the recording, since a supervision's text also covers what its cut left out.
        start, end = max(placed.start, 0.0), min(placed.end, cut.recording.duration)
        if end <= start:
            raise ValueError(f"it lies outside its recording of {cut.recording.duration} s")
        samples = cut.recording.load_audio(placed.channel, start, end - start)
    return Audio(samples, cut.sampling_rate)
