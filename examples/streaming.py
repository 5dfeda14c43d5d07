"""Decodes two clips side by side as their frames come, with k2's OnlineDenseIntersecter."""

from pathlib import Path

import numpy as np
import torch

import k2grad

k2 = k2grad.get_backend()  # real k2 if it is installed, else k2grad's fallback
k2grad.patch()
DATA, NAMES, CHUNK = Path(__file__).parent / "data", ["librivox-0880", "cards-005"], 40

tokens = k2.SymbolTable.from_file(str(DATA / "tokens.txt"))
# An HLG fits here too, from k2 1.24 on. Older ones drop any word that a chunk's end cuts.
graph = k2.create_fsa_vec([k2.ctc_topo(len(tokens) - 1)])

# k2 wants as many frames from each stream, so the shorter clip goes on in silence.
clips = [torch.from_numpy(np.load(DATA / "log_probs.npz")[name]) for name in NAMES]
log_probs = torch.full((len(clips), max(map(len, clips)), len(tokens)), -20.0)
log_probs[:, :, 0] = 0.0  # the blank
for row, clip in zip(log_probs, clips, strict=True):
    row[: len(clip)] = clip

search = k2.OnlineDenseIntersecter(graph, len(clips), 20, 8, 30, 10000)
states = [None] * len(clips)  # yours to keep, so streams can join and leave
for chunk in log_probs.split(CHUNK, dim=1):
    segments = torch.tensor([[i, 0, chunk.shape[1]] for i in range(len(clips))], dtype=torch.int32)
    lattices, states = search.decode(k2.DenseFsaVec(chunk, segments), states)
    paths = k2.shortest_path(lattices, use_double_scores=True)
    for name, ids in zip(NAMES, k2.get_aux_labels(paths), strict=True):
        print(f"{name}:", *"".join(tokens[i] for i in ids).replace("|", " ").split())
