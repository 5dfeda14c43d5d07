"""Stands before those of k2's algorithms that end the process on some inputs."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import check_determinize_gradient, derive, join, with_final_arcs
from k2grad.backend.arcs import (
    arcs_from_sizes,
    check_selection,
    check_total,
    join_graphs,
    stateless_graphs,
)
from k2grad.backend.checks import checked_arrays
from k2grad.backend.edits import forget
from k2grad.backend.forking import is_forked
from k2grad.backend.lookup import backend_of
from k2grad.backend.questions import all_have_arcs, same_scores, survey
from k2grad.ops.index.functions import check_index
from k2grad.ops.index.routes import checked_copy, range_question
from k2grad.patching.fixes import imported_k2, renew_arcs
from k2grad.runtime.devices import has_numba, on_host
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.waits import Question, ask, is_trusted, trusting

_Function = Callable[..., Any]

# These skip their work, or take a short cut, where a graph's properties allow it.
_READ_PROPERTIES = """
    arc_sort compose connect determinize intersect intersect_device remove_epsilon
    remove_epsilon_and_add_self_loops
""".split()


def _check(graphs: Sequence[Fsa], *along: Question[object]) -> None:
    """On a device, one wait also brings their arcs up to date, so that k2's code needs none."""
    away = []
    for fsa in {id(fsa): fsa for fsa in graphs}.values():
        arcs = backend_of("fsa", fsa).read_arcs(fsa)
        if on_host(arcs.values):
            checked_arrays(arcs)
        else:
            away.append((fsa, arcs, same_scores(arcs.values, fsa.scores)))
    if not away:
        return
    parts = [arcs for _, arcs, _ in away]
    found = survey(join_graphs(parts) if len(parts) > 1 else parts[0], with_labels=False)
    ask(found, *(is_current for _, _, is_current in away), *along)
    for fsa, arcs, is_current in away:
        if not found.answer.is_valid:
            checked_arrays(arcs, by_numba=False)  # fetches them, to name the fault
        if not is_current.answer:
            renew_arcs(fsa)


def _run_checked(
    graphs: Sequence[Fsa],
    run: Callable[[], object],
    *along: Question[object],
    reads_properties: bool = False,
) -> Any:
    # When one of k2's algorithms calls another, it is on graphs of its own making. With no graphs
    # nothing is vouched for, since the arguments may be generators, which run the caller's code.
    if is_trusted() or not graphs:
        return run()
    check_total(sum(len(fsa._tensor_attr["scores"]) for fsa in graphs))  # k2 may join them
    _check(graphs, *along)
    with trusting():
        for fsa in graphs:
            forget(fsa, reads_properties)
        return run()


def with_checked_arcs(original: _Function) -> _Function:
    """Refuse graphs that an edit has broken, and let k2 trust nothing that it knew of them."""
    fsa_type, reads_properties = imported_k2().Fsa, original.__name__ in _READ_PROPERTIES

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        graphs = [
            fsa
            for value in (*args, *kwargs.values())
            for fsa in (value if isinstance(value, list | tuple) else (value,))
            if isinstance(fsa, fsa_type)
        ]
        run = functools.partial(original, *args, **kwargs)
        return _run_checked(graphs, run, reads_properties=reads_properties)

    return call


def with_checked_indexes(original: _Function) -> _Function:
    @functools.wraps(original)
    def index_fsa(src: Fsa, indexes: Tensor) -> object:
        check_index("indexes", indexes, "src", src.scores)
        arguments = "indexes", indexes, src.shape[0]
        along = [] if on_host(indexes) else [range_question(*arguments)]

        def run() -> object:
            chosen = checked_copy(*arguments).int()
            if len(src.shape) == 3:  # of a single Fsa, k2 picks states
                check_selection(backend_of("src", src).read_arcs(src), chosen)
            return original(src, chosen)

        return _run_checked([src], run, *along)

    return index_fsa


def vector_of_any(original: _Function) -> _Function:
    """k2's create_fsa_vec crashes on an empty list."""
    checked = with_checked_arcs(original)

    @functools.wraps(original)
    def create_fsa_vec(fsas: Sequence[Fsa]) -> Fsa:
        if graphs := list(fsas):
            return cast(Fsa, checked(graphs))
        return backend_of("fsas", imported_k2().linear_fsa([])).make_fsa(
            stateless_graphs(0), single=False
        )

    return create_fsa_vec


def cat_of_some(original: _Function) -> _Function:
    """k2's crashes on an empty list, and so on a generator, which it reads twice."""
    checked = with_checked_arcs(original)

    @functools.wraps(original)
    def cat(srcs: Sequence[Fsa]) -> Fsa:
        if not (graphs := list(srcs)):
            raise ValueError("srcs must hold at least one FsaVec")
        return cast(Fsa, checked(graphs))

    return cat


def _graph_counts(*values: object) -> list[int]:
    """Of those that are an FsaVec."""
    fsa_type = imported_k2().Fsa
    return [x.shape[0] for x in values if isinstance(x, fsa_type) and len(x.shape) == 3]


def _empty_graphs(like: Fsa, count: int) -> Fsa:
    """A vector of graphs with no states, and with the attributes of `like`."""
    return derive(like, stateless_graphs(count), torch.arange(0), single=False)


