"""index_add, index_select and index_and_sum. In an index, -1 means "no source"."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.index import routes
from k2grad.ops.index.routes import checked_copy, sum_rows
from k2grad.runtime.checks import check_same_device, check_tensor
from k2grad.runtime.devices import on_host
from k2grad.runtime.function import Context, as_function, needs_autograd
from k2grad.runtime.k2_types import RaggedTensor
from k2grad.runtime.operators import differentiable_operator, opaque_operator
from k2grad.runtime.versions import eager, eager_on_old_torch, is_compiling, is_transformed
from k2grad.runtime.waits import ask, is_trusted, trusting


def check_index(name: str, index: Tensor, data_name: str, data: Tensor) -> None:
    """Check all but the range."""
    check_tensor(data_name, data)
    if data.dim() == 0:
        raise ValueError(f"{data_name} must have at least one axis")
    check_tensor(name, index, 1)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, not {index.dtype}")
    check_same_device(name, index, data_name, data)


def ragged_parts(name: str, ragged: Any) -> tuple[Tensor, Tensor, int]:
    """The values, row ids and row count of a ragged tensor with two axes."""
    if not hasattr(ragged, "num_axes") or not isinstance(getattr(ragged, "values", None), Tensor):
        raise TypeError(f"{name} must be a RaggedTensor, not {type(ragged).__name__}")
    if ragged.num_axes != 2:
        raise ValueError(f"{name} must have 2 axes, but has {ragged.num_axes}")
    return ragged.values, ragged.shape.row_ids(1), ragged.dim0


def ragged_map(
    name: str,
    ragged: RaggedTensor,
    data_name: str,
    data: Tensor,
    keep: Callable[[str, Tensor, int], Tensor],
) -> tuple[Tensor, Tensor, int]:
    """`ragged_parts` of rows of indexes into `data`, each passed through `keep` to check it."""
    values, row_ids, num_rows = ragged_parts(name, ragged)
    check_index(f"{name}.values", values, data_name, data)
    ranges = (
        (f"{name}.values", values, data.shape[0]),
        (f"the row ids of {name}", row_ids, num_rows),
    )
    if on_host(data) or is_trusted() or is_transformed():
        return keep(*ranges[0]), keep(*ranges[1]), num_rows
    ask(*(routes.range_question(*each) for each in ranges))
    with trusting():
        return keep(*ranges[0]), keep(*ranges[1]), num_rows


_checked_copy_op = opaque_operator(
    "_checked_copy(str name, Tensor index, SymInt size) -> Tensor",
    checked_copy,
    lambda name, index, size: index.new_empty(index.shape),
)
_select_op = opaque_operator(
    "_select_rows(Tensor src, Tensor index, Scalar default) -> Tensor",
    routes.select,
    lambda src, index, default: src.new_empty((index.shape[0], *src.shape[1:])),
)
_sum_op = opaque_operator(
    "_sum_rows(Tensor index, Tensor value, SymInt size) -> Tensor",
    sum_rows,
    lambda index, value, size: value.new_empty((size, *value.shape[1:])),
)


# Each of these two is the other's backward pass, so derivatives of every order are right.
# `traced` sends the work through the operators above.
class _Gather:
    @staticmethod
    def forward(src: Tensor, index: Tensor, default: float, traced: bool) -> Tensor:
        return (_select_op if traced else routes.select)(src, index, default)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.size, ctx.traced = inputs[0].shape[0], inputs[3]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return scatter(ctx.saved_tensors[0], grad, ctx.size, ctx.traced), None, None, None


class _Scatter:
    @staticmethod
    def forward(index: Tensor, value: Tensor, size: int, traced: bool) -> Tensor:
        return (_sum_op if traced else sum_rows)(index, value, size)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.traced = inputs[3]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, gather(grad, ctx.saved_tensors[0], 0, ctx.traced), None, None


class _CheckedCopy:
    """A Function only so that it sees plain tensors under torch.func."""

    forward = staticmethod(checked_copy)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[None, ...]:
        return None, None, None


_gather, _scatter, _checked_copy = map(as_function, (_Gather, _Scatter, _CheckedCopy))


def gather(src: Tensor, index: Tensor, default: float = 0, traced: bool = False) -> Tensor:
    """index_select, for an index that is in range and that nobody will edit."""
    if not traced and not needs_autograd(src):
        return routes.select(src, index, default)
    result: Tensor = _gather(src, index, default, traced)
    return result


def scatter(index: Tensor, value: Tensor, size: int, traced: bool = False) -> Tensor:
    """index_add into `size` rows of zeros, for an index as in `gather`."""
    if not traced and not needs_autograd(value):
        return sum_rows(index, value, size)
    result: Tensor = _scatter(index, value, size, traced)
    return result


def _trusted(name: str, index: Tensor, size: int, data: Tensor, traced: bool = False) -> Tensor:
    """`index`, checked, and copied if a backward pass for `data` will need it."""
    if not traced and not needs_autograd(data):
        routes.check_range(name, index, size)
        return index
    copy = _checked_copy_op if traced else _checked_copy if is_transformed() else checked_copy
    result: Tensor = copy(name, index, size)
    return result


def _select(src: Tensor, index: Tensor, default: float, traced: bool = True) -> Tensor:
    return gather(src, _trusted("index", index, src.shape[0], src, traced), default, traced)


def _sum(index: Tensor, value: Tensor, size: int, traced: bool = True) -> Tensor:
    return scatter(_trusted("index", index, size, value, traced), value, size, traced)


def _check_select(src: Tensor, index: Tensor, default_value: float) -> float:
    check_index("index", index, "src", src)
    if src.dim() > 1:
        return 0
    if not default_value or src.is_floating_point() or src.is_complex() or src.dtype == torch.bool:
        return default_value
    if not torch.iinfo(src.dtype).min <= default_value <= torch.iinfo(src.dtype).max:
        raise ValueError(f"default_value {default_value} does not fit {src.dtype}")
    return int(default_value)


def _check_add(index: Tensor, value: Tensor, in_out: Tensor) -> None:
    check_index("index", index, "value", value)
    check_index("index", index, "in_out", in_out)
    if value.dtype != in_out.dtype:
        raise TypeError(f"value has dtype {value.dtype}, but in_out has {in_out.dtype}")
    if value.shape[0] != index.shape[0] or value.shape[1:] != in_out.shape[1:]:
        raise ValueError(
            f"value must have shape {(index.shape[0], *in_out.shape[1:])} to fit index and "
            f"in_out, but has {tuple(value.shape)}"
        )


def _widened(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def _index_add_out_of_place(index: Tensor, value: Tensor, base: Tensor) -> Tensor:
    _check_add(index, value, base)
    return (base + _sum(index, _widened(value), base.shape[0])).to(base.dtype)


_index_select_op = differentiable_operator(
    "index_select(Tensor src, Tensor index, Scalar default_value=0) -> Tensor",
    lambda src, index, default=0: _select(src, index, _check_select(src, index, default)),
)
_index_add_op = differentiable_operator(
    "index_add(Tensor index, Tensor value, Tensor base) -> Tensor", _index_add_out_of_place
)

_trusted_rows_op = differentiable_operator(
    "_trusted_rows(Tensor src, Tensor index) -> Tensor",
    lambda src, index: gather(src, index, traced=True),
)


def trusted_rows(src: Tensor, index: Tensor) -> Tensor:
    """`gather`, for a caller that torch.compile may be tracing."""
    rows: Tensor = (_trusted_rows_op if is_compiling() else gather)(src, index)
    return rows


@eager_on_old_torch
def index_select(src: Tensor, index: Tensor, default_value: float = 0) -> Tensor:
    """(n, ...) values and an (m,) index -> (m, ...): `src[index[i]]`, where -1 means no source.

    Args:
        src: (n, ...), of any dtype. Gradients reach it.
        index: (m,), int32 or int64, on the device of `src`.
        default_value: The result for -1. As in k2, only a 1-D `src` uses it, and others get 0.

    Returns:
        A new tensor, in the dtype of `src`.

    Raises:
        IndexError: An entry of `index` is below -1, or is n or more.
        TypeError: `index` has another dtype.
        ValueError: The devices differ, or `default_value` does not fit the dtype.

    Examples:
        >>> import torch, k2grad
        >>> k2grad.index_select(torch.tensor([1.0, 2.0]), torch.tensor([1, -1, 1])).tolist()
        [2.0, 0.0, 2.0]
    """
    if is_compiling():
        result: Tensor = _index_select_op(src, index, default_value)
        return result
    return _select(src, index, _check_select(src, index, default_value), traced=False)


def _span(x: Tensor) -> tuple[int, int]:
    size = x.numel()
    if not x.is_contiguous():
        size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return (begin := x.data_ptr()), begin + size * x.element_size()


def _overlaps(target: Tensor, *others: Tensor) -> bool:
    begin, end = _span(target)
    return any(begin < stop and start < end for start, stop in map(_span, others))


@eager_on_old_torch
def index_add(index: Tensor, value: Tensor, in_out: Tensor) -> None:
    """Add (m, ...) values to an (n, ...) tensor in place: `in_out[index[i]] += value[i]`.

    Autograd records it like any in-place operation. After an error, nothing has been written.

    Args:
        index: (m,), int32 or int64. The values at -1 are skipped.
        value: (m, ...), with the dtype and device of `in_out`.
        in_out: (n, ...): the sums are added to it.

    Raises:
        IndexError: An entry of `index` is below -1, or is n or more.
        TypeError: The dtypes do not fit.
        ValueError: The shapes or devices do not fit, or `in_out` cannot be written in place.

    Examples:
        >>> import torch, k2grad
        >>> sums = torch.zeros(2)
        >>> k2grad.index_add(torch.tensor([1, -1, 1]), torch.tensor([1.0, 2.0, 4.0]), sums)
        >>> sums.tolist()
        [0.0, 5.0]
    """
    if is_compiling():
        in_out.copy_(_index_add_op(index, value, in_out))
        return
    _check_add(index, value, in_out)
    is_contiguous = in_out.is_contiguous()  # as any empty tensor is
    if not is_contiguous and any(
        n > 1 and not s for n, s in zip(in_out.shape, in_out.stride(), strict=True)
    ):
        raise ValueError("in_out is expanded, so its entries share memory; clone it first")
    if in_out.requires_grad and in_out.is_leaf and torch.is_grad_enabled():
        raise ValueError("in_out is a leaf that requires grad; clone it, or use torch.no_grad()")
    if needs_autograd(value) or needs_autograd(in_out):
        in_out.add_(_sum(index, _widened(value), len(in_out), traced=False))
        return
    routes.check_range("index", index, in_out.shape[0])
    if is_contiguous and not _overlaps(in_out, value, index):
        in_out[:0].zero_()  # tells autograd of a write that it cannot see
        routes.add(index, value, in_out)
    else:
        result = in_out.clone(memory_format=torch.contiguous_format)
        routes.add(index, value, result)
        in_out.copy_(result)


@eager
def index_and_sum(src: Tensor, indexes: RaggedTensor) -> Tensor:
    """(n, ...) values and m rows of indexes -> (m, ...): the sum of the values in each row.

    Args:
        src: (n, ...). Gradients reach it.
        indexes: A ragged tensor with two axes, of indexes into `src`. -1 adds nothing.

    Returns:
        A sum for each row. That of an empty row is 0.

    Raises:
        IndexError: An index is below -1, or is n or more.
        TypeError: `indexes` is no ragged tensor of integers.

    Examples:
        >>> import torch, k2grad
        >>> rows = k2grad.get_backend().RaggedTensor([[0, 1], [], [1]])
        >>> k2grad.index_and_sum(torch.tensor([1.0, 2.0]), rows).tolist()
        [3.0, 0.0, 2.0]
    """
    keep = functools.partial(_trusted, data=src)
    values, row_ids, num_rows = ragged_map("indexes", indexes, "src", src, keep)
    return scatter(row_ids, gather(src, values), num_rows)


def compose_arc_maps(step1_arc_map: Tensor, step2_arc_map: Tensor) -> Tensor:
    """The arc maps of two steps -> the map from the second step's output to the first one's input.

    Args:
        step1_arc_map: (m,): for each arc that the first step made, its source, or -1.
        step2_arc_map: (k,): for each arc that the second step made, one of those m, or -1.

    Returns:
        (k,) indexes, with -1 where either step has no source.

    Raises:
        IndexError: An entry of the second map is below -1, or is m or more.
    """
    return index_select(step1_arc_map, step2_arc_map, default_value=-1)
