"""Builds an HLG, decodes ten clips to lattices, and rescores their n-best lists with a bigram.

Both language models are counted from the clips' own transcripts, to keep this short.
"""

import itertools
import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import k2grad

k2 = k2grad.get_backend()  # real k2 if it is installed, else k2grad's fallback
k2grad.patch()
torch.manual_seed(0)
DATA, END, LM_SCALE = Path(__file__).parent / "data", -1, 2.0

tokens = k2.SymbolTable.from_file(str(DATA / "tokens.txt"))
said = {name: text for name, *text in map(str.split, (DATA / "text").read_text().splitlines())}
words = ["<eps>", *sorted({"CLOVES", *itertools.chain(*said.values())})]
sentences = [[*map(words.index, text), END] for text in said.values()]
pairs = Counter(pair for ids in sentences for pair in itertools.pairwise([0, *ids]))
counts = Counter([*itertools.chain(*sentences), *range(1, len(words))])


def unigram(word: int) -> float:
    return counts[word] / counts.total()


def bigram(before: int, word: int) -> float:
    return (pairs[before, word] + unigram(word)) / (counts[before] or len(sentences) + 1)


# L turns each word's letters, and the `|` that ends it, into that word.
arcs, size = [], 1
for word, text in enumerate(words[1:], 1):
    states = [0, *range(size, size + len(text)), 0]
    size += len(text)
    arcs += [(*states[i : i + 2], tokens[x], 0 if i else word) for i, x in enumerate(text + "|")]
lines = [" ".join(map(str, (*arc, 0))) for arc in sorted([*arcs, (0, size, END, END)])]
L = k2.Fsa.from_str("\n".join([*lines, str(size)]), acceptor=False)
lines = [f"0 {int(x == END)} {x} {LM_SCALE * math.log(unigram(x))}" for x in counts]
G = k2.Fsa.from_str("\n".join([*lines, "1"]))
LG = k2.connect(k2.compose(k2.arc_sort(L), k2.arc_sort(G)))
HLG = k2.arc_sort(k2.connect(k2.compose(k2.ctc_topo(len(tokens) - 1), k2.arc_sort(LG))))

for name, clip in np.load(DATA / "log_probs.npz").items():
    segments = torch.tensor([[0, 0, len(clip)]], dtype=torch.int32)
    dense = k2.DenseFsaVec(torch.from_numpy(clip)[None], segments)
    lattice = k2.connect(k2.intersect_dense_pruned(HLG, dense, 30, 10, 30, 10000))

    # The best path and some drawn ones give the word sequences.
    best = k2.shortest_path(lattice, use_double_scores=True).aux_labels.tolist()
    drawn = k2.ragged.index(lattice.aux_labels, k2.random_paths(lattice, True, 100)).tolist()[0]
    nbest = sorted({tuple(word for word in path if word > 0) for path in [best, *drawn]})

    # Each one's score is that of its best path through the lattice.
    word_lattice = k2.invert(lattice)
    del word_lattice.aux_labels
    hypotheses = k2.add_epsilon_self_loops(k2.linear_fsa([list(ids) for ids in nbest]))
    paths = k2.intersect(k2.arc_sort(word_lattice), hypotheses, treat_epsilons_specially=False)
    first = k2.top_sort(k2.connect(paths)).get_tot_scores(True, log_semiring=False)

    changes = [
        sum(math.log(bigram(x, y) / unigram(y)) for x, y in itertools.pairwise([0, *ids, END]))
        for ids in nbest
    ]
    print(f"{name}: {len(nbest)} hypotheses")
    for label, scores in (("unigram", first), ("bigram", first + LM_SCALE * torch.tensor(changes))):
        print(f"  {label}:", *(words[word] for word in nbest[scores.argmax()]))
