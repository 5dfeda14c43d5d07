"""Audio files, which these tests write with the library that reads them."""

import io
from pathlib import Path

import numpy as np
import pytest

from k2grad.cli.speech.audio import Audio, count_channels
from k2grad.cli.speech.command import Problems
from k2grad.cli.speech.utterances import find_utterances

av = pytest.importorskip("av")
CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "mp3", "ogg": "libopus", "webm": "libopus"}
CODECS |= {"m4a": "aac", "mp4": "aac"}


def bursts(seed, seconds=4.0, rate=16000):
    """Noise whose loudness changes, as a voice's does."""
    rng, size = np.random.default_rng(seed), round(seconds * rate)
    return 0.2 * rng.normal(size=size) * rng.random(size // 2000 + 1).repeat(2000)[:size] ** 4


class Pipe(io.BytesIO):
    """A writer cannot go back to it, to put the length in a header."""

    def seekable(self):
        return False


def encoded(suffix, samples, rate=16000, file=None, **options):
    file, layout = file or io.BytesIO(), f"{len(samples)}c"
    with av.open(file, "w", suffix.replace("m4a", "ipod")) as container:
        stream = container.add_stream(CODECS[suffix], rate, layout=layout, options=options)
        frame = av.AudioFrame.from_ndarray(np.float32(samples).T.reshape(1, -1), "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def seconds_of(audio):
    return pytest.approx(audio.samples.shape[1] / audio.rate, abs=0.2)


@pytest.mark.parametrize("suffix", CODECS)
def test_a_folder_s_file_is_read_whole_or_named(write, suffix):
    data = encoded(suffix, [bursts(0)])
    path = write(f"a.{suffix}", data)
    (found,) = find_utterances([Path()], Problems())
    assert seconds_of(found.load()) == 4 and not found.load().fault
    write(path.name, data[: len(data) * 2 // 3])
    if CODECS[suffix] == "aac":  # whose index comes last
        with pytest.raises(ValueError, match=f"{path.name}: (cannot be read|it has no audio)"):
            found.load()
    else:
        assert f"{path.name} is cut short" in found.load().fault


def test_a_folder_s_other_files_are_counted(write, capsys):
    write("a.wav", ""), write("a.txt", ""), write("b.raw", "")
    find_utterances([Path()], Problems())
    assert "left out 1 files that have no suffix of audio, such as b.raw" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["mp3", "wav", "flac"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_with_no_length_in_its_header(write, suffix, order, caplog):
    samples = np.append(bursts(0), np.zeros(64000))[::order]
    varying = {"flags": "+qscale", "global_quality": "472"} if suffix == "mp3" else {}
    path = write("a", encoded(suffix, [samples], file=Pipe(), **varying))
    caplog.clear()
    audio = Audio.read(path)
    assert seconds_of(audio) == 8 and not audio.fault
    assert count_channels(path) == 1 and not caplog.records


@pytest.mark.parametrize(("channels", "rate"), [(1, 16000), (2, 44100)])
def test_joined_mp3_files(write, channels, rate):
    second = encoded("mp3", [bursts(1, 3, rate)] * channels, rate)
    audio = Audio.read(write("a.mp3", encoded("mp3", [bursts(0)]) + second))
    assert audio.samples.shape[1] / 16000 == pytest.approx(7, abs=0.3) and not audio.fault


def test_a_gap_in_the_timestamps_is_silence(write):
    file, samples = io.BytesIO(), np.float32([bursts(0, 1)])
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_f32le", 16000, layout="mono")
        for second in (0, 3):
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.rate, frame.pts = 16000, 16000 * second
            container.mux(stream.encode(frame))
    audio = Audio.read(write("a.mka", file.getvalue()))
    np.testing.assert_array_equal(audio.samples, np.kron([1, 0, 0, 1], samples))
    assert not audio.fault


def test_a_hole_in_a_file_is_named(write):
    data = bytearray(encoded("webm", [bursts(0, 12)]))
    data[len(data) // 4 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 4)
    assert "damaged" in Audio.read(write("a.webm", bytes(data))).fault


def test_each_of_many_channels_keeps_its_samples(write):
    samples = np.array([bursts(seed, 0.5) for seed in range(8)])
    found = Audio.read(write("a.wav", encoded("wav", samples))).samples
    np.testing.assert_allclose(found, samples, atol=1e-4)


A, B = bursts(0), bursts(1)


@pytest.mark.parametrize(
    ("channels", "count"),
    [
        ([A, B], 2),
        ([A + 0.1 * B, 0.1 * (B + 0.1 * A)], 2),
        ([A, 0 * A, B, A], 2),
        ([A, -0.3 * A], 1),
        ([A, np.roll(A, 100) + 0.5 * np.roll(A, 700)], 1),
        ([0 * A, A], 1),
        ([A, 0.003 * np.random.default_rng(2).normal(size=len(A))], 1),
    ],
    ids=["a call", "with crosstalk", "four", "panned", "a far microphone", "one silent", "hiss"],
)
def test_which_channels_are_different_recordings(channels, count):
    assert len(Audio(np.float32(channels), 16000).distinct_channels()) == count
