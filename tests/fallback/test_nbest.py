"""Drawing paths, n-best lists and their statistics, beside real k2 and a plain search."""

import importlib

import pytest
import torch
from hypothesis import given

from k2grad import fallback
from support import close, graph_text, ints, log_probs, rngs, segments_of, transducer
from support.lattices import contents


def lattices_of(library, values):
    dense = library.DenseFsaVec(values, segments_of([values.shape[1], 3]))
    return library.intersect_dense_pruned(
        library.create_fsa_vec([library.ctc_topo(3)]), dense, 9, 4, 1, 99
    )


@pytest.mark.real_k2
@pytest.mark.parametrize("use_double", [False, True])
@given(rngs)
def test_random_paths_are_k2s_at_ties_and_on_long_paths(use_double, rng):
    import k2

    size, count = rng.choice([4, 60]), rng.choice([1, 2, 3, 8, 100])
    values = log_probs(2, size, 4, seed=rng.randrange(99), scale=rng.choice([0, 1])).detach()
    text = graph_text(rng, 9, acyclic=True, connected=True)
    found = []
    for library in (fallback, k2):
        graphs = library.create_fsa_vec([transducer(text, library)])
        graphs.scores = graphs.scores.round()
        both = lattices_of(library, values), graphs
        found.append([library.random_paths(each, use_double, count).tolist() for each in both])
    assert found[0] == found[1]


@pytest.mark.real_k2
def test_rescoring_and_nbest_lists_are_k2s():
    import k2

    values, found = log_probs(2, 6, 4).detach(), []
    for library in (fallback, k2):
        nbest = importlib.import_module(f"{library.__name__}.nbest")
        lattices = lattices_of(library, values)
        lattices.lm_scores, lattices.phones = lattices.scores / 3, lattices.labels.clone()
        model = library.Fsa.from_str("0 0 1 -1\n0 1 2 -2\n0 2 -1 0\n1 0 3 -3\n1 2 -1 -4\n2")
        model = library.arc_sort(library.add_epsilon_self_loops(library.create_fsa_vec([model])))
        rescored = nbest.whole_lattice_rescoring(lattices, model)
        found.append([contents(rescored), contents(lattices)])
        paths = nbest.generate_nbest_list(rescored, 9)
        found[-1] += [contents(paths.fsa), str(paths.shape), rescored.tokens.tolist()]
    assert found[0] == found[1]


def random_sentences(rng):
    sentences = [[*rng.choices([1, 2], k=rng.randint(0, 4)), 3] for _ in range(rng.randint(1, 6))]
    counts = [key for each in sentences for key in [rng.randint(0, 1)] * len(each)]
    return sentences, counts


@pytest.mark.real_k2
@given(rngs)
def test_the_best_matching_stats_are_k2s(rng):
    import k2

    sentences, counts = zip(*(random_sentences(rng) for _ in range(2)), strict=True)
    tokens, counts = rng.choice(
        [(list(sentences), counts[0] + counts[1]), (sentences[0], counts[0])]
    )
    arguments = torch.randn(len(counts)) * ints(counts), ints(counts), 3, rng.choice([-1, 1]), 3
    order = rng.choice([2, 3, 9])
    ours, theirs = (
        library.get_best_matching_stats(library.RaggedTensor(tokens), *arguments, order)
        for library in (fallback, k2)
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert found.dtype == expected.dtype
        close(found, expected, 1e-4)


def test_a_query_takes_the_keys_with_its_longest_history():
    tokens = fallback.RaggedTensor([[1, 5, 9], [2, 5, 9], [3, 1, 5, 9], [4, 5, 9]])
    scores, counts = torch.arange(13.0), ints([1] * 6 + [0] * 7)
    mean, variance, number, order = fallback.get_best_matching_stats(
        tokens, scores, counts, 9, 1, 9, 5
    )
    close(mean[6:], [2.5, 0, 1, 2, 2.5, 2.5, 3.5])
    close(variance[6:], [35 / 12, 0, 0, 0, 35 / 12, 2.25, 2.25])
    assert (number[6:].tolist(), order[6:].tolist()) == (
        [0, 1, 1, 1, 0, 2, 2],
        [0, 1, 2, 3, 0, 1, 2],
    )
    with pytest.raises(ValueError, match="token 9 is outside"):
        fallback.get_best_matching_stats(tokens, scores, counts, 9, 1, 8, 5)
    with pytest.raises(ValueError, match="counts must have shape"):
        fallback.get_best_matching_stats(tokens, scores, counts[1:], 9, 1, 9, 5)
