"""What a fused call on a GPU fetches and lays out of plain graphs. None of it goes stale."""

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad.autograd import copies, fused
from k2grad.ops.ctc.graphs import recognise
from k2grad.ops.graph import device_pass
from support import (
    close,
    grads,
    ints,
    k2,
    log_probs,
    reference_totals,
    rngs,
    same_with_gradients,
    segments_of,
)
from support.traffic import Traffic

LENGTHS = [5, 4, 0]
# Real k2 cannot use simgpu, so there CPU tensors take the routes of CUDA ones.
DEVICE = "cpu" if k2.__name__ == "k2" else "cuda"
marks = pytest.mark
pytestmark = [marks.cuda, marks.triton] if DEVICE == "cuda" else marks.usefixtures("as_device")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "triton" if DEVICE == "cuda" else "torch")
    monkeypatch.setattr(copies, "MIN_ARCS_EACH", 1)
    monkeypatch.setattr(copies, "_recent", [])


@pytest.fixture
def layouts(monkeypatch):
    """The number of graphs in each layout that is made."""
    made, lay_out = [], device_pass.lay_out
    monkeypatch.setattr(device_pass, "lay_out", lambda x: made.append(len(x.sizes)) or lay_out(x))
    return made


def denominators():
    graph = k2.ctc_topo(3)
    graph.scores = torch.linspace(-2, 0, graph.num_arcs)
    return k2.create_fsa_vec([graph] * 3).to(DEVICE)


def by_fuse(graphs, values):
    with k2grad.patch(fuse=True):
        dense = k2.DenseFsaVec(values, segments_of(LENGTHS))
        return k2.intersect_dense(graphs, dense, 1.0).get_tot_scores(True, True)


def check(graphs, total=lambda *both: k2grad.intersect_tot_scores(*both, LENGTHS), device=DEVICE):
    values = log_probs(3, 5, 4)
    with k2grad.patch():
        expected = reference_totals([graphs[i].to("cpu") for i in range(3)], values, LENGTHS)
    inputs = [values, *[graphs.scores] * graphs.scores.requires_grad]
    same_with_gradients(total(graphs, values.to(device)), expected, inputs)


both_calls = pytest.mark.parametrize("call", [(), (by_fuse,)], ids=["totals", "fuse"])


@both_calls
def test_new_copies_of_a_denominator_are_laid_out_once(call, layouts):
    for _ in range(3):
        check(denominators(), *call)
    assert layouts == [1]


def test_a_layout_from_inference_mode_serves_training(layouts):
    graph, values = k2.ctc_topo(3), log_probs(3, 5, 4)
    with torch.inference_mode():
        k2grad.intersect_tot_scores(graph, values.to(DEVICE))
    found, expected = (
        torch.autograd.grad(totals.sum(), values, create_graph=True)[0]
        for totals in (
            k2grad.intersect_tot_scores(graph.requires_grad_(True), values.to(DEVICE)),
            reference_totals([graph] * 3, values, [5] * 3),
        )
    )
    same_with_gradients(found, expected, [values, graph.scores])
    assert layouts == [1]


@pytest.mark.real_k2
def test_only_the_first_copy_is_fetched():
    graphs, values = k2.create_fsa_vec([k2.ctc_topo(15)] * 3), log_probs(3, 5, 16)
    with Traffic() as traffic:
        _, (first,) = fused.fetch_inputs(values, [], 3, graphs=graphs)
    assert len(first) == len(traffic.waits) == 1
    assert 16 * graphs.num_arcs / 3 < traffic.bytes < 20 * graphs.num_arcs / 3


EDITS = {
    "a score of the last": lambda graphs: graphs.scores.data[-9].add_(3),
    "a score of each": lambda graphs: graphs.scores.data[1::20].add_(3),
    "a label of the second": lambda graphs: graphs.labels.data[21].fill_(2),
    "a label of each": lambda graphs: graphs.labels.data[1::20].fill_(2),
    "a destination of each": lambda graphs: graphs.arcs.values()[1::20, 1].fill_(2),
    "a gradient": lambda graphs: graphs.requires_grad_(True),
}


