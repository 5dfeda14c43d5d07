"""OnlineDenseIntersecter, against k2's records, real k2 and a plain float64 recursion."""

import copy
import pickle

import pytest
import torch
from hypothesis import given

from k2grad import fallback as k2
from k2grad.ops.search import numba_kernels, segments
from support import (
    INF,
    NAN,
    close,
    grads,
    graph_text,
    log_probs,
    recorded_from_k2_1_24,
    reference_total,
    rngs,
    same_with_gradients,
    segments_of,
    transducer,
)
from support.lattices import check_recorded, contents, graphs_in

WIDE = 1e4, 1e4, 0, 10**9


def dense(chunks, library=k2):
    padded = torch.nn.utils.rnn.pad_sequence(list(chunks), batch_first=True)
    return library.DenseFsaVec(padded, segments_of([len(chunk) for chunk in chunks]))


def decoded(intersecter, chunks, state=None):
    """One stream's lattice after its last chunk, and its state."""
    for chunk in chunks:
        lattices, (state,) = intersecter.decode(dense([chunk]), [state])
    return lattices, state


@pytest.mark.parametrize("case", recorded_from_k2_1_24("online"))
def test_each_chunk_gives_the_lattice_of_k2_1_24(case):
    graph = k2.create_fsa_vec([k2.arc_sort(transducer(case["graph"], k2))])
    intersecter = k2.OnlineDenseIntersecter(graph, 2, 20.0, 8.0, 1, 100, case["allow_partial"])
    states = [k2.DecodeStateInfo()] * 2
    for chunk, expected in zip(case["chunks"], case["lattices"], strict=True):
        lattices, states = intersecter.decode(dense(torch.tensor(chunk)), states)
        check_recorded(lattices, expected)


@pytest.mark.real_k2
@given(rngs)
def test_real_k2_finds_the_same_paths(rng):
    """k2 1.23.4 prunes dead ends away, and widens its beam at the end of each chunk."""
    import k2 as real

    beams, values = (30.0, 6.0, 0, 1000), log_probs(2, 24, 5, seed=rng.randrange(99)).detach()
    weights, found = torch.randn(k2.ctc_topo(4).num_arcs), []
    for library in (k2, real):
        graph = library.create_fsa_vec([library.ctc_topo(4)])
        graph.scores = weights * (graph.labels >= 0)
        intersecter = library.OnlineDenseIntersecter(graph, 2, *beams)
        is_new_k2 = hasattr(intersecter, "num_streams")
        states = [library.DecodeStateInfo() if is_new_k2 else None] * 2
        found.append([])
        for chunk in values.split(8, dim=1):
            lattices, states = intersecter.decode(dense(chunk, library), states)
            best = library.shortest_path(lattices, True)
            found[-1].append((best.labels.tolist(), best.aux_labels.tolist(), best.scores.tolist()))
    assert found[0] == found[1]


@given(rngs)
def test_totals_and_gradients_are_those_of_all_the_frames_so_far(rng):
    graph = transducer(graph_text(rng, connected=True), k2).requires_grad_(True)
    values = log_probs(12, 4, seed=rng.randrange(99))
    intersecter, state, end = k2.OnlineDenseIntersecter(graph, 1, *WIDE, False), None, 0
    for size in rng.choices([0, 1, 2, 3], k=4):
        lattices, state = decoded(intersecter, [values[end : end + size]], state)
        end += size
        expected = reference_total(graph, values[:end])[None]
        same_with_gradients(lattices.get_tot_scores(True, True), expected, [values, graph.scores])


def test_a_made_up_final_arc_and_a_chunk_without_history_get_true_gradients():
    graph = k2.linear_fsa([1, 2, 3, 1]).requires_grad_(True)
    values = log_probs(3, 4)
    chunks = values[:1], values[1:2].detach(), values[2:]
    lattices, _ = decoded(k2.OnlineDenseIntersecter(graph, 1, *WIDE), chunks)
    expected = graph.scores[:4].sum() + values[0, 1] + values[1, 2].detach() + values[2, 3]
    same_with_gradients(lattices.get_tot_scores(True, True), expected[None], [values, graph.scores])


