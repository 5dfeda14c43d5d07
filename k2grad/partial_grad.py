"""PartialGrad: takes a loss's gradient at once, so that its graph can be freed."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from k2grad.grad_utils import checked_mask, scale_rows
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.checks import as_int, check_floats
from k2grad.runtime.function import Context, Grads, as_function
from k2grad.runtime.versions import backward_hooks, eager

_Loss = Callable[..., tuple[Tensor, Tensor]]
_ROUNDING = 1e-5  # of a GPU's sums, as a share of the largest gradient in a row
_NO_FORWARD_MODE = "PartialGrad has no forward-mode derivative"


class _Conditions:
    """The random state and autocast settings of one moment, to run under again."""

    def __init__(self, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        self._cpu_state = torch.get_rng_state()
        self._gpu_states = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._autocast = {
            kind: self._autocast_of(kind) for kind in {"cpu", *(g.type for g in self._gpus)}
        }

    @staticmethod
    def _autocast_of(kind: str) -> tuple[torch.dtype, bool]:
        if hasattr(torch, "get_autocast_dtype"):
            return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        if kind == "cpu":
            return torch.get_autocast_cpu_dtype(), torch.is_autocast_cpu_enabled()
        return torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(self._gpus),
            torch.enable_grad(),
            contextlib.ExitStack() as stack,
        ):
            torch.set_rng_state(self._cpu_state)
            for gpu, state in zip(self._gpus, self._gpu_states, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            for kind, (dtype, enabled) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


@dataclass
class _Chunk:
    rows: slice
    arguments: tuple[Any, ...]
    conditions: _Conditions
    loss: Tensor
    mask: Tensor
    grad: Tensor | None  # of the input's rows; None where backward must run func again


def _leaves(loss: Tensor) -> list[Tensor]:
    """Every leaf that `loss` depends on, which finds what a closure or an Fsa holds, too."""
    leaves, seen, stack = [loss] if loss.is_leaf else [], set(), [loss.grad_fn]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if node.name().endswith("AccumulateGrad") else []
            stack += [parent for parent, _ in node.next_functions]
    return [leaf for leaf in leaves if leaf.requires_grad]


def _call(func: _Loss, rows: Tensor, arguments: tuple[object, ...]) -> tuple[Tensor, Tensor]:
    result = func(rows.clone(), *arguments)  # func may edit its input
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"PartialGrad's func must return (loss, mask), not {type(result).__name__}")
    checked_mask(result[1], len(rows), result[0], "func's loss")
    if unpack_dual(result[0]).tangent is not None:
        raise NotImplementedError(_NO_FORWARD_MODE)
    return result[0], result[1]


def _grads(
    loss: Tensor, inputs: list[Tensor], weights: Tensor, keep: bool, create_graph: bool = False
) -> list[Any]:
    if not loss.requires_grad:
        return [None] * len(inputs)
    options = {"retain_graph": keep, "create_graph": create_graph}
    return list(torch.autograd.grad(loss, inputs, weights, allow_unused=True, **options))


def _gradient_by_row(loss: Tensor, rows: Tensor, mask: Tensor) -> Tensor | None:
    """Each row's gradient of its own loss. None if a loss reads another row, as in a batch norm."""
    has_rows = len(rows) > 1 and rows.numel() > 0
    grad: Tensor | None = _grads(loss, [rows], torch.ones_like(loss), keep=has_rows)[0]
    if grad is None or not has_rows:
        return grad
    # Where the rows are independent, a weight on a loss scales the gradient of that row alone.
    # A power of two does so with no rounding, under autocast too.
    powers = torch.arange(len(loss), device=loss.device).view_as(loss) % 7
    weights = (-2) ** powers.to(loss.dtype)
    (weighted,) = _grads(loss, [rows], weights, keep=False)
    expected = scale_rows(grad[:, None], weights.reshape(-1, 1), mask != 0)
    sizes, errors = (
        x.abs().reshape(len(rows), -1).amax(1) for x in (expected, weighted - expected)
    )
    return None if (errors > _ROUNDING * sizes).any() else grad


