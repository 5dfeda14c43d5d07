import gzip
import itertools
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import k2grad
from k2grad.cli.speech.scoring import ErrorRate
from support import RELEASE, k2, log_probs, needs_posix, run_python
from support.release import FORMAT_2

LETTERS = ["<blk>", "|", "A", "B"]
UNIGRAMS = {"</s>": (-0.9, 0), "<s>": (-99, -0.3), "a": (-0.5, -0.4), "ab": (-0.8, -0.2)}
UNIGRAMS |= {"b": (-0.7, -0.5), "aa": (-1.2, 0)}
BIGRAMS = {("<s>", "b"): -0.2, ("a", "b"): -0.1, ("b", "</s>"): -0.3, ("ab", "a"): -0.25}
ARPA = "\n".join(
    [
        f"\\data\\\nngram 1={len(UNIGRAMS)}\nngram 2={len(BIGRAMS)}\n\n\\1-grams:",
        *(f"{score}\t{word}\t{backoff}" for word, (score, backoff) in UNIGRAMS.items()),
        "\n\\2-grams:",
        *(f"{score}\t{' '.join(pair)}" for pair, score in BIGRAMS.items()),
        "\n\\end\\\n",
    ]
)


def lm_score(words):
    pairs = itertools.pairwise(["<s>", *words, "</s>"])
    scores = (BIGRAMS.get((x, y), UNIGRAMS[x][1] + UNIGRAMS[y][0]) for x, y in pairs)
    return math.log(10) * sum(scores)


def every_sentence(values, lm_scale):
    """The best score of each, best first, by trying every alignment."""
    best = {}
    for path in itertools.product(range(4), repeat=len(values)):
        text = "".join("_ ab"[token] for token, _ in itertools.groupby(path) if token)
        if set(words := tuple(text.split())) <= set(UNIGRAMS):
            score = values[range(len(values)), path].sum() + lm_scale * lm_score(words)
            best[words] = max(best.get(words, -math.inf), score)
    return sorted(best.items(), key=lambda item: -item[1])


def ranked(output):
    rows = [line.split("\t") for line in output.splitlines()]
    return [(tuple(words.split()), pytest.approx(float(x), abs=2e-3)) for _, _, x, words in rows]


@pytest.fixture
def noisy(peaked, write):
    peaked(LETTERS)
    write("lm.arpa", ARPA)
    write("list.txt", "a\nab\nb\naa\n")
    values = log_probs(6, 4, scale=1.0).detach().numpy()
    np.save("noisy.npy", values)
    return values


def test_greedy_and_a_word_list(run, clips, word_list, references):
    greedy = run("decode", *clips)
    assert "cards-002 FOUR QUEEN OF CLOVES\n" in greedy.out and "2.17% (2 of 92" in greedy.err
    status, out, err = run("decode", *clips, "--words", word_list)
    references["librivox-0920"] = " ".join(references["librivox-0920"]).replace("A A", "A").split()
    assert out.splitlines() == [" ".join([name, *words]) for name, words in references.items()]
    assert status == 0 and "1.09% (1 of 92" in err


@pytest.mark.parametrize(
    ("options", "lm_scale"),
    [
        ("--words list.txt", 0),
        ("--arpa lm.arpa --lm-scale 1", 1),
        ("--arpa lm.arpa", 0.5),
        ("--arpa lm.arpa --lm-scale 0", 0),
        ("--words list.txt --rescore lm.arpa --lm-scale 2", 2),
        ("--arpa lm.arpa --rescore lm.arpa --lm-scale 0.7", 0.7),
    ],
)
def test_the_n_best_are_exact(run, noisy, options, lm_scale):
    expected = every_sentence(noisy, lm_scale)
    assert ranked(run("decode", "noisy.npy", *options.split(), "--nbest", 12).out) == expected[:12]
    assert run("decode", "noisy.npy", *options.split()).out.split() == ["noisy", *expected[0][0]]


def test_rescoring_changes_the_winner_and_the_oracle_counts(run, peaked, write):
    saved = peaked(LETTERS, x=["A", "<blk>"])
    write("list.txt", "A\nB\n"), write("text", "x b"), write("lm.arpa", ARPA)
    arguments = ("decode", saved, "--words", "list.txt", "--text", "text")
    first = run(*arguments, "--nbest", 3)
    assert "word error rate: 100.00%" in first.err and "3 best: 0.00%" in first.err
    assert run(*arguments, "--rescore", "lm.arpa", "--lm-scale", 3).out == "x B\n"


