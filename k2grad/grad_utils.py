"""The Functions with which NeMo's k2 losses substitute a gradient."""

from typing import Any

import torch
from torch import Tensor

from k2grad.runtime.checks import (
    as_int,
    as_integers,
    check_floats,
    check_lengths,
    check_reduction,
    check_tensor,
)
from k2grad.runtime.function import refuse_derivative, times
from k2grad.runtime.versions import EagerBackward, eager_on_old_torch


@eager_on_old_torch
def make_non_pad_mask(input_lengths: Tensor, seq_len: int) -> Tensor:
    """(B,) lengths -> a (B, seq_len) mask that is true on real frames, and false on padding.

    Args:
        input_lengths: (B,): the frames of each row.
        seq_len: The padded length.

    Returns:
        A bool tensor, on the device of the lengths.

    Raises:
        ValueError: The lengths are not 1-D, or `seq_len` is negative.

    Examples:
        >>> import torch, k2grad
        >>> k2grad.make_non_pad_mask(torch.tensor([1, 2]), 2).tolist()
        [[True, False], [True, True]]
    """
    lengths = as_integers("input_lengths", input_lengths)
    check_tensor("input_lengths", lengths, 1)
    if as_int("seq_len", seq_len) < 0:
        raise ValueError(f"seq_len cannot be negative, but is {seq_len}")
    return torch.arange(seq_len, device=lengths.device) < lengths[:, None]


class GradExpNormalize(torch.autograd.Function):
    """(B, T, C) log-probabilities -> the same, with the gradient that a `log_softmax` would give.

    Call it as `GradExpNormalize.apply(log_probs, input_lengths, reduction="mean")`.

    Examples:
        >>> import torch, k2grad
        >>> log_probs = torch.full((1, 1, 2), 0.5).log().requires_grad_()
        >>> k2grad.GradExpNormalize.apply(log_probs, torch.tensor([1]), "sum")[0, 0, 0].backward()
        >>> log_probs.grad.tolist()
        [[[0.5, -0.5]]]
    """

    if not hasattr(torch, "func"):  # before torch 2, apply takes no keywords

        @classmethod
        def apply(cls, log_probs: Tensor, input_lengths: Tensor, reduction: str = "mean") -> Any:
            return super().apply(log_probs, input_lengths, reduction)  # type: ignore[no-untyped-call]

    @staticmethod
    @eager_on_old_torch
    def forward(
        ctx: Any, log_probs: Tensor, input_lengths: Tensor, reduction: str = "mean"
    ) -> Tensor:
        """Take the arguments of `apply`.

        Args:
            ctx: Autograd's context, which `apply` supplies.
            log_probs: (B, T, C): rows, frames and classes.
            input_lengths: (B,): the frames of each row.
            reduction: With "sum" or "none", the gradient is that of a `log_softmax`. "mean" also
                divides it by B.

        Returns:
            `log_probs`, unchanged.

        Raises:
            ValueError: The lengths do not fit `log_probs`, or the reduction is unknown.
        """
        check_reduction(reduction)
        check_floats("log_probs", log_probs, 3, "(B, T, C)")
        rows, frames, _ = log_probs.shape
        mask = make_non_pad_mask(input_lengths, frames)
        if len(mask) != rows:
            raise ValueError(
                f"input_lengths has {len(mask)} entries, but log_probs has {rows} rows"
            )
        check_lengths(
            "input_lengths",
            torch.as_tensor(input_lengths).tolist(),
            frames,
            "log_probs has {} frames",
        )
        ctx.save_for_backward(log_probs, mask.to(log_probs.device))
        ctx.reduction = reduction
        return log_probs

    @EagerBackward
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Normalize the gradient. Autograd calls this.

        Args:
            ctx: Autograd's context.
            grad: (B, T, C): the gradient of the result.

        Returns:
            For `log_probs`, `grad - grad.sum(-1, keepdim=True) * p`, where p is `exp(log_probs)` on
                real frames and 0 on padding.
        """
        log_probs, mask = ctx.saved_tensors
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        probs = log_probs.to(wide.dtype).masked_fill(~mask[:, :, None], -torch.inf).exp()
        result = wide - times(wide.sum(-1, keepdim=True), probs)
        return result / len(result) if ctx.reduction == "mean" else result, None, None


def checked_mask(mask: Tensor, rows: int, output: Tensor, output_name: str) -> Tensor:
    """A bool copy of a mask over `rows` rows, which has a true entry for each row of `output`."""
    check_tensor("mask", mask, 1)
    check_floats(output_name, output)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"mask must be a bool or integer tensor, not {mask.dtype}")
    if len(mask) != rows:
        raise ValueError(f"mask has {len(mask)} entries, but the input has {rows} rows")
    mask = mask != 0
    if output.shape[:1] != (int(mask.sum()),):
        raise ValueError(
            f"{output_name} must have an entry for each of the mask's {int(mask.sum())} true rows, "
            f"but has shape {tuple(output.shape)}"
        )
    return mask


def scale_rows(jacobian: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """(B, E, ...) and (M, E) -> (B, ...): each row's weighted sum over E; 0 outside the mask."""
    dtype = torch.promote_types(torch.promote_types(jacobian.dtype, weights.dtype), torch.float32)
    padded = weights.new_zeros((len(mask), weights.shape[1]), dtype=dtype)
    padded = padded.index_put((mask.to(weights.device),), weights.to(dtype))
    factors = padded.to(jacobian.device).view(*padded.shape, *[1] * (jacobian.dim() - 2))
    return times(jacobian.to(dtype), factors).sum(1)


