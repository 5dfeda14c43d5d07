"""A trigram model from English that every Python has: its manual's topics and its docstrings."""

import math
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

DISCOUNT = 0.75


def sentences() -> list[list[str]]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = (path.read_text(encoding="utf-8") for path in modules)
    docstrings = (text for source in sources for text in source.split('"""')[1::2])
    text = ". ".join([*topics.values(), *docstrings]).upper()
    found = (re.findall(r"\b[A-Z]+(?:'[A-Z]+)?\b", part) for part in re.split(r"[.!?]\s", text))
    return list(filter(None, found))


def arpa_text(corpus: Iterable[list[str]], num_words: int) -> str:
    """Interpolated absolute discounting, over the commonest words and <unk>."""
    corpus = list(corpus)
    known = dict(Counter(word for words in corpus for word in words).most_common(num_words))
    counts: list[Counter] = [Counter() for _ in range(3)]
    for words in corpus:
        padded = ["<s>", *(word if word in known else "<unk>" for word in words), "</s>"]
        for n, grams in enumerate(counts):
            grams.update(zip(*(padded[i:] for i in range(n + 1)), strict=False))
    total, backoffs = counts[0].total(), {}
    orders = [{gram: count / total for gram, count in counts[0].items()}]
    for grams in counts[1:]:
        totals, kinds = Counter(), Counter(gram[:-1] for gram in grams)
        for gram, count in grams.items():
            totals[gram[:-1]] += count
        backoffs |= {history: DISCOUNT * kinds[history] / totals[history] for history in totals}
        lower = {gram: backoffs[gram[:-1]] * orders[-1][gram[1:]] for gram in grams}
        orders.append({x: (grams[x] - DISCOUNT) / totals[x[:-1]] + lower[x] for x in grams})

    lines = ["\\data\\", *(f"ngram {n}={len(order)}" for n, order in enumerate(orders, 1))]
    for n, order in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:"]
        for gram, p in order.items():
            backoff = f"\t{math.log10(backoffs[gram]):.5f}" if gram in backoffs else ""
            lines.append(f"{math.log10(p):.5f}\t{' '.join(gram)}{backoff}")
    return "\n".join([*lines, "", "\\end\\", ""])
