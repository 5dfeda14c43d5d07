"""Audio of any rate and channel count, as one channel at the rate that a model wants."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Audio(NamedTuple):
    samples: NDArray[Any]  # (channels, time)
    rate: int

    @classmethod
    def read(cls, path: Path) -> "Audio":
        import soundfile

        with path.open("rb") as file:
            try:
                samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
            except (soundfile.LibsndfileError, TypeError) as error:
                cause = getattr(error, "error_string", "it has no header")
                raise ValueError(f"{path}: cannot be read as audio: {cause}") from None
        return cls(samples.T, rate)

    def mono_at(self, rate: int) -> NDArray[np.float32]:
        if not self.samples.size or not np.isfinite(self.samples).all():
            raise ValueError("its audio is empty, or has samples that are not finite")
        mono: NDArray[Any] = self.samples.mean(0)
        loudest = self.samples[self.samples.std(1).argmax()]
        if mono.std() < 0.1 * loudest.std():  # channels of opposite polarity cancel
            mono = loudest
        if rate != self.rate:
            from scipy.signal import resample_poly

            mono = resample_poly(mono, rate, self.rate)
        return mono.astype(np.float32)


def check_files_of(cut: Any) -> None:
    """Name a cut's missing file, which lhotse would bury among its readers' errors."""
    for track in getattr(cut, "tracks", ()):
        check_files_of(track.cut)
    if not hasattr(cut, "tracks") and getattr(cut, "recording", None) is not None:
        for source in cut.recording.sources:
            if source.type == "file":
                Path(source.source).stat()
