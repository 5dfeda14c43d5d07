"""The functions of k2's private `_k2` whose arguments differ from the public ones'."""

import torch
from torch import Tensor

from k2grad.autograd import intersect
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.runtime.versions import eager


@eager
@torch.no_grad()
def intersect_dense(
    a_fsas: RaggedArc,
    b_fsas: DenseFsaVec,
    a_to_b_map: Tensor | None,
    output_beam: float,
    max_states: int = intersect.MAX_STATES,
    max_arcs: int = intersect.MAX_ARCS,
) -> tuple[RaggedArc, Tensor, Tensor]:
    """The arcs of `k2.intersect_dense`, and their maps into `a_fsas` and the flat dense scores."""
    graphs = Fsa(a_fsas)
    graphs.arc_map_a = torch.arange(graphs.num_arcs, dtype=torch.int32, device=graphs.device)
    lattices = intersect.intersect_dense(
        graphs, b_fsas, output_beam, max_states, max_arcs, a_to_b_map, seqframe_idx_name="row"
    )
    arc_map_b = lattices.row * b_fsas.scores_dim1() + lattices.labels + 1
    return lattices.arcs, lattices.arc_map_a, arc_map_b