@given(rngs)
def test_a_stream_does_not_depend_on_its_neighbours(rng):
    graph = transducer(graph_text(rng, states=12, connected=True), k2)
    intersecter = k2.OnlineDenseIntersecter(graph, 4, 5.0, 3.0, 2, 4, rng.random() < 0.5)
    states, histories = [k2.DecodeStateInfo()] * 4, [[] for _ in range(4)]
    for _ in range(5):
        chosen = rng.sample(range(4), rng.randint(1, 4))
        chunks = [log_probs(rng.randint(0, 5), 4, seed=rng.randrange(99)).detach() for _ in chosen]
        lattices, after = intersecter.decode(dense(chunks), [states[i] for i in chosen])
        for i, chunk, lattice, state in zip(
            chosen, chunks, graphs_in(lattices), after, strict=True
        ):
            states[i], histories[i] = pickle.loads(pickle.dumps(state)), [*histories[i], chunk]
            assert contents(lattice) == contents(decoded(intersecter, histories[i])[0][0])


def plain_beam_search(graph, values, beam, fewest, most):
    """The best score of each state that is active after the last frame, by k2's rules."""
    arcs = [
        (*arc[:3], x)
        for arc, x in zip(graph.arcs.values().tolist(), graph.scores.tolist(), strict=True)
    ]
    active, width = {0: 0.0}, beam
    for frame in values.tolist():
        steps = [(b, active[a] + x + frame[c]) for a, b, c, x in arcs if a in active and c >= 0]
        if len(active) > most:
            width = 0.8 * min(width, beam)
        else:
            width = 1.25 * max(width, beam) if len(active) < fewest else 0.8 * width + 0.2 * beam
        cutoff = max(score for _, score in steps) - width
        active = dict(sorted((x for x in steps if x[1] > cutoff), key=lambda step: step[1]))
    return active


@given(rngs)
def test_the_beam_adapts_as_one_search_however_the_frames_are_cut(rng):
    graph, values = k2.ctc_topo(15), log_probs(12, 16, seed=rng.randrange(99)).detach()
    graph.scores = -torch.rand(graph.num_arcs) * (graph.labels >= 0)
    beam, fewest, most = rng.choice([(1.0, 6, 99), (9.0, 0, 3), (4.0, 3, 6)])
    intersecter = k2.OnlineDenseIntersecter(graph, 1, beam, 1e4, fewest, most)
    lattices, _ = decoded(intersecter, values.split(rng.randint(1, 5)))
    before_final = lattices.arcs.values()[lattices.labels == -1, 0].long()
    found = lattices.get_forward_scores(True, False)[before_final].sort().values
    close(found, sorted(plain_beam_search(graph, values, beam, fewest, most).values()), 1e-4)


def test_each_arc_s_gradient_goes_to_the_scores_that_it_was_searched_with():
    graph, values = k2.ctc_topo(3), log_probs(12, 4).detach()
    intersecter, state = k2.OnlineDenseIntersecter(graph, 1, *WIDE), None
    weights = [torch.full((graph.num_arcs,), x, requires_grad=True) for x in (1.0, 2.0)]
    for graph.scores, chunk in zip(weights, values.split(8), strict=True):
        lattices, state = decoded(intersecter, [chunk], state)
    total = lattices.get_tot_scores(True, True)
    # The last two frames of a chunk are searched again with the next.
    close([each.sum() for each in grads(total, weights)], [6, 7])
    close(total, [6 + 2 * 7])


def test_a_deep_copy_of_a_state_has_no_history():
    intersecter, values = k2.OnlineDenseIntersecter(k2.ctc_topo(3), 1, *WIDE), log_probs(6, 4)
    _, state = decoded(intersecter, [values[:3]])
    lattices, _ = decoded(intersecter, [values[3:]], copy.deepcopy(state))
    close(grads(lattices.get_tot_scores(True, True), [values])[0].sum(1), [0, 0, 0, 1, 1, 1])


