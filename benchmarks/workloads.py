"""The workloads. Each takes a `scale`, 1 for the real size, and every loss includes backward."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transducers
from measure import FLOOR, OURS, Step, Workload
from torch import Tensor

import k2grad

k2 = k2grad.get_backend()
HAS_K2 = importlib.util.find_spec("k2") is not None and k2.__name__ == "k2"
SPEECH = Path(__file__).parents[1] / "examples" / "data"
PLAIN = "k2grad, K2GRAD_KERNELS=torch"
device = "cpu"  # of the log-probabilities and targets; lengths stay on the host, as torch prefers


def scaled(size: int, scale: float) -> int:
    return max(round(size * scale), 2)


def noise(*shape: int, spread: float = 2.0) -> Tensor:
    logits = np.random.default_rng(0).standard_normal(shape, np.float32)
    return (torch.from_numpy(logits) * spread).log_softmax(-1)


def differentiated(function: Callable[[Tensor], Tensor], values: Tensor) -> Step:
    values = values.detach().to(device).requires_grad_()

    def step() -> Tensor:
        result = function(values)
        result.sum().backward() if result.dim() else result.backward()
        values.grad = None
        return result.detach()

    return step


def products(rows: int, frames: int, arcs: int) -> Step:
    """A floor: the multiply-adds of two sweeps, as one dense matrix product in float64."""
    side = round(arcs**0.5)
    states, weights = (
        torch.rand(n, side, device=device).double() for n in (2 * rows * frames, side)
    )
    out = torch.empty_like(states)
    return lambda: torch.mm(states, weights, out=out)


def with_plain_torch(workload: Workload) -> Workload:
    """On a GPU, the first step again with the kernels that run where Triton does not."""
    if device != "cpu":
        workload.steps[PLAIN] = workload.steps[OURS]
        workload.settings[PLAIN] = partial(mock.patch.dict, os.environ, K2GRAD_KERNELS="torch")
    return workload


def segments(lengths: list[int]) -> Tensor:
    return torch.tensor([[row, 0, n] for row, n in enumerate(lengths)], dtype=torch.int32)


def ctc(
    values: Tensor, targets: list[list[int]], lengths: list[int], graphs: bool = False
) -> Workload:
    padded = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(t, dtype=torch.int64) for t in targets], True
    ).to(device)
    rest = padded, torch.tensor(lengths), torch.tensor(list(map(len, targets))), 0, "sum", True
    by_time, on_device = values.transpose(0, 1).contiguous(), values.to(device)
    steps = {
        name: differentiated(lambda x, loss=module.ctc_loss: loss(x, *rest), by_time)
        for name, module in ((OURS, k2grad.nn.functional), ("torch", torch.nn.functional))
    }
    if graphs:
        steps[FLOOR] = lambda: (on_device.sum(), on_device * 2)[0]  # reads, and writes a gradient
        steps["k2grad, from k2's graphs"] = differentiated(
            lambda x: -k2grad.intersect_tot_scores(k2.ctc_graph(targets), x, lengths).sum(), values
        )
    if graphs and HAS_K2:
        steps["k2, beam 10"] = differentiated(
            lambda x: k2.ctc_loss(
                k2.ctc_graph(targets, device=device), k2.DenseFsaVec(x, segments(lengths)), 10
            ),
            values,
        )
    return Workload(steps, {"k2, beam 10": 0.02})


def ctc_from_logits(shape: tuple[int, int, int, int], scale: float) -> Workload:
    rows, frames, classes, tokens = shape
    frames, tokens = scaled(frames, scale), max(int(tokens * scale), 1)
    targets = torch.randint(1, classes, (rows, tokens), generator=torch.manual_seed(1)).to(device)
    rest, ours = (targets, [frames] * rows, [tokens] * rows), k2grad.nn.functional.ctc_loss
    losses = {
        OURS: lambda x: ours(x.transpose(0, 1), *rest, fused_log_softmax=True),
        "k2grad, after log_softmax": lambda x: ours(x.log_softmax(2).transpose(0, 1), *rest),
        "torch": lambda x: torch.nn.functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *rest),
    }
    logits = noise(rows, frames, classes)
    return Workload({name: differentiated(loss, logits) for name, loss in losses.items()})


def random_ctc(shape: tuple[int, int, int, int], scale: float, kind: str = "") -> Workload:
    rows, frames, classes, tokens = shape
    frames, tokens = scaled(frames, scale), max(int(tokens * scale), 1)
    values = noise(rows, frames, classes, spread=200.0 if kind == "scaled" else 2.0)
    targets = np.random.default_rng(1).integers(1, classes, (rows, tokens)).tolist()
    lengths = [frames] * rows
    if kind == "blank":
        values = (values + 20 * (torch.arange(classes) == 0)).log_softmax(-1)
    if kind == "masked":
        values[:, :, 1:][
            torch.rand(rows, frames, classes - 1, generator=torch.manual_seed(0)) < 0.2
        ] = -torch.inf
    if kind == "mixed":
        values[::4] = noise(rows, frames, classes, spread=200.0)[::4]
        lengths[1::4], targets[2::4] = [tokens // 2] * (rows // 4), [[]] * (rows // 4)
    return ctc(values, targets, lengths, graphs=kind == "graphs")


def speech(scale: float, shift: int = 0) -> Workload:
    ids = dict(map(str.split, (SPEECH / "tokens.txt").read_text().splitlines()))
    lines = [line.split() for line in (SPEECH / "text").read_text().splitlines()]
    rows = range(scaled(32, scale))
    with np.load(SPEECH / "log_probs.npz") as arrays:
        clips = [torch.from_numpy(arrays[lines[row % 10][0]]) for row in rows]
    targets = [
        [int(ids[c]) for c in "|".join([*lines[(row + shift) % 10][1:], ""])] for row in rows
    ]
    return ctc(torch.nn.utils.rnn.pad_sequence(clips, True), targets, list(map(len, clips)))


def denominator() -> Any:
    """The WSJ graph from K2GRAD_DATA, or a random one of its size with one label a state."""
    if os.environ.get("K2GRAD_DATA"):
        text = next(Path(os.environ["K2GRAD_DATA"]).rglob("den_fsm_wsj.txt")).read_text()
    else:
        rng = np.random.default_rng(0)
        arcs = zip(
            np.arange(51022) % 3032,
            rng.integers(1, 3032, 51022),
            rng.uniform(1, 6, 51022),
            strict=True,
        )
        lines = [f"{a} {b} {b % 84 + 1} {b % 84 + 1} {cost}" for a, b, cost in arcs]
        text = "\n".join([*lines, *map(str, range(1, 3032, 3))])
    graph = k2.Fsa.from_openfst(text, acceptor=False)
    graph.labels = torch.where(graph.labels > 0, graph.labels - 1, graph.labels)
    return graph.to(device)


def wsj(scale: float) -> Workload:
    graph, values = denominator(), noise(scaled(32, scale), scaled(100, scale), 84)
    learned, copies = graph.clone().requires_grad_(True), k2.create_fsa_vec([graph] * len(values))
    spans = segments([values.shape[1]] * len(values))

    def unchanged(x: Tensor) -> Tensor:
        return k2.intersect_dense(copies, k2.DenseFsaVec(x, spans), 8.0).get_tot_scores(True, True)

    functions = {
        OURS: partial(k2grad.intersect_tot_scores, graph),
        "k2grad, graph gradient too": partial(k2grad.intersect_tot_scores, learned),
        "k2grad, patch(fuse=True)": unchanged,
        **({"k2, beam 8": unchanged} if HAS_K2 else {}),
    }
    steps = {name: differentiated(f, values) for name, f in functions.items()}
    return Workload(
        {**steps, FLOOR: products(*values.shape[:2], graph.num_arcs)},
        {"k2, beam 8": 0.05},
        {"k2grad, patch(fuse=True)": partial(k2grad.patch, fuse=True)},
    )


def wsj_full(frames: int, scale: float) -> Workload:
    values = noise(scaled(128, scale), scaled(frames, scale), 84)
    step = differentiated(partial(k2grad.intersect_tot_scores, denominator()), values)
    return Workload({OURS: step}) if frames > 700 else with_plain_torch(Workload({OURS: step}))


def lfmmi(scale: float) -> Workload:
    """A training step's loss: new numerators, and a denominator that was laid out before."""
    values = noise(32, scaled(400, scale), 84)
    targets = np.random.default_rng(1).integers(1, 84, (32, scaled(120, scale) - 1)).tolist()
    loss, numerators = k2grad.nn.LFMMILoss(denominator()), k2.ctc_graph(targets).to(device)
    return with_plain_torch(Workload({OURS: differentiated(lambda x: loss(x, numerators), values)}))


