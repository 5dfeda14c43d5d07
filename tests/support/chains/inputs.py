"""The names that the lines of a chain can use: inputs that favour the degenerate, and adapters."""

import math
import random

import torch

from support import graph_text, ints

CLASSES = 4
NO_PATH = ["", "1", "0 1 1 1 -0.5;2", "0 0 1 2 -0.5;1", "0 1 2 0 -1;2 3 -1 -1 -2;3"]
SHORTEST = ["0 1 -1 -1 -0.25;1", "0 1 0 0 -0.5;1 2 -1 -1 0;2", "0 1 -1 -1 -inf;1"]


def random_scores(rng, count, impossible=0.0):
    """Negative, so that no cycle gains score."""
    return [-math.inf if rng.random() < impossible else -rng.uniform(0.1, 3) for _ in range(count)]


def random_text(rng):
    if rng.random() < 0.35:
        return rng.choice(NO_PATH + SHORTEST)
    *arcs, final = graph_text(rng, 3, CLASSES, rng.random() < 0.8, rng.random() < 0.7).splitlines()
    scores = random_scores(rng, len(arcs), rng.choice([0, 0, 0, 0, 0.3]))
    lines = [f"{arc.rsplit(' ', 1)[0]} {s:.3f}" for arc, s in zip(arcs, scores, strict=True)]
    return ";".join([*lines, final])


class Inputs:
    def __init__(self, k2):
        self.k2, self.rng, self.leaves = k2, random.Random(), []

    def floats(self, *shape, impossible=0.0):
        values = random_scores(self.rng, math.prod(shape), impossible)
        return torch.tensor(values, dtype=torch.float32).view(shape)

    def leaf(self, *shape, impossible=0.0):
        self.leaves.append(self.floats(*shape, impossible=impossible).requires_grad_())
        return self.leaves[-1]

    def learned(self, fsa):
        self.leaves.append(fsa.requires_grad_(True).scores)
        return fsa

    def indexes(self, size, count, lowest=0):
        """`count` indexes below `size`, or none if there are none to choose from."""
        return ints([self.rng.randrange(lowest, size) for _ in range(count * (size > lowest))])

    def texts(self, count, size=CLASSES, lowest=1):
        lengths = self.rng.choices([0, 0, 1, 2, 3], k=count)
        return [self.indexes(size, length, lowest).tolist() for length in lengths]

    def ragged(self, rows, dtype=torch.int32):
        return self.k2.RaggedTensor(rows, dtype)

    def graph(self, text):
        return self.k2.Fsa.from_str(text.replace(";", "\n"), acceptor=False)

    def graphs(self, count):
        graphs = [self.graph(random_text(self.rng)) for _ in range(max(count, 1))]
        fsas = self.k2.create_fsa_vec(graphs)
        return fsas if count else self.k2.index_fsa(fsas, ints([]))

    def acceptor(self, fsa):
        del fsa.aux_labels
        return fsa

    def vec(self, fsa):
        return fsa if len(fsa.shape) == 3 else self.k2.create_fsa_vec([fsa])

    def single(self, fsa):
        return fsa[0] if len(fsa.shape) == 3 else fsa

    def size(self, fsa):
        return fsa.shape[0] if len(fsa.shape) == 3 else 1

    def lengths(self, count, frames):
        """The first `count` of `frames`, whose last one repeats."""
        return (frames + frames[-1:] * count)[:count]

    def dense(self, count, frames, impossible=0.0):
        rows = [[*self.rng.choices([0, 1], k=2), n] for n in self.lengths(count, frames)]
        segments = ints(rows).view(-1, 3)
        return self.k2.DenseFsaVec(self.leaf(2, 5, CLASSES, impossible=impossible), segments)

    def acyclic(self, fsa):
        """A graph with a cycle may have no deterministic form, and then k2 never ends."""
        if not fsa.properties & self.k2.fsa_properties.TOPSORTED_AND_ACYCLIC:
            raise ValueError("the step needs a graph with no cycle")
        return fsa

    def decode_online(self, decoder, count, chunks):
        try:
            states = [self.k2.DecodeStateInfo() for _ in range(count)]
        except TypeError:  # before 1.24, a new stream is None
            states = [None] * count
        for frames in chunks:
            lattice, states = decoder.decode(self.dense(count, frames), states)
        return lattice

    def decode_rnnt(self, streams, count, frames, allow_partial):
        for _ in range(frames):
            streams.advance(self.floats(len(streams.get_contexts()[1]), CLASSES))
        streams.terminate_and_flush_to_streams()
        return streams.format_output([frames] * count, allow_partial)
