"""The fallback beside real k2: the same states, arcs, attributes and gradients."""

import importlib
import pkgutil
import random
import re

import pytest
import torch
from hypothesis import assume, given

from k2grad import fallback
from k2grad.fallback import native
from k2grad.fallback.kernels.growing import FIRST_ROWS
from support import (
    ROOT,
    close,
    grads,
    graph_text,
    ints,
    log_probs,
    rngs,
    run_python,
    same_with_gradients,
    segments_of,
    transducer,
)

pytestmark = pytest.mark.real_k2


def compare(build, *texts):
    """`build(library, *graphs)` must give the same Fsa in both libraries."""
    import k2

    found, scores = [], []
    for library in (fallback, k2):
        graphs = [transducer(text, library).requires_grad_(True) for text in texts]
        fsa = build(library, *graphs)
        if texts:
            assume(fsa.num_arcs)  # k2 aborts on some empty results
        attributes = {name: value.tolist() for name, value in fsa.named_tensor_attr(False)}
        scores.append(fsa.scores)
        gradients = (
            grads(fsa.scores, [g.scores for g in graphs], torch.arange(fsa.num_arcs))
            if texts
            else []
        )
        found.append(
            (
                str(fsa.arcs.shape()),
                fsa.arcs.values()[:, :3].tolist(),
                attributes,
                fsa.properties,
                [s.tolist() for s in gradients],
            )
        )
    assert found[0] == found[1]
    close(*scores)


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


def test_a_decoding_graph_that_outgrows_every_buffer():
    rng, size = random.Random(0), 1
    spellings = {(*rng.choices(range(1, 9), k=rng.randint(1, 6)), 9) for _ in range(900)}
    lexicon, grammar = ["0 0 10 9999"], []
    for word, spelling in enumerate(sorted(spellings), 1):
        states, size = [0, *range(size, size + len(spelling) - 1), 0], size + len(spelling) - 1
        for i, token in enumerate(spelling):
            lexicon.append(f"{states[i]} {states[i + 1]} {token} {0 if i else word}")
        seen = rng.randint(1, len(spellings))
        for source, dest, label in ((0, word, word), (word, seen, seen), (word, 0, 9999)):
            grammar.append(f"{source} {dest} {label} {label % 9999} {rng.uniform(1, 9)}")

    def build(k2):
        texts = ("\n".join([*lines, "0"]) for lines in (lexicon, grammar))
        graph = k2.compose(*(k2.arc_sort(k2.Fsa.from_openfst(x, acceptor=False)) for x in texts))
        graph = k2.determinize(k2.connect(graph))
        graph.labels = graph.labels.masked_fill(graph.labels == 10, 0)
        graph = k2.arc_sort(k2.connect(k2.remove_epsilon(graph)))
        assert graph.num_arcs > FIRST_ROWS
        return k2.compose(k2.ctc_topo(9), graph, inner_labels="tokens")

    compare(build)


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


