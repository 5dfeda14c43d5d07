"""Inputs on which an algorithm could take all the memory."""

import tracemalloc

import pytest

import k2grad.fallback as k2
from k2grad.fallback.algorithms import composition, wiring
from support import close, grads


def graph_of(lines, last):
    return k2.Fsa.from_str("\n".join([*lines, f"{last} {last + 1} -1 0", str(last + 1)]))


@pytest.mark.parametrize("is_cyclic", [False, True])
def test_a_chain_of_epsilons_takes_linear_memory(is_cyclic):
    def chain(count):
        lines = [f"{i} {i + 1} 0 -0.5" for i in range(count)]
        lines += [f"{count} {count + 1} 1 0"] + [f"{count + 1} {count + 1} 2 -1"] * is_cyclic
        return graph_of(lines, count + 1).requires_grad_(True)

    k2.remove_epsilon(chain(2))
    graph = chain(8000)
    tracemalloc.start()
    result = k2.connect(k2.remove_epsilon(graph))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * graph.num_arcs
    assert result.labels.tolist() == [1, *[2] * is_cyclic, -1]
    close(result.scores[0], -4000)
    close(grads(result.scores[0], [graph.scores])[0][:8001], [1] * 8001)


@pytest.mark.parametrize("combine", [k2.intersect, k2.compose])
def test_a_product_that_explodes_is_refused(combine):
    graph = graph_of(["0 1 1 0"] * 20_000, 1)
    graph.aux_labels = graph.labels.clone()
    with pytest.raises(ValueError, match="over 30800040 arcs, the limit for inputs of 40002"):
        combine(graph, graph)


def test_the_limit_is_for_the_whole_batch(monkeypatch):
    monkeypatch.setattr(wiring, "_ARC_LIMIT", 50_000)
    graph = graph_of(["0 1 1 0"] * 200, 1)
    assert k2.intersect(graph, graph).num_arcs == 40_001
    with pytest.raises(ValueError, match="fewer graphs at a time"):
        k2.intersect(k2.create_fsa_vec([graph] * 3), graph)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_batch_has_the_products_of_its_graphs(threads, monkeypatch):
    monkeypatch.setattr(composition, "thread_count", lambda _: threads)
    topology = k2.ctc_topo(3)
    texts = [k2.linear_fsa([1 + i % 3 for i in range(size)]) for size in (3000, 0, 5, 2000)]
    looped = k2.add_epsilon_self_loops(k2.create_fsa_vec(texts))
    products = k2.compose(topology, looped, treat_epsilons_specially=False)
    for i, text in enumerate(texts):
        assert products[i].arcs == k2.compose(topology, looped[i], False).arcs
        assert products[i].num_arcs == k2.ctc_graph([text.labels[:-1].tolist()]).num_arcs


def test_epsilons_that_multiply_the_arcs_are_refused():
    fan = 10_000
    lines = [f"0 {i} {i} 0" for i in range(1, fan + 1)]
    lines += [f"{i} {fan + 1} 0 0" for i in range(1, fan + 1)]
    lines += [f"{fan + 1} {fan + 2} {i} 0" for i in range(1, fan + 1)]
    with pytest.raises(ValueError, match="the limit for an input of 30001"):
        k2.remove_epsilon(graph_of(lines, fan + 2))
