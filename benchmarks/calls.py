"""Every call beside its peer, on a tiny and a realistic input, worst first: `run.py --calls`.

A ratio is the peer's CPU time over k2grad's, each the least of interleaved runs, so below 1 is
slower. The fallback's peer is the same statement on real k2. Without k2, only torch is a peer.
The tests compare the values, and the other workloads time decoding and the toolkits.
"""

import importlib
import importlib.util
import math
import time
import timeit
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import k2grad

# Rows, frames, classes, tokens in a row, and rows of a ragged tensor.
SIZES = {"tiny": (2, 12, 6, 3, 3), "realistic": (24, 150, 100, 30, 600)}

# What icefall's recipes call. `k2` is the fallback, and then real k2.
FALLBACK = """
k2.RaggedTensor(lists)
k2.RaggedTensor(shape, values)
k2.RaggedTensor(table)
k2.RaggedTensor(lists).remove_values_leq(0).tolist()
ragged.tolist()
ragged.remove_values_leq(0)
ragged.remove_values_eq(0)
ragged.pad(mode="constant", padding_value=0)
ragged.index(picks, axis=0, need_value_indexes=True)
ragged.index(ragged_picks)
ragged[1]
ragged.to("cpu")
ragged.clone()
ragged.values, ragged.shape, ragged.dim0, ragged.num_axes
nested.remove_axis(1)
nested.unique(need_num_repeats=True, need_new2old_indexes=True)
floats.sum()
floats.max()
floats.argmax()
floats.normalize(use_log=True)
floats.clone().sort_(descending=True, need_new2old_indexes=True)
k2.ragged.cat([ragged, ragged], axis=0)
k2.ragged.cat([ragged, ragged], axis=1)
k2.ragged.index(values, ragged_picks)
k2.ragged.create_ragged_shape2(row_splits=splits, cached_tot_size=len(values)).row_ids(1)
k2.ragged.regular_ragged_shape(len(lists), 4)
shape.row_splits(1)
shape.row_ids(1)
shape.tot_size(1), shape.numel()
nested.shape.get_layer(0).compose(shape)
nested.shape.remove_axis(1)
k2.linear_fsa(targets)
k2.linear_fst(targets, targets)
k2.ctc_graph(targets)
k2.ctc_topo(classes - 1)
k2.ctc_topo(classes - 1, modified=True)
k2.trivial_graph(classes - 1)
k2.levenshtein_graph(targets)
k2.Fsa.from_str(text, acceptor=False)
k2.Fsa.from_dict(stored)
k2.SymbolTable.from_str(symbols)
topo.as_dict()
k2.to_str(topo)
lattice.labels, lattice.scores, lattice.aux_labels, lattice.shape, lattice.device
lattice.arcs.shape()
lattice.properties
spare.lm_scores = lattice.scores
spare.scores = lattice.scores
spare.labels = labels
lattice.clone()
lattice.detach()
lattice.to("cpu")
lattice[1]
topo.invert()
k2.invert(lattice)
k2.create_fsa_vec(singles)
k2.cat([graphs, graphs])
k2.index_fsa(graphs, order)
k2.union(texts)
k2.closure(singles[0])
k2.add_epsilon_self_loops(texts)
k2.remove_epsilon_self_loops(looped)
k2.linear_fsa_with_self_loops(best)
k2.arc_sort(graphs)
k2.arc_sort(topo)
k2.connect(composed)
k2.top_sort(lattice)
k2.remove_epsilon(best)
k2.remove_epsilon_and_add_self_loops(best)
k2.determinize(singles[0])
k2.compose(topo, looped, treat_epsilons_specially=False)
k2.connect(k2.compose(topo, k2.add_epsilon_self_loops(k2.linear_fsa(targets)), False))
k2.intersect(topo, looped, treat_epsilons_specially=False)
k2.intersect_device(topos, looped, zeros, sorted_match_a=True)
k2.levenshtein_alignment(refs, k2.levenshtein_graph(targets), order, sorted_match_ref=True)
k2.DenseFsaVec(log_probs, segments)
k2.intersect_dense(graphs, dense, 10.0)
k2.intersect_dense_pruned(topos, dense, 10.0, 4.0, 30, 10000)
k2.ctc_loss(graphs, dense)
k2.shortest_path(fresh(lattice), True)
fresh(lattice).get_tot_scores(True, True)
k2.random_paths(fresh(lattice), True, 10)
k2.Nbest.from_lattice(fresh(lattice), 10)
k2.get_aux_labels(best)
k2.swoosh_l(logits)
k2.swoosh_r(logits)
k2.swoosh_l_forward(logits)
k2.swoosh_r_forward_and_deriv(logits)
""".strip().splitlines()

