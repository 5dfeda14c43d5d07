"""The Numba kernels, behind the interface. Other devices' tensors go by way of the CPU."""

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cpu.align import best_paths
from k2grad.kernels.cpu.ctc import ctc_sums
from k2grad.kernels.cpu.frames import Frames, Sums, spread_posteriors
from k2grad.kernels.cpu.graph_sums import Direction, Problem, graph_sums, sum_weighted_counts
from k2grad.kernels.cpu.layout import SLOTS, lay_out
from k2grad.kernels.interface import Array, Pass, Request, Targets, Topology
from k2grad.kernels.transfer import widest_float


def _frames_of(log_probs: Tensor, segments: Array) -> Frames:
    values = log_probs.detach().cpu()
    rows, frames, classes = values.shape
    row, frame, column = values.stride()
    span = (rows - 1) * row + (frames - 1) * frame + (classes - 1) * column + 1
    flat = values.as_strided((span if values.numel() else 0,), (1,))
    return Frames(flat.numpy(), row, frame, column, segments)


def _new_sums(request: Request, frames: Frames, slots: int, counts: int) -> Sums:
    count = len(frames.segments)
    return Sums(
        np.empty(count),
        np.zeros((count, slots), np.int64),
        np.zeros((count * request.posteriors, request.num_frames, slots), frames.values.dtype),
        np.zeros(counts * request.counts),
    )


def _tensors(arrays: tuple[Array, ...], like: Tensor) -> list[Tensor]:
    tensors = list(map(torch.from_numpy, arrays))
    if like.is_cpu:
        return tensors
    widest = widest_float(like.device)
    return [(t.to(widest) if t.dtype == torch.float64 else t).to(like.device) for t in tensors]


def _as_pass(request: Request, sums: Sums) -> Pass:
    arrays = (sums.totals, sums.posteriors, sums.counts, sums.columns, request.segments)
    return Pass(*_tensors(arrays, request.log_probs))


def _array_like(tensor: Tensor | None, like: Array) -> Array:
    if tensor is None:
        return like[:0]
    return np.ascontiguousarray(tensor.detach().cpu().numpy(), like.dtype)


def _float64_array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().cpu().numpy(), np.float64)


def sum_ctc(request: Request, targets: Targets) -> Pass:
    frames = _frames_of(request.log_probs, request.segments)
    sums = _new_sums(request, frames, request.slots, 0)
    slopes = request.direction and _array_like(request.direction[0], sums.posteriors)
    ctc_sums(frames, targets, request.log_probs.shape[2], sums, slopes)
    return _as_pass(request, sums)


def _problem_of(request: Request, graphs: Topology, scores: Tensor, log_semiring: bool) -> Problem:
    layout, table = graphs.layout("numba", lambda: lay_out(graphs.arcs, graphs.sizes))
    frames, classes = _frames_of(request.log_probs, request.segments), request.log_probs.shape[2]
    return Problem(layout, table, _float64_array(scores), frames, classes, log_semiring)


def sum_graphs(request: Request, graphs: Topology, scores: Tensor, log_semiring: bool) -> Pass:
    problem, count = _problem_of(request, graphs, scores, log_semiring), len(request.segments)
    slots = int(problem.table[:, SLOTS].max(initial=request.slots))
    counts = len(scores) * (count if len(problem.table) == 1 else 1)
    sums = _new_sums(request, problem.frames, slots, counts)
    along = request.direction and Direction(
        _array_like(request.direction[0], sums.posteriors),
        _array_like(request.direction[1], sums.counts),
    )
    if count:
        graph_sums(problem, sums, along)
    return _as_pass(request, sums)


def weighted_counts(
    request: Request, graph: Topology, scores: Tensor, log_semiring: bool, weights: Tensor
) -> Tensor:
    factors = _float64_array(weights)
    request = request._replace(segments=request.segments[factors != 0])
    problem = _problem_of(request, graph, scores, log_semiring)
    sums = _new_sums(request, problem.frames, int(problem.table[0, SLOTS]), len(scores))
    if len(request.segments):
        sum_weighted_counts(problem._replace(weights=factors[factors != 0]), sums)
    return _tensors((sums.counts,), request.log_probs)[0]


def align(log_probs: Tensor, segments: Array, targets: Targets) -> tuple[Tensor, Tensor]:
    path = np.full(log_probs.shape[:2], -1, np.int64)
    totals = best_paths(_frames_of(log_probs, segments), targets, log_probs.shape[2], path)
    labels, scores = _tensors((path, totals), log_probs)
    return labels, scores


def spread(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor | None:
    if not like.is_cpu:
        return None
    rows, num_frames, classes = like.shape
    shares, factors = posteriors.detach().numpy(), weights.detach().contiguous().numpy()
    # In the input's own order, or torch would copy it.
    time_first = like.stride(0) < like.stride(1)
    shape = (num_frames, rows, classes) if time_first else (rows, num_frames, classes)
    grad = np.empty(shape, shares.dtype)
    strides = (classes, rows * classes) if time_first else (num_frames * classes, classes)
    out = Frames(grad.reshape(-1), *strides, 1, segments.numpy())
    spread_posteriors(
        out, (rows, num_frames, classes), Sums(factors, columns.numpy(), shares, factors), factors
    )
    return torch.from_numpy(grad.transpose(1, 0, 2) if time_first else grad)
