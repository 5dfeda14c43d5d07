import sys

import pytest
import torch
from hypothesis import given, note

import k2grad
from support import (
    close,
    grads,
    graph_text,
    ints,
    k2,
    log_probs,
    reference_totals,
    rngs,
    run_python,
    same_with_gradients,
    segments_of,
    semirings,
    transducer,
)

pytestmark = pytest.mark.usefixtures("both_routes")
real_k2 = pytest.mark.skipif(k2.__name__ != "k2", reason="needs real k2 as the backend")


def everything():
    owners = [m for name, m in sys.modules.items() if (name + ".").startswith(k2.__name__ + ".")]
    owners += [k2.Fsa, k2.DenseFsaVec, getattr(k2, "CtcLoss", k2)]
    return {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}


def test_unpatch_restores_every_object():
    before = everything()
    with k2grad.patch():
        plain = k2.intersect_dense
        with k2grad.patch(fuse=True):
            fused = everything()
            k2grad.patch(fuse=True)
            assert everything() == fused != before
        assert k2.intersect_dense is plain
    assert everything() == before
    k2grad.patch(fuse=True)
    k2grad.unpatch()
    k2grad.unpatch()
    assert everything() == before


@real_k2
def test_a_k2_that_lacks_something_is_left_alone(monkeypatch):
    monkeypatch.delattr(k2.Fsa, "get_arc_post")
    before = everything()
    with pytest.raises(RuntimeError, match=r"no Fsa\.get_arc_post"):
        k2grad.patch()
    assert everything() == before


@real_k2
def test_a_pickle_loads_without_the_patch(tmp_path):
    with k2grad.patch():
        torch.save(k2.ctc_topo(2), tmp_path / "graph")
    code = "import sys, torch; graph = torch.load('graph', weights_only=False)\n"
    code += "print(graph, 'k2grad' in sys.modules)"
    assert run_python("-c", code, cwd=tmp_path).strip() == f"{k2.ctc_topo(2)} False"


def rescale(fsa):
    fsa = fsa.clone()
    fsa.scores = fsa.scores.tanh() + 0.5 * fsa.get_arc_post(False, True).exp()
    return fsa


def with_frames(fsa):
    looped = k2.add_epsilon_self_loops(fsa)
    return k2.connect(
        k2.intersect_dense(looped, k2.DenseFsaVec(log_probs(1, 5, 4), segments_of([5])), 100.0)
    )


STEPS = {
    "arc_sort": k2.arc_sort,
    "connect": k2.connect,
    "rescale": rescale,
    "index": lambda fsa: k2.create_fsa_vec([fsa[0]]),
    "union": lambda fsa: k2.create_fsa_vec(
        [k2.union(k2.create_fsa_vec([fsa[0], rescale(fsa)[0]]))]
    ),
    "compose": lambda fsa: k2.compose(fsa, k2.arc_sort(k2.ctc_topo(3, modified=True)), False),
    "intersect_dense": with_frames,
}
STEPS["top_sort"] = k2.top_sort
STEPS["reverse"] = k2.reverse
STEPS["index_fsa"] = lambda fsa: k2.index_fsa(k2.cat([rescale(fsa), fsa]), ints([0]))


@given(rngs)
def test_chains_against_finite_differences(patched, rng):
    graph = k2.create_fsa_vec([transducer(graph_text(rng, states=4, acyclic=True, connected=True))])
    graph.scores = weights = torch.nn.Parameter(graph.scores.clone())
    names = rng.choices(sorted(STEPS), k=rng.randint(1, 4))

    note(names)

    def run():
        fsa = graph
        for name in names:
            fsa = STEPS[name](fsa) if fsa.num_arcs else fsa
        return fsa.get_tot_scores(True, True).clamp(min=-1e4).sum()

    direction = torch.tensor([rng.uniform(-1, 1) for _ in weights])
    slope, ends = grads(run(), [weights])[0] @ direction, []
    for step in (0.01, -0.02):
        weights.data += step * direction
        ends.append(run())
    close(slope, (ends[0] - ends[1]) / 0.02, 3e-3)


@pytest.fixture
def case():
    with k2grad.patch(fuse=True):
        graphs, values = k2.ctc_graph([[1, 2], [2], [1]]).requires_grad_(True), log_probs(3, 6, 3)
        yield graphs, values, k2.DenseFsaVec(values, segments_of([4, 6, 5]))


@semirings
def test_fused_totals_are_unpruned_even_after_a_look(case, log_semiring):
    graphs, values, dense = case
    lattice = k2.intersect_dense(graphs, dense, 0.01, a_to_b_map=ints([2, 0, 0]))
    expected = reference_totals(
        [graphs[i] for i in range(3)], values[[2, 0, 0]], [5, 4, 4], log_semiring
    )
    same_with_gradients(lattice.get_tot_scores(True, log_semiring), expected, [values])
    assert isinstance(lattice, k2.Fsa) and "_tensor_attr" not in vars(lattice)
    assert lattice.num_arcs == 16 and str(k2.arc_sort(lattice)[0])
    lattice.note = torch.zeros(16)
    same_with_gradients(lattice.get_tot_scores(False, log_semiring), expected, [values])


def test_the_lattice_has_the_values_and_history_of_the_call(case):
    graphs, values, dense = case
    lattice, expected = (
        k2.intersect_dense(graphs, dense, 3.0),
        k2grad.intersect_dense(graphs, dense, 3.0),
    )
    k2grad.unpatch()
    with torch.no_grad():
        graphs.scores.add_(5)
        graphs.aux_labels.zero_()
        dense.scores.mul_(2)
        assert lattice.aux_labels.tolist() == expected.aux_labels.tolist()
    same_with_gradients(lattice.scores, expected.scores, [values, graphs.scores])


@pytest.mark.parametrize("edit", ["assign", "in place", "data", "hook", "labels"])
def test_an_edit_ends_the_fusion(case, edit):
    graphs, _, dense = case
    lattice = k2.intersect_dense(graphs, dense, 0.01)
    if edit == "assign":
        lattice.scores = lattice.scores * 1
    elif edit == "in place":
        lattice.scores += torch.zeros(lattice.num_arcs)
    elif edit == "hook":
        lattice.scores.register_hook(torch.clone)
    elif edit == "data":
        lattice.scores.data[0] += 1
    else:
        lattice.labels = lattice.labels.clamp(max=0)
    close(lattice.get_tot_scores(True, True).sum(), lattice.scores.sum())  # one path a row


def test_fused_ctc_loss_is_exact(case):
    graphs, values, dense = case
    expected = -reference_totals([graphs[i] for i in range(3)], values, [4, 6, 5]).sum()
    same_with_gradients(
        k2.ctc_loss(graphs, dense, output_beam=0.01), expected, [values, graphs.scores]
    )