def learned_denominator(rows: int, scale: float) -> Workload:
    values, graph = noise(scaled(rows, scale), scaled(50, scale), 500), k2.ctc_topo(499).to(device)
    numerators = k2grad.prepare_graphs(k2.ctc_graph([[1]] * len(values)).to(device))
    losses = {
        OURS: k2grad.nn.LFMMILoss(graph),
        "k2grad, learn_den": k2grad.nn.LFMMILoss(graph, learn_den=True),
    }
    return Workload(
        {
            name: differentiated(lambda x, loss=loss: loss(x, numerators), values)
            for name, loss in losses.items()
        }
    )


def hessian_product(kind: str, scale: float) -> Workload:
    values = noise(
        scaled(32, scale), scaled(100 if kind == "wsj" else 400, scale), 84 if kind == "wsj" else 32
    ).to(device)
    targets = (
        np.random.default_rng(1).integers(1, 32, (len(values), scaled(120, scale) - 1)).tolist()
    )
    graphs = k2grad.prepare_graphs(denominator() if kind == "wsj" else k2.ctc_graph(targets))
    totals, leaf = partial(k2grad.intersect_tot_scores, graphs), values.clone().requires_grad_()

    def second() -> Tensor:
        result = totals(leaf)
        (slope,) = torch.autograd.grad(result.sum(), leaf, create_graph=True)
        torch.autograd.grad(slope, leaf, values)
        return result.detach()

    return Workload(
        {OURS: differentiated(totals, values), "k2grad, gradient and Hessian product": second}
    )


