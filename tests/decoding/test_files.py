"""Token sets and their blanks, ARPA models and lexicons."""

import bz2
import gzip
import json
import lzma
import math
import re

import pytest

from k2grad import text
from k2grad.decoding import Decoder, Tokens
from k2grad.decoding.arpa import read_arpa
from support import run_python
from support.decoding import arpa_text, peaks, random_grams, sentence_score

FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>", "|", "A"]
GRAMS = random_grams(["a", "b", "\\end\\", "é", "<unk>"], 0, order=4)
ARPA = arpa_text(GRAMS)
SENTENCES = [[], ["b", "x"], *(list(gram) for gram in GRAMS if not {"<s>", "</s>"} & set(gram))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("symbols", "blank"),
    [
        ([" ", "a", ""], 2),
        (["<pad>", "<s>", "a"], 0),
        (["a", "[PAD]", "<s>"], 1),
        (["<s>", "<pad>", "<blk>"], 2),
    ],
)
def test_a_blank_that_its_name_tells(symbols, blank):
    assert Tokens(symbols).blank == blank


@pytest.mark.parametrize(
    ("symbols", "blank"),
    [
        (FAIRSEQ, "<s>"),
        (FAIRSEQ, "<pad>"),
        (["A", "|", "-"], "-"),
        (["<pad>", "A", "|", "<s>"], "<s>"),
    ],
)
def test_a_blank_in_doubt_goes_by_the_frames(symbols, blank):
    with pytest.warns(UserWarning, match=f"took '{blank}', id ., as the blank as it leads in 2"):
        tokens = Tokens(symbols, log_probs=peaks(symbols, [blank, "A", "A", "A", blank, "|"]))
    assert tokens.symbols[tokens.blank] == blank


def test_a_blank_that_nothing_tells():
    with pytest.warns(UserWarning, match="took '<s>'"):
        assert Tokens(FAIRSEQ).blank == 0
    with pytest.raises(ValueError, match="the frames do not tell"):
        Tokens(FAIRSEQ, log_probs=peaks(FAIRSEQ, ["<s>", "<pad>"]))
    for blank, cause in ((None, "do not tell the blank"), ("x", "not one of"), (3, "there are 2")):
        with pytest.raises(ValueError, match=cause):
            Tokens(["a", "b"], blank)
    assert (Tokens(["a", "b"], -1).blank, len(Tokens(["a", "b"], 2))) == (1, 3)


@pytest.mark.parametrize(
    ("name", "content", "blank"),
    [
        ("t.txt", "  0\na 1\n<blk> 2\n", "<blk>"),
        ("t.txt", " \t0\r\na\t1\r\n<blk>\t2", "<blk>"),
        ("t.txt", "0\na 1\n<blk> 2\n", "<blk>"),
        ("t.txt", " \na\n  \n<blk>\n\n", "<blk>"),
        ("t.txt", "  0\na 1\n 2\n", ""),
        ("t.json", json.dumps([" ", "a", ""]), ""),
        ("t.json", json.dumps({"labels": [" ", "a", ""], "is_bpe": False}), ""),
    ],
)
def test_a_token_that_is_a_space_or_nothing(write, name, content, blank):
    tokens = Tokens.read(write(name, content))
    assert (tokens.symbols, tokens.blank, tokens.boundary) == ([" ", "a", blank], 2, " ")


def test_a_hugging_face_tokenizer(write):
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.BPE(
        {x: i for i, x in enumerate("<pad> ▁ a b ▁a ab".split())}, [("a", "b")]
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    assert Tokens.read(write("tokenizer.json", tokenizer.to_str())).spell(["AB"]) == [1, 5]


PREFACE = "Made by a toolkit.\nBeginning of data mark: \\data\\\n"
PREFACE += "\\data\\\nngram 1=nr\n\\1-grams:\np w\n\\end\\\n"


@pytest.mark.parametrize(
    "content",
    [
        ARPA.encode(),
        (PREFACE + ARPA + "and a last word").encode(),
        bz2.compress(ARPA.replace("\n", "\r\r\n").encode()),
        lzma.compress(ARPA.replace("\t", " ").encode("utf-16")),
        gzip.compress(ARPA.replace("é", "e\u0301").rstrip().encode()),
    ],
    ids=["plain", "free text", "bz2", "xz", "gz"],
)
def test_a_model_gives_its_own_scores_however_it_was_saved(write, monkeypatch, content):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 333)
    expected = [sentence_score(GRAMS, words) for words in SENTENCES]
    assert read_arpa(write("lm", content)).log_probs(SENTENCES) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ARPA.replace("ngram 4=", "ngram 4=999999"), "the limit is 30,000,000; prune it"),
        (re.sub(r"ngram 4=\d+", "ngram 4=3", ARPA), "more 4-grams than"),
        (ARPA.replace("\\4-grams:", "\\5-grams:"), "starts 5-grams"),
        (b"Trie Language Model\3\0\0\x93", "a binary file"),
        (gzip.compress(b"\1\0\0\0Darpa Trigram LM\0"), "a binary file"),
        (ARPA.removesuffix("\\end\\\n"), "cut short"),
        (ARPA.replace("\n\\4-grams:", "nan a a a\n\\4-grams:"), "line {} is not a 3-gram"),
        (ARPA.encode().replace(b"\n\\4-grams:", b"\xe9\n\\4-grams:"), "line {} is not UTF-8"),
        (lzma.compress(ARPA.encode())[:-9], "compression is damaged"),
        (b"mmap lm http://\0\xff", "KenLM's binary"),
    ],
    ids=lambda value: value[:20] if len(value) < 40 else "",
)
def test_a_bad_model_is_named_with_its_fault(write, monkeypatch, content, cause):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 333)
    with pytest.raises(ValueError, match=cause.format(ARPA.split("\n").index("\\4-grams:"))):
        read_arpa(write("lm.bin", content))


