"""The losses of NeMo's speech models. Pickled models hold these classes' names."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from k2grad.nn import functional
from k2grad.toolkits.common import is_a, name_of, reduce

MODELS = ("nemo.EncDecRNNTModel", "nemo.EncDecCTCModel")
# The options of each loss that NeMo's RNNTLoss may wrap.
_OPTIONS = {
    "nemo.RNNTLossNumba": "blank fastemit_lambda clamp",
    "nemo.RNNTLossPytorch": "blank",
    "nemo.TDTLossNumba": "blank fastemit_lambda clamp durations sigma omega",
    "nemo.TDTLossPytorch": "blank durations sigma",
}
_NOT_OPTIONS = ("training", "reduction", "loss", "n_durations")


class TransducerLoss(Module):
    """(N, T, U + 1, C + D) logits -> (N,) losses, which NeMo's RNNTLoss reduces."""

    def __init__(
        self,
        blank: int,
        fastemit_lambda: float = 0.0,
        clamp: float = 0.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
        omega: float | None = None,
    ) -> None:
        super().__init__()
        self.blank, self.reduction = blank, None  # NeMo reads and assigns `reduction` in each call
        self.fastemit_lambda, self.clamp = fastemit_lambda, clamp
        self.durations = None if durations is None else list(durations)
        self.sigma, self.omega = sigma, omega

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        classes = acts.shape[-1] - len(self.durations or ())
        # NeMo's RNN-T has code of its own for the CPU, which differs in the two ways below.
        is_cpu_code = self.durations is None and not acts.is_cuda
        is_clamped = self.clamp > 0 and acts.requires_grad and torch.is_grad_enabled()
        logits = acts.view_as(acts) if is_clamped else acts  # the hook is for this use alone
        # Drawn as NeMo draws it, so that a seeded run takes the same turns.
        is_plain = self.omega is not None and random.uniform(0, 1) < self.omega
        rest = labels, act_lens, label_lens
        options: dict[str, Any] = {"blank": self.blank, "fastemit_lambda": self.fastemit_lambda}
        if self.durations is None or is_plain:
            tokens = logits[..., :classes] if is_plain else logits
            losses = functional.rnnt_loss(tokens, *rest, reduction="none", **options)
        else:
            options["sigma"] = self.sigma
            losses = functional.tdt_loss(logits, *rest, self.durations, reduction="none", **options)
        if is_clamped:
            _clamp_gradient(logits, classes, losses, self.clamp, is_scaled=not is_cpu_code)
        if self.fastemit_lambda and (acts.requires_grad or not is_cpu_code):
            # NeMo reports 1 + lambda times the loss, and does not scale the gradient by that.
            return losses + self.fastemit_lambda * losses.detach()
        return losses


def _clamp_gradient(
    logits: Tensor, classes: int, losses: Tensor, limit: float, is_scaled: bool
) -> None:
    """Bound the token logits' gradient by `limit`, if `is_scaled` times that of the row's loss."""
    bounds = []

    def note(grad: Tensor) -> None:
        bounds.append(limit * (grad.abs() if is_scaled else torch.ones_like(grad)))

    def clamp(grad: Tensor) -> Tensor:
        bound, result = bounds.pop().to(grad).view(-1, 1, 1, 1), grad.clone()
        result[..., :classes].clamp_(-bound, bound)
        return result

    losses.register_hook(note)
    logits.register_hook(clamp)


class CTCLoss(Module):
    """(N, T, C) log-probabilities -> the CTC loss, with the keywords of NeMo's CTCLoss."""

    def __init__(self, blank: int, config_reduction: str, zero_infinity: bool) -> None:
        super().__init__()
        self.blank, self.zero_infinity = blank, zero_infinity
        self.config_reduction = config_reduction

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        is_torch_mean = self.config_reduction == "mean"  # which counts an empty target as 1
        losses = functional.ctc_loss(
            log_probs.transpose(0, 1),
            targets.long(),
            input_lengths.long(),
            target_lengths.long(),
            self.blank,
            "mean" if is_torch_mean else "none",
            self.zero_infinity,
        )
        return losses if is_torch_mean else reduce(losses, target_lengths, self.config_reduction)


def changes(model: Module) -> Iterator[tuple[Module, str, object]]:
    """The attributes to set in one of `MODELS`. A fused joint holds the same RNNTLoss."""
    if is_a(getattr(model, "joint", None), "nemo.SampledRNNTJoint"):
        raise ValueError(
            "k2grad does not take NeMo's SampledRNNTJoint, which can turn a target's token into "
            "the blank; use RNNTJoint"
        )
    for name in ("loss", "ctc_loss") if hasattr(model, "ctc_loss") else ("loss",):
        loss = getattr(model, name)
        if name_of(type(loss)) == "nemo.RNNTLoss":
            yield loss, "_loss", _transducer_loss(loss._loss)
            yield loss, "_force_float32", False  # k2grad widens as it reads, with no copy
        elif name_of(type(loss)) == "nemo.CTCLoss" or isinstance(loss, CTCLoss):
            yield model, name, CTCLoss(loss.blank, loss.config_reduction, loss.zero_infinity)
        else:
            raise ValueError(f"k2grad does not know this model's {name}, {type(loss).__name__}")


def _transducer_loss(theirs: Module) -> Module:
    if isinstance(theirs, TransducerLoss):
        return theirs
    kind = type(theirs).__name__
    if name_of(type(theirs)) not in _OPTIONS:
        raise ValueError(
            f"k2grad does not know the loss {kind}; it replaces those whose loss_name is default, "
            "warprnnt_numba, pytorch, tdt or tdt_pytorch"
        )
    known = _OPTIONS[name_of(type(theirs))].split()
    for name in vars(theirs):
        if name[0] != "_" and name not in (*known, *_NOT_OPTIONS):
            raise ValueError(f"k2grad does not know the option {name} of {kind}")
    return TransducerLoss(**{name: getattr(theirs, name) for name in known})