def test_rescoring_with_none_of_the_words(run, peaked, write):
    saved = peaked(LETTERS, x=["B", "A"] * 4)
    write("list.txt", "BA"), write("lm.arpa", ARPA)
    _, out, err = run("decode", saved, "--words", "list.txt", "--rescore", "lm.arpa", "--beam", 1)
    assert out.startswith("x BA") and "x: not rescored" in err


def test_rescoring_takes_no_backoff_past_an_n_gram(run, peaked, write):
    saved, words = peaked(LETTERS, x="A|B"), write("list.txt", "a\nb")
    worse = write("lm.arpa", ARPA.replace("-0.1\ta b", "-2.1\ta b"))
    options = ("decode", saved, "--lm-scale", 1, "--nbest", 20)
    expected = 3 * math.log(0.9) + lm_score(["a", "b"]) - 2 * math.log(10)
    for graph in (("--words", words, "--rescore", worse), ("--arpa", worse)):
        assert dict(ranked(run(*options, *graph).out))["a", "b"] == expected
    assert "can back off past" in run(*options, "--arpa", worse, "--save-hlg", "g.pt").err


@pytest.mark.parametrize("options", ["", "--hotwords list.txt", "--words list.txt --save-hlg g.pt"])
@pytest.mark.parametrize("blank", ["<s>", "<pad>"])
def test_the_blank_and_the_times(run, peaked, write, options, blank):
    saved = peaked(["<s>", "<pad>", "|", "A", "B"], x=[blank, "A", blank, "A", "|", "B", "B"])
    write("list.txt", "AA\nB")
    arguments = ("decode", saved, *options.split(), "--ctm", "x.ctm", "--frame-shift", 0.04)
    status, out, err = run(*arguments)
    assert (status, out) == (0, "x AA B\n") and f"warning: took '{blank}'" in err
    assert Path("x.ctm").read_text() == "x 0 0.04 0.12 AA 0.90\nx 0 0.20 0.08 B 0.90\n"
    _, again, err = run(*arguments, "--blank", blank)
    assert again == out and "took" not in err


def test_a_word_that_only_the_second_model_knows_pays_nothing_for_its_letters(run, peaked, write):
    write("small.arpa", ARPA.replace("\taa\t", "\t<unk>\t"))
    write("big.arpa", ARPA.replace("\taa\t", "\tbab\t"))
    arguments = ("decode", peaked(LETTERS, x="BAB|A"), "--nbest", 1, "--arpa")
    rescored = run(*arguments, "small.arpa", "--rescore", "big.arpa").out
    assert rescored == run(*arguments, "big.arpa").out and rescored.endswith("bab a\n")


def test_any_number_of_the_best_can_be_asked_for(run, noisy):
    arguments = ("decode", "noisy.npy", "--words", "list.txt", "--nbest")
    status, out, err = run(*arguments, 20_000)
    assert (status, out) == (0, run(*arguments, 1000).out) and "at most 10000" in err


def test_a_flag_closes_the_vocabulary(run, peaked, write):
    write("lm.arpa", ARPA.replace("\taa\t", "\t<unk>\t"))
    arguments = ("decode", peaked(LETTERS, x="BBAABB"), "--arpa", "lm.arpa")
    assert run(*arguments).out == "x bab\n"
    assert run(*arguments, "--closed-vocabulary").out.split()[-1] in ("ab", "b")


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (["A", "B", "|", "<blk>"], []),
        (["<blk>", "▁A", "▁B", "B"], []),
        (["<blk>", "A", "B", "SIL"], ["--lexicon", "lexicon.txt"]),
    ],
)
def test_a_saved_graph_has_the_search_s_best(run, noisy, peaked, write, tokens, options):
    peaked(tokens), write("lexicon.txt", "a A\nab A B\nb B\naa A A\naa B A\n")
    noisy[0, 1] += 30 * ("▁A" in tokens)  # a graph's first word must be marked too
    np.save("noisy.npy", noisy)
    arguments = ("decode", "noisy.npy", "--arpa", "lm.arpa", "--nbest", 4, *options)
    direct = ranked(run(*arguments).out)
    assert ranked(run(*arguments, "--save-hlg", "g.pt").out)[:1] == direct[:1] != []


