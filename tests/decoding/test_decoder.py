import math
import runpy

import numpy as np
import pytest
import torch

import k2grad
from k2grad.decoding import Aligner, Decoder, Tokens, hlg
from k2grad.decoding.decoder import language_model
from k2grad.decoding.lexicon import speller_of
from k2grad.ops.beam import search
from support import ROOT, k2, log_probs, segments_of
from support.decoding import arpa_text, peaks


@pytest.mark.parametrize("lead", ["▁", ""])
def test_a_saved_graph_has_the_exact_topology_with_no_arc_for_each_pair(lead):
    names = [chr(0x4E00 + i) for i in range(600)]
    tokens = Tokens([*(lead + name for name in names), "<blk>"])
    speller = speller_of(tokens, None)
    arcs = hlg.compile_hlg(language_model(speller, None, names), speller, tokens.blank)
    assert len(arcs.labels) < 600**2 / 4
    graph = k2.Fsa(torch.from_numpy(np.column_stack([*arcs[:3], arcs.scores.view(np.int32)])))
    # Each sequence of labels has one path, so the graph's total is that of the frames.
    values = log_probs(1, 4, 601).detach()
    assert float(k2grad.intersect_tot_scores(graph, values)) == pytest.approx(0, abs=1e-4)

    graph.aux_labels = torch.from_numpy(arcs.words)
    dense = k2.DenseFsaVec(
        12 * torch.eye(601)[None, [7, 7, 0, 7, 8, 8, 599, 600]], segments_of([8])
    )
    lattice = k2grad.intersect_dense_pruned(k2.arc_sort(graph), dense, 20, 1, 30, 10000)
    words = k2.shortest_path(lattice, True).aux_labels
    assert words[words > 0].tolist() == [8, 8, 9, 600, 1]


def test_a_held_token_is_one_at_any_size():
    symbols = ["<blk>", "▁t", "o", "▁NO", *(f"x{i}" for i in range(700))]
    logits = peaks(symbols, "▁t o o ▁NO ▁NO _ ▁t o _ o".split())
    (heard,) = Decoder(Tokens(symbols), words=["to", "too", "NO"]).decode([logits])
    assert [word[:3] for word in heard.words] == [
        ("to", 0, 0.06),
        ("NO", 0.06, 0.1),
        ("too", 0.12, 0.2),
    ]


@pytest.fixture(scope="module")
def trigram(tmp_path_factory):
    made = runpy.run_path(str(ROOT / "benchmarks" / "trigram.py"))
    corpus = made["sentences"]()[:6000] + ["THE ACE OF CLUBS".split()] * 5
    path = tmp_path_factory.mktemp("lm") / "lm.arpa"
    path.write_text(made["arpa_text"](corpus, 3000))
    return path


def test_an_open_vocabulary_on_speech(tokens, clips, said, trigram):
    kaldialign = pytest.importorskip("kaldialign")

    def errors(found):
        pairs = zip(said.values(), found, strict=True)
        return sum(kaldialign.edit_distance(x.split(), y.text.split())["total"] for x, y in pairs)

    found = Decoder(tokens, arpa=trigram).decode(list(clips.values()))
    texts = dict(zip(clips, (heard.text for heard in found), strict=True))
    assert errors(found) <= 6 and texts["cards-002"].endswith("OF CLUBS")
    assert "MISTER JOHN DASHWOOD" in texts["librivox-0870"]
    closed = Decoder(tokens, arpa=trigram, open_vocabulary=False)
    assert errors(closed.decode(list(clips.values()))) > 20
    hot = Decoder(tokens, arpa=trigram, open_vocabulary=False, hotwords=["Mister John Dashwood"])
    assert "MISTER JOHN DASHWOOD" in hot.decode([clips["librivox-0870"]])[0].text


@pytest.mark.parametrize("unknown", [-2, -5, -10])
@pytest.mark.parametrize("words", ["hello world", "A THE"])
def test_a_tiny_model_joins_no_words(tokens, clips, said, write, words, unknown):
    kaldialign = pytest.importorskip("kaldialign")
    scores = {"<s>": -99, "</s>": -1, "<unk>": unknown, **dict.fromkeys(words.split(), -0.5)}
    path = write("lm", arpa_text({(word,): (score, 0) for word, score in scores.items()}))
    found = Decoder(tokens, arpa=path).decode(list(clips.values()))
    heard = " ".join(hypothesis.text for hypothesis in found).upper().split()
    assert kaldialign.edit_distance(" ".join(said.values()).split(), heard)["total"] <= 4


@pytest.mark.parametrize(
    ("line", "weight", "word"),
    [
        ("clubs", 0.1, "CLOVES"),
        ("clubs :4.0", 0.1, "CLUBS"),
        ("clubs:.1", 4, "CLOVES"),
        ("\tclubs\t:1e-1", 4, "CLOVES"),
    ],
)
def test_a_hotword_s_own_weight_comes_first(tokens, clips, write, line, weight, word):
    for hotwords in ([line], write("hot", f" # a note\n\n{line}\n")):
        decoder = Decoder(tokens, hotwords=hotwords, hotword_weight=weight)
        assert decoder.decode([clips["cards-002"]])[0].text == f"FOUR QUEEN OF {word}"


@pytest.mark.parametrize("line", ["clubs :abc", "clubs :4,0", "clubs :", ":4.0", ":4 clubs"])
def test_a_hotword_with_a_weight_that_is_no_number(tokens, line):
    with pytest.raises(ValueError, match=f"'{line}' must be words and then a number"):
        Decoder(tokens, hotwords=[line])


