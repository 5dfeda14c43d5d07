"""The checks that a graph's arcs pass before any kernel reads them."""

import numpy as np
import pytest
import torch
from hypothesis import given

from k2grad.backend import checks
from k2grad.backend.edits import read_graphs
from k2grad.backend.lookup import backend_of
from support import INF, NAN, graph_text, k2, rngs, transducer


@given(rngs)
def test_the_quick_check_agrees_with_the_plain_one(rng):
    graphs = k2.create_fsa_vec([transducer(graph_text(rng)) for _ in range(rng.randint(1, 3))])
    arcs = backend_of("graphs", graphs).read_arcs(graphs)
    for _ in range(30):
        edited = type(arcs)(*(part.clone() for part in arcs))
        if (part := rng.choice([*edited, edited.values]).view(-1)).numel():
            part[rng.randrange(len(part))] = rng.choice([-2, -1, 0, 1, 2, 3, 4, 2**31 - 1])
        for classes in (-1, 3):
            try:
                checks.checked_arrays(edited, classes, by_numba=False)
                is_valid = True
            except ValueError:
                is_valid = False
            assert (checks._largest_bits(checks.host_arrays(edited), classes) >= 0) == is_valid


@pytest.mark.parametrize("odd", [0.0, -7.0, 9.0, -INF, INF, NAN])
def test_a_check_finds_the_size_of_the_scores(odd, both_routes):
    graph = k2.linear_fsa([1] * 1500)  # of several blocks of states
    graph.scores[:2] = torch.tensor([-3.0, 2.0])
    graph.scores[1100] = odd
    arcs = backend_of("graph", graph).read_arcs(graph)
    size = read_graphs(arcs, graph.scores, 2).magnitude
    assert size.has_poison == (not odd < INF)
    assert size.largest == (max(abs(odd), 3) if np.isfinite(odd) else 3)
