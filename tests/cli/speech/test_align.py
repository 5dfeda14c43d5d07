import json
from pathlib import Path

import pytest

from support import speech

LETTERS = ["<blk>", "|", "A", "B", "$"]


def frames(text):
    return ["<blk>" if letter == "_" else letter for letter in text]


def test_times_and_confidences(run, peaked, write):
    saved = peaked(LETTERS, x=frames("__AAB|_B_B"), y=frames("_AA|_"))
    write("text", "x ab Bb\ny b\n")
    status, out, _ = run("align", saved, "--text", "text", "--frame-shift", 0.04)
    assert status == 0 and out.splitlines()[:2] == [
        "x 0 0.08 0.12 ab 0.90",
        "x 0 0.28 0.12 Bb 0.90",
    ]
    assert float(out.split()[-1]) < 0.05  # y does not say b


def test_the_ten_clips(run, clips, references):
    pytest.importorskip("lhotse")
    from lhotse import load_manifest

    assert run("align", *clips, "--ctm", "a.ctm", "--manifest", "a.jsonl.gz")[:2] == (0, "")
    supervisions = load_manifest("a.jsonl.gz")
    supervisions.write_alignment_to_ctm("lhotse.ctm")
    theirs = Path("lhotse.ctm").read_text().splitlines()
    assert Path("a.ctm").read_text().splitlines() == sorted(theirs) and len(theirs) == 92
    _, values, lengths, _ = speech()
    for supervision, row, length in zip(supervisions, values, lengths, strict=True):
        words = supervision.alignment["word"]
        assert [word.symbol for word in words] == references[supervision.id]
        if supervision.id not in ("librivox-0920", "cards-002"):  # where greedy decoding is right
            best = row[:length].argmax(1).tolist()
            spoken = [t for t, token in enumerate(best) if token]
            is_start = zip(spoken, [4, *(best[t] for t in spoken)], strict=False)
            starts = [0.02 * t for t, before in is_start if before == 4 and best[t] != 4]
            assert [word.start for word in words] == pytest.approx(starts)


def test_each_fault_names_its_utterance(run, peaked, write):
    saved = peaked(LETTERS, **dict.fromkeys(["long", "bare", "empty", "fits"], "AB"))
    write("text", "long aa\nempty\nfits ab\n")
    status, out, err = run("align", saved, "--text", "text", "--manifest", "out.jsonl")
    assert (status, out) == (1, "fits 0 0.00 0.04 ab 0.90\n")
    for cause in (
        "long: the transcript is too long for its audio: it needs 3 frames (0.06 s)",
        "bare: it has no transcript",
    ):
        assert cause in err
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["empty", "fits"]


def test_untranscribed_speech_and_textgrids(run, peaked, write):
    pytest.importorskip("praatio")
    from praatio.textgrid import openTextgrid

    saved = peaked(LETTERS, **{"a/x": frames("AB|" + "$_" * 8 + "$|BA|B|A|A")})
    arguments = ("align", saved, "--text", write("text", 'a/x "Ab," — ba b 7 a.'))
    status, out, err = run(*arguments, "--textgrid", "grids")
    assert status == 0 and out.splitlines()[2] == "a/x 0 0.42 0.04 ba 0.90"
    assert "a/x: passed over untranscribed speech at 0.06-0.40 s" in err and "such as '7'" in err
    (path,) = Path("grids").iterdir()
    grid = openTextgrid(str(path), includeEmptyIntervals=False)
    words = [(0, 0.04, '"Ab," —'), (0.42, 0.46, "ba"), (0.48, 0.5, "b"), (0.52, 0.54, "7")]
    words.append((0.56, 0.58, "a."))
    assert list(map(tuple, grid.getTier("words").entries)) == words
    assert list(map(tuple, grid.getTier("untranscribed").entries)) == [(0.06, 0.4, "speech")]
    assert "passed over" not in run(*arguments, "--no-skip").err


def test_names_and_words_stay_text(run, peaked, write):
    name = "../my $\\x$ talk"
    saved = peaked([*LETTERS, "^", "$^$"], **{name: "$^^$", "plain": "AB"})
    write("text", "$^$ (../my_$\\x$_talk)\n<s> ab </s> (plain)\n")
    status, out, _ = run("align", saved, "--text", "text", "--plot", "pictures")
    assert status == 0 and [len(line.split()) for line in out.splitlines()] == [6, 6]
    pictures = list(Path.cwd().rglob("*.png"))
    assert [path.parent.name for path in pictures] == ["pictures"] * 2
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in pictures)
    assert "name a folder" in run("align", saved, "--text", "text", "--plot", "one.png").err


def test_the_picture_shows_the_posteriors():
    pytest.importorskip("matplotlib")
    from k2grad.cli.speech.plots import draw
    from k2grad.decoding import Tokens
    from k2grad.decoding.results import Alignment, Word

    values = speech()[1][0, :300]
    figure = draw(
        "x",
        values,
        Tokens(list(map(str, range(32))), 0),
        Alignment([Word("w", 9, 10, 1)], []),
        0.04,
    )
    first, second = (axes for axes in figure.axes if axes.images)
    assert second.images[0].get_array().data == pytest.approx(values[150:].exp().T.numpy())
    assert second.get_xlim() == (6, 12) and not first.texts
    assert [text.get_text() for text in second.texts] == ["w 1.00"]


def test_a_token_set_with_no_word_mark(run, peaked, write):
    saved = peaked(["<blk>", "你", "好"], x=["你", "<blk>", "好"])
    out = run("align", saved, "--text", write("text", "x 你好")).out
    assert out == "x 0 0.00 0.02 你 0.90\nx 0 0.04 0.02 好 0.90\n"


def test_a_write_that_fails_leaves_the_old_file(write):
    from k2grad.decoding.saved import replacing

    old = write("out.ctm", "old")
    with pytest.raises(KeyboardInterrupt), replacing(old) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert old.read_text() == "old" and list(Path.cwd().iterdir()) == [old]
