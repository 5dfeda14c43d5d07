"""Learns a decoding graph's weights through `intersect_dense_pruned`, until a clip is right.

The model hears CLOVES where CLUBS was said. The loss is MMI: the lattice of all that the graph
allows, against the lattice of the transcript. Its gradient is each arc's occupancy in the first,
less that in the second.
"""

from pathlib import Path

import numpy as np
import torch

import k2grad
from k2grad.decoding import Tokens
from k2grad.decoding.graph import Graph

k2 = k2grad.get_backend()  # real k2 if it is installed, else k2grad's fallback
k2grad.patch()
DATA, SAID = Path(__file__).parent / "data", ["FOUR", "QUEEN", "OF", "CLUBS"]

graph = Graph.build(Tokens.read(DATA / "tokens.txt"), words=[*SAID, "CLOVES", "FOR", "OFF"])
ids = {word: i for i, word in graph.words.items()}
transcript = k2.arc_sort(k2.linear_fsa([ids[word] for word in SAID]))
log_probs = torch.from_numpy(np.load(DATA / "log_probs.npz")["cards-002"])
dense = k2.DenseFsaVec(log_probs[None], torch.tensor([[0, 0, len(log_probs)]], dtype=torch.int32))

weights = graph.fsa.scores.clone().requires_grad_()  # one for each arc
optimizer = torch.optim.SGD([weights], lr=0.1)
for step in range(6):
    graph.fsa.scores = weights.clone()
    forced = k2.connect(k2.intersect(k2.arc_sort(k2.invert(graph.fsa)), transcript))
    everything, truth = (
        k2.intersect_dense_pruned(k2.arc_sort(fsa), dense, 30, 20, 30, 10000)
        for fsa in (graph.fsa, k2.invert(forced))
    )
    loss = everything.get_tot_scores(True, True) - truth.get_tot_scores(True, True)
    (heard,) = k2.get_aux_labels(k2.shortest_path(everything, use_double_scores=True))
    print(f"step {step}: loss {loss.item():.3f}:", *(graph.words[word] for word in heard))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