@given(rngs)
def test_the_private_names_that_espnet_uses(rng):
    import _k2
    import k2

    values, segments = log_probs(2, 9, 4, seed=rng.randrange(99)), segments_of([9, 7])
    targets = [rng.choices([1, 2, 3], k=rng.randint(0, 4)) for _ in range(2)]
    pairs, beam = rng.choice([None, ints([0, 1]), ints([0, 0])]), rng.choice([3.0, 1e20])
    found = []
    for library, private in ((fallback, native), (k2, _k2)):
        arcs, *maps = private.intersect_dense(
            a_fsas=library.ctc_graph(targets).arcs,
            b_fsas=library.DenseFsaVec(values, segments).dense_fsa_vec,
            a_to_b_map=pairs,
            output_beam=beam,
        )
        entering = [library.Fsa(arcs)._get_entering_arcs(double) for double in (False, True)]
        found.append([(x.dtype, x.tolist()) for x in (arcs.values(), *maps, *entering)])
    assert found[0] == found[1]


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
    lines = [line for line in text.split("\n")[:-1] if "-1 -1" not in line] + [
        "1 0.5",
        "0",
        "2 Inf",
    ]
    rng.shuffle(lines)
    compare(lambda library: library.Fsa.from_openfst("\n".join(lines), acceptor=False))
    ours, theirs = (
        library.create_fsa_vec([transducer(text, library)] * 2) for library in (fallback, k2)
    )

    def shown(fsa):  # k2 1.23.4 prints labels_version, and 1.24.4 does not
        return re.sub(r"\nlabels_version: 0", "", str(fsa))

    assert str(ours) == shown(theirs)
    assert fallback.to_str_simple(ours[0], True) == k2.to_str_simple(theirs[0], True)
    assert (
        shown(k2.Fsa.from_dict(ours.as_dict()))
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
        lambda r: (r.max(), r.min(2), r.argmax(), r.to_str_simple(), r.shape[1]),
        lambda r: r.index(ints([1, 2]), axis=1, need_value_indexes=True),
        lambda r: (r.sort_(True, True), r, r.add(ints([1, 2, 3]), 2), r.cat([r, r], 1)),
        lambda r: [r.remove_axis(0).pad(mode, -1) for mode in ("constant", "replicate")],
        lambda r: type(r)(r.shape, r.values.float()).logsumexp(1.0),
        lambda r: type(r)(r.shape, r.values.float()).normalize(True),
        lambda r: r.unique(True, True),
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


def with_lists(k2, fsa):
    labels = fsa.labels.tolist()
    for name, step in (("aux_labels", 3), ("other", 4)):
        lists = [[i + 1] * (i % step) + [-1] * (x < 0 and i % 2) for i, x in enumerate(labels)]
        setattr(fsa, name, k2.RaggedTensor(lists, dtype=torch.int32))
    return fsa


def acceptors(k2, *graphs):
    vector = k2.create_fsa_vec(list(graphs))
    del vector.aux_labels
    return vector


def vec(k2, *graphs):
    return k2.create_fsa_vec(list(graphs))


ANY_GRAPHS = {
    "add_epsilon_self_loops": lambda k2, a, b: k2.add_epsilon_self_loops(vec(k2, a, b)),
    "remove_epsilon_self_loops": lambda k2, a, b: k2.remove_epsilon_self_loops(a),
    "cat": lambda k2, a, b: k2.cat([vec(k2, a, b), acceptors(k2, a)]),
    "closure": lambda k2, a, b: k2.closure(acceptors(k2, a)[0]),
    "expand": lambda k2, a, b: k2.expand_ragged_attributes(with_lists(k2, vec(k2, a, b))),
    "invert": lambda k2, a, b: k2.invert(with_lists(k2, a)),
    "index_fsa": lambda k2, a, b: k2.index_fsa(vec(k2, a, b), ints([1, -1, 0, 1])),
    "intersect_device": lambda k2, a, b: k2.intersect_device(
        vec(k2, a, b), acceptors(k2, b, a), ints([0, 0])
    ),
    "sorted_match": lambda k2, a, b: k2.intersect_device(
        k2.arc_sort(vec(k2, a, b)), acceptors(k2, b, a), ints([1, 1]), True
    ),
    "replace_fsa": lambda k2, a, b: k2.replace_fsa(acceptors(k2, a, b), vec(k2, b), 2),
    "reverse": lambda k2, a, b: k2.reverse(vec(k2, a, b)),
    "union": lambda k2, a, b: k2.union(vec(k2, a, b)),
}
ACYCLIC_GRAPHS = {
    "top_sort": lambda k2, a, b: k2.top_sort(k2.connect(k2.reverse(vec(k2, a, b)))),
    "remove_epsilon": lambda k2, a, b: k2.remove_epsilon(vec(k2, a, b)),
    "prune_on_arc_post": lambda k2, a, b: k2.prune_on_arc_post(vec(k2, a, b), 0.2, True),
}


@pytest.mark.parametrize("name", [*ANY_GRAPHS, *ACYCLIC_GRAPHS])
@given(rngs)
def test_algorithms(name, rng):
    acyclic = name in ACYCLIC_GRAPHS
    texts = [
        graph_text(rng, acyclic=acyclic, connected=acyclic or rng.random() < 0.5) for _ in "ab"
    ]
    assume(all(text.count("\n") > 1 for text in texts))  # k2 aborts on one arc
    compare({**ANY_GRAPHS, **ACYCLIC_GRAPHS}[name], *texts)


@pytest.mark.parametrize("name", ["remove_epsilon", "remove_epsilon_and_add_self_loops"])
@given(rngs)
def test_epsilons_in_cycles(name, rng):
    import k2

    text, found = graph_text(rng, connected=True), []
    for library in (fallback, k2):
        graph = transducer(text, library)
        graph.scores = -graph.scores.abs()
        result = getattr(library, name)(graph)
        arcs = result.arcs.values()[:, :3].tolist()
        scores = [round(score, 4) for score in result.scores.tolist()]
        # k2's unstable sort leaves parallel arcs in no fixed order.
        found.append(
            (result.shape, arcs, sorted(zip(arcs, scores, result.aux_labels.tolist(), strict=True)))
        )
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "pushing", ["kNoWeightPushing", "kLogWeightPushing", "kTropicalWeightPushing"]
)
@given(rngs)
def test_determinize(pushing, rng):
    text = graph_text(rng, states=12, classes=rng.choice([2, 40]), acyclic=True, connected=True)
    compare(
        lambda k2: k2.determinize(
            k2.arc_sort(transducer(text, k2)), getattr(k2.DeterminizeWeightPushingType, pushing)
        )
    )