def align(frames: int, scale: float) -> Workload:
    frames = scaled(frames, scale)
    values, tokens = noise(1, frames, 32).to(device), frames * 3 // 10
    targets = torch.from_numpy(np.random.default_rng(1).integers(1, 32, (1, tokens)))
    return Workload(
        {OURS: lambda: k2grad.forced_align(values, targets, [frames], [tokens])[1].sum()}
    )


def index_add(scale: float) -> Workload:
    count, size = scaled(10**7, scale), scaled(10**6, scale)
    index, values = torch.randint(size, (count,), dtype=torch.int32), torch.rand(count)

    def step(add: Callable[..., Any]) -> Tensor:
        out = torch.zeros(size)
        add(index, values, out)
        return out

    adds = {OURS: k2grad.index_add, "torch": lambda i, v, out: out.index_add_(0, i, v)}
    adds.update({"k2": k2.index_add} if HAS_K2 else {})
    return Workload({name: partial(step, add) for name, add in adds.items()})


def phantom(arcs: int, scale: float) -> Workload:
    count = scaled(arcs, scale)
    arc_map, weights = torch.randint(count, (count,), dtype=torch.int32), torch.rand(count)
    source = torch.zeros(count, requires_grad=True)

    def step(call: Callable[..., None], fsa: Any) -> Tensor:
        call(fsa, source, arc_map)
        return torch.autograd.grad(fsa.scores, source, weights)[0]

    calls = {OURS: k2grad.phantom_index_select_scores}
    calls.update({"k2": k2.autograd_utils.phantom_index_select_scores} if HAS_K2 else {})
    return Workload(
        {
            name: partial(step, call, k2.linear_fsa([1] * (count - 1)))
            for name, call in calls.items()
        }
    )


def patched(shape: tuple[int, int, int, int], scale: float) -> Workload:
    """A pipeline that k2 handles well: graph building, a pruned loss, and decoding."""
    rows, frames, classes, tokens = shape
    values = noise(rows, scaled(frames, scale), classes)
    targets = (
        np.random.default_rng(1).integers(1, classes, (rows, int(tokens * scale) + 1)).tolist()
    )
    topology, spans = k2.ctc_topo(classes - 1), segments([values.shape[1]] * rows)

    def pipeline(x: Tensor) -> Tensor:
        graphs = k2.arc_sort(k2.connect(k2.compose(topology, k2.linear_fsa(targets))))
        dense = k2.DenseFsaVec(x, spans)
        best = k2.shortest_path(k2.intersect_dense_pruned(topology, dense, 10, 4, 3, 100), True)
        return k2.ctc_loss(graphs, dense, 10) + sum(best[i].scores.sum() for i in range(rows))

    name, step = "k2grad, patch()", differentiated(pipeline, values)
    return Workload({name: step, **({"k2": step} if HAS_K2 else {})}, settings={name: k2grad.patch})


