"""Decodes ten clips of real speech through a word loop, then learns its word weights by MMI."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import k2grad

k2 = k2grad.get_backend()  # real k2 if it is installed, else k2grad's fallback
DATA = Path(__file__).parent / "data"
BEAM = 30.0


def make_lexicon(words: Any, tokens: Any) -> Any:
    """A loop that turns each word's letters, and the `|` that ends it, into that word."""
    arcs, num_states = [], 1
    for word in words.ids[1:]:
        states = [0, *range(num_states, num_states + len(words[word])), 0]
        num_states += len(words[word])
        for i, letter in enumerate(words[word] + "|"):
            arcs.append((states[i], states[i + 1], tokens[letter], 0 if i else word))
    arcs.append((0, num_states, -1, -1))
    lines = [f"{source} {dest} {label} {word} 0" for source, dest, label, word in sorted(arcs)]
    return k2.Fsa.from_str("\n".join([*lines, str(num_states)]), acceptor=False)


def make_grammar(weights: torch.Tensor) -> Any:
    """Any sequence of words, where word i + 1 has probability softmax(weights)[i]."""
    loops = [f"0 0 {word + 1} 0" for word in range(len(weights))]
    grammar = k2.Fsa.from_str("\n".join(["0 1 -1 0", *loops, "1"]))
    grammar.scores = torch.cat([torch.zeros(1), weights.log_softmax(0)])
    return k2.arc_sort(grammar)


def decode_greedily(log_probs: torch.Tensor, tokens: Any) -> list[str]:
    best = log_probs.argmax(1).unique_consecutive().tolist()
    return "".join(tokens[token] for token in best if token).replace("|", " ").split()


def decode(graph: Any, dense: Any, words: Any) -> list[list[str]]:
    lattices = k2grad.intersect_dense_pruned(graph, dense, BEAM, 8.0, 30, 10000)
    paths = k2.shortest_path(lattices, use_double_scores=True)
    outputs = [paths[i].aux_labels.tolist() for i in range(paths.shape[0])]
    return [[words[word] for word in output if word > 0] for output in outputs]


def edit_distance(reference: list[str], heard: list[str]) -> int:
    costs = list(range(len(heard) + 1))
    for said in reference:
        above, costs = costs, [costs[0] + 1]
        for i, word in enumerate(heard):
            costs.append(min(above[i] + (word != said), above[i + 1] + 1, costs[i] + 1))
    return costs[-1]


def report(name: str, references: list[list[str]], heard: list[list[str]]) -> None:
    errors, count = sum(map(edit_distance, references, heard)), sum(map(len, references))
    print(f"{name} word error rate: {errors / count:.1%} ({errors} of {count} words)")


def mmi_loss(spelling: Any, grammar: Any, transcripts: Any, dense: Any) -> torch.Tensor:
    """-log P(transcript | audio), summed over the clips."""
    numerators = k2.compose(spelling, k2.arc_sort(k2.compose(transcripts, grammar)))
    denominator = k2.compose(spelling, grammar)
    num, den = (
        k2grad.get_tot_scores(k2grad.intersect_dense(graphs, dense, BEAM), True, log_semiring=True)
        for graphs in (k2.connect(numerators), denominator)
    )
    return (den - num).sum()


def main() -> None:
    print(f"Backend: {k2.__name__}. The first run compiles the kernels, which takes a while.\n")
    tokens = k2.SymbolTable.from_file(str(DATA / "tokens.txt"))
    lines = [line.split() for line in (DATA / "text").read_text().splitlines()]
    names, references = [line[0] for line in lines], [line[1:] for line in lines]
    with np.load(DATA / "log_probs.npz") as arrays:
        clips = [torch.from_numpy(arrays[name]) for name in names]
    segments = torch.tensor([[i, 0, len(clip)] for i, clip in enumerate(clips)], dtype=torch.int32)
    dense = k2.DenseFsaVec(torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), segments)

    words = k2.SymbolTable()
    for word in sorted({word for reference in references for word in reference}):
        words.add(word)
    lexicon = k2.arc_sort(make_lexicon(words, tokens))
    spelling = k2.connect(k2.compose(k2.ctc_topo(len(tokens) - 1), lexicon))  # frames to words
    weights = torch.zeros(len(words) - 1, requires_grad=True)

    greedy = [decode_greedily(clip, tokens) for clip in clips]
    decoded = decode(k2.compose(spelling, make_grammar(weights.detach())), dense, words)
    for name, *transcripts in zip(names, references, greedy, decoded, strict=True):
        print(name)
        for kind, transcript in zip(("reference", "greedy", "graph"), transcripts, strict=True):
            print(f"  {kind + ':':<10} {' '.join(transcript)}")
    print()
    report("Greedy", references, greedy)
    report("Graph", references, decoded)
    print(
        f"The vocabulary is closed: the graph knows only these transcripts' {len(weights)} words.\n"
        "So this shows that the code is right, not how well a system does.\n"
    )

    print("Learning the word weights by MMI, back through intersection, composition and sorting:")
    transcripts = k2.linear_fsa([[words[word] for word in reference] for reference in references])
    transcripts.aux_labels = transcripts.labels.clone()
    optimizer = torch.optim.SGD([weights], lr=1.0)
    for step in range(8):
        loss = mmi_loss(spelling, make_grammar(weights), transcripts, dense)
        print(f"  step {step}: loss {loss.item():.3f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
