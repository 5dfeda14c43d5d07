"""The phantom Functions: they give an Fsa's scores a history, and compute nothing."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k2grad.backend.interface import Fsa, RaggedTensor
from k2grad.backend.lookup import backend_of
from k2grad.ops.checks import check_floats, check_same_device
from k2grad.ops.function import as_function, eager, needs_autograd
from k2grad.ops.index import check_index, checked_copy, gather, ragged_parts, scatter, sum_rows


class Source(NamedTuple):
    """Scores that are added into an Fsa's arcs. Its maps are checked, and nobody edits them."""

    scores: Tensor
    arc_map: Tensor | None = None  # into the flattened scores; None is the identity
    row_ids: Tensor | None = None  # the arc of each entry of a ragged map


class _Phantom:
    """Takes the finished scores, then the three fields of each source."""

    @staticmethod
    def forward(scores: Tensor, *fields: Tensor | None) -> Tensor:
        return scores.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.sources = [(source.shape, source.dtype) for source in inputs[1::3]]
        ctx.save_for_backward(*inputs[2::3], *inputs[3::3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, count = ctx.saved_tensors, len(ctx.sources)
        grads: list[Tensor | None] = [None] * (1 + 3 * count)
        for i, (shape, dtype) in enumerate(ctx.sources):
            if not ctx.needs_input_grad[1 + 3 * i]:
                continue
            arc_map, row_ids = maps[i], maps[count + i]
            result = grad.double() if dtype == torch.float64 else grad
            if row_ids is not None:
                result = gather(result, row_ids)
            if arc_map is not None:
                result = scatter(arc_map, result, shape.numel())
            grads[1 + 3 * i] = (result if len(shape) == 1 else result.view(shape)).to(dtype)
        return tuple(grads)


_phantom = as_function(_Phantom)


def attach(fsa: Fsa, sources: Sequence[Source]) -> None:
    """Declare that `fsa.scores` is the sum of the sources."""
    # On an alias, since the old tensor may be the caller's own.
    scores = fsa.scores.detach()
    if any(needs_autograd(source.scores) for source in sources):
        scores = _phantom(scores, *(field for source in sources for field in source))
    backend_of("fsa", fsa).replace_scores(fsa, scores)


def _check(fsa: Fsa, scores_value: Tensor) -> int:
    backend_of("fsa", fsa)
    check_floats("scores_value", scores_value, 1)
    scores = fsa.scores
    check_same_device("scores_value", scores_value, "fsa", scores)
    return int(scores.shape[0])


def _check_count(name: str, count: int, unit: str, num_arcs: int) -> None:
    if count != num_arcs:
        raise ValueError(f"{name} has {count} {unit}, but fsa has {num_arcs} arcs")


def _declare(fsa: Fsa, source: Source, verify: bool) -> None:
    if verify or os.environ.get("K2GRAD_VERIFY", "0").lower() not in ("", "0", "false"):
        _verify(fsa.scores.detach().double(), source)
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
    """Declare that fsa.scores equals scores_value (arcs,), so that gradients reach it."""
    num_arcs = _check(fsa, scores_value)
    _check_count("scores_value", scores_value.shape[0], "entries", num_arcs)
    _declare(fsa, Source(scores_value), verify)


@eager
def phantom_index_select_scores(
    fsa: Fsa, scores_value: Tensor, arc_map: Tensor, *, verify: bool = False
) -> None:
    """Declare that fsa.scores[i] is scores_value[arc_map[i]], or 0 where that index is -1."""
    num_arcs = _check(fsa, scores_value)
    check_index("arc_map", arc_map, "scores_value", scores_value)
    _check_count("arc_map", arc_map.shape[0], "entries", num_arcs)
    arc_map = checked_copy("arc_map", arc_map, scores_value.shape[0])
    _declare(fsa, Source(scores_value, arc_map), verify)


@eager
def phantom_index_and_sum_scores(
    fsa: Fsa, scores_value: Tensor, arc_map: RaggedTensor, *, verify: bool = False
) -> None:
    """Declare that fsa.scores[i] is the sum of scores_value over row i of the ragged arc_map."""
    num_arcs = _check(fsa, scores_value)
    values, row_ids, num_rows = ragged_parts("arc_map", arc_map)
    check_index("arc_map.values", values, "scores_value", scores_value)
    _check_count("arc_map", num_rows, "rows", num_arcs)
    values = checked_copy("arc_map.values", values, scores_value.shape[0])
    row_ids = checked_copy("the row ids of arc_map", row_ids, num_rows)
    _declare(fsa, Source(scores_value, values, row_ids), verify)
