"""k2.utils: helpers for writing algorithms, and for testing them."""

import math
import random

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import carry_attributes, combine
from k2grad.autograd.phantom import phantom_index_and_sum_scores, phantom_index_select_scores
from k2grad.backend.arcs import as_arcs
from k2grad.fallback.algorithms.builders import linear_fsa
from k2grad.fallback.algorithms.composition import intersect
from k2grad.fallback.algorithms.ragged_maps import carry_through
from k2grad.fallback.algorithms.unary import arc_sort, connect
from k2grad.fallback.algorithms.wiring import Wiring, assemble
from k2grad.fallback.graphs.drawing import to_dot
from k2grad.fallback.graphs.fsa import Fsa, adopt, create_fsa_vec
from k2grad.fallback.graphs.write_text import to_str, to_str_simple
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc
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
    """Copy a graph's arcs and scores into one tensor, which `Fsa` takes back.

    Args:
        fsa: A single Fsa or an FsaVec. Its other attributes are left out.

    Returns:
        An int32 tensor, (num_arcs, 4) for a single Fsa and 1-D for an FsaVec. It is the result of
            `Fsa.arcs_as_tensor`.
    """
    return fsa.arcs_as_tensor()


def fsa_from_unary_function_tensor(src: Fsa, dest_arcs: RaggedArc, arc_map: Tensor) -> Fsa:
    """Finish an algorithm of your own in which each new arc comes from at most one old arc.

    Args:
        src: The algorithm's input.
        dest_arcs: The new arcs. Their scores must already be those of the arcs they come from.
        arc_map: An integer tensor with an entry for each new arc, which is its arc in `src`. An
            entry of -1 stands for an added arc, with score 0 and the attributes' fillers.

    Returns:
        The Fsa of `dest_arcs`, with the attributes of `src`. Gradients flow back to `src.scores`.

    Raises:
        IndexError: If an entry of `arc_map` is out of range.
        ValueError: If the arcs are invalid, or `arc_map` has another length.
    """
    dest = Fsa(dest_arcs)
    phantom_index_select_scores(dest, src.scores, arc_map)
    carry_attributes(src, dest, checked_copy("arc_map", arc_map, src.num_arcs))
    return dest


def fsa_from_unary_function_ragged(
    src: Fsa, dest_arcs: RaggedArc, arc_map: RaggedTensor, remove_filler: bool = True
) -> Fsa:
    """Finish an algorithm of your own in which each new arc stands for a list of old arcs.

    Float attributes add up over each list, integer ones become ragged, and ragged ones are joined.

    Args:
        src: The algorithm's input.
        dest_arcs: The new arcs. Each score must already be the sum over the arc's list.
        arc_map: The arcs of `src` that each new arc stands for, with axes `[new arc][old arc]`.
        remove_filler: Whether to drop fillers, and the final arcs' -1, from integer attributes.

    Returns:
        The Fsa of `dest_arcs`, with the attributes of `src`. Gradients flow back to `src.scores`.

    Raises:
        IndexError: If an entry of `arc_map` is out of range.
        ValueError: If the arcs are invalid, or `arc_map` has another number of rows.
    """
    phantom_index_and_sum_scores(dest := Fsa(dest_arcs), src.scores, arc_map)
    return carry_through(src, dest, arc_map, remove_filler)


def fsa_from_binary_function_tensor(
    a_fsa: Fsa, b_fsa: Fsa, dest_arcs: RaggedArc, a_arc_map: Tensor, b_arc_map: Tensor
) -> Fsa:
    """Finish an algorithm of your own in which each new arc pairs arcs of two graphs.

    Args:
        a_fsa: The algorithm's first input.
        b_fsa: Its second input.
        dest_arcs: The new arcs. Their scores are replaced by the sums of the pairs' scores.
        a_arc_map: An integer tensor with each new arc's source in `a_fsa`, or -1 for none.
        b_arc_map: The same for `b_fsa`.

    Returns:
        The Fsa of `dest_arcs`, with the attributes of both inputs. Float attributes that both have
            add up. Gradients flow back to the scores of both.

    Raises:
        IndexError: If an entry of a map is out of range.
        ValueError: If the arcs are invalid, a map has another length, or both inputs have a tensor
            attribute of the same name that is not floating-point.
    """
    arcs = Fsa(dest_arcs).arcs
    if not a_arc_map.shape == b_arc_map.shape == (arcs.num_elements(),):
        raise ValueError(f"both maps must have an entry for each of {arcs.num_elements()} arcs")
    a_map = checked_copy("a_arc_map", a_arc_map, a_fsa.num_arcs)
    b_map = checked_copy("b_arc_map", b_arc_map, b_fsa.num_arcs)
    return combine(a_fsa, b_fsa, arcs._flat, a_map, b_map, arcs.num_axes() == 2)


