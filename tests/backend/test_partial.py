"""allow_partial, against the lattices and arc maps that k2 1.24.4 returned."""

import pytest
import torch

import k2grad
import k2grad.fallback
from k2grad.backend.arcs import arcs_from_sizes
from k2grad.backend.lookup import backend_of
from support import (
    close,
    grads,
    ints,
    k2,
    log_probs,
    recorded_from_k2_1_24,
    segments_of,
    transducer,
)
from support.lattices import check_recorded, recorded_arcs

pytestmark = pytest.mark.usefixtures("both_routes")
CASES = recorded_from_k2_1_24("allow_partial")
TWO_WORDS = "0 1 1 10 0\n1 2 2 20 0\n2 3 -1 -1 0\n3"


def search(library, case):
    graph = library.arc_sort(transducer(case["graph"], library)).requires_grad_(True)
    graph.lm_scores = torch.arange(1.0, graph.num_arcs + 1)
    values = torch.tensor(case["log_probs"], requires_grad=True)
    dense = library.DenseFsaVec(values, segments_of([values.shape[1]] * len(values)))
    lattice = k2grad.intersect_dense_pruned(graph, dense, *case["beams"], allow_partial=True)
    return graph, values, lattice


def check(case, graph, values, lattice):
    expected = recorded_arcs(case["lattices"])
    check_recorded(lattice, case["lattices"])
    assert lattice.lm_scores.tolist() == [arc + 1 for arc in case["arc_map_a"]]
    # Each score is a plain sum of inputs, so the true gradient gives the weighted sum back.
    weights = torch.randn(len(expected))
    to_graph, to_values = grads(lattice.scores, [graph.scores, values], weights)
    close(to_graph @ graph.scores + (to_values * values).sum(), weights @ expected[:, 4], 2e-3)
    close(to_graph.sum(), weights.sum(), 1e-4)
    return to_graph


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_fallback_gives_k2s_lattice(number):
    check(CASES[number], *search(k2grad.fallback, CASES[number]))


@pytest.mark.real_k2
@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_adapter_completes_k2s_arc_maps(number, monkeypatch):
    """Older k2 lacks the option, so the recorded result stands in for its search."""
    case, backend = CASES[number], backend_of("graph", k2.linear_fsa([]))
    rows = recorded_arcs(case["lattices"])
    values = torch.cat([rows[:, :3].int(), rows[:, 4:].view(torch.int32)], 1).numpy()
    sizes = zip(*[(each["states"], len(each["arcs"])) for each in case["lattices"]], strict=True)
    recorded = (
        backend._wrap(arcs_from_sizes(values, *sizes)),
        ints(case["arc_map_a"]),
        ints(case["arc_map_b"]),
    )
    if not backend._has_allow_partial:
        monkeypatch.setattr(backend._native, "intersect_dense_pruned", lambda **_: recorded)
        monkeypatch.setattr(backend, "_has_allow_partial", True)
    found = []
    for library in (k2, k2grad.fallback):
        torch.manual_seed(0)
        found.append(check(case, *search(library, case)))
    close(*found)


def test_some_recorded_arcs_are_made_up():
    assert sum(-1 in case["arc_map_a"] for case in CASES) >= 10


def test_a_made_up_arc_has_a_gradient_and_no_word():
    case = {"graph": TWO_WORDS, "log_probs": [[[0.0, 0.0, 0.0]]], "beams": [20, 8, 1, 100]}
    graph, _, lattice = search(k2grad.fallback, case)
    assert [word for word in lattice.aux_labels.tolist() if word > 0] == [10]
    close(grads(lattice.get_tot_scores(True, True), [graph.scores])[0], [1, 1, 0])


@pytest.mark.real_k2
@pytest.mark.parametrize("most", [3, 5, 7, 9, 11])
def test_an_odd_max_active_states_prunes_as_in_k2(most):
    for seed in range(20):
        values, found = log_probs(1, 9, 8, seed=seed).detach(), []
        for library in (k2, k2grad.fallback):
            graphs = library.create_fsa_vec([library.ctc_topo(7)])
            dense = library.DenseFsaVec(values, segments_of([9]))
            lattice = library.intersect_dense_pruned(graphs, dense, 2.0, 20.0, 1, most)
            found.append(lattice.arcs.values()[:, :3].tolist())
        assert found[0] == found[1]
