"""k2's CTC and minimum word error losses, on pruned lattices."""

from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.ctc import lattice_ctc_loss
from k2grad.fallback.algorithms.linear import levenshtein_alignment, levenshtein_graph
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.speech.nbest import Nbest
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.checks import check_reduction


class CtcLoss(torch.nn.Module):
    def __init__(
        self, output_beam: float, reduction: str = "sum", use_double_scores: bool = True
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.output_beam, self.reduction = output_beam, reduction
        self.use_double_scores = use_double_scores

    forward = lattice_ctc_loss


def ctc_loss(
    decoding_graph: Fsa,
    dense_fsa_vec: DenseFsaVec,
    output_beam: float = 10,
    delay_penalty: float = 0.0,
    reduction: str = "sum",
    use_double_scores: bool = True,
    target_lengths: Tensor | None = None,
) -> Any:
    """k2.ctc_loss, which prunes at `output_beam`. `k2grad.ctc_loss` is exact, and faster."""
    loss = CtcLoss(output_beam, reduction, use_double_scores)
    return loss(decoding_graph, dense_fsa_vec, delay_penalty, target_lengths)


class MWERLoss(torch.nn.Module):
    """The expected word errors over an n-best list that is drawn from the lattice."""

    def __init__(
        self, temperature: float = 1.0, use_double_scores: bool = True, reduction: str = "sum"
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.temperature, self.use_double_scores = temperature, use_double_scores
        self.reduction = reduction

    def forward(self, lattice: Fsa, ref_texts: Any, nbest_scale: float, num_paths: int) -> Any:
        nbest = Nbest.from_lattice(lattice, num_paths, self.use_double_scores, nbest_scale)
        references = levenshtein_graph(ref_texts, device=lattice.device)
        hypotheses, utterances = nbest.build_levenshtein_graphs(), nbest.shape.row_ids(1)
        aligned = levenshtein_alignment(references, hypotheses, utterances, sorted_match_ref=True)
        errors = -aligned.get_tot_scores(self.use_double_scores, log_semiring=False)
        scores = RaggedTensor(nbest.shape, nbest.total_scores().values / self.temperature)
        risks = scores.normalize(use_log=True).values.exp() * errors
        if self.reduction == "none":
            return RaggedTensor(nbest.shape, risks)
        return risks.sum() if self.reduction == "sum" else risks.mean()


def mwer_loss(
    lattice: Fsa,
    ref_texts: Any,
    nbest_scale: float = 0.5,
    num_paths: int = 200,
    temperature: float = 1.0,
    use_double_scores: bool = True,
    reduction: str = "sum",
) -> Any:
    loss = MWERLoss(temperature, use_double_scores, reduction)
    return loss(lattice, ref_texts, nbest_scale, num_paths)