def short_search(scale: float) -> Workload:
    """A search that visits few of a large graph's arcs, so that any reading of them all shows."""
    values = noise(1, 20, scaled(2001, scale), spread=200.0)

    def step(library: Any) -> Step:
        graphs = library.create_fsa_vec([library.ctc_topo(values.shape[2] - 1)])

        def search() -> Tensor:
            dense = library.DenseFsaVec(values, segments([20]))
            return library.intersect_dense_pruned(graphs, dense, 1, 1, 0, 2).scores.sum()

        return search

    name = "k2grad, patch()"
    steps = {"k2": step(k2), name: step(k2)} if HAS_K2 else {}
    return Workload({**steps, "fallback": step(k2grad.fallback)}, settings={name: k2grad.patch})


def partial_grad(scale: float) -> Workload:
    """An MMI loss on lattices, whole and in 8 chunks."""
    values, den = noise(32, scaled(200, scale), 40), k2.ctc_topo(39)
    targets = np.random.default_rng(1).integers(1, 40, (32, scaled(40, scale) - 1)).tolist()

    def mmi(x: Tensor, tokens: list[list[int]], *_: None) -> tuple[Tensor, Tensor]:
        dense = k2.DenseFsaVec(x, segments([x.shape[1]] * len(x)))
        num, total = (
            k2grad.get_tot_scores(k2grad.intersect_dense(graphs, dense, 10.0), True, True)
            for graphs in (k2.ctc_graph(tokens), den)
        )
        return total - num, torch.ones(len(x), dtype=torch.bool)

    losses = {"k2grad, PartialGrad": k2grad.PartialGrad(mmi, chunk_size=4), "k2grad, whole": mmi}
    return Workload(
        {
            name: differentiated(lambda x, f=f: f(x, targets, None, None)[0], values)
            for name, f in losses.items()
        }
    )


def on_both(step: Callable[[Any], Step]) -> Workload:
    return Workload({"fallback": step(k2grad.fallback), **({"k2": step(k2)} if HAS_K2 else {})})


def lattices(is_pruned: bool, scale: float) -> Workload:
    values = noise(32, scaled(400, scale), 32)
    spans = segments([values.shape[1]] * 32)
    targets = np.random.default_rng(1).integers(1, 32, (32, scaled(120, scale))).tolist()

    def step(library: Any) -> Step:
        graphs = (
            library.create_fsa_vec([library.ctc_topo(31)])
            if is_pruned
            else library.ctc_graph(targets)
        )

        def total(x: Tensor) -> Tensor:
            intersect = library.intersect_dense_pruned if is_pruned else library.intersect_dense
            limits = (20, 5, 30, 10000) if is_pruned else (10,)
            return intersect(graphs, library.DenseFsaVec(x, spans), *limits).get_tot_scores(
                True, True
            )

        return differentiated(total, values)

    return on_both(step)


def hlg_sources(num_words: int, tokens: int = 40) -> tuple[str, str]:
    """A lexicon and a bigram model with backoff, whose symbol comes after the tokens."""
    rng, spellings = np.random.default_rng(0), set()
    while len(spellings) < num_words:  # each ends with the last token, so none is another's prefix
        spellings.add((*rng.integers(1, tokens, rng.integers(2, 9)).tolist(), tokens))
    lexicon, size, backoff = [f"0 0 {tokens + 1} {num_words + 1}"], 1, num_words + 1
    for word, spelling in enumerate(sorted(spellings), 1):
        states, size = [0, *range(size, size + len(spelling) - 1), 0], size + len(spelling) - 1
        lexicon += [
            f"{states[i]} {states[i + 1]} {t} {0 if i else word}" for i, t in enumerate(spelling)
        ]
    grammar = [f"0 {word} {word} {word} {rng.uniform(5, 12)}" for word in range(1, backoff)]
    for word in range(1, backoff):
        grammar.append(f"{word} 0 {backoff} 0 {rng.uniform(0, 2)}")
        grammar += [
            f"{word} {w} {w} {w} {rng.uniform(1, 5)}"
            for w in set(rng.integers(1, backoff, 10).tolist())
        ]
    return "\n".join([*lexicon, "0"]), "\n".join([*grammar, "0"])


