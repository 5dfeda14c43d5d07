"""The beam search for words, against the scores of every sentence."""

import itertools
import math

import pytest

from k2grad.decoding import Aligner, Decoder, Tokens
from support.decoding import arpa_text, best_by_tokens, noise, peaks, random_grams, sentence_score

WORDS = ["a", "ab", "b", "aa", "bab"]
SETS = {
    "letters": (["a", "|", "b", "<blk>"], 6),
    "pieces": (["<blk>", "▁a", "▁", "b", "ab", "a"], 5),
    "unspaced": (["<blk>", "a", "b", "ab"], 5),
}


def cuttings(text, words):
    yield from [()] if not text else []
    for word in (word for word in words if text.startswith(word)):
        yield from ((word, *rest) for rest in cuttings(text[len(word) :], words))


def every_sentence(values, tokens, readings, score):
    best = {}
    for ids, acoustic in best_by_tokens(values, tokens.blank).items():
        for words in readings([tokens.symbols[i] for i in ids]):
            best[words] = max(best.get(words, -math.inf), acoustic + score(words))
    return sorted(best.items(), key=lambda item: -item[1])


def spaced(symbols):
    return tuple("".join(symbols).replace("|", " ").replace("▁", " ").split())


def assert_ranked(found, expected):
    assert [x.score for x in found] == pytest.approx([score for _, score in expected], abs=1e-4)
    assert [tuple(x.text.split()) for x in found] == [words for words, _ in expected]


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("seed", range(2))
def test_the_n_best_have_the_model_s_own_scores(kind, seed, write):
    symbols, frames = SETS[kind]
    tokens, grams = Tokens(symbols), random_grams(WORDS, seed, 3 + seed)
    values = noise(frames, len(symbols), seed)

    def readings(said):
        if kind == "unspaced":
            joins = itertools.product(["", " "], repeat=max(len(said) - 1, 0))
            texts = ("".join(map("".join, zip(said, (*join, ""), strict=False))) for join in joins)
            return [tuple(text.split()) for text in texts if set(text.split()) <= set(WORDS)]
        return [spaced(said)] * (set(spaced(said)) <= set(WORDS))

    expected = every_sentence(values, tokens, readings, lambda x: 0.7 * sentence_score(grams, x))
    decoder = Decoder(tokens, arpa=write("lm", arpa_text(grams)), lm_scale=0.7, beam=60)
    (found,) = decoder.nbest([values], 15)
    assert_ranked(found, expected[:15])
    assert decoder.decode([values]) == [found[0]]
    assert found[3].lm_score == pytest.approx(sentence_score(grams, expected[3][0]), abs=1e-4)


@pytest.mark.parametrize("kind", ["letters", "pieces"])
def test_unknown_words_and_hot_phrases_have_their_stated_scores(kind, write):
    symbols, frames = SETS[kind]
    tokens, grams = Tokens(symbols), random_grams(["a", "bab", "<unk>"], 5)
    values, phrases = noise(frames, len(symbols), 3), [("a", "ba"), ("a", "a", "a"), ("ba",)]

    def score(words):
        others = [word for word in words if word not in ("a", "bab", "ba")]
        # In a model of five words, the alphabet counts as their root, and <unk> alone is free.
        letters = sum(len(word) + 1 for word in others) * math.log(5) / 2
        refunds = -len(others) * math.log(10) * grams["<unk>",][0]
        starts = itertools.product(phrases, range(len(words)))
        bonus = sum(weights[x] * len("".join(x)) for x, i in starts if words[i : i + len(x)] == x)
        return 0.5 * (sentence_score(grams, words) - letters + refunds) + bonus

    weights, hotwords = dict(zip(phrases, (1.5, 1.5, 4), strict=True)), ["A BA", "A A A", "BA :4.0"]
    decoder = Decoder(
        tokens, arpa=write("lm", arpa_text(grams)), hotwords=hotwords, hotword_weight=1.5, beam=60
    )
    found, expected = (
        decoder.nbest([values], 40)[0],
        every_sentence(values, tokens, lambda x: [spaced(x)], score),
    )
    assert_ranked(found, expected[:40])


def test_a_lexicon_with_homophones_variants_and_silence(write):
    tokens, grams = Tokens(["<blk>", "T", "UW", "SIL"]), random_grams(["to", "two", "oot"], 1)
    lexicon = write(
        "dict", ";;; a note\nTO T UW1\nTWO 1.0 t uw # too\nOOT UW T\nOOT(2) UW\n!SIL SIL\n"
    )
    sounds = {"tu": ["to", "two"], "ut": ["oot"], "u": ["oot"], " ": [None]}

    def readings(said):
        for parts in cuttings("".join({"SIL": " "}.get(x, x[0].lower()) for x in said), sounds):
            yield from (tuple(filter(None, x)) for x in itertools.product(*map(sounds.get, parts)))

    values = noise(6, 4, 0)
    expected = every_sentence(values, tokens, readings, lambda x: 0.5 * sentence_score(grams, x))
    decoder = Decoder(tokens, arpa=write("lm", arpa_text(grams)), lexicon=lexicon, beam=60)
    assert_ranked(decoder.nbest([values], 20)[0], expected[:20])
    logits = peaks(tokens.symbols, "SIL UW _ SIL T UW".split())
    assert Decoder(tokens, lexicon=lexicon).decode([logits])[0].text in ("OOT TO", "OOT TWO")
    (aligned,) = Aligner(tokens, lexicon=lexicon).align([logits], ["oot, two."])
    assert [word[:3] for word in aligned.words] == [("oot,", 0.02, 0.04), ("two.", 0.08, 0.12)]
