"""RnntDecodingStreams, against k2's records, real k2 and a plain float64 recursion."""

import pytest
import torch
from hypothesis import assume, given

from k2grad import fallback as k2
from support import (
    INF,
    NAN,
    close,
    grads,
    graph_text,
    ints,
    log_probs,
    recorded_from_k2_1_24,
    rngs,
    same_with_gradients,
    transducer,
)
from support.lattices import check_recorded, contents, graphs_in


def run(streams, config, tables, library=k2):
    """tables[stream][frame][the context's last symbol] is the joiner's output."""
    search = library.RnntDecodingStreams(streams, library.RnntDecodingConfig(*config))
    seen, rows = [], []
    for table in tables.unbind(1):
        shape, contexts = search.get_contexts()
        seen.append({"row_splits": shape.row_splits(1).tolist(), "contexts": contexts.tolist()})
        rows.append(table[shape.row_ids(1).long(), contexts[:, -1].long()])
        search.advance(rows[-1].detach())
    search.terminate_and_flush_to_streams()
    return search, seen, rows


def stacked_shape(seen):
    counts = torch.tensor([frame["row_splits"] for frame in seen]).diff()
    splits = torch.cat([ints([0]), counts.flatten().cumsum(0).int()])
    return k2.ragged.regular_ragged_shape(*counts.shape).compose(
        k2.ragged.create_ragged_shape2(splits)
    )


def new_streams(graphs):
    return [k2.RnntDecodingStream(graph) for graph in graphs]


@pytest.mark.parametrize("case", recorded_from_k2_1_24("transducer_search"))
def test_contexts_lattices_and_gradients_are_those_of_k2_1_24(case):
    graphs = [k2.arc_sort(transducer(text, k2)) for text in case["graphs"]]
    search, seen, rows = run(new_streams(graphs), case["config"], torch.tensor(case["table"]))
    assert seen == case["contexts"]
    stacked = torch.cat(rows).requires_grad_()
    options = case["num_frames"], case["allow_partial"]
    lattices = search.format_output(*options, stacked, stacked_shape(seen))
    check_recorded(lattices, case["lattices"])
    check_recorded(search.format_output(*options), case["lattices"])
    totals = lattices.get_tot_scores(True, True)
    close(grads(totals[totals.isfinite()], [stacked])[0], case["gradient_of_finite_totals"], 2e-4)


@pytest.mark.real_k2
@given(rngs)
def test_real_k2_agrees_on_streams_that_are_regrouped(rng):
    import k2 as real

    classes, partial = rng.choice([4, 9]), rng.random() < 0.7
    texts = [graph_text(rng, 12, classes, connected=True) for _ in range(2)]
    config = classes, rng.randint(1, 3), *map(rng.choice, ([1.0, 4.0, 20.0], [0, 3, 20], [0, 2, 8]))
    plan = [(rng.sample(range(4), rng.randint(1, 4)), rng.randint(1, 6)) for _ in range(4)]
    tables, found = log_probs(4, 4, 6, classes, classes, seed=rng.randrange(99)).detach(), []
    places = []
    for library in (k2, real):
        graphs = [transducer(text, library) for text in texts] + [library.ctc_topo(classes - 1)]
        graphs[0].words = library.RaggedTensor([[i] * (i % 3) for i in range(graphs[0].num_arcs)])
        graphs[1].lm_scores, graphs[1].name = graphs[1].scores.clone(), "second"
        streams = [library.RnntDecodingStream(graphs[i]) for i in (0, 1, 2, 2)]
        lengths = [0] * 4
        found.append([])
        for table, (chosen, size) in zip(tables, plan, strict=True):
            search, seen, _ = run(
                [streams[i] for i in chosen], config, table[chosen, :size], library
            )
            lengths = [length + size * (i in chosen) for i, length in enumerate(lengths)]
            lattices = search.format_output([max(lengths[i] - i % 2, 1) for i in chosen], partial)
            assume(all(each.num_arcs for each in graphs_in(lattices)))  # or k2 fails on `words`
            if library is k2:  # k2 1.23.4 and 1.24.4 differ in the attributes of final arcs
                places.append(((lattices.labels >= 0) & (lattices.aux_labels >= 0)).nonzero())
            inner = places[len(found[-1])].flatten().tolist()
            shape, arcs, attributes = contents(lattices)
            attributes = {name: [each[i] for i in inner] for name, each in attributes.items()}
            found[-1].append((seen, shape, arcs, attributes, getattr(lattices, "name", None)))
        found[-1].append(str(search))
    assert found[0] == found[1]


