"""What `patch` replaces: each name within k2, and a function from its object to the new one."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from k2grad.autograd import ctc, intersect, phantom, scores
from k2grad.autograd.dense import shallow_copy
from k2grad.autograd.shortest_path import shortest_path
from k2grad.autograd.union import union
from k2grad.ops.index import functions as index
from k2grad.patching import decoders, fixes, guards, lazy, transducers

Replace = Callable[[Any], Any]

_K2GRAD_HAS_IT: dict[str, Any] = {
    "autograd_utils.phantom_set_scores_to": phantom.phantom_set_scores_to,
    "autograd_utils.phantom_index_select_scores": phantom.phantom_index_select_scores,
    "autograd_utils.phantom_index_and_sum_scores": phantom.phantom_index_and_sum_scores,
    "compose_arc_maps": index.compose_arc_maps,
    "index_add": index.index_add,
    "index_select": index.index_select,
    "ragged.index_and_sum": index.index_and_sum,
    "intersect_dense": intersect.intersect_dense,
    "intersect_dense_pruned": intersect.intersect_dense_pruned,
    "CtcLoss.forward": ctc.lattice_ctc_loss,
    "shortest_path": shortest_path,
    "union": union,
    "Fsa.get_arc_post": scores.get_arc_post,
    "Fsa.get_backward_scores": scores.get_backward_scores,
    "Fsa.get_forward_scores": scores.get_forward_scores,
    "Fsa.get_tot_scores": scores.get_tot_scores,
    "Fsa.arcs": fixes.arcs,
    "Fsa.num_arcs": fixes.num_arcs,
    "Fsa.shape": fixes.shape,
    "Fsa.__getitem__": fixes.get_graph,
    "Fsa.__reduce__": fixes.reduce_fsa,
    "Fsa.__copy__": fixes.copy_fsa,
    "DenseFsaVec.__copy__": shallow_copy,
    "DenseFsaVec.__reduce__": fixes.reduce_dense,
    "DenseFsaVec.__init__": fixes.init_dense,
    "DenseFsaVec.__setattr__": fixes.set_dense_attribute,
}
_FUSED: dict[str, Any] = {
    "intersect_dense": lazy.intersect_dense,
    "CtcLoss.forward": ctc.fused_ctc_loss,
}

_TRUSTS_ARCS = """
    Fsa.as_dict Fsa.invert add_epsilon_self_loops arc_sort expand_ragged_attributes
    get_aux_labels invert is_rand_equivalent prune_on_arc_post random_paths
    remove_epsilon_and_add_self_loops remove_epsilon_self_loops replace_fsa reverse to_tensor
    top_sort
"""
# Wrapped only where this version of k2 has them.
_IF_PRESENT: dict[str, Replace] = {
    **dict.fromkeys(_TRUSTS_ARCS.split(), guards.with_checked_arcs),
    **dict.fromkeys(["compose", "intersect", "remove_epsilon"], guards.with_empty_batches),
    "connect": guards.connect_in_any_process,
    "linear_fsa_with_self_loops": guards.with_short_paths,
    "linear_fst_with_self_loops": guards.with_short_paths,
    "intersect_device": guards.intersect_any_on_device,
    **decoders.REPLACEMENTS,
    **transducers.REPLACEMENTS,
}
# The names that k2 does not have to have.
ADDED = ("Fsa.arcs", "Fsa.__copy__", "DenseFsaVec.__copy__")

_CACHES_SCORES = """
    Fsa._get_arc_cdf Fsa._get_arc_post Fsa._get_backward_scores Fsa._get_entering_arcs
    Fsa._get_forward_scores Fsa._get_tot_scores
"""


ABSENT = object()


def find(library: Any, path: str) -> Any:
    for name in path.split("."):
        if (library := getattr(library, name, ABSENT)) is ABSENT:
            break
    return library


def _by(function: object) -> Replace:
    return lambda original: function


def left_in_place(library: Any) -> dict[str, Replace]:
    """After `unpatch`: while a graph has left its first arcs, its decoders must still follow it."""
    names = decoders.REPLACEMENTS.items() if fixes.first_arcs else ()
    return {name: wrap for name, wrap in names if find(library, name) is not ABSENT}


def replacements(library: ModuleType, fuse: bool) -> dict[str, Replace]:
    fused = {name: _by(function) for name, function in _FUSED.items() if fuse}
    if library.__name__ == "k2grad.fallback":  # which has no faults
        return {**fused, "index_fsa": lazy.putting_off_copies} if fuse else {}
    if fuse:
        fused["index_fsa"] = lambda index: lazy.putting_off_copies(
            guards.with_checked_indexes(index)
        )
    return {
        **{name: _by(function) for name, function in _K2GRAD_HAS_IT.items()},
        **dict.fromkeys(_CACHES_SCORES.split(), guards.with_checked_arcs),
        "Fsa.__init__": fixes.init_in_any_mode,
        "Fsa.__setattr__": fixes.with_copy_on_write,
        "index_fsa": guards.with_checked_indexes,
        "RaggedTensor.sum": partial(fixes.if_recorded, fixes.ragged_sum),
        "RaggedTensor.logsumexp": partial(fixes.if_recorded, fixes.ragged_logsumexp),
        "RaggedTensor.normalize": partial(fixes.if_recorded, fixes.ragged_normalize),
        "create_fsa_vec": guards.vector_of_any,
        "cat": guards.cat_of_some,
        "determinize": guards.determinize_any,
        "closure": guards.closure_of_any,
        **{name: wrap for name, wrap in _IF_PRESENT.items() if find(library, name) is not ABSENT},
        **fused,
    }
