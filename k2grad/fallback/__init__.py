"""A look-alike of k2 that needs no k2, on the same gradient layer as real k2.

Use it as `from k2grad import fallback as k2`, or call `install()` so that `import k2` gives it.

Algorithms carry scores, gradients and attributes from their inputs to their results. As in k2, some
return their input itself when they have nothing to do, so clone a result before you edit it if you
still need the input.
"""

import sys
from typing import TYPE_CHECKING

from k2grad.autograd.intersect import intersect_dense, intersect_dense_pruned
from k2grad.autograd.shortest_path import shortest_path
from k2grad.autograd.union import union
from k2grad.backend import lookup as _lookup
from k2grad.fallback import adapter, installing, missing, short_names, uncompiled, version
from k2grad.fallback.algorithms import autograd_utils, ops, utils
from k2grad.fallback.algorithms.builders import (
    convert_dense_to_fsa_vec,
    ctc_graph,
    ctc_topo,
    linear_fsa,
    trivial_graph,
)
from k2grad.fallback.algorithms.composition import compose, intersect, intersect_device
from k2grad.fallback.algorithms.determinization import DeterminizeWeightPushingType, determinize
from k2grad.fallback.algorithms.epsilons import (
    remove_epsilon,
    remove_epsilon_and_add_self_loops,
    remove_epsilon_iterative_tropical,
)
from k2grad.fallback.algorithms.expansion import expand_ragged_attributes, invert, replace_fsa
from k2grad.fallback.algorithms.linear import (
    levenshtein_alignment,
    levenshtein_graph,
    linear_fsa_with_self_loops,
    linear_fst,
    linear_fst_with_self_loops,
)
from k2grad.fallback.algorithms.ops import cat, index_fsa
from k2grad.fallback.algorithms.unary import (
    add_epsilon_self_loops,
    arc_sort,
    closure,
    connect,
    prune_on_arc_post,
    random_paths,
    remove_epsilon_self_loops,
    reverse,
    top_sort,
)
from k2grad.fallback.algorithms.utils import (
    create_sparse,
    is_rand_equivalent,
    random_fsa,
    random_fsa_vec,
    to_str,
    to_tensor,
)
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.drawing import to_dot
from k2grad.fallback.graphs.fsa import Fsa, create_fsa_vec
from k2grad.fallback.graphs.symbol_table import SymbolTable
from k2grad.fallback.graphs.write_text import to_str_simple
from k2grad.fallback.installing import install, uninstall
from k2grad.fallback.speech.decode import get_aux_labels, get_lattice, one_best_decoding
from k2grad.fallback.speech.losses import CtcLoss, MWERLoss, ctc_loss, mwer_loss
from k2grad.fallback.speech.matching import get_best_matching_stats
from k2grad.fallback.speech.mutual_information import (
    joint_mutual_information_recursion,
    mutual_information_recursion,
)
from k2grad.fallback.speech.nbest import Nbest
from k2grad.fallback.speech.online_dense_intersecter import DecodeStateInfo, OnlineDenseIntersecter
from k2grad.fallback.speech.pruned_lattice import pruned_ranges_to_lattice
from k2grad.fallback.speech.rnnt_decode import (
    RnntDecodingConfig,
    RnntDecodingStream,
    RnntDecodingStreams,
)
from k2grad.fallback.speech.rnnt_loss import (
    do_rnnt_pruning,
    get_rnnt_logprobs,
    get_rnnt_logprobs_joint,
    get_rnnt_logprobs_pruned,
    get_rnnt_logprobs_smoothed,
    get_rnnt_prune_ranges,
    get_rnnt_prune_ranges_deprecated,
    rnnt_loss,
    rnnt_loss_pruned,
    rnnt_loss_simple,
    rnnt_loss_smoothed,
)
from k2grad.fallback.tensors import ragged, sparse
from k2grad.fallback.tensors.ragged import RaggedTensor, simple_ragged_index_select
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.fallback.torch_version import k2_torch_cuda_version, k2_torch_version
from k2grad.fallback.version import with_cuda
from k2grad.ops.index.functions import compose_arc_maps, index_add, index_select
from k2grad.ops.swoosh.functions import (
    swoosh_l,
    swoosh_l_forward,
    swoosh_l_forward_and_deriv,
    swoosh_r,
    swoosh_r_forward,
    swoosh_r_forward_and_deriv,
)

__all__ = [
    "CtcLoss",
    "DecodeStateInfo",
    "DenseFsaVec",
    "DeterminizeWeightPushingType",
    "Fsa",
    "MWERLoss",
    "Nbest",
    "OnlineDenseIntersecter",
    "RaggedShape",
    "RaggedTensor",
    "RnntDecodingConfig",
    "RnntDecodingStream",
    "RnntDecodingStreams",
    "SymbolTable",
    "add_epsilon_self_loops",
    "arc_sort",
    "autograd_utils",
    "cat",
    "closure",
    "compose",
    "compose_arc_maps",
    "connect",
    "convert_dense_to_fsa_vec",
    "create_fsa_vec",
    "create_sparse",
    "ctc_graph",
    "ctc_loss",
    "ctc_topo",
    "determinize",
    "do_rnnt_pruning",
    "expand_ragged_attributes",
    "fsa_properties",
    "get_aux_labels",
    "get_best_matching_stats",
    "get_lattice",
    "get_rnnt_logprobs",
    "get_rnnt_logprobs_joint",
    "get_rnnt_logprobs_pruned",
    "get_rnnt_logprobs_smoothed",
    "get_rnnt_prune_ranges",
    "get_rnnt_prune_ranges_deprecated",
    "index_add",
    "index_fsa",
    "index_select",
    "install",
    "intersect",
    "intersect_dense",
    "intersect_dense_pruned",
    "intersect_device",
    "invert",
    "is_rand_equivalent",
    "joint_mutual_information_recursion",
    "k2_torch_cuda_version",
    "k2_torch_version",
    "levenshtein_alignment",
    "levenshtein_graph",
    "linear_fsa",
    "linear_fsa_with_self_loops",
    "linear_fst",
    "linear_fst_with_self_loops",
    "mutual_information_recursion",
    "mwer_loss",
    "one_best_decoding",
    "ops",
    "properties_to_str",
    "prune_on_arc_post",
    "pruned_ranges_to_lattice",
    "ragged",
    "random_fsa",
    "random_fsa_vec",
    "random_paths",
    "remove_epsilon",
    "remove_epsilon_and_add_self_loops",
    "remove_epsilon_iterative_tropical",
    "remove_epsilon_self_loops",
    "replace_fsa",
    "reverse",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
    "shortest_path",
    "simple_ragged_index_select",
    "sparse",
    "swoosh_l",
    "swoosh_l_forward",
    "swoosh_l_forward_and_deriv",
    "swoosh_r",
    "swoosh_r_forward",
    "swoosh_r_forward_and_deriv",
    "to_dot",
    "to_str",
    "to_str_simple",
    "to_tensor",
    "top_sort",
    "trivial_graph",
    "uninstall",
    "union",
    "utils",
    "version",
    "with_cuda",
]

__dev_version__ = version.__version__
properties_to_str = fsa_properties.to_str
"""Name the bits of `Fsa.properties`. This is another name for `fsa_properties.to_str`."""
# k2 defines the algorithms in these two modules.
autograd = fsa_algo = sys.modules[__name__]

short_names.add_short_names()
_lookup.register(adapter.Fallback())
installing.allow_loading_without_k2()
uncompiled.keep_compiler_out([globals()[name] for name in __all__])

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        missing.refuse("k2", name)