def create_sparse(
    rows: Tensor,
    cols: Tensor,
    values: Tensor,
    size: tuple[int, int] | None = None,
    min_col_index: int | None = None,
) -> Tensor:
    """Build a sparse matrix from its entries, differentiably.

    Args:
        rows: The row of each entry, as an integer tensor (n,).
        cols: The column of each entry, as an integer tensor (n,).
        values: The entries, (n,). Those at the same place add up.
        size: The numbers of rows and columns. None makes the matrix just large enough.
        min_col_index: If given, entries in lower columns are dropped. With labels as the columns, 0
            drops the final arcs.

    Returns:
        A sparse COO tensor.

    Raises:
        IndexError: If an entry that is kept has a negative index, or lies outside `size`.
        ValueError: If the three tensors differ in length.
    """
    if not rows.shape == cols.shape == (values.numel(),):
        raise ValueError("rows, cols and values must be 1-D tensors of one length")
    kept = slice(None) if min_col_index is None else cols >= min_col_index
    indices = torch.stack([rows[kept], cols[kept]]).long()
    limits = indices.new_tensor(size or (2**62, 2**62))[:, None]
    if ((indices < 0) | (indices >= limits)).any():
        raise IndexError(f"a row or a column is negative, or outside the size {size}")
    return torch.sparse_coo_tensor(indices, values[kept], *([] if size is None else [size]))


def random_fsa(
    acyclic: bool = True, max_symbol: int = 50, min_num_arcs: int = 0, max_num_arcs: int = 1000
) -> Fsa:
    """Draw a random graph, for tests. `torch.manual_seed` fixes it.

    Args:
        acyclic: Whether every arc must lead to a higher state.
        max_symbol: The highest label. Labels start at 0.
        min_num_arcs: The fewest arcs.
        max_num_arcs: The most arcs.

    Returns:
        A single Fsa on the CPU, with scores from 0 to 10. It may have no path.

    Raises:
        ValueError: If an argument is negative, or the minimum is above the maximum.
    """
    if not 0 <= min_num_arcs <= max_num_arcs or max_symbol < 0:
        raise ValueError("the arc counts must be in order, and no argument may be negative")
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    count = int(rng.integers(min_num_arcs, max_num_arcs + 1))
    final = int(rng.integers(1, count // 2 + 2))
    source = rng.integers(0, final, count)
    dest = rng.integers(source + 1 if acyclic else 0, final + 1, count)
    labels = np.where(dest == final, -1, rng.integers(0, max_symbol + 1, count))
    arcs, _ = assemble(source, dest, labels, np.array([0, final + 1 if count else 0]))
    return adopt(as_arcs(*arcs), True, torch.from_numpy(rng.uniform(0, 10, count)).float())


def random_fsa_vec(
    min_num_fsas: int = 1,
    max_num_fsas: int = 1000,
    acyclic: bool = True,
    max_symbol: int = 50,
    min_num_arcs: int = 0,
    max_num_arcs: int = 1000,
) -> Fsa:
    """Draw a vector of random graphs, each as `random_fsa` does. `torch.manual_seed` fixes it.

    Args:
        min_num_fsas: The fewest graphs.
        max_num_fsas: The most graphs.
        acyclic: Whether every arc must lead to a higher state.
        max_symbol: The highest label. Labels start at 0.
        min_num_arcs: The fewest arcs in a graph.
        max_num_arcs: The most arcs in a graph.

    Returns:
        An FsaVec on the CPU.
    """
    count = int(torch.randint(min_num_fsas, max_num_fsas + 1, ()))
    options = acyclic, max_symbol, min_num_arcs, max_num_arcs
    return create_fsa_vec([random_fsa(*options) for _ in range(count)])


def _walks(fsa: Fsa, count: int, skips_epsilons: bool) -> list[list[int]]:
    """The labels of random walks from the start to the final state."""
    graph, rng, walks = Wiring(connect(fsa)), random.Random(0), []
    for _ in range(count * (len(graph.values) > 0)):
        state = 0
        labels: list[int] = []
        for _ in range(100 * graph.num_states):  # a walk can lose itself in cycles
            arc = rng.randrange(graph.arc_splits[state], graph.arc_splits[state + 1])
            state, label = graph.values[arc, 1], int(graph.labels[arc])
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
    """Test whether two graphs give the same scores to label sequences that are drawn from both.

    Attributes, including `aux_labels`, are not compared. Every call draws the same sequences.

    Args:
        a: A single Fsa or an FsaVec. It can be cyclic.
        b: Another, with as many graphs. They are compared in pairs.
        log_semiring: True compares the log-sum of a sequence's paths, and False its best path.
        beam: Sequences that score more than this below the best one drawn are not compared.
        treat_epsilons_specially: Whether label 0 is left out of the sequences.
        delta: How far two scores may differ, beyond a relative 1e-6 for rounding.
        npath: How many sequences to draw from each graph.

    Returns:
        False if a sequence scores differently. True is evidence of equivalence, but no proof.

    Raises:
        ValueError: If only one is an FsaVec, if their numbers of graphs differ, or if epsilons are
            special and a path has a cycle of them.
    """
    if len(a.shape) == 3 and a.shape == b.shape:
        options = log_semiring, beam, treat_epsilons_specially, delta, npath
        return all(is_rand_equivalent(a[i], b[i], *options) for i in range(a.arcs.dim0()))
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ValueError("a and b must both be single graphs, or hold equally many")
    graphs = [arc_sort(Fsa(fsa.arcs).to("cpu")) for fsa in (a, b)]
    walks = [walk for fsa in graphs for walk in _walks(fsa, npath, treat_epsilons_specially)]
    if not walks:
        return True
    lattices = [intersect(linear_fsa(walks), fsa, treat_epsilons_specially) for fsa in graphs]
    first, second = (connect(lattice).get_tot_scores(True, log_semiring) for lattice in lattices)
    best = first.maximum(second)
    # The arcs' scores are float32, so sums that were grouped differently round differently.
    agree = torch.isclose(first, second, rtol=1e-6, atol=delta)
    return bool((agree | (best < best.max() - beam)).all())