def test_hotwords_that_are_not_what_they_seem(tokens):
    for line in ("clubs, spades, hearts", "clubs\tspades", "clubs:spades"):
        with pytest.warns(UserWarning, match="1 of the hotwords look like lists.*'clubs.*spades"):
            Decoder(tokens, hotwords=["ten", "of: clubs", line])
    with pytest.warns(UserWarning) as caught:  # a list of counts, which are no weights
        Decoder(tokens, hotwords=["clubs\t1500"])
    assert "look like lists" in str(caught[0].message)
    with pytest.raises(ValueError, match="'clubs' must be 0 or more"):
        Decoder(tokens, hotwords=["clubs :-1"])


def test_hotwords_change_nothing_else(tokens, clips):
    rows = list(clips.values())
    greedy = [" ".join(tokens.words_of(row.argmax(1))) for row in rows]
    assert [heard.text for heard in Decoder(tokens).decode(rows)] == greedy
    with pytest.warns(UserWarning, match="1 of the hotwords cannot be spelled; first, 'R2'"):
        decoder = Decoder(tokens, hotwords=["of clubs.", "R2", "it", "zebra", "he was not there"])
    assert [x.text for x in decoder.decode(rows)] == [x.replace("CLOVES", "CLUBS") for x in greedy]


def test_greedy_decoding_takes_the_best_of_many_close_tokens():
    tokens = Tokens(["<blk>", "|", "x", *(f"{i}," for i in range(300))], boundary="|")
    values = log_probs(40, 303, scale=0.01).detach()
    assert Decoder(tokens).decode([values])[0].text.split() == tokens.words_of(values.argmax(1))


def test_hotwords_where_each_token_is_a_word():
    symbols = ["<blk>", "你", "好", "号", "吗"]
    logits = peaks(symbols, "你号吗你") + peaks(symbols, "你好吗你", 9)
    assert Decoder(Tokens(symbols), hotwords=["你好"]).decode([logits])[0].text == "你好 吗 你"


def test_times_and_confidences_are_the_aligner_s(tokens, clips):
    rows = list(clips.values())
    found = Decoder(tokens, frame_shift=0.04).decode(rows)
    aligned = Aligner(tokens, frame_shift=0.04).align(rows, [heard.text for heard in found])
    assert [heard.words for heard in found] == [alignment.words for alignment in aligned]


@pytest.mark.parametrize("is_open", [True, False])
def test_chunks_give_the_whole_s_result_and_leave_little_behind(tokens, clips, trigram, is_open):
    decoder = Decoder(tokens, arpa=trigram, open_vocabulary=is_open)
    frames, stream, kept = np.concatenate([*clips.values()] * 3), decoder.stream(), []
    assert stream.finish().words == []
    for chunk in np.split(frames, np.sort(np.random.default_rng(0).integers(0, len(frames), 300))):
        so_far = stream.feed(chunk)
        kept.append(stream._search._used + len(stream._steps))
    with pytest.raises(ValueError, match="frame 1 has NaN"):
        stream.feed(frames[:2] * [[1], [np.nan]])
    assert [stream.finish()] == decoder.decode([frames])
    assert so_far.words[:-1] == stream.finish().words[:-1]
    assert np.median(kept[-100:]) < 2 * np.median(kept[:100])


def test_a_batch_ignores_its_padding_and_its_threads(tokens, clips, trigram):
    decoder, rows = Decoder(tokens, arpa=trigram), list(map(torch.from_numpy, clips.values()))
    padded = torch.nn.utils.rnn.pad_sequence(rows, True, math.nan).double().requires_grad_()
    alone = [decoder.decode([row])[0] for row in rows]
    assert decoder.decode(padded, list(map(len, rows))) == alone and decoder.decode([]) == []
    for arguments, cause in (
        ((padded,), r"row \d: frame \d+ has NaN"),
        ((padded, [999] * 10), r"lengths\[0\] is 999"),
        ((rows[0],), r"shape \(N, T, C\)"),
        (([rows[0][:, 1:]],), "right token set"),
    ):
        with pytest.raises(ValueError, match=cause):
            decoder.decode(*arguments)


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_flat_frames_overflow_nothing(tokens, trigram, monkeypatch, scale):
    monkeypatch.setattr(search, "MOST_STATES", 20)
    values = log_probs(300, 32, scale=scale).detach()
    for found in Decoder(tokens, arpa=trigram, open_vocabulary=False).nbest([values], 3):
        texts = [heard.text for heard in found]
        assert texts and len(set(texts)) == len(texts) and math.isfinite(found[0].score)


def test_speech_that_stops_within_a_word_and_frames_that_fit_none():
    tokens = Tokens(["<blk>", "|", "a", "b"])
    decoder = Decoder(tokens, words=["a", "bababa"], beam=3)
    assert decoder.decode([peaks(tokens.symbols, "a|bab")])[0].text == "a"
    with pytest.raises(ValueError, match="no path"):
        decoder.decode([torch.eye(4)[[3, 3, 1]].log()])


@pytest.mark.parametrize(
    ("words", "hotwords", "text"),
    [
        (["AB", "BA"], [], "AB BA"),
        (["ab"], ["BA"], "ab ba"),
        (["ab", "Ab", "BA", "ba"], [], "Ab ba"),
    ],
)
def test_a_vocabulary_in_one_case_fits_a_model_with_both(words, hotwords, text):
    symbols = ["<blk>", *"|abAB"]
    decoder = Decoder(Tokens(symbols), words=words, hotwords=hotwords)
    (found,) = decoder.decode([peaks(symbols, "Ab|ba")])
    assert found.text == text and min(word.confidence for word in found.words) > 0.99


def test_a_hotword_keeps_its_spelling_among_words_of_mixed_case(tokens):
    decoder = Decoder(tokens, words=["Mister"], hotwords=["McCoy"])
    assert decoder.decode([peaks(tokens.symbols, "MISTER|MC_COY")])[0].text == "Mister McCoy"
