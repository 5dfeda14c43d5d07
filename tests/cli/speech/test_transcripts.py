"""Transcripts as subtitles, TextGrids and prose, and subtitles as a result."""

import os
from pathlib import Path

import numpy as np
import pytest

from support import needs_posix

TEXT = "He was not an ill-disposed young man."
SRT = """1
00:00:05,000 --> 00:00:06,000
<i>He was not</i>

2
00:00:06,000 --> 00:00:09,500
an ill-disposed
young man.
"""
VTT = """WEBVTT - a title

NOTE not said

first
00:05.000 --> 00:06.000 align:start
<v Jane><c.loud>He</c> was <00:05.500>not

second cue
00:06.000 --> 00:09.500
an&nbsp;ill-disposed young man.
"""


@pytest.fixture
def expected(run, one_clip, write):
    out = run("align", *one_clip, "--text", write("keyed", f"one {TEXT}")).out
    assert out.startswith("one 0 0.26 0.06 He ") and len(out.splitlines()) == 7
    return out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one.srt", SRT),
        ("one.srt", SRT.replace("\n", "\r\n").encode("utf-16")),
        ("one.vtt", VTT),
        ("one.txt", SRT),
        ("one.txt", "He was not\n\nan ill-disposed young man."),
    ],
    ids=["srt", "srt from Windows", "vtt", "srt as txt", "prose"],
)
def test_a_transcript_beside_or_named(run, one_clip, write, expected, name, content):
    path = write(name, content)
    assert run("align", *one_clip) == (0, expected, "")
    assert run("align", *one_clip, "--text", path.rename("other"))[:2] == (0, expected)


def test_a_textgrid_gives_its_words_and_not_its_phones(run, one_clip, write, expected):
    textgrid = pytest.importorskip("praatio.textgrid")
    grid = textgrid.Textgrid(0, 9)
    tiers = {"phones": [(0, 1, "HH")], "A": [(0, 1, "He was"), (4, 5, "young man.")]}
    for name, entries in {**tiers, "B": [(1, 2, "not an ill-disposed"), (2, 3, "sil")]}.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, 9))
    grid.save("one.TextGrid", "short_textgrid", True)
    assert run("align", *one_clip) == (0, expected, "")
    assert run("align", *one_clip, "--textgrid", ".").status == 2  # which would replace it


def test_cues_come_back_with_their_times(run, one_clip, write):
    write("one.srt", "0\n00:00:00,000 --> 00:00:01,000\nChapter One\n\n" + SRT)
    status, out, err = run("align", *one_clip, "--srt", "new.srt")
    assert status == 0 and "text that was not said, at 0.00 s: Chapter One\n" in err
    starts, lengths = np.array([line.split()[2:4] for line in out.splitlines()], float).T
    assert not lengths[:2].any()
    times = starts[2], starts[4] + lengths[4], starts[5], starts[-1] + lengths[-1]
    written = SRT.replace("06,000\n", "07,000\n")
    for old, new in zip(("05,000", "07,000", "06,000", "09,500"), times, strict=True):
        written = written.replace(old, f"{new:06.3f}".replace(".", ","))
    assert Path("new.srt").read_text().strip() == written.strip()
    assert run("align", *one_clip, "--srt", "one.srt").status == 2


def test_decoding_makes_cues_at_pauses(run, peaked):
    frames = [*"A|B|", *["<blk>"] * 30, "A", *"|AB" * 200]
    assert run("decode", peaked(["<blk>", *"|AB"], x=frames), "--srt", "cues").status == 0
    first, *rest = (x.split("\n") for x in Path("cues/x.srt").read_text().strip().split("\n\n"))
    assert first == ["1", "00:00:00,000 --> 00:00:00,060", "A B"]
    assert " ".join(cue[2] for cue in rest) == "A" + " AB" * 200
    assert all(30 < len(cue[2]) < 100 for cue in rest)


def test_cues_with_no_spaces(run, peaked, write):
    text = write("x.srt", SRT.replace("He was not", "你好").partition("an ill")[0] + "世界。")
    run("align", peaked(["<blk>", *"你好世界"], x="你好世界"), "--text", text, "--srt", "new.srt")
    assert "00:00:00,040 --> 00:00:00,080\n世界。" in Path("new.srt").read_text()


@pytest.mark.parametrize(("name", "content"), [("one.txt", b"caf\xe9"), ("one.srt", "no cues")])
def test_a_bad_transcript_is_one_failure(run, one_clip, write, name, content):
    write(name, content)
    status, _, err = run("align", *one_clip)
    assert status == 1 and f"error: one: {name}: " in err and "1 of the inputs failed" in err


@needs_posix
def test_a_transcript_from_a_pipe(run, one_clip, expected):
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode()), os.close(writing)
    assert run("align", *one_clip, "--text", f"/dev/fd/{reading}").out == expected
    os.close(reading)


@pytest.mark.parametrize("text", ["utt1 he was\nutt2 not", "103-1240-0 he was", "he was (a)"])
def test_a_table_that_lacks_the_utterance_is_not_prose(run, one_clip, write, text):
    status, _, err = run("align", *one_clip, "--text", write("text", text))
    assert status == 2 and "no line starts with an utterance's id" in err


def test_prose_with_a_line_that_starts_with_the_id_gets_a_warning(run, one_clip, write):
    err = run("decode", *one_clip, "--text", write("text", "He was not\none young man")).err
    assert "only the line for 'one' counts" in err
