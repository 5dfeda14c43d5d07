"""Algorithms on one Fsa or FsaVec. Each finds new arcs and an arc map for `derive`."""

from typing import Any

import numpy as np
import torch

from k2grad.autograd.attributes import derive
from k2grad.backend import arcs as flat
from k2grad.backend.interface import Arcs
from k2grad.fallback import fsa_properties
from k2grad.fallback.fsa import Fsa
from k2grad.fallback.ragged_arc import flatten
from k2grad.kernels.cpu import dag
from k2grad.kernels.cpu.connect import reachable
from k2grad.ops.function import eager


def arcs_of(name: str, fsa: Fsa) -> Arcs:
    if not isinstance(fsa, Fsa):
        kind = f"{type(fsa).__module__}.{type(fsa).__name__}"
        raise TypeError(f"{name} must be an Fsa of the fallback, not {kind}")
    return flatten(fsa._arcs)


@eager
def arc_sort(fsa: Fsa, ret_arc_map: bool = False) -> Any:
    """Order each state's arcs by label, with -1 last, and then by destination.

    As in k2, an Fsa that is sorted already is returned itself.
    """
    arcs = arcs_of("fsa", fsa)
    result, order = fsa, np.arange(fsa.num_arcs)
    if not fsa.properties & fsa_properties.ARC_SORTED:
        values = arcs.arrays()[0]
        states = flat.row_ids(arcs.arc_splits).cpu().numpy()
        order = np.lexsort((values[:, 1], states << 32 | values[:, 2].view(np.uint32)))
        moved = arcs._replace(values=torch.from_numpy(values[order]))
        result = derive(fsa, moved, torch.from_numpy(order), len(fsa.shape) == 2)
    return (result, torch.from_numpy(order).int().to(fsa.device)) if ret_arc_map else result


@eager
def connect(fsa: Fsa) -> Fsa:
    """Keep the states that lie on a path from the start to the final state, in their order."""
    values, state_splits, arc_splits = arcs_of("fsa", fsa).arrays()
    looks_connected = fsa_properties.ACCESSIBLE | fsa_properties.COACCESSIBLE
    if fsa.properties & looks_connected == looks_connected:
        return fsa
    source, dest, _ = dag.global_ends(values, state_splits, arc_splits)
    sizes, num_states = np.diff(state_splits), len(arc_splits) - 1
    kept = reachable(source, dest, state_splits[:-1][sizes > 0], num_states)
    kept &= reachable(dest, source, state_splits[1:][sizes > 0] - 1, num_states)
    before = np.r_[0, kept.cumsum()]
    numbers = before[:-1] - np.repeat(before[state_splits[:-1]], sizes)
    arc_map = np.flatnonzero(kept[source] & kept[dest])
    moved = values[arc_map]
    moved[:, 0], moved[:, 1] = numbers[source[arc_map]], numbers[dest[arc_map]]
    counts = (
        np.diff(before[state_splits]),
        np.diff(np.searchsorted(arc_map, arc_splits[state_splits])),
    )
    arcs = flat.arcs_from_sizes(moved, *counts)
    result: Fsa = derive(fsa, arcs, torch.from_numpy(arc_map), len(fsa.shape) == 2)
    return result