def test_a_saved_graph_gives_the_same(run, noisy):
    built = run("decode", "noisy.npy", "--arpa", "lm.arpa", "--nbest", 5, "--save-hlg", "g/HLG.pt")
    Path("g/words.txt").write_text("b\n")
    assert run("decode", "noisy.npy", "--words", "g/words.txt", "--save-hlg", "g/b.pt").status == 0
    assert Path("g/words.txt").read_text() == "b\n"
    assert run("decode", "noisy.npy", "--hlg", "g/HLG.pt", "--nbest", 5).out == built.out != ""
    Path("g/HLG.words.txt").unlink()
    assert "not the words that" in run("decode", "noisy.npy", "--hlg", "g/HLG.pt").err
    short = shutil.copy("g/words.txt", "short.txt")
    assert "no word has id" in run("decode", "noisy.npy", "--hlg", "g/HLG.pt", "--words", short).err


@pytest.fixture
def old_pair(peaked, write):
    """HLG.pt and HLG.words.txt of A and AB, as k2grad 0.1.0 saved them: with no digest."""
    shutil.copytree(RELEASE / "hlg", ".", dirs_exist_ok=True)
    write("list.txt", "B\nBA\n")
    return "decode", peaked(LETTERS, x="AB|A")


@pytest.mark.parametrize("folder", ["hlg", "hlg-k2"])
def test_a_pair_of_format_2_loads_and_knows_its_words(run, peaked, write, folder):
    shutil.copytree(FORMAT_2 / folder, ".", dirs_exist_ok=True)
    load = "decode", peaked(LETTERS, x="AB|A"), "--hlg", "HLG.pt"
    assert run(*load)[:2] == (0, "x AB A\n")
    write("HLG.words.txt", "<eps> 0\nAB 1\nA 2\n")
    assert "not the words that" in run(*load).err


