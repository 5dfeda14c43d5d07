"""Plain references for decoding: ARPA's definition, and every path of a few frames."""

import itertools
import math

import numpy as np

from support import log_probs


def arpa_text(grams):
    """From {words: (log10 score, log10 backoff)}."""
    orders = [[x for x in grams if len(x) == n] for n in range(1, max(map(len, grams)) + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(order)}" for n, order in enumerate(orders, 1))]
    for n, order in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [
            f"{grams[x][0]}\t{' '.join(x)}" + f"\t{grams[x][1]}" * (n < len(orders)) for x in order
        ]
    return "\n".join([*lines, "", "\\end\\", ""])


def random_grams(words, seed, order=3):
    """Unnormalised, so backing off often beats an n-gram; and pruned, so some lack a prefix."""
    rng, grams = np.random.default_rng(seed), {}
    for n in range(1, order + 1):
        for gram in itertools.product(["<s>", *words, "</s>"], repeat=n):
            if "<s>" not in gram[1:] and "</s>" not in gram[:-1] and (n == 1 or rng.random() < 0.4):
                grams[gram] = round(rng.uniform(-3, -0.1), 3), round(rng.uniform(-1, 0.3), 3)
    return grams


def sentence_score(grams, words):
    order = max(map(len, grams))

    def score(gram):
        return (
            grams[gram][0] if gram in grams else grams.get(gram[:-1], (0, 0))[1] + score(gram[1:])
        )

    known = ("<s>", *(word if (word,) in grams else "<unk>" for word in words), "</s>")
    return math.log(10) * sum(score(known[:end][-order:]) for end in range(2, len(known) + 1))


def best_by_tokens(values, blank):
    """The best score of each token sequence, by trying every path."""
    best = {}
    for path in itertools.product(range(values.shape[1]), repeat=len(values)):
        said = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        best[said] = max(best.get(said, -math.inf), float(values[range(len(path)), path].sum()))
    return best


def peaks(symbols, said, height=12.0):
    """Logits that peak on each frame's symbol. `_` is the first, which is the blank."""
    ids = [0 if symbol == "_" else symbols.index(symbol) for symbol in said]
    logits = np.zeros((len(ids), len(symbols)), np.float32)
    logits[range(len(ids)), ids] = height
    return logits


def spans(alignment, offset=0.0):
    return [(round(x.start - offset, 6), round(x.end - offset, 6)) for x in alignment.words]


def noise(frames, classes, seed):
    return log_probs(frames, classes, seed=seed, scale=1.5).detach().numpy()
