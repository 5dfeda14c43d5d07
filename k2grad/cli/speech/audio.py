"""Audio in any format that ffmpeg decodes, and as one channel at the rate that a model wants."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from lhotse.cut import Cut

_SLACK_SECONDS = 0.25  # by which a header may overstate a length
_LONGEST_GAP = 600.0  # seconds; a longer jump is a new clock
_STREAMED_SIZE = 0x7FFF0000  # from here up, the size in a WAV header says that it was not known
_SILENT, _ALIKE = 0.003, 0.5  # a channel's share of the loudest; a correlation of spectrograms
_STEADY = 0.1  # hiss and hum vary in loudness by less than this share
_WINDOW_SECONDS, _MOST_WINDOWS = 0.064, 10_000
_Samples = NDArray[np.float32]


@contextlib.contextmanager
def _audio_stream(path: Path) -> Iterator[tuple["AudioStream", list[tuple[int, str, str]]]]:
    """With the warnings of ffmpeg, as they come."""
    import av

    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        # A playlist could name a URL.
        only_files = {"protocol_whitelist": "file"}
        with (
            av.logging.Capture(local=False) as log,
            av.open(f"file:{path}", options=only_files, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise ValueError(f"{path}: it has no audio")
            yield container.streams.audio[0], log
    except av.FFmpegError as error:
        raise ValueError(f"{path}: cannot be read as audio: {error.strerror}") from None


def count_channels(path: Path) -> int:
    with _audio_stream(path) as (stream, _):
        return int(stream.channels)


def _lacks_its_end(path: Path) -> bool:
    """For WAV and Ogg, whose length ffmpeg takes from what is there."""
    if not path.is_file():  # a pipe
        return False
    with path.open("rb") as file:
        head, size = file.read(8), file.seek(0, os.SEEK_END)
        file.seek(max(size - 2**16, 0))
        last_page = file.read().rpartition(b"OggS\0")[2]
    if head.startswith(b"OggS"):
        return not int.from_bytes(last_page[:1], "little") & 4
    return head.startswith(b"RIFF") and size < int.from_bytes(head[4:], "little") < _STREAMED_SIZE


def _with_gaps(samples: _Samples, rate: int, frames: list["AudioFrame"], start: float) -> _Samples:
    """With silence where the frames' times jump ahead, so that subtitles fit the video."""
    parts, taken, decoded, added = [], 0, 0.0, 0.0
    for frame in frames:
        if _SLACK_SECONDS < (gap := (frame.time or 0) - start - decoded - added) < _LONGEST_GAP:
            silence = np.zeros((len(samples), round(gap * rate)), np.float32)
            parts += [samples[:, taken : (taken := round(decoded * rate))], silence]
            added += gap
        decoded += frame.samples / frame.rate
    return np.concatenate([*parts, samples[:, taken:]], 1) if parts else samples


class Audio(NamedTuple):
    samples: NDArray[np.float32]  # (channels, time)
    rate: int
    fault: str = ""  # why some of it is missing

    @classmethod
    def read(cls, path: Path) -> "Audio":
        """All that can be decoded, at the rate and with the channels that it starts with."""
        import av

        with _audio_stream(path) as (stream, log):
            frames: list[AudioFrame] = []
            is_damaged = False
            for packet in stream.container.demux(stream):
                try:
                    frames += packet.decode()
                except av.InvalidDataError:  # as is the tag between two joined MP3 files
                    is_damaged |= not any(tag in bytes(packet) for tag in (b"ID3", b"TAG"))
            start, demuxer = (stream.container.start_time or 0) / 1e6, stream.container.format.name
            is_damaged |= any(x[0] <= av.logging.ERROR and x[1] == demuxer for x in log)
            stated = float((stream.duration or 0) * (stream.time_base or 0))
        if not frames:
            return cls(np.zeros((1, 0), np.float32), 1)
        parts, layout, rate = [], frames[0].layout, frames[0].rate
        for _, run in itertools.groupby(frames, lambda x: (x.format.name, x.layout.name, x.rate)):
            # Interleaved, since PyAV miscounts the planes of eight channels or more.
            resample = av.AudioResampler("flt", layout, rate).resample
            parts += [x.to_ndarray().ravel() for frame in (*run, None) for x in resample(frame)]
        samples = np.concatenate(parts).reshape(-1, layout.nb_channels).T

        seconds, messages = samples.shape[1] / rate, " ".join(entry[2] for entry in log)
        is_short = seconds < stated - _SLACK_SECONDS and "Estimating duration" not in messages
        samples = _with_gaps(samples, rate, frames, start)
        if is_short or is_damaged or "ended prematurely" in messages or _lacks_its_end(path):
            return cls(samples, rate, f"{path} is cut short or damaged; {seconds:.2f} s were read")
        return cls(samples, rate)

    def channel(self, index: int) -> "Audio":
        if index >= len(self.samples):
            raise ValueError(f"it has no channel {index}; its {len(self.samples)} count from 0")
        return self._replace(samples=self.samples[index : index + 1])

    def distinct_channels(self) -> list[int]:
        """One for each different recording. Spectrograms are alike even from microphones apart."""
        size = round(_WINDOW_SECONDS * self.rate)
        count = self.samples.shape[1] // max(size, 1)
        if count < 2 or not size:
            return [0]
        windows = self.samples[:, : count * size].reshape(-1, count, size)
        spectra = abs(np.fft.rfft(windows[:, :: count // _MOST_WINDOWS + 1] * np.hanning(size)))
        changes = (spectra - spectra.mean(1, keepdims=True)).reshape(len(spectra), -1)
        products = changes @ changes.T
        levels, kept = np.sqrt(products.diagonal()), list[int]()
        loudness = np.linalg.norm(spectra, axis=2)
        levels[(loudness.std(1) < _STEADY * loudness.mean(1)) & (levels < levels.max())] = 0.0
        for i in np.flatnonzero(levels > _SILENT * levels.max()).tolist():
            if all(products[i, j] < _ALIKE * levels[i] * levels[j] for j in kept):
                kept.append(i)
        return kept

    def mono_at(self, rate: int) -> NDArray[np.float32]:
        if not self.samples.size or not np.isfinite(self.samples).all():
            raise ValueError("its audio is empty, or has samples that are not finite")
        mono: NDArray[np.float32] = self.samples.mean(0)
        loudest = self.samples[self.samples.std(1).argmax()]
        if mono.std() < 0.1 * loudest.std():  # channels of opposite polarity cancel
            mono = loudest
        if rate != self.rate:
            from scipy.signal import resample_poly

            mono = resample_poly(mono, rate, self.rate)
        return mono.astype(np.float32)


def check_files_of(cut: "Cut") -> None:
    """Name a cut's missing file, which lhotse would bury among its readers' errors."""
    for track in getattr(cut, "tracks", ()):
        check_files_of(track.cut)
    if not hasattr(cut, "tracks") and getattr(cut, "recording", None) is not None:
        for source in cut.recording.sources:
            if source.type == "file":
                Path(source.source).stat()
