"""Finds the utterances in audio files, folders, lhotse manifests and saved log-probabilities."""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import k2grad
from k2grad.cli.speech import manifests
from k2grad.cli.speech.audio import Audio, check_files_of, count_channels
from k2grad.cli.speech.command import Problems, say
from k2grad.decoding.saved import load_saved

if TYPE_CHECKING:
    from lhotse import SupervisionSegment
    from lhotse.cut import Cut

AUDIO = """
    .wav .flac .ogg .oga .opus .spx .mp3 .mp2 .m4a .m4b .aac .ac3 .amr .wma .ape .wv .caf .au .w64
    .sph .aif .aiff .aifc .gsm .mka .mp4 .m4v .mov .webm .mkv .avi .wmv .flv .mpg .mpeg .ts
    .3gp .ogv
""".split()
TRANSCRIPTS = (".txt", ".lab", ".srt", ".vtt", ".TextGrid")
SAVED = (".npz", ".npy", ".pt")


@dataclasses.dataclass
class Utterance:
    id: str
    load: Callable[[], Audio | Tensor]
    is_saved: bool = False  # as a model's output
    cues: list[str] | None = None  # its transcript, in the parts that subtitles show
    has_cues: bool = False  # or else the parts are only lines
    file: Path | None = None  # the file that is this utterance and no other
    supervision: "SupervisionSegment | None" = None  # from a manifest, timed from its recording
    channel: int = 0  # the first that it has
    whole: str | None = None  # the id of all its file's channels, if that is not its own

    @property
    def text(self) -> str | None:
        return None if self.cues is None else " ".join(" ".join(self.cues).split())

    @property
    def recording(self) -> str:
        return str(self.supervision.recording_id) if self.supervision else self.whole or self.id

    @property
    def start(self) -> float:
        return max(float(self.supervision.start), 0.0) if self.supervision else 0.0

    def channels(self) -> list[int]:
        """By their numbers in the recording. If it cannot be read, that is reported in its turn."""
        if self.supervision:
            return [*np.ravel(self.supervision.channel).tolist()]
        with contextlib.suppress(ValueError):
            if self.file and self.file.is_file():
                return [*range(count_channels(self.file))]
        return [0]

    def audio(self) -> Audio:
        audio = self.load()
        assert isinstance(audio, Audio)
        return audio

    def on_channel(self, index: int, is_renamed: bool) -> "Utterance":
        channels = self.channels()
        channel = channels[index] if index < len(channels) else index
        name = f"{self.id}-ch{channel}" if is_renamed else self.id
        known = self.supervision and dataclasses.replace(self.supervision, id=name, channel=channel)
        own = Utterance(name, lambda: self.audio().channel(index), False, supervision=known)
        own.channel, own.whole = channel, self.id
        own.file, own.cues = (None, None) if is_renamed else (self.file, self.cues)
        return own

    def by_channel(self, choice: int | str | None) -> list["Utterance"]:
        """The chosen channel or the mix. With no choice, each channel that is its own recording."""
        if self.is_saved or choice == "mix" or (self.supervision and len(self.channels()) == 1):
            return [self]
        if isinstance(choice, int):
            return [self.on_channel(choice, False)]
        # A supervision with a text is one utterance, on however many channels.
        if self.cues is None and len(self.channels()) > 1:
            with contextlib.suppress(Exception):  # which is reported in its turn
                if len(distinct := self.audio().distinct_channels()) > 1:
                    return [self.on_channel(index, True) for index in distinct]
        return [self]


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
    files = [path]
    if path.is_dir():
        every = [x for x in path.rglob("[!.]*") if x.is_file() and x.suffix not in TRANSCRIPTS]
        files = sorted(x for x in every if x.suffix.lower() in AUDIO)
        if others := [x for x in every if x.suffix.lower() not in AUDIO]:
            say(
                f"warning: {path}: left out {len(others)} files that have no suffix of audio, such "
                f"as {min(others).name}; name any that should be read"
            )
        if not files:
            raise ValueError("the folder holds no audio files")
    elif path.suffix.lower() in SAVED:
        return _in_saved_file(path)
    path.stat()
    return [Utterance(one_field(x.stem), functools.partial(Audio.read, x), file=x) for x in files]


def _in_saved_file(path: Path) -> list[Utterance]:
    try:
        saved = load_saved(path) if path.suffix.lower() == ".pt" else np.load(path)
    except OSError:
        raise
    except Exception:  # each format fails in its own ways
        raise ValueError("this is not a whole file of arrays from numpy or torch") from None
    if not hasattr(saved, "keys"):
        return [Utterance(one_field(path.stem), lambda: _as_scores(saved), True, file=path)]
    if not len(saved):
        raise ValueError("it holds no utterances")

    def load(key: str) -> Tensor:
        return _as_scores(saved[key])

    return [Utterance(one_field(str(key)), functools.partial(load, key), True) for key in saved]


def _as_scores(array: object) -> Tensor:
    scores = torch.as_tensor(array).detach()
    scores = scores[0] if scores.dim() == 3 and len(scores) == 1 else scores
    if scores.dim() != 2 or not scores.is_floating_point():
        raise ValueError(
            f"log-probs must be floats of shape (frames, tokens), not {scores.dtype} of shape "
            f"{tuple(scores.shape)}"
        )
    return scores


def _in_cut(cut: "Cut") -> Iterator[Utterance]:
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
        placed.id, placed.recording_id = str(placed.id), str(placed.recording_id)  # of a copy
        cues = None if placed.text is None else [str(placed.text)]
        load = functools.partial(_audio_of, cut, in_cut.start, placed)
        first = int(np.ravel(placed.channel)[0])
        yield Utterance(one_field(placed.id), load, cues=cues, supervision=placed, channel=first)


def _audio_of(cut: "Cut", start_in_cut: float, placed: "SupervisionSegment") -> Audio:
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
