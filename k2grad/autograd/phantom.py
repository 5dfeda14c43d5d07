"""The phantom Functions: they give an Fsa's scores a history, and compute nothing.

An FSA algorithm copies or adds up scores, so its result is linear in them, with weights of 0 and 1
that its arc maps list. The backward pass is the transpose: the same maps, read the other way.

    result[i] = source[map[i]]    =>    d source[j] = sum of d result[i], where map[i] == j

A small change of the scores does not change which arcs are kept, but at a tie or at the edge of a
beam. So this is the whole derivative.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.backend.lookup import backend_of
from k2grad.ops.index.functions import check_index, gather, ragged_map, scatter
from k2grad.ops.index.routes import checked_copy, sum_rows
from k2grad.runtime.checks import check_floats, check_same_device
from k2grad.runtime.function import Context, as_function
from k2grad.runtime.k2_types import Fsa, RaggedTensor
from k2grad.runtime.versions import eager, variable_reader

_asked_to_verify = variable_reader("K2GRAD_VERIFY")


class Source(NamedTuple):
    """Scores that are added into an Fsa's arcs. Its maps are checked, and nobody edits them."""

    scores: Tensor
    arc_map: Tensor | None = None  # into the flattened scores; None is the identity
    row_ids: Tensor | None = None  # the arc of each entry of a ragged map


class _Phantom:
    """Sends the gradient of an Fsa's scores back to each of their sources."""

    @staticmethod
    def forward(ctx: Context, result: tuple[Tensor, Sequence[Source]], *sources: Tensor) -> Tensor:
        # Hidden in a tuple, the Fsa's old scores are no input and leave no trace in the graph.
        scores, described = result
        ctx.sources = [(x.shape, x.dtype, arc_map, row_ids) for x, arc_map, row_ids in described]
        return scores.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None]
        for needed, source in zip(ctx.needs_input_grad[1:], ctx.sources, strict=True):
            grads.append(_send_back(grad, *source) if needed else None)
        return tuple(grads)


def _send_back(
    grad: Tensor,
    shape: torch.Size,
    dtype: torch.dtype,
    arc_map: Tensor | None,
    row_ids: Tensor | None,
) -> Tensor:
    """Autograd converts the result to the source's dtype."""
    if dtype is torch.float64:
        grad = grad.double()
    if row_ids is not None:
        grad = gather(grad, row_ids)
    if arc_map is not None:
        grad = scatter(arc_map, grad, shape.numel())
    return grad if len(shape) == 1 else grad.view(shape)


_phantom: Callable[..., Tensor] = as_function(_Phantom)


def attach(fsa: Fsa, sources: Sequence[Source]) -> None:
    """Declare that `fsa.scores` is the sum of the sources."""
    scores = (backend := backend_of("fsa", fsa)).read_scores(fsa)
    # A new tensor on the same memory, since the old one may be the caller's own.
    if isinstance(scores, torch.nn.Parameter):  # which a later `fsa.scores *= x` must not reach
        scores = scores.detach().clone()
    backend.replace_scores(fsa, _phantom((scores, sources), *[source[0] for source in sources]))


def phantom_intersect_scores(
    lattice: Fsa, a_scores: Tensor, arc_map_a: Tensor, b_scores: Tensor, arc_map_b: Tensor
) -> None:
    """The backward pass of an intersection, each of whose arcs pairs an arc of `a` with one of `b`.

        lattice[i] = a[arc_map_a[i]] + b[arc_map_b[i]]

    So arc i's gradient is added to both. If the loss is the lattice's log total, that gradient is
    the arc's posterior. Where `b` is dense, its arcs are a frame's classes, and the sum over the
    lattice's arcs that use one is that class's occupancy: the gradient of CTC and of LF-MMI.
    """
    attach(lattice, [Source(a_scores, arc_map_a), Source(b_scores, arc_map_b)])


def _declare(fsa: Fsa, source: Source, count: int, described: str, verify: bool) -> None:
    scores = backend_of("fsa", fsa).read_scores(fsa)
    check_same_device("scores_value", source.scores, "fsa", scores)
    if count != scores.shape[0]:
        raise ValueError(f"{described.format(count)}, but fsa has {len(scores)} arcs")
    if verify or _asked_to_verify() not in ("", "0", "false"):
        _verify(scores.detach().double(), source)
    attach(fsa, [source])


def _verify(actual: Tensor, source: Source) -> None:
    claimed = source.scores.detach().double()
    if source.arc_map is not None:
        claimed = gather(claimed, source.arc_map)
    size = claimed.abs()
    if source.row_ids is not None:
        claimed, size = (sum_rows(source.row_ids, x, len(actual)) for x in (claimed, size))
    close = ((actual - claimed).abs() <= 1e-5 * size + 1e-6) & claimed.isfinite()
    wrong = ~(close | (actual == claimed) | (actual.isnan() & claimed.isnan()))
    if wrong.any():
        arc = int(wrong.nonzero()[0])
        raise ValueError(
            f"arc {arc} has score {actual[arc]:.7g}, but scores_value gives it "
            f"{claimed[arc]:.7g}, so the gradient would be wrong; is this the right source and map?"
        )


