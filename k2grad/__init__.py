"""The gradient layer for k2 lattices. Names load on first use, so this import is free."""

import importlib
from typing import TYPE_CHECKING

from k2grad.backend import forking as _forking  # noqa: F401 - notes the process that imports
from k2grad.runtime import old_compiler as _old_compiler

__version__ = "0.2.0"

_SUBMODULES = ("decoding", "fallback", "lhotse", "library", "nn")
_NAMES = {
    "autograd.ctc": ("ctc_loss",),
    "autograd.fused": ("intersect_tot_scores",),
    "autograd.intersect": ("intersect_dense", "intersect_dense_pruned"),
    "autograd.phantom": (
        "phantom_index_and_sum_scores",
        "phantom_index_select_scores",
        "phantom_set_scores_to",
    ),
    "autograd.prepared": ("PreparedGraphs", "prepare_graphs"),
    "autograd.scores": (
        "get_arc_post",
        "get_backward_scores",
        "get_forward_scores",
        "get_tot_scores",
    ),
    "autograd.union": ("union",),
    "grad_utils": ("GradExpNormalize", "GradInsert", "make_non_pad_mask"),
    "ops.ctc.align": ("ctc_min_frames", "forced_align"),
    "ops.index.functions": ("index_add", "index_and_sum", "index_select"),
    "ops.transducer.losses": (
        "mutual_information_recursion",
        "rnnt_loss",
        "rnnt_loss_pruned",
        "rnnt_loss_simple",
        "rnnt_loss_smoothed",
    ),
    "ops.transducer.pruning": ("do_rnnt_pruning", "get_rnnt_prune_ranges"),
    "partial_grad": ("PartialGrad",),
    "patching.switch": ("patch", "unpatch"),
    "selection": ("get_backend",),
    "toolkits.apply": ("apply_to",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from k2grad import decoding as decoding
    from k2grad import fallback as fallback
    from k2grad import lhotse as lhotse
    from k2grad import library as library
    from k2grad import nn as nn
    from k2grad.autograd.ctc import ctc_loss as ctc_loss
    from k2grad.autograd.fused import intersect_tot_scores as intersect_tot_scores
    from k2grad.autograd.intersect import intersect_dense as intersect_dense
    from k2grad.autograd.intersect import intersect_dense_pruned as intersect_dense_pruned
    from k2grad.autograd.phantom import phantom_index_and_sum_scores as phantom_index_and_sum_scores
    from k2grad.autograd.phantom import phantom_index_select_scores as phantom_index_select_scores
    from k2grad.autograd.phantom import phantom_set_scores_to as phantom_set_scores_to
    from k2grad.autograd.prepared import PreparedGraphs as PreparedGraphs
    from k2grad.autograd.prepared import prepare_graphs as prepare_graphs
    from k2grad.autograd.scores import get_arc_post as get_arc_post
    from k2grad.autograd.scores import get_backward_scores as get_backward_scores
    from k2grad.autograd.scores import get_forward_scores as get_forward_scores
    from k2grad.autograd.scores import get_tot_scores as get_tot_scores
    from k2grad.autograd.union import union as union
    from k2grad.grad_utils import GradExpNormalize as GradExpNormalize
    from k2grad.grad_utils import GradInsert as GradInsert
    from k2grad.grad_utils import make_non_pad_mask as make_non_pad_mask
    from k2grad.ops.ctc.align import ctc_min_frames as ctc_min_frames
    from k2grad.ops.ctc.align import forced_align as forced_align
    from k2grad.ops.index.functions import index_add as index_add
    from k2grad.ops.index.functions import index_and_sum as index_and_sum
    from k2grad.ops.index.functions import index_select as index_select
    from k2grad.ops.transducer.losses import (
        mutual_information_recursion as mutual_information_recursion,
    )
    from k2grad.ops.transducer.losses import rnnt_loss as rnnt_loss
    from k2grad.ops.transducer.losses import rnnt_loss_pruned as rnnt_loss_pruned
    from k2grad.ops.transducer.losses import rnnt_loss_simple as rnnt_loss_simple
    from k2grad.ops.transducer.losses import rnnt_loss_smoothed as rnnt_loss_smoothed
    from k2grad.ops.transducer.pruning import do_rnnt_pruning as do_rnnt_pruning
    from k2grad.ops.transducer.pruning import get_rnnt_prune_ranges as get_rnnt_prune_ranges
    from k2grad.partial_grad import PartialGrad as PartialGrad
    from k2grad.patching.switch import patch as patch
    from k2grad.patching.switch import unpatch as unpatch
    from k2grad.selection import get_backend as get_backend
    from k2grad.toolkits.apply import apply_to as apply_to
else:
    __all__ = sorted([*_HOMES, *_SUBMODULES])

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"k2grad.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'k2grad' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"k2grad.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    _old_compiler.load_names_with_the_compiler()