KILLED_AT_RENAME = """
import os, signal, sys
from k2grad.cli import main
def kill(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("renamed", "expected"), [("HLG.pt", (0, "x AB A\n")), ("HLG.words.txt", (2, ""))]
)
@needs_posix
def test_a_killed_save_leaves_the_old_pair_or_is_refused(run, old_pair, renamed, expected):
    save = (*old_pair, "--words", "list.txt", "--save-hlg", "HLG.pt")
    command = [sys.executable, "-c", KILLED_AT_RENAME, renamed, *save]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    status, out, err = run(*old_pair, "--hlg", "HLG.pt")
    assert (status, out) == expected and ("--save-hlg interrupted" in err) == bool(status)
    built = run(*save)
    assert run(*old_pair, "--hlg", "HLG.pt")[:2] == (0, built.out) != expected


def test_a_graph_knows_its_words_however_they_are_saved(run, old_pair, write):
    assert run(*old_pair, "--hlg", "HLG.pt", "--save-hlg", "new.pt").status == 0
    load = (*old_pair, "--hlg", "new.pt")
    write("new.words.txt", "AB\t2\r\n<eps> 0\r\nA 1".encode("utf-8-sig"))
    assert run(*load)[:2] == (0, "x AB A\n")

    for name in ("new.words.txt", "other.txt"):
        write(name, "<eps> 0\nAB 1\nA 2\n")
    for options in ([], ["--words", Path("new.words.txt").resolve()]):
        status, out, err = run(*load, *options)
        assert (status, out) == (2, "") and "not the words that new.pt was saved with" in err
    status, out, err = run(*load, "--words", "other.txt", "--save-hlg", "renamed.pt")
    assert (status, out) == (0, "x A AB\n") and "warning: other.txt: these are not the" in err
    assert run(*old_pair, "--hlg", "renamed.pt")[:2] == (0, out)


def test_a_saved_graph_is_a_plain_dict_for_k2(run, old_pair):
    run(*old_pair, "--hlg", "HLG.pt", "--save-hlg", "new.pt")
    is_fallback = k2.__name__ != "k2"  # which has told torch that its types are safe
    saved = (torch.load(name, weights_only=is_fallback) for name in ("HLG.pt", "new.pt"))
    old, new = map(k2.Fsa.from_dict, saved)
    assert k2.to_str(new) == k2.to_str(old) and new.num_arcs > 0


def test_a_graph_made_elsewhere(run, peaked, write):
    saved = peaked(LETTERS, x=["A", "A", "|", "B"])
    write("names.txt", "<eps> 0\nbar 1\nalpha 2\nbeta 3\n")
    torch.save(k2.ctc_topo(3).as_dict(), "topo.pt")
    assert (
        run("decode", saved, "--hlg", "topo.pt", "--words", "names.txt").out == "x alpha bar beta\n"
    )
    torch.save(k2.ctc_topo(4).as_dict(), "wide.pt")
    for name, cause in (("wide.pt", "has label 4"), ("names.txt", "not a graph")):
        status, out, err = run("decode", saved, "--hlg", name, "--words", "names.txt")
        assert (status, out) == (2, "") and cause in err


def test_a_saved_graph_with_an_impossible_arc(run, peaked, write):
    graph = k2.ctc_topo(3)
    graph.scores = graph.scores.masked_fill(graph.labels == 3, -math.inf)
    torch.save(graph.as_dict(), "HLG.pt")
    write("words.txt", "<eps> 0\nbar 1\nalpha 2\nbeta 3\n")
    assert run("decode", peaked(LETTERS, x="AB||"), "--hlg", "HLG.pt")[:2] == (0, "x alpha bar\n")


def test_an_arpa_model_with_infinities_and_wide_spaces(run, noisy, write):
    extra = "\\1-grams:\n-3 a\u00a0b -0.5\n-3 \u3000\n-inf ba"
    text = ARPA.replace("-99", "-inf").replace("\\1-grams:", extra).replace("1=6", "1=9")
    write("odd.arpa", text)
    result = run("decode", "noisy.npy", "--arpa", "odd.arpa", "--nbest", 5)
    assert ranked(result.out) == every_sentence(noisy, 0.5)[:5] and "leaves out 2" in result.err


@pytest.mark.real_k2
def test_the_backends_agree_and_share_files(run, clips, word_list):
    own = run("decode", *clips, "--words", word_list, "--nbest", 5, "--save-hlg", "HLG.pt")
    load = "-m", "k2grad", "decode", *clips, "--hlg", Path("HLG.pt").resolve()
    other = run_python(*load, "--nbest", 5, K2GRAD_BACKEND="fallback")
    assert k2grad.get_backend().__name__ == "k2" and ranked(other) == ranked(own.out) != []


@pytest.mark.parametrize(
    ("tokens", "frames", "words"),
    [
        (["a", "b", "|", "[PAD]"], "a [PAD] a | | b [PAD]", ["aa", "b"]),
        (["<blk>", "▁a", "▁b", "b", "▁"], "▁a b <blk> ▁b ▁a", ["ab", "b", "a"]),
        (["<blk>", "你", "好"], "你 <blk> 你 好", ["你", "你", "好"]),
    ],
)
def test_other_token_sets(run, peaked, write, tokens, frames, words):
    saved = peaked(tokens, x=frames.split())
    write("list.txt", "\n".join(words))
    for options in ([], ["--words", "list.txt"]):
        assert (
            run("decode", saved, *options).out
            == f"x {('' if '你' in words else ' ').join(words)}\n"
        )


def test_bad_inputs_do_not_lose_the_good(run, noisy, write):
    np.savez(
        "mixed.npz", nan=noisy * np.nan, wide=noisy.T, flat=noisy[0], good=noisy, none=noisy[:0]
    )
    write("cut.npz", Path("mixed.npz").read_bytes()[:200])
    inputs = ("noisy.npy", "absent.npy", "cut.npz", "mixed.npz")
    status, _, err = run("decode", *inputs, "--words", "list.txt", "-o", "new/out.txt")
    names = [line.split()[0] for line in Path("new/out.txt").read_text().splitlines()]
    assert status == 1 and names == ["noisy", "good", "none"]
    for cause in (
        "absent.npy: No such",
        "cut.npz: this is not",
        "nan: frame 0",
        "wide: it",
        "flat: ",
    ):
        assert f"error: {cause}" in err


def test_logits_probabilities_and_torch_files(run, noisy):
    np.save("logits.npy", noisy[None] + 5), np.save("probabilities.npy", np.exp(noisy))
    torch.save({"torch": torch.from_numpy(noisy).double()}, "saved.pt")
    inputs = ("noisy.npy", "logits.npy", "probabilities.npy", "saved.pt")
    lines = ranked(run("decode", *inputs, "--words", "list.txt", "--nbest", 1).out)
    assert lines == every_sentence(noisy, 0)[:1] * 4


def test_an_old_output_outlives_a_failed_run(run, noisy, write):
    np.save("nan.npy", noisy * np.nan)
    old = write("out.txt", "old")
    assert run("decode", "nan.npy", "-o", old).status == 1 and old.read_text() == "old"
    for output in ("noisy.npy", "tokens.txt", ".", "out.txt/below"):
        assert run("decode", "noisy.npy", "-o", output).status == 2
    assert (np.load("noisy.npy") == noisy).all()


@needs_posix
def test_a_stream_is_written_and_not_replaced(run, peaked, write):
    saved = peaked(LETTERS, x="AB")
    assert run("decode", saved, "-o", "-")[:2] == (0, "x AB\n")
    assert run("decode", saved, "-o", "/dev/null")[:2] == (0, "")
    with write("log", "earlier\n").open("a") as log:
        run("decode", saved, "-o", f"/dev/fd/{log.fileno()}")
    assert Path("log").read_text() == "earlier\nx AB\n"


def test_channels_of_opposite_polarity_do_not_cancel():
    from k2grad.cli.speech.audio import Audio

    tone = np.sin(np.arange(100.0))
    assert Audio(np.stack([tone, -tone]), 8000).mono_at(8000) == pytest.approx(tone)
    assert Audio(np.stack([tone, 0 * tone]), 8000).mono_at(8000) == pytest.approx(tone / 2)


def test_a_transcript_beside_its_file_but_not_an_old_output(run, peaked, write):
    np.save("one.npy", np.load(peaked(LETTERS, x="AB"))["x"])
    write("vocab.json", '{"A": 2, "B": 3, "|": 1, "<pad>": 0}'), write("one.txt", "ab\nb")
    assert "50.00% (1 of 2 words" in run("decode", "one.npy", "--tokens", "vocab.json").err
    assert "error rate" not in run("decode", "one.npy", "-o", "one.txt").err


def test_files_of_one_name_keep_their_paths(run, noisy):
    Path("other").mkdir(), shutil.copy("noisy.npy", "other")
    out = run("decode", "noisy.npy", "other/noisy.npy", "noisy.npy").out
    assert [line.split()[0] for line in out.splitlines()] == ["noisy.npy", "other/noisy.npy"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace("\t", "  ").encode("utf-16"),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_files_however_they_were_saved(run, noisy, write, encode):
    write("text", "noisy a b\n")
    arguments = ("decode", "noisy.npy", "--text", "text", "--words", "list.txt", "--nbest", 4)
    before = run(*arguments, "--rescore", "lm.arpa")
    for name in ("text", "tokens.txt", "list.txt", "lm.arpa"):
        write(name, encode(Path(name).read_text()))
    after = run(*arguments, "--rescore", "lm.arpa")
    assert (
        after.out == before.out != "" and after.err.split("\n")[-3:] == before.err.split("\n")[-3:]
    )


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--arpa", ARPA[:-30], "cannot read it as an ARPA model"),
        ("--arpa", ARPA.replace("-0.25", "-0,25"), "line 17 is not a 2-gram"),
        ("--arpa", "a\nb\n", "not an ARPA model"),
        ("--words", "a\nab A B\n", "line 2 must be one word"),
        ("--words", "c\n", "'c' (U+0063)"),
        ("--words", "a\né\n".encode("latin-1"), "line 2 is not UTF-8"),
        ("--tokens", "<blk> 0\nA 2\n", "no token has id 1"),
        ("--tokens", "<blk> 0\nA 1\nB 1\n", "line 3 gives id 1"),
        ("--text", "noisy a\nnoisy b\n", "line 2 gives 'noisy' a second"),
        ("--text", "1\n0:1 --> 0:2\na\n", "its times must be"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(run, noisy, write, flag, content, cause):
    status, out, err = run("decode", "noisy.npy", flag, write("bad", content))
    assert (status, out) == (2, "") and cause in err


def test_words_that_cannot_be_spelled_are_left_out(run, peaked, write):
    saved, words = peaked(LETTERS, x="AB"), write("words.txt", "<eps> 0\nab 1\nc 2\n#0 3\n<s> 4\n")
    status, out, err = run("decode", saved, "--words", words)
    assert (status, out) == (0, "x ab\n") and "leaves out 1 of the words" in err


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("He was not an ill-disposed young man.", "0.00% (0 of 8 words"),
        ("“<i>Hé was</i> — not [cough] an ill\u2011disposed, young man…”", "0.00% (0 of 8 words"),
        ("He wasn\u2019t an ill-disposed young ♣", "42.86% (3 of 7 words"),
    ],
)
def test_errors_are_of_words_and_not_of_how_they_are_written(run, one_clip, write, text, rate):
    assert f"word error rate: {rate}" in run("decode", *one_clip, "--text", write("t", text)).err


def test_a_number_is_right_in_a_spoken_form(run, clips, write):
    pytest.importorskip("num2words")
    text = write("text", "cards-001 10 of clubs\ncards-003 8 of clubs")
    assert "(1 of 6 words: 1 substituted" in run("decode", clips[0], "--text", text).err


@pytest.mark.parametrize(
    ("text", "heard", "errors"),
    [
        ("the 1 who came first", "THE ONE WHO CAME FIRST", 0),
        ("It cost $5, or 10%.", "IT COST FIVE DOLLARS OR TEN PERCENT", 0),
        ("100 men [a door slams] and 101", "A HUNDRED MEN AND ONE HUNDRED ONE", 0),
        ("May 25, 1995", "MAY TWENTY FIFTH NINETEEN NINETY FIVE", 0),
        ("in 1995", "IN NINETEEN NINETY FIFE", 1),
        ("7", "", 1),
    ],
)
def test_a_number_takes_the_form_that_was_heard_in_its_place(tokens, text, heard, errors):
    pytest.importorskip("num2words"), pytest.importorskip("kaldialign")
    rate = ErrorRate(tokens)
    rate.add(text, heard)
    assert rate.counts["total"] == errors


def test_text_with_no_spaces_is_scored_by_characters(run, peaked, write):
    saved = peaked(["<blk>", *"你好世界"], x="你好世界", y="你好界")
    _, out, err = run("decode", saved, "--text", write("text", "x 你好\uff0c世界。\ny 你好 世界"))
    assert out == "x 你好世界\ny 你好界\n" and "character error rate: 12.50% (1 of 8 char" in err
    assert run("decode", peaked(["<blk>", "AH", "B"], x=["AH", "B"])).out == "x AH B\n"


def test_prose_is_for_a_single_input(run, clips, write):
    status, _, err = run("decode", clips[0], "--text", write("text", "ten of clubs"))
    assert status == 2 and "no line starts with an utterance's id" in err


def test_rescoring_distrusts_a_tiny_model_s_unk_too(run, peaked, write):
    write("a.arpa", ARPA.replace("\taa\t", "\t<unk>\t"))
    write("b.arpa", ARPA.replace("-1.2\taa\t", "-9\t<unk>\t"))
    arguments = ("decode", peaked(LETTERS, x="BAB|A"), "--nbest", 1, "--arpa", "a.arpa")
    assert ranked(run(*arguments, "--rescore", "b.arpa").out) == ranked(run(*arguments).out) != []


def test_the_hotword_weight(run, clips, write):
    arguments = "decode", clips[0], "--hotwords", write("hot", "clubs")
    assert "CLOVES" in run(*arguments, "--hotword-weight", 0.1).out
    assert "CLOVES" not in run(*arguments).out


def test_saved_log_probs_keep_their_tokens_and_frames(run, peaked):
    saved = peaked(["<s>", "<pad>", "|", "A"], **{"a/x": ["<pad>", "A"], "y": "A|A"})
    first = run(
        "decode",
        saved,
        "--blank",
        1,
        "--frame-shift",
        0.04,
        "--ctm",
        "-",
        "--save-log-probs",
        "new/x.npz",
    )
    assert first.status == 0 and "a/x 0 0.04 0.04 A 0.90" in first.out
    assert run("decode", "new/x.npz", "--ctm", "-") == first
    assert run("decode", saved, "--save-log-probs", saved).status == 2


def test_a_bar_is_only_for_a_terminal(run, clips, monkeypatch):
    pytest.importorskip("tqdm")
    assert not run("decode", clips[0]).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "10/10" in run("decode", clips[0]).err