@eager
def phantom_set_scores_to(fsa: Fsa, scores_value: Tensor, *, verify: bool = False) -> None:
    """Declare that `fsa.scores` (arcs,) equals `scores_value`, so that gradients reach that tensor.

    Nothing is computed: the scores keep their values, and get a backward pass.

    Args:
        fsa: The graph whose scores are already right.
        scores_value: (arcs,): a tensor with the same values, and with the history that they lack.
        verify: Whether to check the claim. `K2GRAD_VERIFY=1` does so for every call.

    Raises:
        ValueError: The sizes or devices differ, or the check finds the claim false.

    Examples:
        >>> import torch, k2grad
        >>> fsa = k2grad.get_backend().Fsa.from_str("0 1 -1 0.5 \\n 1")
        >>> source = torch.tensor([0.5], requires_grad=True)
        >>> k2grad.phantom_set_scores_to(fsa, source, verify=True)
        >>> (3 * fsa.scores).sum().backward()
        >>> source.grad.tolist()
        [3.0]
    """
    check_floats("scores_value", scores_value, 1)
    _declare(fsa, Source(scores_value), scores_value.numel(), "scores_value has {} entries", verify)


@eager
def phantom_index_select_scores(
    fsa: Fsa, scores_value: Tensor, arc_map: Tensor, *, verify: bool = False
) -> None:
    """Declare that `fsa.scores[i]` is `scores_value[arc_map[i]]`, for an arc map (arcs,).

    Nothing is computed: the scores keep their values, and get a backward pass through the map.

    Args:
        fsa: The graph that an algorithm made, whose scores are already right.
        scores_value: (n,): the scores of the algorithm's input.
        arc_map: (arcs,), int32 or int64: where each arc came from. -1 is no source, and score 0.
        verify: Whether to check the claim. `K2GRAD_VERIFY=1` does so for every call.

    Raises:
        IndexError: An entry of the map is below -1, or past the source.
        ValueError: The sizes or devices differ, or the check finds the claim false.

    Examples:
        >>> import torch, k2grad
        >>> fsa = k2grad.get_backend().Fsa.from_str("0 1 1 0.5 \\n 0 1 2 0.5 \\n 1 2 -1 0 \\n 2")
        >>> source = torch.tensor([0.25, 0.5], requires_grad=True)
        >>> k2grad.phantom_index_select_scores(fsa, source, torch.tensor([1, 1, -1]), verify=True)
        >>> fsa.scores.sum().backward()
        >>> source.grad.tolist()
        [0.0, 2.0]
    """
    check_floats("scores_value", scores_value, 1)
    check_index("arc_map", arc_map, "scores_value", scores_value)
    source = Source(scores_value, checked_copy("arc_map", arc_map, scores_value.shape[0]))
    _declare(fsa, source, arc_map.shape[0], "arc_map has {} entries", verify)


@eager
def phantom_index_and_sum_scores(
    fsa: Fsa, scores_value: Tensor, arc_map: RaggedTensor, *, verify: bool = False
) -> None:
    """Declare that `fsa.scores[i]` is the sum of `scores_value` over row i of a ragged arc map.

    Nothing is computed: the scores keep their values, and get a backward pass through the map.

    Args:
        fsa: The graph that an algorithm made, whose scores are already right.
        scores_value: (n,): the scores of the algorithm's input.
        arc_map: A row for each arc, which lists the input's arcs that it stands for.
        verify: Whether to check the claim. `K2GRAD_VERIFY=1` does so for every call.

    Raises:
        IndexError: An entry of the map is below -1, or past the source.
        ValueError: The sizes or devices differ, or the check finds the claim false.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> fsa = k2.Fsa.from_str("0 1 -1 0.75 \\n 1")
        >>> source = torch.tensor([0.25, 9.0, 0.5], requires_grad=True)
        >>> k2grad.phantom_index_and_sum_scores(fsa, source, k2.RaggedTensor([[0, 2]]), verify=True)
        >>> fsa.scores.sum().backward()
        >>> source.grad.tolist()
        [1.0, 0.0, 1.0]
    """
    check_floats("scores_value", scores_value, 1)
    values, row_ids, num_rows = ragged_map(
        "arc_map", arc_map, "scores_value", scores_value, checked_copy
    )
    _declare(fsa, Source(scores_value, values, row_ids), num_rows, "arc_map has {} rows", verify)
