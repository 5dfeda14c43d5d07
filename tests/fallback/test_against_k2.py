"""The fallback beside real k2: the same states, arcs, attributes and gradients."""

import pytest
import torch
from hypothesis import assume, given

from k2grad import fallback
from support import close, grads, graph_text, ints, log_probs, rngs, segments_of, transducer

pytestmark = pytest.mark.real_k2


def compare(build, *texts):
    """`build(library, *graphs)` must give the same Fsa in both libraries."""
    import k2

    found = []
    for library in (fallback, k2):
        graphs = [transducer(text, library).requires_grad_(True) for text in texts]
        fsa = build(library, *graphs)
        assume(fsa.num_arcs or not texts)  # k2 aborts on some empty results
        attributes = {name: value.tolist() for name, value in fsa.named_tensor_attr()}
        slopes = (
            grads(fsa.scores, [g.scores for g in graphs], torch.arange(fsa.num_arcs))
            if texts
            else []
        )
        found.append(
            (
                str(fsa.arcs.shape()),
                fsa.arcs.values().tolist(),
                attributes,
                fsa.properties,
                [s.tolist() for s in slopes],
            )
        )
    assert found[0] == found[1]


@given(rngs)
def test_sort_connect_and_index(rng):
    texts = graph_text(rng), graph_text(rng)
    compare(lambda k2, a, b: k2.arc_sort(a), *texts)
    compare(lambda k2, a, b: k2.create_fsa_vec([a, b])[1].invert(), *texts)
    compare(lambda k2, a, b: k2.connect(k2.create_fsa_vec([a, b])), *texts)


@pytest.mark.parametrize("special", [True, False])
@given(rngs)
def test_compose(special, rng):
    def build(k2, a, b, c):
        a.lm_scores, b.lm_scores, c.lm_scores = (
            torch.arange(g.num_arcs).float() for g in (a, b, c)
        )
        a.words = k2.RaggedTensor([[i] * (i % 3) for i in range(a.num_arcs)], dtype=torch.int32)
        return k2.compose(a, k2.arc_sort(k2.create_fsa_vec([b, c])), special, inner_labels="inner")

    compare(build, *(graph_text(rng, classes=3, connected=True) for _ in range(3)))


@given(rngs)
def test_shortest_path(rng):
    def build(k2, a, b):
        graphs = k2.create_fsa_vec([a, b])
        graphs.scores = graphs.scores - graphs.scores.detach() + graphs.scores.detach().round()
        return k2.shortest_path(graphs, use_double_scores=True)

    compare(build, graph_text(rng, acyclic=True), graph_text(rng, acyclic=True))


@given(rngs)
def test_dense_intersections_prune_alike(rng):
    frames = rng.choice([4, 25, 70])
    values, segments = (
        log_probs(2, frames, 4, seed=rng.randrange(99)),
        segments_of([frames, rng.randint(1, frames)]),
    )
    texts = graph_text(rng, states=30), graph_text(rng)
    beams = rng.choice([3, 20]), rng.choice([2, 6]), rng.choice([0, 4]), rng.choice([6, 1000])
    compare(
        lambda k2, a, b: k2.intersect_dense_pruned(
            k2.create_fsa_vec([a, b]), k2.DenseFsaVec(values, segments), *beams
        ),
        *texts,
    )
    compare(
        lambda k2, a, b: k2.intersect_dense(
            k2.create_fsa_vec([a, b]), k2.DenseFsaVec(values, segments), beams[1], 6 * frames
        ),
        *texts,
    )


@pytest.mark.parametrize("modified", [False, True])
@given(rngs)
def test_builders(modified, rng):
    lists = [rng.choices([1, 2, 3], k=rng.randint(0, 4)) for _ in range(3)]
    compare(lambda k2: k2.ctc_graph(lists, modified))
    compare(lambda k2: k2.ctc_topo(len(lists[0]), modified))
    compare(lambda k2: k2.linear_fsa(lists))
    compare(lambda k2: k2.linear_fsa(lists[0]))


@given(rngs)
def test_text_and_dicts(rng):
    import k2

    text = graph_text(rng, connected=True)
    lines = [line for line in text.split("\n")[:-1] if "-1 -1" not in line] + ["1 0.5", "0"]
    rng.shuffle(lines)
    compare(lambda library: library.Fsa.from_openfst("\n".join(lines), acceptor=False))
    ours, theirs = (
        library.create_fsa_vec([transducer(text, library)] * 2) for library in (fallback, k2)
    )
    assert str(ours) == str(theirs)
    assert fallback.to_str_simple(ours[0], True) == k2.to_str_simple(theirs[0], True)
    assert (
        str(k2.Fsa.from_dict(ours.as_dict()))
        == str(fallback.Fsa.from_dict(theirs.as_dict()))
        == str(ours)
    )


def test_dense_and_ragged():
    import k2

    values, segments = log_probs(2, 5, 3), ints([[1, 2, 5], [0, 0, 1]])
    ours, theirs = (
        library.DenseFsaVec(values, segments, allow_truncate=2) for library in (fallback, k2)
    )
    close(ours.scores, theirs.scores, 0)
    assert ours.duration.tolist() == theirs.duration.tolist()
    calls = [
        lambda r: r,
        lambda r: r.shape,
        lambda r: r[1],
        lambda r: r[0][0],
        lambda r: r.remove_axis(1),
        lambda r: r.remove_values_leq(1),
        lambda r: r.index(ints([1, -1, 0]), axis=0, need_value_indexes=True),
        lambda r: r.arange(1, 1, 3),
        lambda r: r.sum(),
        lambda r: r.shape.row_ids(2),
    ]
    for call in calls:
        assert (
            len(
                {
                    str(call(library.RaggedTensor("[ [[1 2] []] [[0 3 4]] ]")))
                    for library in (fallback, k2)
                }
            )
            == 1
        )
