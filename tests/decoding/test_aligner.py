import numpy as np
import pytest
import torch

from k2grad.decoding import Aligner, Tokens
from k2grad.ops.alignment import best_path
from k2grad.ops.alignment.numba_kernels import EPSILON
from k2grad.runtime import viterbi
from support.decoding import peaks, spans


def assert_within_a_frame(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.021)


@pytest.mark.parametrize("kept", [[0], [1], [2], [0, 2], []])
@pytest.mark.parametrize(
    "names", ["librivox-0870 librivox-0880 librivox-0890", "cards-001 cards-004 librivox-0930"]
)
def test_untranscribed_speech_is_passed_over_and_reported(tokens, clips, said, names, kept):
    names, aligner = names.split(), Aligner(tokens)
    starts = 0.02 * np.cumsum([0, *(len(clips[name]) for name in names)])
    alone = [
        spans(aligner.align([clips[x]], [said[x]])[0], -t)
        for x, t in zip(names, starts[:3], strict=True)
    ]
    joined = np.concatenate([clips[name] for name in names])
    (found,) = aligner.align([joined], [" ".join(said[names[i]] for i in kept)])
    assert spans(found) == [span for i in kept for span in alone[i]]
    gaps = np.split(np.arange(3), sorted({*kept, *(i + 1 for i in kept)}))
    gaps = [gap for gap in gaps if len(gap) and gap[0] not in kept]
    assert_within_a_frame(
        found.untranscribed, [(alone[x[0]][0][0], alone[x[-1]][-1][1]) for x in gaps]
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("librivox-0880", "“He was — not an ill-disposed young man.”"),
        ("librivox-0880", "'Hé was not [door slams] an ill\u2011disposed, [noise] young man…'"),
        ("cards-001", "10 of ♣"),
        ("cards-004", "5 5"),
        ("cards-005", "8 of spades, 4 of clubs; <unk> of hearts!"),
    ],
)
def test_transcripts_as_people_write_them(tokens, clips, said, name, text):
    plain, written = Aligner(tokens).align([clips[name]] * 2, [said[name], text])
    assert [word.text for word in written.words] == text.split() and not written.untranscribed
    expected = spans(plain)
    if name == "librivox-0880":
        expected[4:6] = [(expected[4][0], expected[5][1])]
    is_said = [word.text not in ("—", "[door", "slams]", "[noise]") for word in written.words]
    assert_within_a_frame(np.array(spans(written))[is_said], expected)
    assert np.all(np.diff(np.ravel(spans(written))) >= 0)


def test_a_curly_apostrophe_is_spelled_and_symbols_have_no_confidence(tokens):
    logits = peaks(tokens.symbols, "WASN'T|TENTH|TEN")
    (found,) = Aligner(tokens).align([logits], ["wasn\u2019t 10th %"])
    assert spans(found) == [(0, 0.12), (0.14, 0.24), (0.26, 0.32)]
    assert [round(word.confidence, 2) for word in found.words] == [1, 1, 0]


@pytest.mark.parametrize(
    ("symbols", "frames", "text"),
    [
        ("▁a ▁ab bc", "▁a bc", "abc"),
        ("▁a ▁ab bc c", "▁a bc", "abc"),
        ("▁a ▁ab bc c", "▁ab c", "ABC"),
        ("▁a ▁b b", "▁a b", "a-b"),
        ("▁a ▁b b", "▁a ▁b", "a-b"),
        ("a ##b b", "a ##b", "ab"),
        ("▁a <0xC3> <0xA9>", "▁a <0xC3> <0xA9>", "aé"),
    ],
)
def test_every_spelling_is_allowed(symbols, frames, text):
    symbols, frames = ["<blk>", *symbols.split()], frames.split()
    (found,) = Aligner(Tokens(symbols)).align([peaks(symbols, frames)], [text])
    assert found.words == [(text, 0, 0.02 * len(frames), pytest.approx(1, abs=1e-3))]


def test_the_model_s_tokenizer_spells(said, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with (tmp_path / "bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(said.values()), model_writer=file, vocab_size=120,
            model_type="bpe", user_defined_symbols=["<blk>"], minloglevel=2,
        )  # fmt: skip
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "bpe.model"))
    tokens, text = Tokens.read(tmp_path / "bpe.model"), " ".join(said.values())
    assert (
        tokens.spell(text.lower().split())
        == model.encode(text)
        != Tokens(tokens.symbols).spell(text)
    )
    logits = peaks(
        tokens.symbols, [x for piece in model.encode_as_pieces(text) for x in (piece, "<blk>")]
    )
    (found,) = Aligner(tokens).align([logits], [text + " %"])
    assert [round(word.confidence, 2) for word in found.words] == [1] * 92 + [0]


