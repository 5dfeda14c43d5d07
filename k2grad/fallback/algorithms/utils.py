"""k2.utils: helpers for writing algorithms, and for testing them."""

import math
import random

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import carry_attributes, combine
from k2grad.autograd.phantom import phantom_index_select_scores
from k2grad.fallback.algorithms.builders import linear_fsa
from k2grad.fallback.algorithms.composition import intersect
from k2grad.fallback.algorithms.ragged_maps import carry_through
from k2grad.fallback.algorithms.unary import arc_sort, connect
from k2grad.fallback.algorithms.wiring import Wiring, assemble
from k2grad.fallback.graphs.drawing import to_dot
from k2grad.fallback.graphs.fsa import Fsa, adopt, create_fsa_vec
from k2grad.fallback.graphs.write_text import to_str, to_str_simple
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc, flatten, unflatten
from k2grad.ops.index.routes import checked_copy

__all__ = [
    "create_fsa_vec",
    "create_sparse",
    "fsa_from_binary_function_tensor",
    "fsa_from_unary_function_ragged",
    "fsa_from_unary_function_tensor",
    "is_rand_equivalent",
    "random_fsa",
    "random_fsa_vec",
    "to_dot",
    "to_str",
    "to_str_simple",
    "to_tensor",
]


def to_tensor(fsa: Fsa) -> Tensor:
    return fsa.arcs_as_tensor()


def fsa_from_unary_function_tensor(src: Fsa, dest_arcs: RaggedArc, arc_map: Tensor) -> Fsa:
    """The Fsa of `dest_arcs`, with the attributes and the gradient of `src` through `arc_map`."""
    dest = Fsa(dest_arcs)
    phantom_index_select_scores(dest, src.scores, arc_map)
    carry_attributes(src, dest, checked_copy("arc_map", arc_map, src.num_arcs))
    return dest


def fsa_from_unary_function_ragged(
    src: Fsa, dest_arcs: RaggedArc, arc_map: RaggedTensor, remove_filler: bool = True
) -> Fsa:
    """The same, where each new arc stands for a list of old ones."""
    return carry_through(src, Fsa(dest_arcs), arc_map, remove_filler)


def fsa_from_binary_function_tensor(
    a_fsa: Fsa, b_fsa: Fsa, dest_arcs: RaggedArc, a_arc_map: Tensor, b_arc_map: Tensor
) -> Fsa:
    """The same, where each new arc pairs an arc of each of two graphs."""
    arcs = Fsa(dest_arcs).arcs
    if not a_arc_map.shape == b_arc_map.shape == (arcs.num_elements(),):
        raise ValueError(f"both maps must have an entry for each of {arcs.num_elements()} arcs")
    a_map = checked_copy("a_arc_map", a_arc_map, a_fsa.num_arcs)
    b_map = checked_copy("b_arc_map", b_arc_map, b_fsa.num_arcs)
    result: Fsa = combine(a_fsa, b_fsa, flatten(arcs), a_map, b_map, arcs.num_axes() == 2)
    return result


def create_sparse(
    rows: Tensor,
    cols: Tensor,
    values: Tensor,
    size: tuple[int, int] | None = None,
    min_col_index: int | None = None,
) -> Tensor:
    """A differentiable sparse matrix, without the entries left of `min_col_index`."""
    if not rows.shape == cols.shape == (values.numel(),):
        raise ValueError("rows, cols and values must be 1-D tensors of one length")
    kept = slice(None) if min_col_index is None else cols >= min_col_index
    places = torch.stack([rows[kept], cols[kept]]).long()
    limits = places.new_tensor(size or (2**62, 2**62))[:, None]
    if ((places < 0) | (places >= limits)).any():
        raise IndexError(f"a row or a column is negative, or outside the size {size}")
    return torch.sparse_coo_tensor(places, values[kept], *([] if size is None else [size]))


def random_fsa(
    acyclic: bool = True, max_symbol: int = 50, min_num_arcs: int = 0, max_num_arcs: int = 1000
) -> Fsa:
    """A random graph, which may have no path. `torch.manual_seed` fixes it."""
    if not 0 <= min_num_arcs <= max_num_arcs or max_symbol < 0:
        raise ValueError("the arc counts must be in order, and no argument may be negative")
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    count = int(rng.integers(min_num_arcs, max_num_arcs + 1))
    final = int(rng.integers(1, count // 2 + 2))
    source = rng.integers(0, final, count)
    dest = rng.integers(source + 1 if acyclic else 0, final + 1, count)
    labels = np.where(dest == final, -1, rng.integers(0, max_symbol + 1, count))
    arcs, _ = assemble(source, dest, labels, np.array([0, final + 1 if count else 0]))
    fsa = adopt(unflatten(arcs, single=True))
    fsa.scores = torch.from_numpy(rng.uniform(0, 10, count)).float()
    return fsa


def random_fsa_vec(
    min_num_fsas: int = 1,
    max_num_fsas: int = 1000,
    acyclic: bool = True,
    max_symbol: int = 50,
    min_num_arcs: int = 0,
    max_num_arcs: int = 1000,
) -> Fsa:
    count = int(torch.randint(min_num_fsas, max_num_fsas + 1, ()))
    options = acyclic, max_symbol, min_num_arcs, max_num_arcs
    return create_fsa_vec([random_fsa(*options) for _ in range(count)])


def _walks(fsa: Fsa, count: int, skips_epsilons: bool) -> list[list[int]]:
    """The labels of random walks from the start to the final state."""
    graph, rng, walks = Wiring(connect(fsa)), random.Random(0), []
    for _ in range(count * (len(graph.arcs) > 0)):
        state = 0
        labels: list[int] = []
        for _ in range(100 * graph.num_states):  # a walk can lose itself in cycles
            arc = rng.randrange(graph.arc_splits[state], graph.arc_splits[state + 1])
            state, label = graph.dest[arc], int(graph.labels[arc])
            if label == -1:
                walks.append(labels)
                break
            if label or not skips_epsilons:
                labels.append(label)
    return walks


@torch.no_grad()
def is_rand_equivalent(
    a: Fsa,
    b: Fsa,
    log_semiring: bool,
    beam: float = math.inf,
    treat_epsilons_specially: bool = True,
    delta: float = 1e-6,
    npath: int = 100,
) -> bool:
    """Whether `npath` label sequences from each graph score alike in both, within `delta`.

    Sequences more than `beam` below the best that was drawn are not compared.
    """
    if len(a.shape) == 3 and a.shape == b.shape:
        options = log_semiring, beam, treat_epsilons_specially, delta, npath
        return all(is_rand_equivalent(a[i], b[i], *options) for i in range(a.arcs.dim0()))
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ValueError("a and b must both be single graphs, or hold equally many")
    graphs = [arc_sort(Fsa(fsa.arcs)) for fsa in (a, b)]
    walks = [walk for fsa in graphs for walk in _walks(fsa, npath, treat_epsilons_specially)]
    if not walks:
        return True
    lattices = [intersect(linear_fsa(walks), fsa, treat_epsilons_specially) for fsa in graphs]
    first, second = (connect(lattice).get_tot_scores(True, log_semiring) for lattice in lattices)
    best = first.maximum(second)
    # The arcs' scores are float32, so sums that were grouped differently round differently.
    agree = torch.isclose(first, second, rtol=1e-6, atol=delta)
    return bool((agree | (best < best.max() - beam)).all())