def test_a_model_with_an_empty_order_and_a_word_with_no_unigram(write):
    content = "\\data\\\nngram 1=1\nngram 2=1\nngram 3=0\n\\1-grams:\n-1 </s>\n"
    model = read_arpa(write("lm", content + "\\2-grams:\n-2 a </s>\n\\3-grams:\n\\end\\"))
    assert model.log_probs([[], ["a"], ["b"]]) / math.log(10) == pytest.approx(
        [-1, -101, -math.inf]
    )


def test_a_lexicon_s_bad_lines_do_not_lose_the_good(write):
    tokens = Tokens(["<blk>", "|", "a", "b"])
    with pytest.warns(UserWarning, match="2 of its lines are left out; first, line 2 has 'c'"):
        decoder = Decoder(tokens, lexicon=write("dict", "one a b |\ntwo c\nthree\n"))
    assert decoder.decode([peaks(tokens.symbols, "ab|ab")])[0].text == "one one"


def test_the_example_needs_no_extra():
    absent = "k2 kaldialign lhotse scipy.signal sentencepiece tqdm transformers".split()
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))"
    output = run_python("-c", f"{code}; runpy.run_path('words.py')")
    assert "hotwords: ['FOUR QUEEN OF CLUBS'" in output and "untranscribed: [(0.24, 1.0)]" in output


def test_a_last_token_that_alone_leads_is_the_blank_whatever_its_name():
    symbols = ["A", "|", "BLK"]
    with pytest.warns(UserWarning, match="took 'BLK'"):
        assert Tokens(symbols, log_probs=peaks(symbols, ["BLK", "A", "BLK"])).blank == 2
    symbols = ["-", "YES", "NO"]
    with pytest.warns(UserWarning, match="took '-'"):
        assert Tokens(symbols, log_probs=peaks(symbols, ["NO", "NO", "NO", "-"])).blank == 0


@pytest.mark.parametrize("scores", [(-1, -2), (-2, -1)])
def test_of_an_n_gram_listed_twice_the_best_counts(write, scores):
    lines = "".join(f"{score} a\n" for score in scores)
    path = write("lm.arpa", f"\\data\\\nngram 1=3\n\\1-grams:\n0 </s>\n{lines}\\end\\\n")
    assert read_arpa(path).log_probs([["a"]])[0] == pytest.approx(-math.log(10))


def test_a_model_with_no_end_ends_at_no_cost(write):
    model = read_arpa(write("lm", arpa_text({("a",): (-1, 0), ("b",): (-2, 0)})))
    assert model.log_probs([["a", "b"], []]).tolist() == pytest.approx([-3 * 2.302585, 0])


@pytest.mark.parametrize(
    "number", ["-2", "-.5", "-5.", "+1", "-1e-05", "-0." + "1" * 30, "-" + "0" * 30 + "1", "-inf"]
)
def test_a_score_is_read_as_python_reads_it(write, number):
    lines = f"0 </s>\n{number} \u00e9 {number}\n\\2-grams:\n-1 e\u0301 \u00e9\n"
    model = read_arpa(write("lm", f"\\data\\\nngram 1=2\nngram 2=1\n\\1-grams:\n{lines}\\end\\"))
    expected = (2 * max(float(number), -99) - 1) * math.log(10)
    assert model.log_probs([["\u00e9"] * 2])[0] == pytest.approx(expected)
    assert model.words == ["</s>", "\u00e9"]


@pytest.mark.parametrize("line", ["- a", ". a", "1.2.3 a", "-1", "-1 a 0 0", "-1 a b", "1e40 a"])
def test_a_line_that_is_no_n_gram_is_quoted(write, line):
    path = write("lm", f"\\data\\\nngram 1=2\n\\1-grams:\n0 </s>\n\n{line}\n\\end\\")
    with pytest.raises(ValueError, match=re.escape(f"6 is not a 1-gram with scores: '{line}'")):
        read_arpa(path)