# These have k2's arguments. `lib` is k2grad and then k2, both on k2's objects.
LIKE_K2 = """
lib.ctc_loss(graphs, k2.DenseFsaVec(x, segments)).backward()
lib.intersect_dense(graphs, dense, 10.0)
lib.intersect_dense_pruned(topos, dense, 10.0, 4.0, 30, 10000)
lib.union(texts)
lib.index_select(weights, arc_map).sum().backward()
lib.index_add(arc_map, lattice.scores, sums)
lib.mutual_information_recursion(px, py).sum().backward()
lib.rnnt_loss(joint, y, 0, boundary).backward()
lib.rnnt_loss_simple(lm, x, y, 0, boundary).backward()
lib.rnnt_loss_smoothed(lm, x, y, 0, 0.25, 0.0, boundary).backward()
lib.get_rnnt_prune_ranges(*occupancies, boundary, 3)
sum(part.sum() for part in lib.do_rnnt_pruning(x, lm, ranges)).backward()
lib.rnnt_loss_pruned(pruned, y, ranges, 0, boundary).backward()
""".strip().splitlines()

_TOTALS = "k2.intersect_dense({}, k2.DenseFsaVec(x, segments), 10.0).get_tot_scores(True, True)"
_TORCH_CTC = "torch.nn.functional.ctc_loss(x.transpose(0, 1), y, frames, tokens).backward()"
_K2_RNNT = "k2.rnnt_loss({}, y, 0, boundary).backward()"
# Each of the other calls, and a peer's way to do its job, if there is one.
OTHERS = {
    _TORCH_CTC.replace("torch", "k2grad"): _TORCH_CTC,
    _TORCH_CTC.replace("torch", "k2grad").replace("tokens", "tokens, fused_log_softmax=True"): (
        _TORCH_CTC.replace("x.", "x.log_softmax(2).")
    ),
    "k2grad.intersect_tot_scores(graphs, x).sum().backward()": _TORCH_CTC,
    "k2grad.nn.functional.lfmmi_loss(x, graphs, topo).backward()": (
        f"({_TOTALS.format('k2.index_fsa(topos, zeros)')} - {_TOTALS.format('graphs')})"
        ".sum().backward()"
    ),
    "k2grad.nn.functional.rnnt_loss(joint, y.int(), frames.int(), tokens.int(), 0).backward()": (
        _K2_RNNT.format("joint")
    ),
    "k2grad.nn.functional.joint_rnnt_loss(x, lm, torch.add, y, frames, tokens, blank=0)"
    ".backward()": _K2_RNNT.format("x[:, :, None] + lm[:, None]"),
    "k2grad.nn.functional.tdt_loss(joint, y.clamp(max=2), frames, tokens, [0, 1, 2], blank=0)"
    ".backward()": None,
    "k2grad.forced_align(log_probs, y, frames, tokens)": (
        "k2.shortest_path(k2.intersect_dense(k2.ctc_graph(targets), dense, 10.0), True)"
    ),
    **{
        f"k2grad.{name}(fresh(lattice), True, True)": f"fresh(lattice).{name}(True, True)"
        for name in ("get_tot_scores", "get_forward_scores", "get_backward_scores", "get_arc_post")
    },
    "k2grad.index_and_sum(weights, ragged_map)": "k2.ragged.index_and_sum(weights, ragged_map)",
    **{
        f"k2grad.{name}(spare, {arguments}); spare.scores.sum().backward()": (
            f"k2.autograd_utils.{name}(spare, {arguments}); spare.scores.sum().backward()"
        )
        for name, arguments in (
            ("phantom_set_scores_to", "weights"),
            ("phantom_index_select_scores", "weights, arc_map"),
            ("phantom_index_and_sum_scores", "weights, ragged_map"),
        )
    },
    "k2grad.make_non_pad_mask(frames, 200)": "torch.arange(200) < frames[:, None]",
    "k2grad.ctc_min_frames(y, tokens)": None,
    "k2grad.prepare_graphs(graphs)": None,
}


def fresh(fsa: Any) -> Any:
    """k2 keeps a graph's sweeps, which a new lattice would not have."""
    vars(fsa).get("_cache", {}).clear()
    return fsa