class _Deferred:
    """Gives the chunks' losses their place in the graph."""

    @staticmethod
    def forward(ctx: Context, func: _Loss, chunks: list[_Chunk], *inputs: Tensor) -> Tensor:
        grads = [chunk.grad for chunk in chunks]
        for chunk in chunks:
            chunk.grad = None  # as saved tensors, they are freed after the backward pass
        ctx.func, ctx.chunks = func, chunks
        ctx.save_for_backward(*grads, *inputs)
        return torch.cat([chunk.loss for chunk in chunks])

    @staticmethod
    def backward(ctx: Context, weights: Tensor) -> Grads:
        chunks, saved = ctx.chunks, ctx.saved_tensors
        input_tensor, *parameters = saved[len(chunks) :]
        by_chunk, totals = [], [None] * len(parameters)
        shares = weights.split([len(chunk.loss) for chunk in chunks])
        for chunk, grad, share in zip(chunks, saved, shares, strict=False):
            if grad is not None and not torch.is_grad_enabled():
                by_chunk.append(scale_rows(grad[:, None], share.reshape(-1, 1), chunk.mask != 0))
                continue
            grad, *others = _recompute(ctx.func, chunk, input_tensor, parameters, share)
            by_chunk.append(torch.zeros_like(input_tensor[chunk.rows]) if grad is None else grad)
            totals = [
                b if a is None else a if b is None else a + b
                for a, b in zip(totals, others, strict=True)
            ]
        return None, None, torch.cat(by_chunk) if ctx.needs_input_grad[2] else None, *totals


_deferred = as_function(_Deferred)


@contextlib.contextmanager
def _hooks_off(tensors: list[Tensor]) -> Iterator[None]:
    """Their hooks run when the caller's backward pass reaches them, and must not run twice."""
    found = list(map(backward_hooks, tensors))
    if None in found:
        raise NotImplementedError("on this torch, PartialGrad's func can have no trainable tensors")
    tables = [(table, dict(table)) for table in found if table]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _recompute(
    func: _Loss, chunk: _Chunk, input_tensor: Tensor, parameters: list[Tensor], weights: Tensor
) -> list[Any]:
    is_differentiable = torch.is_grad_enabled()
    with chunk.conditions.restored():
        rows = input_tensor[chunk.rows]
        if not (is_differentiable and rows.requires_grad):
            rows = rows.detach().requires_grad_()
        elif {*map(id, _leaves(rows))} & {*map(id, parameters)}:
            # The gradient below would follow the input to them, and so would the caller's.
            raise NotImplementedError(
                "PartialGrad has no second derivative where func shares parameters with its input"
            )
        loss, _ = _call(func, rows, chunk.arguments)
    if loss.shape != chunk.loss.shape or not torch.allclose(
        loss, chunk.loss, 1e-3, 1e-5, equal_nan=True
    ):
        raise RuntimeError(
            "PartialGrad ran func again for its gradients and got another loss; "
            "something that func reads has changed since the forward call"
        )
    # Kept, since func may read a tensor whose history the caller's graph shares.
    with _hooks_off(parameters):
        return _grads(loss, [rows, *parameters], weights, True, is_differentiable)


def _rows_of(value: object, rows: slice, count: int, name: str) -> Any:
    if value is None:
        return None
    if not isinstance(value, Tensor | list | tuple) or len(value) != count:
        raise ValueError(f"with a chunk_size, {name} must be a tensor or list of {count} rows")
    return value[rows]


def _split(arguments: tuple[object, ...], rows: slice, count: int) -> tuple[Any, ...]:
    if rows == slice(0, count):
        return arguments
    targets, input_lengths, target_lengths = arguments
    lengths = (
        _rows_of(input_lengths, rows, count, "input_lengths"),
        _rows_of(target_lengths, rows, count, "target_lengths"),
    )
    if isinstance(targets, Tensor) and targets.dim() == 1 and target_lengths is not None:
        ends = splits_of(torch.as_tensor(target_lengths).tolist()).tolist()
        if ends[-1] == len(targets):  # concatenated
            return targets[ends[rows.start] : ends[rows.stop]], *lengths
    return _rows_of(targets, rows, count, "targets"), *lengths


