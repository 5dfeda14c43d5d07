"""Carries scores and attributes from source graphs to a new one."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.phantom import Source, attach, phantom_intersect_scores
from k2grad.backend.arcs import arcs_from_sizes, join_graphs
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.backend.lookup import backend_of
from k2grad.ops.index.functions import gather
from k2grad.ops.index.routes import select
from k2grad.runtime.function import needs_autograd
from k2grad.runtime.k2_types import Fsa, FsaT


def select_attribute(src: Fsa, name: str, value: Any, arc_map: Tensor) -> Any:
    """An attribute through a one-to-one map. Index -1 gives its filler, or an empty list."""
    if isinstance(value, Tensor):
        return gather(value, arc_map, src.get_filler(name) if value.dim() == 1 else 0)
    if not len(arc_map):  # from NumPy it would have a stride of 0, which k2 refuses
        arc_map = arc_map.new_empty(0)
    rows, sources = value.index(arc_map, axis=0, need_value_indexes=value.values.requires_grad)
    # k2's own index drops the gradient.
    return rows if sources is None else type(value)(rows.shape, gather(value.values, sources))


def plain_attributes(src: Fsa) -> dict[str, Any]:
    """The attributes that have no entry an arc, but for k2's record of its own labels."""
    attributes = dict(src._non_tensor_attr)
    attributes.pop("labels_version", None)
    return attributes


def carry_attributes(src: Fsa, dest: Fsa, arc_map: Tensor) -> None:
    for name, value in src.named_tensor_attr(include_scores=False):
        dest._tensor_attr[name] = select_attribute(src, name, value, arc_map)
    for name, value in plain_attributes(src).items():
        setattr(dest, name, value)


def derive(src: FsaT, arcs: Arcs, arc_map: Tensor, single: bool) -> FsaT:
    """The Fsa whose arcs come from `src` through a one-to-one map. It takes over both."""
    scores = (backend := backend_of("fsa", src)).read_scores(src)
    arcs, arc_map = arcs.to(scores.device), arc_map.to(scores.device, torch.int32)
    is_tracked = needs_autograd(scores)
    selected = gather(scores.detach(), arc_map) if is_tracked else select(scores, arc_map, 0)
    carry_attributes(src, dest := backend.make_fsa(arcs, single, selected), arc_map)
    if is_tracked:
        attach(dest, [Source(scores, arc_map)])
    return cast(FsaT, dest)


def with_final_arcs(fsas: FsaT) -> FsaT:
    """`fsas`, where each graph with no arcs has become the empty sequence: one final arc."""
    arcs = backend_of("fsas", fsas).read_arcs(fsas)
    values, state_splits, arc_splits = checked_arrays(arcs)
    firsts = arc_splits[state_splits]
    is_empty = firsts[:-1] == firsts[1:]
    if not is_empty.any():
        return fsas
    indices, states = firsts[:-1][is_empty], np.where(is_empty, 2, np.diff(state_splits))
    values = np.insert(values, indices, [0, 1, -1, 0], axis=0)
    arc_map = torch.from_numpy(np.insert(np.arange(firsts[-1]), indices, -1))
    filled = arcs_from_sizes(values, states, np.diff(firsts) + is_empty)
    return derive(fsas, filled, arc_map, single=len(fsas.shape) == 2)


def join_arcs(fsas: Sequence[FsaT], names: Iterable[str]) -> FsaT:
    """One FsaVec of all the graphs in `fsas`, with these of their tensor attributes."""
    backend, device = backend_of("graph 0", fsas[0]), fsas[0].device
    graphs = [backend.read_arcs(fsa) for fsa in fsas]
    for i, (values, _, _) in enumerate(graphs):
        if values.device != device:
            raise ValueError(f"graph {i} is on {values.device}, but graph 0 is on {device}")
    result = backend.make_fsa(join_graphs(graphs), single=False)
    for name in names:
        parts = [fsa._tensor_attr[name] for fsa in fsas]
        is_plain = [isinstance(part, Tensor) for part in parts]
        if len(set(is_plain)) > 1:
            other = is_plain.index(not is_plain[0])
            raise ValueError(f"{name!r} is ragged in only one of graphs 0 and {other}")
        setattr(result, name, torch.cat(parts) if is_plain[0] else backend.join_ragged(parts))
    return cast(FsaT, result)


def join(fsas: Sequence[FsaT]) -> FsaT:
    """`join_arcs` of graphs that must agree in their attributes."""
    if not fsas:
        raise ValueError("the list of graphs is empty")
    backend, names = backend_of("graph 0", fsas[0]), dict(fsas[0].named_tensor_attr()).keys()
    for i, fsa in enumerate(fsas):
        if type(fsa) is not backend.fsa_type and backend_of(f"graph {i}", fsa) is not backend:
            raise TypeError(f"graphs 0 and {i} are from different libraries")
        if (own := dict(fsa.named_tensor_attr()).keys()) != names:
            raise ValueError(f"only one of graphs 0 and {i} has the attribute {min(own ^ names)!r}")
    result = join_arcs(fsas, names)
    for i, fsa in enumerate(fsas):
        for name, value in plain_attributes(fsa).items():
            known = getattr(result, name, None)
            if known is None:
                setattr(result, name, value)
            elif value is not None and value is not known and value != known:
                raise ValueError(f"graph {i} has another value for {name!r} than an earlier graph")
    return result


def combine(a: FsaT, b: FsaT, arcs: Arcs, a_map: Tensor, b_map: Tensor, single: bool) -> FsaT:
    """The Fsa whose arcs each pair one of `a` with one of `b`. It takes over `arcs` and the maps.

    Scores add up, and so do float attributes that both have.
    """
    tensors: dict[str, Any] = {}
    for src, arc_map in ((a, a_map), (b, b_map)):
        for name, value in src.named_tensor_attr(include_scores=False):
            selected = select_attribute(src, name, value, arc_map)
            if name in tensors:
                if not all(x.dtype.is_floating_point for x in (selected, tensors[name])):
                    raise ValueError(
                        f"both graphs have the attribute {name!r}, and only floats can be added; "
                        "rename or delete one"
                    )
                selected = tensors[name] + selected
            tensors[name] = selected
    a_scores, b_scores = a.scores, b.scores
    scores = gather(a_scores.detach(), a_map) + gather(b_scores.detach(), b_map)
    dest = backend_of("a_fsa", a).make_fsa(arcs, single, scores)
    for name, value in {**plain_attributes(b), **plain_attributes(a), **tensors}.items():
        setattr(dest, name, value)
    if needs_autograd(a_scores) or needs_autograd(b_scores):
        phantom_intersect_scores(dest, a_scores, a_map, b_scores, b_map)
    return cast(FsaT, dest)


def copyable_state(fsa: Fsa) -> dict[str, object]:
    """What `Fsa.from_dict` needs to make a copy. Leaves stay leaves, and a history is dropped."""
    tensors = {
        name: value.detach() if isinstance(value, Tensor) and not value.is_leaf else value
        for name, value in fsa.named_tensor_attr()
    }
    # Not the arcs' tensor form, which forgets a final state that no arc enters.
    return {"arcs": fsa.arcs, **tensors, **plain_attributes(fsa)}


def check_determinize_gradient(fsa: Fsa, pushes_weights: bool) -> None:
    if pushes_weights and fsa.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "determinize has no gradient with weight pushing, which moves scores between "
            "arcs; use kNoWeightPushing, or detach the Fsa"
        )