def test_unspaced_text_keeps_its_punctuation():
    symbols = ["<blk>", "你", "好", "十"]
    (found,) = Aligner(Tokens(symbols)).align([peaks(symbols, "你_好十_好")], ["「你好」10好。"])
    assert [word[:2] for word in found.words] == [
        ("「你", 0),
        ("好」", 0.04),
        ("10", 0.06),
        ("好。", 0.1),
    ]


def test_what_cannot_be_aligned_is_named(tokens, monkeypatch):
    aligner, only_a = Aligner(tokens), torch.eye(32)[[7, 7, 7]].log()
    assert aligner.align([only_a[:0]], [""]) == [([], [])]
    with pytest.raises(ValueError, match="row 1: the log-probs give every alignment"):
        Aligner(tokens, skip_untranscribed=False).align([only_a, only_a], ["a", "b"])
    with pytest.raises(ValueError, match="one for each of 1 rows"):
        aligner.align([only_a], "a")
    monkeypatch.setattr(best_path, "MOST_CELLS", 5)
    with pytest.raises(ValueError, match="align the recording in parts"):
        aligner.align([only_a], ["a"])


@pytest.mark.parametrize("names", ["3 1 2", "1 2 3", "5 2 1", "4 1 3", "4 3 1"])
def test_a_sentence_stays_whole_when_the_next_ends_alike(tokens, clips, said, names):
    before, own, after = (f"cards-00{n}" for n in names.split())
    rows = [clips[own], np.concatenate([clips[before], clips[own], clips[after]])]
    alone, among = Aligner(tokens).align(rows, [said[own]] * 2)
    assert_within_a_frame(spans(among), np.array(spans(alone)) + 0.02 * len(clips[before]))


def test_no_word_of_a_note_is_spelled(tokens, clips):
    texts = ["FOUR QUEEN OF CLUBS", "FOUR [several people talking loudly nearby] QUEEN OF CLUBS"]
    plain, noted = Aligner(tokens).align([clips["cards-002"]] * 2, texts)
    assert_within_a_frame(spans(noted)[:1] + spans(noted)[6:], spans(plain))
    assert [word.confidence for word in noted.words[1:6]] == [0] * 5


@pytest.mark.parametrize("text", ["THE CAT", "the cat", "The Cat"])
def test_a_model_with_both_cases_may_write_a_word_in_another(text):
    symbols = ["<blk>", "▁the", "▁The", "▁cat", "▁", *"thecaTHECA"]
    logits = peaks(symbols, [*"_____", "▁The", *"________", "▁cat", *"________"])
    (found,) = Aligner(Tokens(symbols)).align([logits], [text])
    assert spans(found) == [(0.1, 0.12), (0.28, 0.3)]
    assert min(word.confidence for word in found.words) > 0.99


def test_probabilities_give_what_their_logs_do(tokens, clips):
    rows = [clips["cards-001"], np.exp(clips["cards-001"])]
    logs, plain = Aligner(tokens).align(rows, ["TEN OF CLUBS"] * 2)
    assert [x[1:] for x in plain.words] == [pytest.approx(x[1:], abs=1e-3) for x in logs.words]


UNREAD = "Chapter 1: the family had long been settled in Sussex, and their estate was large. "


@pytest.mark.parametrize("place", [0, 3, 22, 60, 92])
@pytest.mark.parametrize("text", ["Sense and Sensibility", "Chapter 1", "really", UNREAD * 4])
def test_text_that_was_never_said_gets_no_time(tokens, clips, said, place, text):
    words, unread = " ".join(said.values()).split(), text.split()
    texts = [words, [*words[:place], *unread, *words[place:]]]
    plain, found = Aligner(tokens).align([np.concatenate([*clips.values()])] * 2, texts)
    own = slice(place, place + len(unread))
    assert all(word.start == word.end and not word.confidence for word in found.words[own])
    del found.words[own]
    assert found == plain


@pytest.mark.parametrize("text", ["hello world", "hi", UNREAD, "he was not " + UNREAD])
@pytest.mark.parametrize("is_silent", [True, False])
def test_a_transcript_that_is_mostly_not_there_fails(tokens, clips, text, is_silent):
    row = clips["librivox-0880"]
    with pytest.raises(ValueError, match="mostly not in its audio"):
        Aligner(tokens).align([row[:3].repeat(50, 0) if is_silent else row], [text])