@given(rngs)
def test_decoding_and_losses(rng):
    import k2

    values, words = log_probs(2, 8, 4, seed=rng.randrange(99), scale=1), [[1, 2, 2], [3]]

    def lattice(library):
        return library.get_lattice(values, ints([8, 6]), library.ctc_topo(3))

    compare(lambda k2: k2.Nbest.from_lattice(lattice(k2), 10).top_k(2).fsa)
    compare(lambda k2: k2.linear_fst_with_self_loops(k2.one_best_decoding(lattice(k2))))
    compare(lambda k2: k2.linear_fsa_with_self_loops(k2.one_best_decoding(lattice(k2))))
    compare(lambda k2: k2.convert_dense_to_fsa_vec(k2.DenseFsaVec(values, segments_of([3, 2]))))
    compare(
        lambda k2: k2.levenshtein_alignment(
            k2.levenshtein_graph(words), k2.levenshtein_graph([[2], [1, 3]]), ints([0, 1])
        )
    )
    calls = [
        lambda k2: k2.mwer_loss(lattice(k2), words, num_paths=10),
        lambda k2: k2.ctc_loss(
            k2.ctc_graph(words), k2.DenseFsaVec(values, segments_of([8, 6])), 2.0, 0.1
        ),
    ]
    for call in calls:
        same_with_gradients(call(fallback), call(k2), [values])
    assert (
        len(
            {
                str(library.get_aux_labels(library.one_best_decoding(lattice(library))))
                for library in (fallback, k2)
            }
        )
        == 1
    )


def test_small_builders():
    compare(lambda k2: k2.trivial_graph(3))
    compare(lambda k2: k2.linear_fst([[1, 2], [3]], [[4, 0], [5]]))
    compare(lambda k2: k2.levenshtein_graph([[1, 2], []]))


def test_every_name_of_k2_is_in_the_same_module_and_in_the_manual():
    import k2

    inner = pkgutil.walk_packages(k2.__path__, "k2.")
    wanted = {}
    for path in ["k2", *(each.name for each in inner if "__" not in each.name)]:
        members = vars(importlib.import_module(path)).items()
        wanted[path] = [
            name
            for name, value in members
            if name[0] != "_" and getattr(value, "__module__", "").lstrip("_").startswith("k2")
        ]
    wanted["k2.symbol_table"].remove("Symbol")  # a TypeVar
    code = f"""if True:
        import importlib, k2grad
        k2grad.fallback.install()
        for path, names in {wanted}.items():
            module = importlib.import_module(path)
            print(*(f"{{path}}.{{name}}" for name in names if not hasattr(module, name)))
    """
    assert run_python("-c", code).split() == []
    manual = (ROOT / "docs" / "fallback.md").read_text(encoding="utf-8")
    assert set(wanted["k2"]) <= set(re.findall(r"`(\w+)`", manual))
    for name in ("Fsa", "RaggedTensor", "RaggedShape", "DenseFsaVec", "Nbest", "ragged"):
        wanted = {member for member in dir(getattr(k2, name)) if member[0] != "_"}
        assert wanted <= set(dir(getattr(fallback, name))), name


def test_files_pass_between_the_two(tmp_path):
    import k2

    graph = with_lists(k2, k2.create_fsa_vec([k2.ctc_topo(2), k2.ctc_topo(1)]))
    graph.labels_sym = k2.SymbolTable.from_str("a 1")
    torch.save(graph.as_dict(), tmp_path / "in.pt")
    code = """if True:
        import k2grad, torch
        k2grad.fallback.install()
        import k2
        torch.save(k2.Fsa.from_dict(torch.load("in.pt")).as_dict(), "out.pt")
    """
    run_python("-c", code, cwd=tmp_path)
    again = k2.Fsa.from_dict(torch.load(tmp_path / "out.pt", weights_only=False))
    assert str(again) == str(graph) and type(again.aux_labels) is k2.RaggedTensor
    assert again.labels_sym == graph.labels_sym
    with pytest.raises(RuntimeError, match="already imported"):
        fallback.install()
