"""k2's CTC and minimum word error losses, on pruned lattices."""

from collections.abc import Sequence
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
    """The function `ctc_loss` as a module.

    Call it as `loss(decoding_graph, dense_fsa_vec, delay_penalty=0.0, target_lengths=None)`. Those
    arguments and the result are as in `ctc_loss`.

    Args:
        output_beam: How far below the best path the lattice keeps a path.
        reduction: "none", "sum" or "mean", as in `ctc_loss`.
        use_double_scores: Whether to add up scores in float64 rather than float32.

    Raises:
        ValueError: If the reduction is unknown.
    """

    def __init__(
        self, output_beam: float, reduction: str = "sum", use_double_scores: bool = True
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.output_beam, self.reduction = output_beam, reduction
        self.use_double_scores = use_double_scores

    forward = lattice_ctc_loss
    """Compute the loss of a decoding graph over a DenseFsaVec, as `ctc_loss` does."""


def ctc_loss(
    decoding_graph: Fsa,
    dense_fsa_vec: DenseFsaVec,
    output_beam: float = 10,
    delay_penalty: float = 0.0,
    reduction: str = "sum",
    use_double_scores: bool = True,
    target_lengths: Tensor | None = None,
) -> Any:
    """Compute the CTC loss as k2 does, from a lattice that is pruned at `output_beam`.

    A segment's loss is minus the log-sum of its lattice's paths, and is inf if there are none.
    `k2grad.ctc_loss` takes the same arguments, and is exact and faster.

    Args:
        decoding_graph: An FsaVec with a graph for each of the S segments, such as the result of
            `ctc_graph`, or one graph for all.
        dense_fsa_vec: The segments of log-probabilities.
        output_beam: How far below the best path the lattice keeps a path.
        delay_penalty: If positive, it favours paths that emit their tokens early. The graph then
            needs plain `aux_labels`, or the attribute `_is_repeat_token_`, to tell where tokens
            start.
        reduction: "none" keeps each segment's loss, and "sum" adds them up. "mean" divides each by
            its target's length, where an empty target counts as 1, and then averages.
        use_double_scores: Whether to add up scores in float64 rather than float32.
        target_lengths: The number of tokens in each target, (S,). Only "mean" uses it.

    Returns:
        A float32 tensor, which is (S,) for "none" and otherwise a scalar.

    Raises:
        ValueError: If the reduction is unknown, "mean" has no `target_lengths`, the graphs and
            segments do not pair up, or a label is not among the classes.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> log_probs = torch.full((1, 2, 2), 0.5).log().requires_grad_()
        >>> dense = k2.DenseFsaVec(log_probs, torch.tensor([[0, 0, 2]], dtype=torch.int32))
        >>> loss = k2.ctc_loss(k2.ctc_graph([[1]]), dense)
        >>> round(loss.item(), 4)  # -log(3 / 4), since 3 of the 4 alignments spell [1]
        0.2877
        >>> loss.backward()
        >>> tuple(log_probs.grad.shape)
        (1, 2, 2)
    """
    loss = CtcLoss(output_beam, reduction, use_double_scores)
    return loss(decoding_graph, dense_fsa_vec, delay_penalty, target_lengths)


class MWERLoss(torch.nn.Module):
    """The function `mwer_loss` as a module: the expected word errors over an n-best list.

    Args:
        temperature: The paths' scores are divided by it before they become probabilities.
        use_double_scores: Whether the errors, and so the loss, are float64 rather than float32.
        reduction: "none", "sum" or "mean", as in `mwer_loss`.

    Raises:
        ValueError: If the reduction is unknown.
    """

    def __init__(
        self, temperature: float = 1.0, use_double_scores: bool = True, reduction: str = "sum"
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.temperature, self.use_double_scores = temperature, use_double_scores
        self.reduction = reduction

    def forward(
        self,
        lattice: Fsa,
        ref_texts: Sequence[Sequence[int]] | RaggedTensor,
        nbest_scale: float,
        num_paths: int,
    ) -> Any:
        """Compute the loss of a batch of lattices.

        Args:
            lattice: An FsaVec with a lattice for each utterance, and words in `aux_labels`.
            ref_texts: The reference words of each utterance, as lists or an int32 ragged tensor.
            nbest_scale: The factor on the scores while paths are drawn.
            num_paths: How many paths to draw from each lattice.

        Returns:
            A scalar tensor, or for "none" a ragged tensor with axes `[utterance][path]`.

        Raises:
            ValueError: If `num_paths` is below 1, or a lattice has a cycle.
        """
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
    ref_texts: Sequence[Sequence[int]] | RaggedTensor,
    nbest_scale: float = 0.5,
    num_paths: int = 200,
    temperature: float = 1.0,
    use_double_scores: bool = True,
    reduction: str = "sum",
) -> Any:
    """Compute the minimum word error rate loss: the expected word errors over an n-best list.

    The list is drawn by `Nbest.from_lattice`. A path's risk is its number of errors times its
    probability among its utterance's paths. Gradients flow back to the lattice's scores.

    Args:
        lattice: An FsaVec with a lattice for each utterance, and words in `aux_labels`.
        ref_texts: The reference words of each utterance, as lists or an int32 ragged tensor.
        nbest_scale: The factor on the scores while paths are drawn. Lower gives more varied paths.
        num_paths: How many paths to draw from each lattice, before repeats are dropped.
        temperature: The paths' scores are divided by it before they become probabilities.
        use_double_scores: Whether the errors, and so the loss, are float64 rather than float32.
        reduction: "none" keeps each path's risk, "sum" adds them up, and "mean" averages over all
            paths, not over utterances.

    Returns:
        A scalar tensor, or for "none" a ragged tensor with axes `[utterance][path]`.

    Raises:
        ValueError: If the reduction is unknown, `num_paths` is below 1, or a lattice has a cycle.
    """
    loss = MWERLoss(temperature, use_double_scores, reduction)
    return loss(lattice, ref_texts, nbest_scale, num_paths)
