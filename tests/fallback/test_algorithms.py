"""Known values and invariants, which need no k2."""

import pytest
import torch
from hypothesis import given

from k2grad import fallback as k2
from support import close, grads, graph_text, ints, rngs, transducer


def best(fsa):
    return k2.connect(fsa).get_tot_scores(True, False)


@pytest.mark.parametrize(
    "name",
    ["determinize", "remove_epsilon", "top_sort", "reverse", "invert", "remove_epsilon_self_loops"],
)
@given(rngs)
def test_the_best_path_and_its_gradient_survive(name, rng):
    graph = transducer(graph_text(rng, acyclic=True, connected=True), k2).requires_grad_(True)
    result = getattr(k2, name)(graph)
    close(best(result), best(graph))
    close(grads(best(result), [graph.scores])[0], grads(best(graph), [graph.scores])[0])
    if name in ("determinize", "remove_epsilon"):
        assert k2.is_rand_equivalent(graph, result, False, delta=1e-5, npath=5)
        result.scores = result.scores + 0.1
        assert not k2.is_rand_equivalent(graph.detach(), result, False, npath=5) or result is graph


@given(rngs)
def test_epsilon_removal_in_cycles(rng):
    graph = transducer(graph_text(rng, classes=3, connected=True), k2)
    graph.scores = -graph.scores.abs()
    result = k2.arc_sort(k2.remove_epsilon(graph))
    assert result.properties & k2.fsa_properties.EPSILON_FREE
    labels = rng.choices([1, 2], k=rng.randint(0, 3))
    table = torch.full((len(labels) + 1, graph.shape[0]), -torch.inf)
    table[0, 0] = 0
    for _ in range(table.numel()):  # Bellman-Ford over (labels read, state)
        for (source, dest, label, _), score in zip(
            graph.arcs.values().tolist(), graph.scores, strict=True
        ):
            for read, wanted in enumerate([*labels, -1]):
                if label in (0, wanted):
                    after = read + (label > 0)
                    table[after, dest] = max(table[after, dest], table[read, source] + score)
    close(best(k2.intersect(k2.linear_fsa(labels), result))[0], table[-1, -1])


def test_what_cannot_finish_is_refused():
    twins = k2.Fsa.from_str("0 1 1 0\n0 2 1 0\n1 1 2 1\n1 3 -1 0\n2 2 2 2\n2 3 -1 0\n3")
    with pytest.raises(ValueError, match="passed the limit"):
        k2.determinize(twins)
    with pytest.raises(ValueError, match="epsilon cycle"):
        k2.remove_epsilon(k2.Fsa.from_str("0 1 0 1\n1 0 0 1\n1 2 -1 0\n2"))
    with pytest.raises(ValueError, match="cycle"):
        k2.top_sort(k2.ctc_topo(2))


def test_graphs_with_no_states():
    empty = k2.Fsa.from_str("")
    names = "add_epsilon_self_loops arc_sort closure connect determinize remove_epsilon"
    names += " reverse top_sort"
    for name in names.split():
        assert getattr(k2, name)(empty).shape == (0, None)
        assert getattr(k2, name)(k2.create_fsa_vec([empty, k2.linear_fsa([1])]))[0].num_arcs == 0


def test_edit_distance_and_n_best():
    references, heard = (
        k2.levenshtein_graph([[1, 2, 3]]),
        k2.levenshtein_graph([[1, 3], [4, 2, 3, 5]]),
    )
    close(
        k2.levenshtein_alignment(references, heard, ints([0, 0])).get_tot_scores(True, False),
        [-1, -2],
    )
    values = torch.tensor([[[0.1, 0.6, 0.3]]]).log()
    nbest = k2.Nbest.from_lattice(k2.get_lattice(values, ints([1]), k2.ctc_topo(2)), 20).top_k(2)
    assert k2.get_aux_labels(nbest.fsa) == [[1], [2]]
    model = k2.create_fsa_vec([k2.Fsa.from_str("0 1 1 -5\n0 1 2 0\n1 2 -1 0\n2")])
    assert k2.get_aux_labels(nbest.intersect(model).top_k(1).fsa) == [[2]]
    close(k2.mwer_loss(k2.get_lattice(values, ints([1]), k2.ctc_topo(2)), [[1]]), 0.4)


def test_ragged_reductions_have_second_derivatives():
    shape = k2.RaggedShape("[ [x x] [] [x] ]")
    values = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: k2.RaggedTensor(shape, x).normalize(True).values, values
    )


def test_sparse_and_random():
    values = torch.tensor([-1.0, 2.0, 5.0], requires_grad=True)
    matrix = k2.sparse.abs(k2.create_sparse(ints([0, 1, 1]), ints([0, 1, -1]), values, (2, 2), 0))
    close(matrix.to_dense(), [[1, 0], [0, 2]])
    close(grads(matrix.to_dense(), [values])[0], [-1, 1, 0])
    assert k2.random_fsa_vec(2, 4).properties & k2.fsa_properties.TOPSORTED_AND_ACYCLIC
    assert k2.ragged.random_ragged_shape(min_num_elements=5, max_num_elements=5).numel() == 5


def test_symbols_stay_text_in_drawings():
    graph = k2.linear_fst([1], [2])
    graph.labels_sym = graph.aux_labels_sym = k2.SymbolTable.from_str('<b>"x 1\n\\N&lt; 2')
    source = k2.to_dot(graph, title="<i>t</i>").source
    assert r'label="<b>\"x:\\N&amp;lt;/0"' in source and 'label="<i>t</i>"' in source


def test_a_total_near_the_lowest_float_leaves_other_rows_their_paths():
    masked = k2.Fsa.from_str("0 1 -1 -3.4e38\n1")
    lattice = k2.create_fsa_vec([masked, k2.linear_fsa([1, 2, 3]), k2.linear_fsa([4, 5])])
    lattice.aux_labels = lattice.labels.clone()
    paths = k2.Nbest.from_lattice(lattice, 2, use_double_scores=False, nbest_scale=1.0).fsa
    assert [paths[i].labels.tolist() for i in range(3)] == [[-1], [1, 2, 3, -1], [4, 5, -1]]


def test_a_ragged_index_needs_one_axis_of_values():
    with pytest.raises(ValueError, match="1-D"):
        k2.ragged.index(torch.zeros(3, 2), k2.RaggedTensor([[0, 1], [2]]))
