import pytest
import torch
from hypothesis import given

import k2grad
from support import (
    INF,
    NAN,
    close,
    grads,
    graph_text,
    k2,
    random_graph,
    reference_sweep,
    rngs,
    same_with_gradients,
    semirings,
    transducer,
)

pytestmark = pytest.mark.usefixtures("both_routes")
NAMES = ["get_forward_scores", "get_backward_scores", "get_tot_scores", "get_arc_post"]


def reference(name, graph, log_semiring):
    forward, backward = (reference_sweep(graph, log_semiring, back) for back in (False, True))
    source, dest = graph.arcs.values()[:, :2].long().T
    through = forward[source] + graph.scores + backward[dest]
    post = (through - forward[-1]).masked_fill(through == -INF, -INF)
    return dict(zip(NAMES, [forward, backward, forward[-1:], post], strict=True))[name]


def unsorted_graph(rng):
    *lines, final = graph_text(rng, acyclic=True).split("\n")
    inner = list(range(1, int(final)))
    numbers = [0, *rng.sample(inner, len(inner)), int(final)]
    arcs = sorted(
        (numbers[int(a)], numbers[int(b)], rest)
        for a, b, rest in (line.split(" ", 2) for line in lines)
    )
    return transducer(
        "\n".join([*(f"{a} {b} {rest}" for a, b, rest in arcs), final])
    ).requires_grad_(True)


@semirings
@pytest.mark.parametrize("name", NAMES)
@given(rngs)
def test_values_and_gradients(name, log_semiring, rng):
    graphs, double = [unsorted_graph(rng) for _ in range(rng.randint(1, 3))], rng.random() < 0.5
    actual = getattr(k2grad, name)(
        k2.create_fsa_vec(graphs) if len(graphs) > 1 else graphs[0], double, log_semiring
    )
    assert actual.dtype == (torch.float64 if double else torch.float32)
    expected = torch.cat([reference(name, graph, log_semiring) for graph in graphs])
    same_with_gradients(actual, expected, [graph.scores for graph in graphs])


@pytest.mark.parametrize("name", NAMES)
@given(rngs)
def test_second_and_third_derivatives(name, rng):
    graph = random_graph(rng, acyclic=True, connected=True)
    direction = torch.linspace(-1, 1, graph.num_arcs)
    results = [getattr(k2grad, name)(graph, True, True).sin(), reference(name, graph, True).sin()]
    for _ in range(2):
        results = [
            torch.autograd.grad(r.sum(), graph.scores, create_graph=True)[0] * direction
            for r in results
        ]
    same_with_gradients(*results, [graph.scores], 1e-4)


@pytest.mark.real_k2
@semirings
@pytest.mark.parametrize("name", NAMES)
@given(rngs)
def test_agrees_with_k2_on_ties_too(name, log_semiring, rng):
    import k2

    graphs = k2.create_fsa_vec(
        [transducer(graph_text(rng, acyclic=True, connected=True), k2) for _ in "ab"]
    )
    graphs.scores = graphs.scores.round().requires_grad_()
    ours, theirs = (
        getattr(k2grad, name)(graphs, True, log_semiring),
        getattr(graphs, name)(True, log_semiring),
    )
    same_with_gradients(ours, theirs, [graphs.scores])


@semirings
def test_nan_and_no_path_stay_in_their_rows(log_semiring):
    fork = "0 1 1 0\n0 2 2 0\n1 3 -1 1\n3"
    graphs = k2.create_fsa_vec([k2.Fsa.from_str(fork) for _ in range(3)] + [k2.Fsa.from_str("")])
    graphs.scores = torch.tensor([0, NAN, 1, NAN, 0, 1, -INF, 0, 1], requires_grad=True)
    totals = k2grad.get_tot_scores(graphs, True, log_semiring)
    close(totals, [1, NAN, -INF, -INF])
    close(
        grads(totals, [graphs.scores], torch.tensor([1, 1, INF, 1]))[0],
        [1, 0, 1, NAN, 0, NAN, 0, 0, 0],
    )


@pytest.mark.parametrize("text", ["0 0 1 0\n0 1 -1 0\n1", "0 1 1 0\n1 0 1 0\n1 2 -1 0\n2"])
def test_a_cycle_is_named(text):
    graphs = k2.create_fsa_vec([k2.linear_fsa([1]), k2.Fsa.from_str(text)])
    with pytest.raises(ValueError, match="graph 1 has a cycle"):
        k2grad.get_tot_scores(graphs, True, True)


@semirings
@given(rngs)
def test_union(log_semiring, rng):
    graphs = [random_graph(rng, acyclic=True, connected=True) for _ in range(3)]
    united = k2grad.union(graphs if rng.random() < 0.5 else k2.create_fsa_vec(graphs))
    each = torch.stack([reference_sweep(graph, log_semiring)[-1] for graph in graphs])
    expected = each.logsumexp(0) if log_semiring else each.max()
    same_with_gradients(
        k2grad.get_tot_scores(united, True, log_semiring)[0], expected, [g.scores for g in graphs]
    )
    assert united.aux_labels.tolist() == [0] * 3 + [
        x for g in graphs for x in g.aux_labels.tolist()
    ]


def test_union_skips_an_empty_graph():
    united = k2grad.union([k2.Fsa.from_str(""), k2.linear_fsa([5])])
    assert united.arcs.values()[:, :3].tolist() == [[0, 1, 0], [1, 2, 5], [2, 3, -1]]