def test_the_search_reads_a_chunk_and_two_frames_however_long_the_stream(monkeypatch):
    rows, search = [], numba_kernels.search

    def counted(stop, task, *rest):
        rows.append(len(task.frames))
        return search(stop, task, *rest)

    monkeypatch.setattr(numba_kernels, "search", counted)
    intersecter = k2.OnlineDenseIntersecter(k2.ctc_topo(3), 1, 20, 8, 1, 100)
    decoded(intersecter, log_probs(20, 5, 4).detach())
    assert rows == [6] + [8] * 19


def test_a_stream_goes_on_in_float64_once_its_sums_are_large(monkeypatch):
    monkeypatch.setattr(segments, "_MAX_FLOAT32_FRAMES", 10**9)
    graph, values = k2.ctc_topo(3), log_probs(40, 10, 4).detach() - 30_000
    lattices, _ = decoded(k2.OnlineDenseIntersecter(graph, 1, 20, 0.5, 1, 100), values)
    assert (
        k2.shortest_path(lattices, True).labels[:-1].tolist() == values.argmax(2).view(-1).tolist()
    )


@pytest.mark.parametrize("poison", [NAN, INF])
def test_nan_stays_in_its_stream(poison):
    intersecter = k2.OnlineDenseIntersecter(k2.ctc_topo(3), 2, *WIDE)
    first, second = torch.cat([log_probs(2, 2, 4, 4).detach(), torch.full((2, 2, 4, 1), poison)], 3)
    first[1, 1, 2] = poison
    lattices, states = intersecter.decode(dense(first), [None, None])
    close(lattices.get_tot_scores(True, True), [0, NAN])
    close(intersecter.decode(dense(second), states)[0].get_tot_scores(True, True), [0, NAN])


def test_no_streams_and_an_empty_graph():
    nothing = k2.DenseFsaVec(torch.zeros(1, 2, 4), torch.zeros(0, 3, dtype=torch.int32))
    lattices, states = k2.OnlineDenseIntersecter(k2.ctc_topo(3), 2, *WIDE).decode(nothing, [])
    assert (lattices.shape[0], states) == (0, [])
    intersecter = k2.OnlineDenseIntersecter(k2.Fsa.from_str(""), 1, *WIDE)
    close(decoded(intersecter, log_probs(2, 3, 4))[0].get_tot_scores(True, True), [-INF])


def test_bad_input_is_named():
    graph, chunk = k2.ctc_topo(3), log_probs(3, 4).detach()
    intersecter = k2.OnlineDenseIntersecter(graph, 1, *WIDE)
    _, state = decoded(intersecter, [chunk])
    other = k2.OnlineDenseIntersecter(k2.ctc_topo(2), 1, *WIDE)
    faults = {
        "vector of 2": lambda: k2.OnlineDenseIntersecter(k2.ctc_graph([[1], [2]]), 2, *WIDE),
        "num_streams must": lambda: k2.OnlineDenseIntersecter(graph, 0, *WIDE),
        "search_beam": lambda: k2.OnlineDenseIntersecter(graph, 1, 0, 1, 0, 9),
        "num_streams is 1": lambda: intersecter.decode(dense([chunk, chunk]), [None, None]),
        "2 states": lambda: intersecter.decode(dense([chunk]), [None, None]),
        "label 3": lambda: decoded(intersecter, [chunk[:, :3]]),
        "another graph": lambda: decoded(other, [chunk], state),
    }
    for message, call in faults.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"decode_states\[0\]"):
        decoded(intersecter, [chunk], 0)


def test_a_large_graph_that_is_spoilt_between_chunks_is_refused():
    graph, chunk = k2.ctc_graph([list(range(1, 4)) * 1500])[0], log_probs(3, 4).detach()
    intersecter = k2.OnlineDenseIntersecter(graph, 1, *WIDE)
    _, state = decoded(intersecter, [chunk])
    graph.labels.numpy()[1] = 10**6
    with pytest.raises(ValueError, match="label 1000000"):
        decoded(intersecter, [chunk], state)