def compile_lg(library: Any, lexicon: Any, grammar: Any, tokens: int = 40) -> Any:
    graph = library.connect(library.compose(library.arc_sort(lexicon), library.arc_sort(grammar)))
    graph = library.connect(library.determinize(graph))
    graph.labels = graph.labels.masked_fill(graph.labels > tokens, 0)
    return library.arc_sort(library.connect(library.remove_epsilon(graph)))


def compile_hlg(library: Any, lexicon: Any, grammar: Any) -> Any:
    """icefall's recipe."""
    graph = compile_lg(library, lexicon, grammar)
    graph = library.compose(library.ctc_topo(40), graph, inner_labels="tokens")
    return library.arc_sort(library.connect(graph))


def hlg(num_words: int, scale: float) -> Workload:
    texts = hlg_sources(scaled(num_words, scale))

    def step(library: Any) -> Step:
        lexicon, grammar = (library.Fsa.from_openfst(text, acceptor=False) for text in texts)

        def build() -> Tensor:
            graph = compile_hlg(library, lexicon, grammar)
            return torch.tensor([graph.shape[0], graph.num_arcs, graph.scores.double().sum()])

        return build

    return on_both(step)


def read_text(arcs: int, scale: float) -> Workload:
    count = scaled(arcs, scale)
    scores = np.random.default_rng(0).standard_normal(count).tolist()
    lines = [
        f"{i // 4} {i // 4 + 1} {i % 97} {i % 89} {score:.6g}" for i, score in enumerate(scores)
    ]
    final = (count - 1) // 4 + 2
    text = "\n".join([*lines, f"{final - 1} {final} -1 -1 0", str(final)])
    return on_both(lambda library: lambda: library.Fsa.from_str(text, acceptor=False).scores)


CHAR = (32, 400, 32, 120)
FUSED: dict[str, Callable[[float], Workload]] = {
    "ctc-char": partial(random_ctc, CHAR, kind="graphs"),
    "ctc-bpe": partial(random_ctc, (32, 400, 500, 80), kind="graphs"),
    "ctc-logits": partial(ctc_from_logits, (16, 250, 1025, 60)),
    "ctc-logits-5000": partial(ctc_from_logits, (16, 400, 5000, 60)),
    "ctc-speech": lambda scale: with_plain_torch(speech(scale)),
    "ctc-single": partial(random_ctc, (1, 50, 32, 15)),
    "hard-scaled": partial(random_ctc, CHAR, kind="scaled"),
    "hard-blank": partial(random_ctc, (4, 5000, 32, 120), kind="blank"),
    "hard-wrong-text": partial(speech, shift=1),
    "hard-masked": partial(random_ctc, CHAR, kind="masked"),
    "hard-mixed": partial(random_ctc, CHAR, kind="mixed"),
    "wsj": wsj,
    "wsj-full": partial(wsj_full, 700),
    "wsj-7000": partial(wsj_full, 7000),
    "lfmmi": lfmmi,
    "learn-den": partial(learned_denominator, 128),
    "hessian-ctc": partial(hessian_product, "ctc"),
    "hessian-wsj": partial(hessian_product, "wsj"),
    "align": partial(align, 30_000),
    "align-hour": partial(align, 180_000),
    **transducers.WORKLOADS,
}
WORKLOADS: dict[str, Callable[[float], Workload]] = {
    **FUSED,
    "index-add": index_add,
    "phantom-100": partial(phantom, 100),
    "phantom-1m": partial(phantom, 10**6),
    "patch": partial(patched, CHAR),
    "patch-small": partial(patched, (4, 50, 10, 8)),
    "patch-search": short_search,
    "partial-grad": partial_grad,
    "lattice": partial(lattices, False),
    "lattice-pruned": partial(lattices, True),
    "hlg": partial(hlg, 5000),
    "hlg-10x": partial(hlg, 50_000),
    "read": partial(read_text, 10**6),
    "read-10x": partial(read_text, 10**7),
}
