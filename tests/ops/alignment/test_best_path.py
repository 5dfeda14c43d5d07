"""The best path through a transcript, against that of forced_align."""

import numpy as np
import pytest
import torch

import k2grad
from k2grad.decoding import Aligner
from k2grad.ops.alignment import best_path
from k2grad.runtime import viterbi
from support import log_probs
from support.decoding import spans


def forced_spans(tokens, values, words):
    """By forced_align, with the last separator or without."""
    target, values = tokens.spell(words), torch.as_tensor(values)
    sizes, both = [len(target), len(target) - 1], values.expand(2, -1, -1)
    labels, scores = k2grad.forced_align(both, torch.tensor([target] * 2), [len(values)] * 2, sizes)
    path, frames = labels[scores.sum(1).argmax()].tolist(), [[]]
    for time, label in enumerate(path):
        if label == target[-1]:
            frames.append([])
        elif label:
            frames[-1].append(time)
    return [(round(0.02 * x[0], 6), round(0.02 * x[-1] + 0.02, 6)) for x in frames if x]


def test_complete_transcripts_align_as_forced_align_does(tokens, clips, said):
    rows, texts = [*clips.values(), np.concatenate([*clips.values()] * 2)], [*said.values()]
    texts.append(" ".join(texts * 2))
    for row, text, found in zip(rows, texts, Aligner(tokens).align(rows, texts), strict=True):
        assert spans(found) == forced_spans(tokens, row, text) and not found.untranscribed


@pytest.mark.parametrize("seed", range(6))
def test_the_path_is_exact_however_bad_the_transcript(tokens, monkeypatch, seed):
    monkeypatch.setattr(viterbi, "BLOCK", 7 + seed)
    monkeypatch.setattr(best_path, "_FIRST_LIMIT", 3.0)
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list("AB"), rng.integers(1, 5))) for _ in range(20)]
    values = log_probs(110 + 20 * seed, 32, seed=seed).detach()
    (found,) = Aligner(tokens, skip_untranscribed=False).align([values], [words])
    assert spans(found) == forced_spans(tokens, values, words)
