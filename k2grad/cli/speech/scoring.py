"""Word error rates."""

import unicodedata
from collections import Counter
from collections.abc import Sequence


def _folded(words: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", word).casefold() for word in words]


class ErrorRate:
    """Edits over a whole test set, whatever the case of the letters."""

    def __init__(self) -> None:
        self.counts = Counter[str]()

    def add(self, reference: Sequence[str], *hypotheses: Sequence[str]) -> None:
        """Of several hypotheses, the closest one counts."""
        from kaldialign import edit_distance

        # kaldialign divides by the length of the reference, so both get one more word.
        said = [*_folded(reference), ""]
        edits = (edit_distance(said, [*_folded(heard), ""]) for heard in hypotheses)
        fewest = min(edits, key=lambda counts: counts["total"])
        self.counts.update({kind: fewest[kind] for kind in ("total", "sub", "del", "ins")})
        self.counts.update(words=len(reference), utterances=1)

    def __str__(self) -> str:
        n = self.counts
        rate = f"{n['total'] / n['words']:.2%}" if n["words"] else "undefined"
        return (
            f"{rate} ({n['total']} of {n['words']} words: {n['sub']} substituted, "
            f"{n['del']} deleted, {n['ins']} inserted; utterances: {n['utterances']})"
        )