@both_calls
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_with_no_trace_counts(edit, call):
    check(graphs := denominators(), *call)
    EDITS[edit](graphs)
    check(graphs, *call)


@both_calls
@pytest.mark.parametrize("place", [0, -1])
def test_an_invalid_copy_is_refused(place, call):
    check(graphs := denominators(), *call)
    graphs.arcs.values()[place, 1] = 99
    total = call[0] if call else k2grad.intersect_tot_scores
    with pytest.raises(ValueError, match="edited in place"):
        total(graphs, log_probs(3, 5, 4).to(DEVICE))


def test_copies_must_still_fit_the_rows_and_classes():
    check(denominators())
    with pytest.raises(ValueError, match="3 graphs for 2 rows"):
        k2grad.intersect_tot_scores(denominators(), log_probs(2, 5, 4).to(DEVICE))
    with pytest.raises(ValueError, match="graph 0 has label 3"):
        k2grad.intersect_tot_scores(denominators(), log_probs(3, 5, 3).to(DEVICE))
    dense = k2.DenseFsaVec(log_probs(1, 5, 4).to(DEVICE), segments_of([5]))
    with k2grad.patch(fuse=True), pytest.raises(ValueError, match="3 graphs, but b_fsas has 1"):
        k2.intersect_dense(denominators(), dense, 1)


@pytest.mark.parametrize("differs", [False, True])
def test_the_lattice_of_copies_is_that_of_the_call(differs):
    graphs, options = denominators(), {"output_beam": 3.0, "a_to_b_map": ints([1, 1, 0], DEVICE)}
    graphs.aux_labels[40:] += 7 * differs
    with k2grad.patch(fuse=True):
        dense = k2.DenseFsaVec(log_probs(2, 5, 4).to(DEVICE), segments_of([5, 4]))
        lazy, built = (x.intersect_dense(graphs, dense, **options) for x in (k2, k2grad))
        graphs.aux_labels.zero_(), graphs.scores.zero_()
        assert str(lazy) == str(built)


@given(rngs)
def test_ctc_graphs_are_recognised_and_no_others(rng):
    targets = [[rng.randint(1, 3) for _ in range(rng.randint(0, 5))] for _ in range(3)]
    graphs = k2grad.prepare_graphs(k2.ctc_graph(targets))
    arcs, sizes = graphs._arcs.values.numpy().copy(), graphs._sizes.numpy()
    found = recognise(arcs, sizes, any_scores=False)
    assert found.tokens.tolist() == [token for target in targets for token in target]
    arcs[rng.randrange(len(arcs)), column := rng.randrange(4)] += rng.choice([-1, 1, 2**30])
    assert recognise(arcs, sizes, any_scores=False) is None
    assert (recognise(arcs, sizes) is None) == (column < 3)


@pytest.mark.triton
@pytest.mark.cuda
def test_ctc_graphs_need_no_layout_until_they_have_scores(monkeypatch, layouts):
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")
    monkeypatch.setattr(copies, "MIN_ARCS_EACH", 100)
    graphs, values = k2.ctc_graph([[1, 1, 2], [], [3]], device="cuda"), log_probs(3, 5, 4).cuda()
    check(graphs, device="cuda"), check(graphs, by_fuse, "cuda")
    spans = [[2, 1, 4], [2, 0, 2], [0, 3, 2]]
    found, expected = (
        k2grad.intersect_tot_scores(each, values, segments=spans)
        for each in (graphs, k2grad.prepare_graphs(graphs))
    )
    close(grads(found, [values])[0], grads(expected, [values])[0])
    with pytest.raises(ValueError, match=r"^lengths\[0\] is 6"):
        k2grad.intersect_tot_scores(graphs, values, [6, 1, 1])
    with pytest.raises(ValueError, match="graph 2 has label 3"):
        k2grad.intersect_tot_scores(graphs, values[:, :, :3])
    assert layouts == [3]  # of the prepared ones
    graphs.scores = torch.zeros(graphs.num_arcs, device="cuda")
    graphs.scores.data[1] = -1
    check(graphs, device="cuda")