@pytest.mark.parametrize(
    ("place", "word"), [(0, "Kim"), (5, "tempered"), (6, "old"), (7, "Siobhan")]
)
def test_a_misheard_word_is_still_aligned(tokens, clips, said, place, word):
    words = said["librivox-0880"].split()
    texts = [words, [*words[:place], word, *words[place + 1 :]]]
    plain, found = Aligner(tokens).align([clips["librivox-0880"]] * 2, texts)
    true, own = plain.words.pop(place), found.words.pop(place)
    assert max(true.start, own.start) < min(true.end, own.end)
    np.testing.assert_allclose(spans(found), spans(plain), rtol=0, atol=0.1)


@pytest.mark.parametrize("seed", range(8))
def test_paths_through_epsilons_are_exact_in_blocks(monkeypatch, seed):
    """Beside a plain recursion, on a chain of tokens in which any may be passed over."""
    monkeypatch.setattr(viterbi, "BLOCK", 3 + seed)
    monkeypatch.setattr(best_path, "_FIRST_LIMIT", 2.0)
    rng, graph, lasts = np.random.default_rng(seed), best_path.Graph(0), [best_path.START]
    labels, costs = np.arange(1, 61), rng.integers(1, 5, 60) / 2
    for label, cost in zip(labels, costs, strict=True):
        lasts = [graph.add(lasts, label), graph.add(lasts, EPSILON, EPSILON, -cost)]
    frames = rng.normal(size=(40, 61)).astype(np.float32)
    frames[range(40), np.sort(rng.integers(0, 61, 40))] += 6
    on, after = np.full(61, -np.inf), -np.append(0, costs).cumsum()
    for frame in frames.astype(np.float64):
        best = np.maximum(on, after)
        on, after = np.append(-np.inf, np.maximum(on[1:], best[:-1]) + frame[1:]), best + frame[0]
        for i in labels:
            after[i] = max(after[i], max(on[i - 1], after[i - 1]) - costs[i - 1])

    trellis = best_path.Trellis(graph, lasts, rate=0.5 + seed / 4)
    nodes, at_rest = trellis.best_path(frames, np.full((40, 2), -np.inf))
    path = trellis.nodes["column"][nodes] * ~at_rest
    score = frames[range(40), path].sum() - costs[~np.isin(labels, path)].sum()
    assert score == pytest.approx(max(on[-1], after[-1]), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "spoken", "language"),
    [
        ("May 25, 1995", "MAY TWENTY|FIVE NINETEEN|NINETY|FIVE", "en"),
        ("May 25, 1995", "MAY TWENTY|FIFTH NINETEEN|NINETY|FIVE", "en"),
        ("1,250 21st 3.5", "ONE|THOUSAND|TWO|HUNDRED|FIFTY TWENTY|FIRST THREE|POINT|FIVE", "en"),
        ("$20 907 10:30", "TWENTY|DOLLARS NINE|OH|SEVEN TEN|THIRTY", "en"),
        ("22 31", "VINGT|DEUX TRENTE|ET|UN", "fr"),
    ],
)
def test_a_number_takes_its_own_speech(tokens, text, spoken, language):
    pytest.importorskip("num2words")
    words = ["_".join(word) + "_" for word in spoken.split()]
    starts = np.cumsum([0, *(len(word) + 1 for word in words)])
    (found,) = Aligner(tokens, language=language).align(
        [peaks(tokens.symbols, "|".join(words))], [text]
    )
    assert_within_a_frame(spans(found), 0.02 * np.column_stack([starts[:-1], starts[1:] - 2]))


def test_tags_take_no_time(tokens, clips, said):
    text = '<i>HE WAS NOT</i> AN <font color="red">ILL</font> {\\an8}DISPOSED YOUNG MAN'
    plain, tagged = Aligner(tokens).align(
        [clips["librivox-0880"]] * 2, [said["librivox-0880"], text]
    )
    assert tagged == plain


@pytest.mark.parametrize(("text", "end"), [("Mr. Jean Deschouds", 81), ("Mr.", 34)])
def test_a_short_transcript_that_is_all_misheard_aligns(tokens, clips, text, end):
    (found,) = Aligner(tokens).align([clips["librivox-0870"][18:end]], [text])
    assert all(word.end > word.start for word in found.words)


@pytest.mark.parametrize("text", ["1995 2001", "\u043c\u0438\u0440"])
def test_words_that_match_anything_do_not_align_on_silence(tokens, clips, text):
    with pytest.raises(ValueError, match="mostly not in its audio"):
        Aligner(tokens).align([clips["librivox-0880"][:3].repeat(50, 0)], [text])
