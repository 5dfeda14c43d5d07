"""The losses of transformers' Parakeet models, with the keywords of `model.loss_function`.

Pickled models hold these functions' names. Like the toolkit's, they pass over other keywords:
a model hands its loss all that `forward` was given.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from k2grad.nn import functional
from k2grad.runtime.versions import is_compiling
from k2grad.toolkits.common import name_of, reduce

_VIEW_NODES = ("Alias", "ReshapeAlias", "Slice", "Squeeze", "View")


def tdt_loss(
    token_logits: Tensor,
    duration_logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **kwargs: object,
) -> Tensor:
    """(N, T, U + 1, C) and (N, T, U + 1, D) logits -> the token-and-duration loss."""
    if duration_logits.shape[-1] != len(durations):
        raise ValueError(
            f"the model has {duration_logits.shape[-1]} duration logits, but its durations are "
            f"{list(durations)}"
        )
    losses = functional.tdt_loss(
        _joined(token_logits, duration_logits),
        labels,
        logit_lengths,
        label_lengths,
        durations,
        blank=blank_token_id,
        sigma=sigma,
        reduction="none",
    )
    return reduce(losses, label_lengths, reduction)


def rnnt_loss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **kwargs: object,
) -> Tensor:
    """(N, T, U + 1, C) logits -> the transducer loss."""
    losses = functional.rnnt_loss(
        logits, labels, logit_lengths, label_lengths, blank_token_id, reduction="none"
    )
    return reduce(losses, label_lengths, reduction)


def ctc_loss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = -100,
    **kwargs: object,
) -> Tensor:
    """(N, T, C) logits -> the CTC loss. Labels that are the blank or `ignore_index` are skipped."""
    is_token = (labels != ignore_index) & (labels != blank_token_id)
    return functional.ctc_loss(
        logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1),
        labels[is_token],
        logit_lengths,
        is_token.sum(-1),
        blank_token_id,
        reduction,
        zero_infinity,
    )


# The toolkit's loss for each model, and ours. A TDT model is also an RNN-T one, so it comes first.
MODELS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "transformers.ParakeetForTDT": ("transformers.ParakeetForTDTLoss", tdt_loss),
    "transformers.ParakeetForRNNT": ("transformers.ParakeetForRNNTLoss", rnnt_loss),
    "transformers.ParakeetForCTC": ("transformers.ForCTCLoss", ctc_loss),
}


def loss_function_for(model: torch.nn.Module) -> Callable[..., Tensor]:
    """Our loss for one of `MODELS`, once it is sure that the model will call it as its own."""
    for kind in type(model).__mro__:
        if "forward" in vars(kind):
            names = inspect.unwrap(vars(kind)["forward"]).__code__.co_names
            if "loss_function" in names:
                break
            if "forward" not in names:  # as in super().forward
                raise ValueError(
                    f"{kind.__name__}.forward does not call self.loss_function, so its loss "
                    "cannot be set; upgrade transformers, or call a loss of k2grad.nn there"
                )
    expected, ours = next(
        MODELS[name] for name in map(name_of, type(model).__mro__) if name in MODELS
    )
    theirs = cast(Callable[..., Tensor], model.loss_function)
    if theirs is not ours and name_of(theirs) != expected:
        raise ValueError(
            f"apply_to replaces {expected}, but this model's loss_function is {theirs!r}"
        )
    known = inspect.signature(ours).parameters
    for name, option in inspect.signature(theirs).parameters.items():
        if name not in known or option.default != known[name].default:
            raise ValueError(f"k2grad does not know the option `{option}` of {expected}")
    return ours


def _joined(tokens: Tensor, durations: Tensor) -> Tensor:
    """The two side by side, with no copy if they are the two slices of one tensor."""
    base = None if is_compiling() else tokens._base
    size = tokens.numel() + durations.numel()
    if base is not None and base.is_contiguous() and base.numel() == size > 0:
        whole, classes = base.view(*tokens.shape[:-1], -1), tokens.shape[-1]
        parts = (tokens, whole[..., :classes]), (durations, whole[..., classes:])
        if all(x.is_set_to(part) and _passes_gradient_to(base, x) for x, part in parts):
            return whole
    return torch.cat([tokens, durations], dim=-1)


def _passes_gradient_to(base: Tensor, view: Tensor) -> bool:
    """Whether only torch's own views lie between. A custom Function can return a view too."""
    if not base.requires_grad:
        return not view.requires_grad
    node = view.grad_fn
    while node is not None and node is not base.grad_fn:
        if node.name().partition("Backward")[0] not in _VIEW_NODES:
            return getattr(node, "variable", None) is base
        node = node.next_functions[0][0]
    return node is not None