def inputs(k2: Any, size: str) -> dict[str, Any]:
    """The names that the statements use."""
    rows, frames, classes, tokens, num_lists = SIZES[size]
    rng, it = np.random.default_rng(0), SimpleNamespace(k2=k2, lib=k2, classes=classes)
    it.torch, it.k2grad, it.fresh = torch, k2grad, fresh

    def noise(*shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal(shape, np.float32))

    it.table = torch.from_numpy(rng.integers(0, classes, (num_lists, 2 * tokens), np.int32))
    it.lists = [row[: rng.integers(1, 2 * tokens)] for row in it.table.tolist()]
    it.ragged, it.nested = k2.RaggedTensor(it.lists), k2.RaggedTensor([it.lists[:1], it.lists[1:]])
    it.shape, it.values = it.ragged.shape, it.ragged.values
    it.splits, it.floats = it.shape.row_splits(1), k2.RaggedTensor(it.shape, noise(len(it.values)))
    it.picks = torch.from_numpy(rng.permutation(num_lists)).int()
    it.ragged_picks = k2.RaggedTensor(it.picks[None])

    it.y = torch.from_numpy(rng.integers(1, classes, (rows, tokens)))
    it.targets, it.order = it.y.tolist(), torch.arange(rows, dtype=torch.int32)
    it.frames, it.tokens = torch.full((rows,), frames), torch.full((rows,), tokens)
    it.zeros, it.logits = torch.zeros_like(it.order), noise(rows, frames, classes)
    it.log_probs = (3 * it.logits).log_softmax(-1)
    it.segments = torch.stack([it.order, it.zeros, it.frames.int()], 1)
    it.dense = k2.DenseFsaVec(it.log_probs, it.segments)

    it.graphs, it.texts = k2.ctc_graph(it.targets), k2.linear_fsa(it.targets)
    it.singles = [k2.linear_fsa(target) for target in it.targets]
    it.topo, it.refs = k2.arc_sort(k2.ctc_topo(classes - 1)), k2.levenshtein_graph(it.targets)
    it.topos, it.looped = k2.create_fsa_vec([it.topo]), k2.add_epsilon_self_loops(it.texts)
    it.composed = k2.compose(it.topo, it.looped, treat_epsilons_specially=False)
    it.text, it.stored = k2.to_str(it.topo), it.topo.as_dict()
    it.symbols = "\n".join(["<eps> 0", *(f"word{i} {i}" for i in range(1, num_lists))])
    it.lattice = k2.intersect_dense(it.graphs, it.dense, 10.0)
    it.best, it.spare = k2.shortest_path(it.lattice, True), it.lattice.clone()
    it.labels, it.sums = it.lattice.labels.clone(), torch.zeros(it.lattice.num_arcs)
    it.arc_map = torch.arange(it.lattice.num_arcs, dtype=torch.int32)
    it.ragged_map, it.weights = k2.RaggedTensor(it.arc_map[:, None]), it.lattice.scores.clone()

    it.boundary = torch.stack([it.zeros, it.zeros, it.tokens, it.frames], 1)
    it.x, it.lm = it.log_probs.clone(), noise(rows, tokens + 1, classes)
    it.px, it.py = noise(rows, tokens, frames + 1), noise(rows, tokens + 1, frames)
    it.joint, it.pruned = it.x[:, :, None] + it.lm[:, None], noise(rows, frames, 3, classes)
    it.occupancies = k2.rnnt_loss_simple(it.lm, it.x, it.y, 0, it.boundary, return_grad=True)[1]
    it.ranges = k2.get_rnnt_prune_ranges(*it.occupancies, it.boundary, 3)
    for leaf in (it.x, it.lm, it.px, it.py, it.joint, it.pruned, it.weights):
        leaf.requires_grad_()
    return vars(it)


def _pairs(size: str) -> Iterator[tuple[str, list[tuple[str, dict[str, Any]]]]]:
    """Each call's name, then its statement and its peer's, with the names that they use."""
    fallback = inputs(k2grad.fallback, size)
    real = inputs(importlib.import_module("k2"), size) if importlib.util.find_spec("k2") else None
    for call in FALLBACK:
        is_old = "swoosh" in call and not (real and hasattr(real["k2"], "swoosh_l"))
        peers = [(call, real)] if real and not is_old else []
        yield f"fallback: {call}", [(call, fallback), *peers]
    ours = {**(real or fallback), "lib": k2grad}
    for call in LIKE_K2:
        yield call.replace("lib.", "k2grad."), [(call, ours), *([(call, real)] if real else [])]
    for call, peer in OTHERS.items():
        has_peer = peer and (real or peer.startswith("torch"))
        yield call, [(call, ours), *([(peer, ours)] if has_peer else [])]


def least_seconds(statements: list[tuple[str, dict[str, Any]]], seconds: float) -> list[float]:
    timers = [timeit.Timer(text, timer=time.process_time, globals=x) for text, x in statements]
    for timer in timers:
        timer.timeit(1)  # loads the kernels
    least = [max(timer.timeit(1), 1e-7) for timer in timers]
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        for i, timer in enumerate(timers):
            count = math.ceil(5e-4 / least[i])  # enough that the clock's own cost is nothing
            least[i] = min(least[i], timer.timeit(count) / count or math.inf)
    return least


def report(words: list[str], sizes: list[str], seconds: float) -> None:
    """Time the calls that hold one of the words, or all, for about `seconds` each."""
    rows = []
    for size in sizes:
        for name, statements in _pairs(size):
            if not words or any(word in name for word in words):
                ours, *peer = least_seconds(statements, seconds)
                rows.append((peer[0] / ours if peer else math.inf, size, name, ours, peer))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| ratio | input | call | k2grad µs | peer µs |\n| ---: | --- | --- | ---: | ---: |")
    for ratio, size, name, ours, peer in sorted(rows):
        shown, theirs = (f"{ratio:.2f}", f"{1e6 * peer[0]:,.1f}") if peer else ("", "")
        print(f"| {shown} | {size} | `{name}` | {1e6 * ours:,.1f} | {theirs} |")