def _as_jacobian(grad: Tensor, input_shape: torch.Size, extra: torch.Size) -> Tensor:
    rows, features = input_shape[0], input_shape[1:]
    if grad.shape == (rows, *extra, *features) or (
        grad.shape == input_shape and extra.numel() == 1
    ):
        return grad.reshape(rows, extra.numel(), *features)
    if grad.shape == (*input_shape, *extra):
        return grad.reshape(*input_shape, extra.numel()).movedim(-1, 1)
    raise ValueError(
        f"grad must have shape {(rows, *extra, *features)} to fit input_tensor and output_tensor, "
        f"but has {tuple(grad.shape)}"
    )


class GradInsert(torch.autograd.Function):
    """A (B, ...) input and an (M, ...) output -> that output, with a gradient that you supply.

    Call it as `GradInsert.apply(input_tensor, output_tensor, grad, mask)`. It has no second
    derivative.

    Examples:
        >>> import torch, k2grad
        >>> x = torch.ones(2, 1, requires_grad=True)
        >>> grad, mask = torch.tensor([[3.0], [4.0]]), torch.tensor([True, False])
        >>> k2grad.GradInsert.apply(x, torch.tensor([7.0]), grad, mask).sum().backward()
        >>> x.grad.tolist()
        [[3.0], [0.0]]
    """

    @staticmethod
    @eager_on_old_torch
    def forward(
        ctx: Any, input_tensor: Tensor, output_tensor: Tensor, grad: Tensor, mask: Tensor
    ) -> Tensor:
        """Take the arguments of `apply`. `*I` and `*E` stand for any further axes.

        Args:
            ctx: Autograd's context, which `apply` supplies.
            input_tensor: `(B, *I)`: what gets the gradient.
            output_tensor: `(M, *E)`: a row for each true entry of the mask.
            grad: `(B, *E, *I)`: the derivative of each row's output for that row's input. It may be
                `(B, *I)` if the output has one value a row.
            mask: (B,): which rows have an output.

        Returns:
            A copy of `output_tensor`.

        Raises:
            ValueError: The shapes do not fit each other, or the mask.
        """
        check_floats("input_tensor", input_tensor)
        check_floats("grad", grad)
        if input_tensor.dim() == 0:
            raise ValueError("input_tensor must have at least one axis")
        mask = checked_mask(mask, len(input_tensor), output_tensor, "output_tensor")
        jacobian = _as_jacobian(grad.detach(), input_tensor.shape, output_tensor.shape[1:])
        ctx.save_for_backward(input_tensor, jacobian, mask)
        return output_tensor.clone()

    @EagerBackward
    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Any:
        """Weigh the stored gradient. Autograd calls this.

        Args:
            ctx: Autograd's context.
            weights: `(M, *E)`: the gradient of the result.

        Returns:
            The gradient of `input_tensor`, which is exactly 0 in the rows outside the mask.
        """
        input_tensor, jacobian, mask = ctx.saved_tensors
        grad = scale_rows(jacobian, weights.reshape(len(weights), jacobian.shape[1]), mask)
        if torch.is_grad_enabled():
            grad = grad + refuse_derivative(
                "GradInsert was given no second derivative", input_tensor
            )
        return grad.to(input_tensor.device), None, None, None
