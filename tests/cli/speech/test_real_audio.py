"""Recorded speech through the real model, and through train.py."""

import functools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from k2grad.cli.speech import acoustic, inputs
from k2grad.cli.speech.acoustic import AcousticModel
from k2grad.cli.speech.audio import Audio
from support import ROOT, close

AUDIO = Path("/usr/share/pocketsphinx/test/data")
CARDS = AUDIO / "cards"
WINDOW = 4.0  # seconds for each clip in a longer recording


load_once = functools.cache(AcousticModel)


@pytest.fixture(autouse=True)
def _needs_the_model_and_the_audio(monkeypatch):
    monkeypatch.setattr(inputs, "AcousticModel", load_once)
    pytest.importorskip("transformers", reason="needs the examples extra")
    if not CARDS.is_dir():
        is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        (pytest.fail if is_ci else pytest.skip)("needs Debian's pocketsphinx-testdata")


def joined(*names):
    soundfile = pytest.importorskip("soundfile")

    clips = (soundfile.read(CARDS / f"{name}.wav")[0] for name in names)
    return np.concatenate([np.pad(x, (0, round(16000 * WINDOW) - len(x))) for x in clips])


def words_and_starts(ctm):
    return [(line.split()[4].upper(), float(line.split()[2])) for line in ctm.splitlines()]


def assert_same_times(actual, expected):
    assert actual == [(word, pytest.approx(start, abs=0.07)) for word, start in expected]


@pytest.fixture
def saved_times(run, clips):
    lines = run("align", *clips).out.splitlines()
    return lambda name, offset: [
        (word, start + offset)
        for word, start in words_and_starts("\n".join(x for x in lines if f"-{name} " in x))
    ]


def test_decoding_a_folder_and_a_file(run, write, word_list):
    """Of the ten clips, six. The rest are long, and are decoded from their saved log-probs."""
    listings = CARDS / "cards.transcription", AUDIO / "librivox" / "transcription"
    text = write("text", "".join(path.read_text() for path in listings))
    (clip,) = (AUDIO / "librivox").glob("*0880.wav")
    status, out, err = run("decode", CARDS, clip, "--text", text, "--words", word_list)
    assert status == 0 and "002 FOUR QUEEN OF CLUBS\n" in out and "(0 of 29 words" in err


def test_digital_silence_does_not_garble_speech(run, saved_times):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write("a.wav", np.pad(joined("003"), (16000 * 10, 16000 * 30)), 16000)
    assert run("decode", "a.wav", "--ctm", "a.ctm").status == 0
    assert_same_times(words_and_starts(Path("a.ctm").read_text()), saved_times("003", 10))


def test_other_rates_stereo_and_unreadable_files(run, write):
    soundfile = pytest.importorskip("soundfile")
    pytest.importorskip("scipy")
    from scipy.signal import resample

    samples = joined("003")[:32000]
    high = resample(samples, 88200)
    soundfile.write("right only.flac", np.column_stack([0 * high, high]), 44100)
    soundfile.write("phone.wav", resample(samples, 16000), 8000, "ULAW")
    soundfile.write("click.wav", samples[:100], 16000), soundfile.write("empty.wav", [], 16000)
    write("junk.wav", "junk"), write("phone.txt", "seven of\nclubs")
    status, out, err = run("decode", ".", "absent.wav", "-o", "out.txt")
    lines = ["click", "phone SEVEN OF CLUBS", "right_only SEVEN OF CLUBS"]
    assert (status, out) == (1, "") and Path("out.txt").read_text().splitlines() == lines
    for cause in (
        "absent.wav: No such",
        "junk.wav: cannot be read",
        "empty: its audio is",
        "0 of 3",
    ):
        assert cause in err


def test_a_call_with_a_speaker_on_each_channel(run, write):
    soundfile = pytest.importorskip("soundfile")
    lhotse = pytest.importorskip("lhotse")

    soundfile.write("call.wav", np.column_stack([joined("001"), joined("003")])[:28000], 16000)
    lhotse.RecordingSet([lhotse.Recording.from_file("call.wav")]).to_file("call.jsonl")
    write("call-ch0.txt", "Ten of clubs."), write("call-ch1.txt", "7 of clubs")
    for source in ("call.jsonl", "call.wav"):
        status, out, err = run("decode", source, "--ctm", "a.ctm", "--save-log-probs", "a.npz")
        assert (status, out) == (0, "call-ch0 TEN OF CLUBS\ncall-ch1 SEVEN OF CLUBS\n")
        places = [line[:6] for line in Path("a.ctm").read_text().splitlines()]
        assert places == ["call 0"] * 3 + ["call 1"] * 3
    assert "(0 of 6 words" in err and run("decode", "a.npz").out == out
    assert [line[:6] for line in run("align", "call.wav").out.splitlines()] == places
    out = run("decode", "call.wav", "--channel", 1, "--ctm", "-").out
    assert out.startswith("call SEVEN OF CLUBS\ncall 1 ")
    assert run("decode", "call.wav", "--channel", "mix").out.split()[0] == "call"
    assert "no channel 2" in run("decode", "call.wav", "--channel", 2).err


def test_a_file_that_is_cut_short_is_decoded_and_named(run, write):
    write("cut.wav", (CARDS / "005.wav").read_bytes()[:37000])
    status, out, err = run("decode", "cut.wav")
    assert (status, out) == (1, "cut EIGHT OF SPADES\n") and "cut.wav is cut short" in err


