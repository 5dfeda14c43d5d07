"""Word and character error rates."""

from collections import Counter

from k2grad.decoding.tokens import Tokens
from k2grad.decoding.writing import scored_words, spoken_forms, without_tags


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

    def _as_said(self, reference: str, heard: list[str]) -> list[str]:
        """With each number in the longest of its spoken forms that was heard, if any was."""
        words, text = without_tags(reference).split(), " ".join(["", *heard, ""])
        for i, word in enumerate(words):
            forms = spoken_forms(word, self._language)
            found = (x for x in forms if " ".join(["", *self._units(x), ""]) in text)
            words[i] = max(found, key=len, default=word)
        return self._units(" ".join(words))

    def add(self, reference: str, *hypotheses: str) -> None:
        """Of several hypotheses, the closest one counts."""
        from kaldialign import edit_distance

        heard = [self._units(hypothesis) for hypothesis in hypotheses]
        said = self._as_said(reference, heard[0])
        # kaldialign divides by the length of the reference, so both get one more word.
        edits = (edit_distance([*said, ""], [*each, ""]) for each in heard)
        fewest = min(edits, key=lambda counts: counts["total"])
        self.counts.update({kind: fewest[kind] for kind in ("total", "sub", "del", "ins")})
        self.counts.update(words=len(said), utterances=1)

    def __str__(self) -> str:
        n = self.counts
        rate = f"{n['total'] / n['words']:.2%}" if n["words"] else "undefined"
        return (
            f"{rate} ({n['total']} of {n['words']} {self.unit}s: {n['sub']} substituted, "
            f"{n['del']} deleted, {n['ins']} inserted; utterances: {n['utterances']})"
        )