def plain_total(graph, table):
    """The sum over all paths of all but the last frame, of those that then have a final arc."""
    arcs, final = graph.arcs.values()[:, :3].tolist(), graph.shape[0] - 1
    tokens = {(0, 0): torch.zeros((), dtype=torch.float64)}
    for frame in table[:-1].double():
        arriving = {}
        for (symbol, state), score in tokens.items():
            arriving.setdefault((symbol, state), []).append(score + frame[symbol, 0])
            for (source, dest, label), weight in zip(arcs, graph.scores, strict=True):
                if source == state and dest != final:
                    step = score + weight + frame[symbol, label]
                    arriving.setdefault((label or symbol, dest), []).append(step)
        tokens = {token: torch.stack(scores).logsumexp(0) for token, scores in arriving.items()}
    ends = [score for (_, state), score in tokens.items() for a in arcs if a[:2] == [state, final]]
    return torch.stack(ends).logsumexp(0) if ends else torch.tensor(-INF, dtype=torch.float64)


@given(rngs)
def test_gradients_reach_the_log_probs_and_every_graph(rng):
    graphs = [transducer(graph_text(rng, 4, 3), k2).requires_grad_(True) for _ in range(2)]
    tables, order, lengths = log_probs(3, 4, 3, 3, seed=rng.randrange(99)), [0, 1, 0], [4, 3, 2]
    streams, config = new_streams([graphs[i] for i in order]), (3, 1, INF, 0, 0)
    (_, early, first), (search, late, second) = (
        run(streams, config, x) for x in tables.chunk(2, 1)
    )
    lattices = search.format_output(
        lengths, False, torch.cat(first + second), stacked_shape(early + late)
    )
    expected = [
        plain_total(graphs[i], x[:n]) for i, x, n in zip(order, tables, lengths, strict=True)
    ]
    inputs = [tables, *(graph.scores for graph in graphs)]
    same_with_gradients(lattices.get_tot_scores(True, True), torch.stack(expected), inputs)


def test_gradients_reach_the_scores_that_each_chunk_was_searched_with():
    graph, tables = k2.trivial_graph(3), log_probs(1, 4, 4, 4).detach()
    weights = [torch.full((4,), x, requires_grad=True) for x in (9.0, 8.0, 7.0)]
    streams = new_streams([graph])
    for graph.scores, chunk in zip(weights, tables.chunk(2, 1), strict=False):
        search = run(streams, (4, 1, 99, 0, 0), chunk)[0]
    graph.scores = weights[2]
    best = search.format_output([4]).get_tot_scores(True, False)
    close([each.sum() for each in grads(best, weights)], [2, 1, 0])


def test_a_mask_counts_as_minus_infinity():
    tables = log_probs(1, 4, 4, 4).detach()
    tables[:, 1] = torch.finfo(torch.float32).min
    search, seen, rows = run(new_streams([k2.trivial_graph(3)]), (4, 2, 9, 9, 9), tables)
    stacked = torch.cat(rows).requires_grad_()
    total = search.format_output([4], True, stacked, stacked_shape(seen)).get_tot_scores(True, True)
    assert total == -INF and not grads(total, [stacked])[0].any()


def test_5000_classes_with_a_history_of_3():
    search = k2.RnntDecodingStreams(
        new_streams([k2.trivial_graph(4999)]), k2.RnntDecodingConfig(5000, 3, 4.0, 8, 4)
    )
    for symbol in (4999, 4998, 0, 4997, 17, 0):
        contexts = search.get_contexts()[1]
        search.advance(
            torch.full((len(contexts), 5000), -9.0).index_fill(1, torch.tensor(symbol), 0)
        )
    assert contexts.tolist() == [[4998, 4997, 17]]
    search.terminate_and_flush_to_streams()
    best = k2.one_best_decoding(search.format_output(torch.tensor([6])))
    assert k2.get_aux_labels(best) == [[4999, 4998, 4997, 17]]


def test_the_lattices_are_the_same_on_any_number_of_threads():
    tables, found, before = log_probs(9, 6, 40, 40).detach(), [], torch.get_num_threads()
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            streams = new_streams([k2.ctc_topo(39)] * 9)
            found.append(
                contents(run(streams, (40, 2, 20, 200, 200), tables)[0].format_output([6] * 9))
            )
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1]


@pytest.mark.parametrize("poison", [NAN, INF])
def test_padding_has_no_effect_and_nan_stays_in_its_stream(poison):
    tables, graphs = log_probs(3, 5, 4, 4).detach(), [k2.trivial_graph(3)] * 3
    clean = run(new_streams(graphs), (4, 2, 9, 9, 9), tables)[0].format_output([3, 5, 0])
    tables[:, 3] = poison
    found = run(new_streams(graphs), (4, 2, 9, 9, 9), tables)[0].format_output([3, 5, 0])
    assert contents(found[0]) == contents(clean[0])
    close(found.get_tot_scores(True, True)[1:], [NAN, 0])