def with_empty_batches(original: _Function) -> _Function:
    """k2 fails on a vector of no graphs. It gets one empty graph, which the result then loses."""

    def stand_in(value: Any) -> object:
        return _empty_graphs(value, 1) if _graph_counts(value) == [0] else value

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        counts = _graph_counts(*args, *kwargs.values())
        if 0 not in counts or max(counts) > 1:
            return original(*args, **kwargs)
        result = original(*map(stand_in, args), **{k: stand_in(v) for k, v in kwargs.items()})
        if isinstance(result, tuple):  # with arc maps
            return _empty_graphs(result[0], 0), *result[1:]
        return _empty_graphs(result, 0)

    return with_checked_arcs(call)


def intersect_any_on_device(original: _Function) -> _Function:
    """k2's intersect_device fails where both vectors have no graphs."""

    @functools.wraps(original)
    def intersect_device(a_fsas: Fsa, b_fsas: Fsa, *args: object, **kwargs: object) -> object:
        if _graph_counts(a_fsas, b_fsas) == [0, 0]:
            a_fsas = _empty_graphs(a_fsas, 1)
        return original(a_fsas, b_fsas, *args, **kwargs)

    return with_checked_arcs(intersect_device)


def with_short_paths(original: _Function) -> _Function:
    """k2's two `linear_..._with_self_loops` fail on one arc in all, and one of them on none."""
    signature = inspect.signature(original)

    def run(paths: Fsa) -> object:
        if paths.num_arcs != 1:
            return original(paths)
        first = original(join([paths, paths]))[0]
        return first if len(paths.shape) == 2 else join([first])

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        (given,) = signature.bind(*args, **kwargs).args
        backend = backend_of("fsas", given)
        if on_host(backend.read_scores(given)):
            return _run_checked([given], lambda: run(with_final_arcs(given)))
        are_whole = all_have_arcs(backend.read_arcs(given))
        return _run_checked(
            [given], lambda: run(given if are_whole.answer else with_final_arcs(given)), are_whole
        )

    return call


def connect_in_any_process(original: _Function) -> _Function:
    """k2's waits for its thread pool, which a forked child lacks if the parent made it."""

    @functools.wraps(original)
    def connect(fsa: Fsa) -> object:
        if not (is_forked() and fsa.is_cpu() and has_numba()):
            return original(fsa)
        from k2grad import fallback  # late, as few programs get here

        backend, single = backend_of("fsa", fallback.linear_fsa([])), len(fsa.shape) == 2
        bare = backend.make_fsa(backend_of("fsa", fsa).read_arcs(fsa), single)
        bare.origins = torch.arange(fsa.num_arcs, dtype=torch.int32)
        if (kept := fallback.connect(cast(fallback.Fsa, bare))) is bare:
            return fsa
        return derive(fsa, backend.read_arcs(kept), kept.origins, single)

    return with_checked_arcs(connect)


def _for_each_graph(algorithm: Callable[[Fsa], Fsa], fsa: Fsa) -> Fsa:
    if len(fsa.shape) == 2:
        return algorithm(fsa)
    return join([algorithm(fsa[i]) for i in range(fsa.shape[0])]) if fsa.shape[0] else fsa


def determinize_any(original: _Function) -> _Function:
    """k2's refuses gradients, and crashes on an FsaVec."""
    k2 = imported_k2()
    no_pushing = k2.DeterminizeWeightPushingType.kNoWeightPushing

    @functools.wraps(original)
    def determinize(fsa: Fsa, weight_pushing_type: object = no_pushing) -> Fsa:
        def determinize_one(graph: Fsa) -> Fsa:
            arcs, arc_map = sys.modules["_k2"].determinize(graph.arcs, weight_pushing_type)
            return cast(Fsa, k2.utils.fsa_from_unary_function_ragged(graph, arcs, arc_map))

        if fsa.properties & k2.fsa_properties.ARC_SORTED_AND_DETERMINISTIC:
            return fsa
        if not fsa.is_cpu():
            raise ValueError("k2 can determinize only on the CPU; use fsa.to('cpu')")
        check_determinize_gradient(fsa, weight_pushing_type != no_pushing)
        return _for_each_graph(determinize_one, fsa)

    return with_checked_arcs(determinize)


def _closure_of_no_arcs(fsa: Fsa) -> Fsa:
    states = fsa.shape[0]
    added = np.array([[0, states - 1, -1, 0]] * (states > 1), np.int32).reshape(-1, 4)
    arcs = arcs_from_sizes(added, [states], [len(added)])
    result = derive(fsa, arcs, torch.full((len(added),), -1), single=True)
    if isinstance(getattr(result, "aux_labels", None), Tensor):
        result.aux_labels = result.labels.clone()
    return result


def closure_of_any(original: _Function) -> _Function:
    """k2's crashes on a graph with no arcs, and refuses an FsaVec."""

    def close_one(fsa: Fsa) -> Fsa:
        return original(fsa) if fsa.num_arcs else _closure_of_no_arcs(fsa)

    @functools.wraps(original)
    def closure(fsa: Fsa) -> Fsa:
        return _for_each_graph(close_one, fsa)

    return with_checked_arcs(closure)