class PartialGrad(torch.nn.Module):
    """Wraps a loss over B rows, and takes its gradient at once, so that its graph can be freed.

    The gradients equal plain autograd's, for any weighting of the rows.

    If `func` reads trainable tensors of its own, a row's loss depends on other rows, or the input
    is float16, it runs again in the backward pass, with the same random state and autocast
    settings. Those gradients go straight to the leaves, so a non-leaf tensor that `func` reads from
    outside does not see them pass.

    Args:
        func: Takes `(input_tensor, targets, input_lengths, target_lengths)`, and returns
            `(loss, mask)`. `mask` is (B,), and `loss` has an entry for each of its true entries.
        chunk_size: How many rows `func` gets at a time. By default, all.

    Raises:
        TypeError: `func` is not callable.
        ValueError: `chunk_size` is below 1.

    Examples:
        >>> import torch, k2grad
        >>> def squares(rows, targets, input_lengths, target_lengths):
        ...     return rows.square().sum(1), torch.ones(len(rows), dtype=torch.bool)
        >>> x = torch.tensor([[1.0], [2.0]], requires_grad=True)
        >>> loss, mask = k2grad.PartialGrad(squares, chunk_size=1)(x, None, None, None)
        >>> loss.sum().backward()
        >>> x.grad.tolist()
        [[2.0], [4.0]]
    """

    def __init__(self, func: _Loss, chunk_size: int | None = None) -> None:
        super().__init__()
        if not callable(func):
            raise TypeError(f"func must be callable, not {type(func).__name__}")
        if chunk_size is not None and as_int("chunk_size", chunk_size) < 1:
            raise ValueError(f"chunk_size must be at least 1 row, but is {chunk_size}")
        self.func, self.chunk_size = func, chunk_size

    @eager
    def forward(
        self, input_tensor: Tensor, targets: object, input_lengths: object, target_lengths: object
    ) -> tuple[Tensor, Tensor]:
        """Run `func` on each chunk of rows.

        Args:
            input_tensor: (B, ...): what gets the gradient.
            targets: A tensor or list of B rows, concatenated targets, or None.
            input_lengths: A tensor or list of B rows, or None.
            target_lengths: The same. Without a `chunk_size`, these three may be anything.

        Returns:
            The chunks' losses (M, ...) and their masks (B,), joined. The mask has M true entries.

        Raises:
            TypeError: `func` does not return a loss and a mask.
            ValueError: Those do not fit each other, or an argument cannot be split into chunks.
            NotImplementedError: The input has a forward-mode tangent.
        """
        check_floats("input_tensor", input_tensor)
        if input_tensor.dim() == 0:
            raise ValueError("input_tensor must have at least one axis")
        if unpack_dual(input_tensor).tangent is not None:
            raise NotImplementedError(_NO_FORWARD_MODE)
        count = len(input_tensor)
        step = self.chunk_size or max(count, 1)
        spans = [slice(begin, min(begin + step, count)) for begin in range(0, max(count, 1), step)]
        parts = [_split((targets, input_lengths, target_lengths), rows, count) for rows in spans]
        # Listed even if no row uses them, or DistributedDataParallel would wait for them.
        parameters: dict[int, Tensor] = {id(p): p for p in self.parameters() if p.requires_grad}
        chunks = [
            self._run(input_tensor, rows, part, parameters)
            for rows, part in zip(spans, parts, strict=True)
        ]
        mask = torch.cat([chunk.mask for chunk in chunks])
        return _deferred(self.func, chunks, input_tensor, *parameters.values()), mask

    def _run(
        self, input_tensor: Tensor, rows: slice, arguments: Any, parameters: dict[int, Tensor]
    ) -> _Chunk:
        """Adds the trainable tensors that func reads to `parameters`."""
        conditions = _Conditions(input_tensor.device)
        wanted = input_tensor.requires_grad and torch.is_grad_enabled()
        own = input_tensor[rows].detach().requires_grad_(wanted)
        loss, mask = _call(self.func, own, arguments)
        others = {id(leaf): leaf for leaf in _leaves(loss) if leaf is not own}
        parameters.update(others)
        grad = None
        # An unscaled gradient would underflow in float16.
        if wanted and not others and own.dtype != torch.float16 and loss.shape[1:].numel() == 1:
            grad = _gradient_by_row(loss, own, mask)
        return _Chunk(rows, arguments, conditions, loss.detach(), mask, grad)
