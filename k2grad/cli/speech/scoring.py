"""Word and character error rates."""

from collections import Counter
from itertools import accumulate, chain

from k2grad.decoding.tokens import Tokens
from k2grad.decoding.writing import in_notes, scored_words, spoken_forms, without_tags

_SIGNS = str.maketrans({"$": "dollars", "£": "pounds", "€": "euros", "%": " percent"})
_CONTEXT = 4  # the words on each side of a number that show where it was heard


def _edits(said: list[str], heard: list[str]) -> dict[str, int]:
    from kaldialign import edit_distance

    # kaldialign divides by the length of the reference, so both get one more word.
    return dict(edit_distance([*said, ""], [*heard, ""]))


class ErrorRate:
    """Edits over a whole test set, without punctuation or case.

    They are of characters where nothing tells the words apart.
    """

    def __init__(self, tokens: Tokens, has_lexicon: bool = False, language: str = "en") -> None:
        self.counts, self._letters, self._language = Counter[str](), tokens.letters, language
        self.unit = "character" if tokens.is_unspaced and not has_lexicon else "word"

    def _units(self, text: str) -> list[str]:
        words = scored_words(text, self._letters)
        return words if self.unit == "word" else [*"".join(words)]

    def _ways(self, word: str) -> list[list[str]]:
        forms = spoken_forms(word, self._language)
        if self._language.startswith("en"):
            forms += [x.replace(" one ", " a ", 1).translate(_SIGNS) for x in forms]
            forms += [x.translate(_SIGNS) for x in forms]
        return [self._units(form) for form in (word, *forms)]

    def _as_said(self, reference: str, heard: list[str]) -> list[str]:
        """With each number in the spoken form that is nearest to what was heard in its place."""
        from kaldialign import align

        words = without_tags(reference).split()
        notes = in_notes(words)
        ways = [self._ways(word) for i, word in enumerate(words) if i not in notes]
        if all(len(each) == 1 for each in ways):
            return self._units(reference)
        said = [each[0] for each in ways]
        pairs = align([*chain(*said)], heard, " ")
        counts = accumulate((theirs != " " for _, theirs in pairs), initial=0)
        # Where each unit of the reference starts among those that were heard.
        at = [count for count, (ours, _) in zip(counts, pairs, strict=False) if ours != " "]
        at, starts = [0, *at[1:], len(heard)], [0, *accumulate(map(len, said))]
        for i in (i for i, each in enumerate(ways) if len(each) > 1):
            low, high = max(i - _CONTEXT, 0), min(i + 1 + _CONTEXT, len(said))
            near, before = heard[at[starts[low]] : at[starts[high]]], [*chain(*said[low:i])]
            texts = [[*before, *way, *chain(*said[i + 1 : high])] for way in ways[i]]
            costs = [_edits(text, near)["total"] for text in texts]
            said[i] = ways[i][costs.index(min(costs))]
        return [*chain(*said)]

    def add(self, reference: str, *hypotheses: str) -> None:
        """Of several hypotheses, the closest one counts."""
        heard = [self._units(hypothesis) for hypothesis in hypotheses]
        said = self._as_said(reference, heard[0])
        fewest = min((_edits(said, each) for each in heard), key=lambda counts: counts["total"])
        self.counts.update({kind: fewest[kind] for kind in ("total", "sub", "del", "ins")})
        self.counts.update(words=len(said), utterances=1)

    def __str__(self) -> str:
        n = self.counts
        rate = f"{n['total'] / n['words']:.2%}" if n["words"] else "undefined"
        return (
            f"{rate} ({n['total']} of {n['words']} {self.unit}s: {n['sub']} substituted, "
            f"{n['del']} deleted, {n['ins']} inserted; utterances: {n['utterances']})"
        )