def test_aligning_manifests(run, references, saved_times):
    soundfile = pytest.importorskip("soundfile")
    pytest.importorskip("lhotse")
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

    soundfile.write(
        "call.wav", np.column_stack([joined("004", "001"), joined("004", "003")]), 16000
    )
    call = Recording.from_file("call.wav")
    said = [
        SupervisionSegment(
            name, "call", WINDOW, 1.6, channel, " ".join(references[f"cards-{name}"])
        )
        for channel, name in enumerate(["001", "003"])
    ]
    RecordingSet.from_recordings([call]).to_file("recordings.jsonl.gz")
    SupervisionSet.from_segments(said).to_file("supervisions.json")
    status, out, _ = run("align", "supervisions.json", "recordings.jsonl.gz", "--plot")
    assert status == 0 and sorted(os.listdir("plots")) == ["001.png", "003.png"]
    assert_same_times(
        words_and_starts(out), saved_times("001", WINDOW) + saved_times("003", WINDOW)
    )
    assert [line.split()[1] for line in out.splitlines()] == list("000111")

    left, right = call.to_cut().to_mono()
    left.supervisions, right.supervisions = said[:1], said[1:]
    lost = Recording.from_file(shutil.copy("call.wav", "lost.wav")).to_cut()
    lost.supervisions = [SupervisionSegment("lost", "lost", 0, 1, text="five")]
    os.remove("lost.wav")
    # The first cut begins within its supervision, and the second is padded.
    cuts = [left.truncate(offset=4.5), right.truncate(offset=3.0).pad(7.0, direction="left"), lost]
    CutSet.from_cuts(cuts).to_file("cuts.jsonl")
    status, again, err = run("align", "cuts.jsonl", "--manifest", "aligned.jsonl")
    assert (status, again) == (1, out) and "error: lost: lost.wav: No such" in err
    assert [x.start for x in SupervisionSet.from_file("aligned.jsonl")] == [WINDOW, WINDOW]


def test_long_audio_goes_in_pieces(run, write, references, saved_times, monkeypatch):
    soundfile = pytest.importorskip("soundfile")

    monkeypatch.setattr(acoustic, "PIECE_SECONDS", 5)
    monkeypatch.setattr(acoustic, "CONTEXT_SECONDS", 1)
    names = ["001", "005", "003"]
    soundfile.write("long.wav", joined(*names), 16000)
    write("long.lab", " ".join(word for name in names for word in references[f"cards-{name}"]))
    expected = [x for i, name in enumerate(names) for x in saved_times(name, i * WINDOW)]
    assert_same_times(words_and_starts(run("align", "long.wav").out), expected)


def test_the_saved_log_probs_are_the_model_s():
    model = load_once(inputs.DEFAULT_MODEL, torch.device("cpu"))
    values = model.logits(Audio.read(CARDS / "001.wav")).log_softmax(1)
    close(values, np.load(ROOT / "examples" / "data" / "log_probs.npz")["cards-001"], 2e-3)
    assert model.frame_shift == 0.02


def test_a_model_of_another_kind(run, write):
    """It takes filterbanks, has frames of 40 ms, and keeps its blank last."""
    transformers = pytest.importorskip("transformers")

    vocabulary = write("vocab.json", '{"a": 0, "|": 1, "<unk>": 2, "<pad>": 3}')
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=4, pad_token_id=3, num_hidden_layers=1, add_adapter=True, **sizes
    )
    transformers.Wav2Vec2BertForCTC(config).save_pretrained("tiny")
    transformers.SeamlessM4TFeatureExtractor().save_pretrained("tiny")
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained("tiny")
    status, out, _ = run(
        "align", CARDS / "001.wav", "--model", "tiny", "--text", write("t", "001 A")
    )
    model = load_once("tiny", torch.device("cpu"))
    assert (model.frame_shift, model.symbols, model.blank) == (
        0.04,
        ["a", "|", "<unk>", "<pad>"],
        3,
    )
    assert status == 0 and out.split()[4] == "A"
    config.blank_token_id = 2
    config.save_pretrained("tiny")
    assert AcousticModel("tiny", torch.device("cpu")).blank == 2


def test_a_folder_that_is_no_model(run):
    status, _, err = run("decode", CARDS / "001.wav", "--model", Path.cwd())
    assert status == 2 and "as a CTC model" in err


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.parametrize("loss", ["mmi", "rnnt"])  # the first takes CTC's kernels too
def test_training_on_a_gpu_gives_the_cpu_s_losses(run, references, counted, monkeypatch, loss):
    pytest.importorskip("lhotse")
    from lhotse import CutSet, Recording, SupervisionSegment

    cuts = [Recording.from_file(CARDS / f"00{n}.wav").to_cut() for n in range(1, 5)]
    for cut in cuts:
        text = " ".join(references[f"cards-{cut.recording_id}"])
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, 0, text)]
    CutSet.from_cuts(cuts).to_file("cuts.jsonl")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def losses(device):
        options = "--loss", loss, "--epochs", 2, "--device", device, "--exp-dir", device
        status, out, err = run("train", "--cuts", "cuts.jsonl", *options)
        assert status == 0, err
        return [float(x) for x in re.findall(r"loss (\S+)", out)]

    with counted() as seen:
        found = losses("cuda")
    assert len(found) == 2 and found == pytest.approx(losses("cpu"), abs=2e-3)
    assert ("transducer_sweep" if loss == "rnnt" else "sweep") in seen.launches


@pytest.mark.cuda
def test_the_commands_with_the_model_on_a_gpu(run, write, saved_times):
    clip, text = CARDS / "001.wav", write("text", "001 ten of clubs")
    assert run("decode", clip, "--device", "cuda")[:2] == (0, "001 TEN OF CLUBS\n")
    found = run("align", clip, "--text", text, "--device", "cuda")
    assert_same_times(words_and_starts(found.out), saved_times("001", 0))
