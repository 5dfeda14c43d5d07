"""Gradients are right where the totals are far larger than the differences between the paths."""

import pytest
import torch

import k2grad
from support import (
    INF,
    NAN,
    close,
    grads,
    k2,
    log_probs,
    on_all_kernels,
    route,
    routed,
    segments_of,
    semirings,
    use_checkpoints,
)
from support.exact import exact_total

ctc_loss = routed(k2grad.nn.functional.ctc_loss)
lfmmi_loss = routed(k2grad.nn.functional.lfmmi_loss)
intersect_tot_scores = routed(k2grad.intersect_tot_scores, 1)
TARGET, FRAMES, CLASSES, ALL = [1, 2, 2, 3], 14, 5, slice(None)
HALF = slice(3, 10)
# Each adds to some (frames, classes) of ordinary log-probs.
OFFSETS = {
    "whole frames masked": [(HALF, ALL, -9e11)],
    "whole frames raised": [(HALF, ALL, 3e15), (11, ALL, 1.1e30), (12, ALL, 7e23), (0, ALL, -9e11)],
    "raised and masked frames that cancel": [(slice(2), ALL, 9e11), (slice(2, 4), ALL, -9e11)],
    "the target's classes masked": [(HALF, slice(4), -1e10)],
}
KINDS = {
    "ordinary": [],
    **OFFSETS,
    "the only classes in reach masked": [(0, slice(2), -9e11), (-1, [0, 3], -9e11)],
    "a token masked throughout": [(ALL, 2, -9e11)],
    "masks that the paths pay at different times": [(slice(7), 1, -9e11), (slice(1, 8), 0, -9e11)],
    "a raised score on some paths": [(6, 2, 1e30), (slice(8, 11), 0, -1e9)],
    "a raised score on no path": [(0, 3, 1e30), (-1, 1, 1e18), (HALF, 0, -1e9)],
    "a raised class": [(ALL, 2, 1.1e30)],
    "masks beside -inf and NaN": [(HALF, ALL, -9e11), (5, 1, -INF), (0, 3, NAN)],
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
in_blocks = pytest.mark.parametrize("has_blocks", [False, True], ids=["whole", "blocks"])


def batch(kinds, dtype):
    """A row of each kind, with NaN in one frame of padding, and the rows with no NaN."""
    values = log_probs(len(kinds), FRAMES + 1, CLASSES, dtype=torch.float64).detach()
    for row, edits in zip(values, kinds.values(), strict=True):
        row[-1] = NAN
        for frames, classes, amount in edits:
            row[:-1][frames, classes] += amount
    values = values.to(dtype)
    return values.requires_grad_(), values.detach()[:, :-1].nan_to_num(0.0, neginf=-INF)


def expected_of(graphs, rows, **options):
    found = [exact_total(g, row, **options) for g, row in zip(graphs, rows, strict=True)]
    totals, to_values, to_scores = zip(*found, strict=True)
    return totals, torch.stack(to_values), to_scores


def check_totals(found, totals, rows):
    """To float64's rounding of the sums on the way, or to that of the result's dtype."""
    sizes = rows.double().nan_to_num(0.0, 0.0, 0.0).abs().amax(2).sum(1)
    expected = torch.tensor(list(map(float, totals)), dtype=torch.float64)
    bounds = 1e-14 * sizes + 1e-9 + 20 * torch.finfo(found.dtype).eps * expected.abs()
    assert ((found - expected).abs() <= bounds).all(), (found, expected)


def tolerance(dtype):
    return 1e-6 if dtype == torch.float32 else 1e-9


@on_all_kernels
@dtypes
@in_blocks
def test_ctc(monkeypatch, dtype, has_blocks):
    use_checkpoints(monkeypatch, has_blocks)
    (values, rows), count = batch(KINDS, dtype), len(KINDS)
    arguments = [TARGET] * count, [FRAMES] * count, [len(TARGET)] * count
    losses = ctc_loss(values.transpose(0, 1), *arguments, reduction="none")
    totals, expected, _ = expected_of([k2.ctc_graph([TARGET])[0]] * count, rows)
    check_totals(-losses, totals, rows)
    (grad,) = grads(-losses, [values])
    close(grad[:, :-1], expected, tolerance(dtype))
    assert not grad[:, -1].any() and not grad[-1, 5, 1].any()


@on_all_kernels
def test_ctc_where_half_of_13000_frames_are_masked(kernels):
    if route.device == "cuda" and kernels == "torch":
        pytest.skip("too many launches to simulate")
    plain = log_probs(13000, 1, 4).detach().double()
    plain[::2] = 0.0
    values = plain.float().index_fill(0, torch.arange(0, 13000, 2), -1e12).requires_grad_()
    arguments = torch.tensor([[1, 2, 2, 3] * 5]), [13000], [20], 0, "sum"
    (expected,) = grads(torch.nn.functional.ctc_loss(plain.requires_grad_(), *arguments), [plain])
    close(grads(ctc_loss(values, *arguments), [values])[0], expected - plain.exp(), 1e-6)


def weighted(graph, *edits):
    """With random scores, and more on the arcs that have some labels."""
    scores = torch.randn(graph.num_arcs, generator=torch.Generator().manual_seed(0))
    for is_edited, amount in edits:
        scores[is_edited(graph.labels)] += amount
    graph.scores = scores.requires_grad_()
    return graph


def with_two_labels_into_a_state():
    lines = ["0 0 0", "0 1 1", "0 1 2", "1 1 0", "1 1 2", "1 2 3", "1 2 2", "2 2 0", "2 3 -1"]
    return k2.Fsa.from_str("".join(f"{line} 0\n" for line in lines) + "3")


GRAPHS = {"ctc": lambda: k2.ctc_graph([TARGET])[0], "nodes": with_two_labels_into_a_state}


def check_graph(graph, values, rows, tol, **options):
    found = intersect_tot_scores(graph, values, [FRAMES] * len(rows), **options)
    totals, to_values, to_scores = expected_of([graph] * len(rows), rows, **options)
    weights = torch.linspace(0.5, 1.5, len(rows), dtype=torch.float64)
    grad, to_graph = grads(found, [values, graph.scores], weights)
    close(grad[:, :-1], to_values * weights[:, None, None], tol)
    close(to_graph, weights @ torch.stack(to_scores), 1e-6)
    return found, totals


@on_all_kernels
@pytest.mark.parametrize(
    ("name", "dtype", "has_blocks"),
    [("ctc", torch.float32, False), ("ctc", torch.float64, True), ("nodes", torch.float32, True)],
)
def test_a_graph_and_its_scores(monkeypatch, name, dtype, has_blocks):
    use_checkpoints(monkeypatch, has_blocks)
    values, rows = batch(KINDS, dtype)
    check_totals(*check_graph(weighted(GRAPHS[name]()), values, rows, tolerance(dtype)), rows)


@on_all_kernels
def test_counts_that_are_summed_as_they_are_made(monkeypatch):
    for name in ("CPU_COUNTS", "DEVICE_COUNTS"):
        monkeypatch.setattr(f"k2grad.ops.graph.counts.{name}", 100)
    check_graph(weighted(GRAPHS["ctc"]()), *batch(KINDS, torch.float32), 1e-6)


@on_all_kernels
@pytest.mark.parametrize(
    "edits",
    [
        [(lambda labels: labels >= 0, -9e11)],
        [(lambda labels: labels == 2, -9e11), (lambda labels: labels < 0, 1e18)],
        [(lambda labels: labels == 0, 3e15)],
    ],
    ids=["all masked", "a token and the end", "the blank raised"],
)
def test_huge_scores_in_a_graph(edits):
    values, rows = batch({"ordinary": [], "masked": KINDS["whole frames masked"]}, torch.float32)
    found, totals = check_graph(weighted(GRAPHS["ctc"](), *edits), values, rows, 1e-6)
    close(found, list(map(float, totals)), 1e-12)


@on_all_kernels
def test_a_graph_for_each_row():
    values, rows = batch(KINDS, torch.float32)
    each = [weighted(list(GRAPHS.values())[row % 2]()) for row in range(len(rows))]
    graphs = k2.create_fsa_vec([k2.Fsa(graph.arcs) for graph in each])
    graphs.scores = scores = torch.cat([graph.scores.detach() for graph in each]).requires_grad_()
    found = intersect_tot_scores(graphs, values, [FRAMES] * len(rows))
    _, to_values, to_scores = expected_of(each, rows)
    grad, to_graphs = grads(found, [values, scores])
    close(grad[:, :-1], to_values, 1e-6)
    close(to_graphs, torch.cat(to_scores), 1e-6)


@on_all_kernels
def test_best_paths_through_huge_frames():
    values, rows = batch(OFFSETS, torch.float32)
    found = check_graph(weighted(k2.ctc_topo(3)), values, rows, 1e-6, log_semiring=False)
    check_totals(*found, rows)


@on_all_kernels
@pytest.mark.parametrize("name", ["ctc_loss", "graph"])
def test_second_derivatives(name):
    (values, rows), count = batch(KINDS, torch.float64), len(KINDS)
    graph, lengths = GRAPHS["ctc"](), [FRAMES] * count
    if name == "graph":
        total = intersect_tot_scores(weighted(graph), values, lengths).sum()
    else:
        total = -ctc_loss(values.transpose(0, 1), [TARGET] * count, lengths, [4] * count, 0, "sum")
    direction = torch.randn(FRAMES, CLASSES, dtype=torch.float64)
    (grad,) = torch.autograd.grad(total, values, create_graph=True)
    (found,) = torch.autograd.grad((grad[:, :-1] * direction).sum(), values)
    up, down = (expected_of([graph] * count, rows, nudge=direction * h)[1] for h in (1e-5, -1e-5))
    close(found[:, :-1], (up - down) / 2e-5, 1e-7)


@on_all_kernels
@pytest.mark.parametrize("den_scale", [1.0, 0.5])
def test_lfmmi(den_scale):
    values, rows = batch(OFFSETS, torch.float32)
    num, den, count = GRAPHS["ctc"](), weighted(k2.ctc_topo(4)), len(rows)
    options = {"den_scale": den_scale, "reduction": "none"}
    losses = lfmmi_loss(values, k2.ctc_graph([TARGET] * count), den, [FRAMES] * count, **options)
    (nums, to_num, _), (dens, to_den, _) = (expected_of([g] * count, rows) for g in (num, den))
    pairs = zip(nums, dens, strict=True)
    close(losses, [float(b - a) + (den_scale - 1) * float(b) for a, b in pairs], 1e-5)
    close(grads(losses, [values])[0][:, :-1], den_scale * to_den - to_num, 1e-6)


def test_a_class_that_no_graph_uses_leaves_lfmmi_alone():
    values, den = log_probs(1, 2000, CLASSES + 1).detach(), weighted(k2.ctc_topo(4))
    values[:, ::2, :CLASSES] = -9e11
    found, expected = (
        lfmmi_loss(x, k2.ctc_graph([TARGET]), den) for x in (values, values[:, :, :CLASSES])
    )
    close(found, expected, 1e-6)


def dense_of(values):
    return k2.DenseFsaVec(values, segments_of([values.shape[1]] * len(values)))


@pytest.mark.usefixtures("both_routes", "patched")
@pytest.mark.parametrize("loss", ["lattice", "fused"])
@pytest.mark.parametrize("classes", [ALL, slice(4)], ids=["whole frames", "the target's classes"])
@pytest.mark.parametrize("delay_penalty", [0.0, 0.01])
def test_k2s_ctc_loss_where_half_of_2000_frames_are_masked(loss, classes, delay_penalty):
    plain = log_probs(1, 2000, CLASSES).detach()
    plain[:, ::2] = 0.0
    values, graph = plain.clone(), k2.ctc_graph([TARGET * 5])
    values[:, ::2, classes] = -1e10
    call = k2.ctc_loss if loss == "lattice" else k2grad.ctc_loss
    found, expected = (
        call(graph, dense_of(x.requires_grad_()), 10, delay_penalty) for x in (values, plain)
    )
    close(found, 1e13, 1e-6)
    close(grads(found, [values])[0], grads(expected, [plain])[0])


@pytest.mark.usefixtures("both_routes", "patched")
def test_the_search_keeps_the_paths_that_matter():
    kinds = {name: edits for name, edits in KINDS.items() if "NaN" not in name}
    (_, rows), graph = batch(kinds, torch.float32), GRAPHS["ctc"]()
    lattices = k2.intersect_dense(graph, dense_of(rows.requires_grad_()), 30.0)
    _, expected, _ = expected_of([graph] * len(rows), rows)
    close(grads(lattices.get_tot_scores(True, True), [rows])[0], expected, 1e-6)


@pytest.mark.usefixtures("both_routes", "patched")
@pytest.mark.parametrize(("mask", "beam"), [(-3e7, 10), (-1e9, 100)])
def test_a_pruned_loss_whose_target_has_a_masked_token(mask, beam):
    values, graph = log_probs(1, 100, 6, seed=9).detach(), k2.ctc_graph([[1, 2, 3, 1, 4]])
    values[:, :, 2] = mask
    loss = k2.ctc_loss(graph, dense_of(values.requires_grad_()), beam)
    close(grads(loss, [values])[0], -expected_of([graph[0]], values.detach())[1], 5e-3)


@pytest.mark.usefixtures("both_routes", "patched")
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_lattice_keeps_its_graphs_weights_beside_masked_frames(is_pruned):
    values, graph = log_probs(1, FRAMES, CLASSES).detach(), weighted(k2.ctc_topo(4))
    values[:, HALF] = -1e9
    dense, vector = dense_of(values.requires_grad_()), k2.create_fsa_vec([graph])
    search, limits = k2.intersect_dense, [50.0]
    if is_pruned:
        search, limits = k2.intersect_dense_pruned, [1e6, 1e6, 1, 1000]
    lattice = search(vector, dense, *limits)
    total = lattice.get_tot_scores(True, True)
    close(grads(total, [values])[0], expected_of([graph], values.detach())[1], 1e-6)
    with torch.no_grad():
        lattice.scores.zero_()
    assert 0 < lattice.get_tot_scores(True, True) < 30  # the log of the number of paths


def unrolled(graph, frames):
    """The whole lattice, with a label for each of the frames' entries."""
    states, arcs, lines = graph.shape[0], graph.arcs.values()[:, :3].tolist(), []
    for time in range(len(frames) + 1):
        for source, dest, label in arcs:
            if (label < 0) == (time == len(frames)):
                ends = time * states + source, (time + 1) * states + dest
                lines.append(
                    f"{ends[0]} {ends[1]} {time * CLASSES + label if label >= 0 else -1} 0"
                )
    lattice = k2.Fsa.from_str("\n".join([*lines, str((len(frames) + 2) * states - 1)]))
    lattice.scores = torch.cat([frames.flatten(), torch.zeros(1)])[lattice.labels.long()]
    return lattice


@pytest.mark.usefixtures("both_routes", "patched")
@pytest.mark.parametrize("kind", [name for name in KINDS if "NaN" not in name])
def test_the_scores_of_a_lattice(kind):
    frames, graph = batch({kind: KINDS[kind]}, torch.float32)[1][0], GRAPHS["ctc"]()
    lattice, direction = unrolled(graph, frames.requires_grad_()), torch.randn(FRAMES, CLASSES)
    total, expected, _ = exact_total(graph, frames)
    for found in (
        lattice.get_tot_scores(True, True)[0],
        lattice.get_forward_scores(True, True)[-1],
        lattice.get_backward_scores(True, True)[0],
    ):
        close(found, float(total), 1e-6)
        close(grads(found, [frames])[0], expected)
    posteriors = lattice.get_arc_post(True, True).exp()
    by_entry = torch.zeros(FRAMES * CLASSES + 1, dtype=torch.float64)
    by_entry = by_entry.index_put((lattice.labels.long(),), posteriors, True)[:-1].view_as(frames)
    close(by_entry, expected)
    up, down = (exact_total(graph, frames, direction.double() * h)[1] for h in (1e-5, -1e-5))
    close(grads(by_entry, [frames], direction)[0], (up - down) / 2e-5)


@semirings
def test_the_scores_of_a_long_lattice(log_semiring, both_routes):
    scores = torch.randn(13000, 2)
    scores[::2] = torch.tensor([-1e12, -1e12 - 2**16])
    text = "".join(f"{i} {i + 1} 1 0\n" * 2 for i in range(13000)) + "13000 13001 -1 0\n13001"
    lattice = k2.Fsa.from_str(text)
    lattice.scores = torch.cat([scores.requires_grad_().flatten(), torch.zeros(1)])
    (grad,) = grads(k2grad.get_tot_scores(lattice, True, log_semiring), [scores])
    close(grad, scores.softmax(1) if log_semiring else scores == scores.amax(1, keepdim=True))
