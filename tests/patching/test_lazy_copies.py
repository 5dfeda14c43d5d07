"""Under `fuse`, index_fsa's copies of a large graph are made late, and nobody can tell."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import k2grad
from support import close, ints, k2, log_probs, same_with_gradients, segments_of


def denominator():
    graph = k2.ctc_topo(69)
    graph.scores = torch.randn(graph.num_arcs, generator=torch.manual_seed(0))
    return k2.create_fsa_vec([graph])


def assign(graphs):
    graphs.scores = torch.ones(3 * denominator().num_arcs)
    return graphs


def name(graphs):
    graphs.name = "den"
    assert graphs.name == "den"
    return graphs


def test_a_total_needs_no_copies(both_routes):
    den, values = denominator(), log_probs(3, 5, 70)
    expected = k2grad.intersect_tot_scores(den, values, [5, 4, 2])
    with k2grad.patch(fuse=True):
        copies = k2.index_fsa(den, ints([0, 0, 0]))
        den.scores *= 2  # too late to count
        lattice = k2.intersect_dense(copies, k2.DenseFsaVec(values, segments_of([5, 4, 2])), 50.0)
        same_with_gradients(lattice.get_tot_scores(True, True), expected, [values])
        assert type(copies) is not k2.Fsa  # as it is once they are made
        close(k2grad.get_tot_scores(lattice, True, True), expected)
        with pytest.raises(ValueError, match="3 graphs"):
            k2.intersect_dense(copies, k2.DenseFsaVec(values, segments_of([5, 4])), 50.0)


@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize(
    "use",
    [assign, name, k2.arc_sort, lambda x: x[1], lambda x: k2.cat([x, x]), k2.Fsa.clone],
)
def test_any_other_use_gets_the_copies(use, is_patched):
    with k2grad.patch():
        expected = use(k2.index_fsa(denominator(), ints([0, 0, 0])))
    with k2grad.patch(fuse=True):
        copies = k2.index_fsa(denominator(), ints([0, 0, 0]))
        found = use(copies) if is_patched else None
    found = use(copies) if found is None else found
    assert type(copies) is k2.Fsa and found.shape == expected.shape
    for attribute in ("labels", "aux_labels", "scores"):
        assert torch.equal(getattr(found, attribute), getattr(expected, attribute))


@pytest.mark.parametrize("again", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_can_be_copied(again):
    with k2grad.patch(fuse=True):
        found = again(k2.index_fsa(denominator(), ints([0, 0])))
    assert torch.equal(found.scores, denominator().scores.repeat(2))


def test_threads_that_look_at_once():
    with k2grad.patch(fuse=True), ThreadPoolExecutor(4) as pool:
        copies = k2.index_fsa(denominator(), ints([0] * 64))
        counts = set(pool.map(lambda _: copies.num_arcs, range(4)))
    assert counts == {64 * denominator().num_arcs}