def test_empty_utterances_decode_to_no_words():
    search = run(new_streams([k2.trivial_graph(3)] * 2), (4, 2, 9, 9, 9), torch.zeros(2, 0, 4, 4))[
        0
    ]
    lattices = search.format_output([0, 0], allow_partial=True)
    assert [each.shape[0] for each in graphs_in(lattices)] == [1, 1]
    assert k2.get_aux_labels(k2.one_best_decoding(lattices)) == [[], []]
    assert k2.Nbest.from_lattice(lattices, 3).total_scores().tolist() == [[], []]


def test_a_graph_without_an_attribute_gives_its_filler():
    plain, marked = k2.linear_fsa([1]), k2.linear_fsa([1])
    marked.mark, marked.mark_filler = ints([5, 6]), -7
    marked.other = ints([8, 9])
    search = run(new_streams([plain, marked]), (2, 1, 9, 9, 9), torch.zeros(2, 2, 2, 2))[0]
    lattices = search.format_output([2, 2])
    assert lattices.mark.tolist() == [-7, -7, -7, -7, 5, -7]
    assert lattices.other.tolist() == [0, 0, 0, 0, 8, 0]


def test_bad_input_is_named_and_changes_nothing():
    graph, sizes, tables = k2.trivial_graph(3), (4, 2, 9.0, 9, 9), log_probs(2, 3, 4, 4).detach()
    config, streams = k2.RnntDecodingConfig(*sizes), new_streams([graph] * 2)
    stale = k2.RnntDecodingStreams(streams, config)
    done, seen, rows = run(streams, sizes, tables)
    before, live = contents(done.format_output([3, 3])), k2.RnntDecodingStreams(streams, config)
    stacked, shape, group = torch.cat(rows), stacked_shape(seen), k2.RnntDecodingStreams
    faults = {
        "decoder_history_len must be at least 1": lambda: k2.RnntDecodingConfig(4, 0, 1, 1, 1),
        r"5000 \*\* 6": lambda: k2.RnntDecodingConfig(5000, 6, 1, 1, 1),
        "beam": lambda: k2.RnntDecodingConfig(4, 2, NAN, 1, 1),
        "vector of 2": lambda: k2.RnntDecodingStream(k2.linear_fsa([[1], [2]])),
        "no states": lambda: k2.RnntDecodingStream(k2.Fsa.from_str("")),
        "empty": lambda: group([], config),
        "streams 0 and 1 are one": lambda: group(streams[:1] * 2, config),
        "stream 1.*label 4": lambda: group(new_streams([graph, k2.trivial_graph(4)]), config),
        r"decoded with.*\(4, 2\)": lambda: group(streams, k2.RnntDecodingConfig(4, 1, 9, 9, 9)),
        r"shape \(2, 4\)": lambda: stale.advance(torch.zeros(3, 4)),
        r"has \(2, 5\)": lambda: stale.advance(torch.zeros(2, 5)),
        r"num_frames\[1\] is 4": lambda: done.format_output([3, 4]),
        r"num_frames\[0\] is -1": lambda: done.format_output([-1, 3]),
        "num_frames must have shape": lambda: done.format_output([3]),
        "both": lambda: done.format_output([3, 3], log_probs=stacked),
        "a context for each": lambda: done.format_output([3, 3], True, stacked[1:], shape),
        "stream 0 had": lambda: done.format_output(
            [3, 3], True, stacked, stacked_shape(seen[::-1])
        ),
        "3 columns": lambda: done.format_output([3, 3], True, stacked[:, :3], shape),
        "differs": lambda: done.format_output([3, 3], True, 2 * stacked, shape),
    }
    out_of_order = {
        "were terminated": done.get_contexts,
        "new RnntDecodingStreams": lambda: done.advance(rows[0]),
        "before format_output": lambda: live.format_output([3, 3]),
        "has since been decoded": stale.terminate_and_flush_to_streams,
    }
    for error, calls in ((ValueError, faults), (RuntimeError, out_of_order)):
        for message, call in calls.items():
            with pytest.raises(error, match=message):
                call()
    done.terminate_and_flush_to_streams()
    assert contents(done.format_output([3, 3])) == before


def test_a_graph_that_is_spoilt_between_frames_is_refused():
    graph = k2.trivial_graph(3)
    search = k2.RnntDecodingStreams(new_streams([graph]), k2.RnntDecodingConfig(4, 2, 9, 9, 9))
    graph.labels[0] = 10**6
    with pytest.raises(ValueError, match="label 1000000"):
        search.advance(torch.zeros(1, 4))
