"""The graphs that recipes really have: numerators from composition, and a token bigram."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import workloads
from measure import FLOOR, OURS, Workload
from torch import Tensor
from workloads import HAS_K2, differentiated, k2, noise, products, scaled, segments

import k2grad

TOKENS, WORDS, SEEN_PAIRS = 500, 1000, 100


def numerators(kind: str, scale: float) -> Workload:
    """ctc-char's targets, composed with CTC's topology. Their weights rule out CTC's kernels."""
    rows, frames, classes, tokens = workloads.CHAR
    values = noise(rows, scaled(frames, scale), classes)
    if kind == "blank":  # as early in training
        values = (values + 10 * (torch.arange(classes) == 0)).log_softmax(-1)
    targets = np.random.default_rng(1).integers(1, classes, (rows, scaled(tokens, scale))).tolist()
    texts = k2.linear_fsa(targets)
    texts.scores = -torch.rand(texts.num_arcs, generator=torch.manual_seed(0))
    looped = k2.arc_sort(k2.add_epsilon_self_loops(texts))
    topology = k2.arc_sort(k2.ctc_topo(classes - 1))
    graphs = k2.connect(k2.compose(topology, looped, treat_epsilons_specially=False))
    weight = texts.scores.double().sum()
    ctc = workloads.ctc(values, targets, [values.shape[1]] * rows).steps
    step = differentiated(lambda x: weight - k2grad.intersect_tot_scores(graphs, x).sum(), values)
    return Workload({OURS: step, "torch's CTC": ctc["torch"], "k2grad's CTC": ctc[OURS]})


def one_row(scale: float) -> Workload:
    totals = partial(k2grad.intersect_tot_scores, workloads.denominator())
    values = noise(32, scaled(100, scale), 84)
    steps = {"32 rows": differentiated(totals, values), "1 row": differentiated(totals, values[:1])}
    return Workload({name: lambda step=step: step()[0] for name, step in steps.items()})


def _bigram(tokens: int, rng: np.random.Generator) -> Any:
    """A backoff bigram as icefall prepares it: with no epsilons, and then with epsilon loops."""
    lines = [f"0 {token} {token} {rng.uniform(4, 8)}" for token in range(1, tokens)]
    for state in range(1, tokens):
        seen = rng.choice(np.arange(1, tokens), SEEN_PAIRS * tokens // TOKENS, replace=False)
        lines += [f"{state} {token} {token} {rng.uniform(2, 6)}" for token in seen]
        lines += [f"{state} 0 0 {rng.uniform(0, 2)}", f"{state} {rng.uniform(2, 6)}"]
    model = k2.connect(k2.remove_epsilon(k2.arc_sort(k2.Fsa.from_openfst("\n".join(lines)))))
    return k2.arc_sort(k2.add_epsilon_self_loops(model))


def _sentence(lexicon: list[list[list[int]]], words: Any) -> Any:
    """Each word in any of its spellings."""
    lines, start, size = [], 0, 1
    for word in words:
        end, size = size, size + 1
        for spelling in lexicon[word]:
            states, size = (
                [start, *range(size, size + len(spelling) - 1), end],
                size + len(spelling) - 1,
            )
            lines += [
                f"{a} {b} {t} 0" for a, b, t in zip(states, states[1:], spelling, strict=False)
            ]
        start = end
    return k2.Fsa.from_openfst("\n".join([*lines, str(start)]))


def mmi_bpe(rows: int, scale: float) -> Workload:
    """icefall's LF-MMI loss, on compiled graphs, with the denominator copied for each row."""
    rng, tokens, frames = (
        np.random.default_rng(0),
        max(scaled(TOKENS, scale), 20),
        max(scaled(145, scale), 32),
    )
    topology = k2.arc_sort(k2.ctc_topo(tokens - 1))
    den = k2.compose(topology, _bigram(tokens, rng), treat_epsilons_specially=False)
    den = k2.create_fsa_vec([k2.arc_sort(k2.connect(den))])
    lexicon = [
        [rng.integers(1, tokens, rng.integers(1, 4)).tolist() for _ in range(1 + word % 4 // 3)]
        for word in range(WORDS)
    ]
    sentences = rng.integers(WORDS, size=(rows, frames // 8 + 1))
    texts = k2.create_fsa_vec([_sentence(lexicon, words) for words in sentences])
    looped = k2.arc_sort(k2.add_epsilon_self_loops(texts))
    num = k2.arc_sort(k2.connect(k2.compose(den, looped, treat_epsilons_specially=False)))

    spoken = np.zeros((rows, frames), np.int64)  # a token in a few frames, and else the blank
    for row, words in zip(spoken, sentences, strict=True):
        said = [token for word in words for token in lexicon[word][0]]
        row[2 * np.sort(rng.choice(frames // 2, len(said), replace=False))] = said
    peaks = torch.nn.functional.one_hot(torch.from_numpy(spoken), tokens)
    values = (noise(rows, frames, tokens) + 12 * peaks).log_softmax(-1)
    spans, copies = segments([frames] * rows), torch.zeros(rows, dtype=torch.int32)

    def unchanged(x: Tensor) -> Tensor:
        dense = k2.DenseFsaVec(x, spans)
        lattices = [k2.intersect_dense(g, dense, 6.0) for g in (num, k2.index_fsa(den, copies))]
        of_num, of_den = (each.get_tot_scores(True, True) for each in lattices)
        return (of_den - of_num).sum()

    loss, fused = k2grad.nn.LFMMILoss(den[0], reduction="sum"), "k2grad, patch(fuse=True)"
    functions = {
        fused: unchanged,
        "k2grad, LFMMILoss": lambda x: loss(x, num),
        **({"k2, beam 6": unchanged} if HAS_K2 else {}),
    }
    steps = {name: differentiated(function, values) for name, function in functions.items()}
    steps[FLOOR] = products(rows, frames, den.num_arcs)
    return Workload(steps, {"k2, beam 6": 0.5}, {fused: partial(k2grad.patch, fuse=True)})


def full_bigram(scale: float) -> Workload:
    graph, values = k2.ctc_topo(TOKENS - 1), noise(scaled(32, scale), scaled(200, scale), TOKENS)
    graph.scores = -torch.rand(graph.num_arcs, generator=torch.manual_seed(0))
    step = differentiated(partial(k2grad.intersect_tot_scores, graph), values)
    return Workload({OURS: step, FLOOR: products(*values.shape[:2], graph.num_arcs)})


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "numerators": partial(numerators, ""),
    "numerators-blank": partial(numerators, "blank"),
    "wsj-one-row": one_row,
    "bigram": full_bigram,
    "mmi-bpe": partial(mmi_bpe, 4),
    "mmi-bpe-32": partial(mmi_bpe, 32),
}
