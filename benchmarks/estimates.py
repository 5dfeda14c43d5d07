"""`run.py --simulate`: the time that each step would keep a GPU busy, as tools/simgpu estimates it.

A few rows run, and are priced as the whole batch. The host's time is left out. Launches and waits
are those of the rows that ran. Only `joint_rnnt_loss` makes more for more rows: see `--rows`.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import k2_python
import torch
from measure import OURS, Step, Workload, check_agreement
from torch import Tensor
from workloads import scaled

import k2grad

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import simgpu

# k2's recursion makes a launch for each diagonal of its blocks. Their cost is an assumption.
K2_BLOCK, K2_CYCLES = 32, 10_000
BYTES = "its bytes"  # each input read once, and each result written once
Parts = dict[str, Workload]


@dataclass(frozen=True)
class Size:
    """By default, a batch of icefall's."""

    rows: int = 64
    frames: int = 390
    tokens: int = 80
    classes: int = 500
    dtype: torch.dtype = torch.float32
    rnnt_type: str = "regular"
    am_only_scale: float = 0.0
    shortest: float = 1  # every other row has this share of the frames and tokens

    def targets(self) -> tuple[Tensor, Tensor]:
        """The symbols and the boundary."""
        shares = torch.tensor([(1, self.shortest)[row % 2] for row in range(self.rows)])
        ends = (shares[:, None] * torch.tensor([0, 0, self.tokens, self.frames])).ceil()
        symbols = torch.randint(1, self.classes, (self.rows, self.tokens))
        return symbols.cuda(), ends.long().cuda()

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return (2 * torch.randn(self.rows, *shape)).to("cuda", dtype or self.dtype).requires_grad_()


def priced_as_k2(function: Callable[..., Any], fills: bool) -> Callable[..., Any]:
    def call(px: Tensor, py: Tensor, *rest: Tensor) -> Any:
        with simgpu.device(), mock.patch.dict(os.environ, K2GRAD_KERNELS="numba"):  # not counted
            results = function(px.cpu(), py.cpu(), *(x if x is None else x.cpu() for x in rest))
            results = [x.cuda() for x in results] if fills else results.cuda()
        for result in results if fills else []:  # k2 makes its gradients with torch.zeros
            simgpu.record("fill_", memory_bytes=result.nbytes)
        for _ in range(px.shape[1] // K2_BLOCK + py.shape[2] // K2_BLOCK + 1):
            simgpu.record(f"k2's recursion, {function.__name__}", cycles=K2_CYCLES)
        return results

    return call


def beside_k2(step: Callable[[Any, Callable[[Tensor], Tensor]], Tensor]) -> Workload:
    """`step(library, widen)`. k2's recursion takes no half type, so its callers widen them."""
    theirs = k2_python.load(
        priced_as_k2(k2_python.forward, False), priced_as_k2(k2_python.backward, True)
    )
    steps = {OURS: partial(step, k2grad, lambda x: x)}
    for name, module in theirs.items():
        steps[name] = partial(step, module, lambda x: x.float() if x.itemsize == 2 else x)
    return Workload(steps)


def with_backward(loss: Tensor, *inputs: Tensor) -> Tensor:
    torch.autograd.grad(loss, inputs)
    return loss.detach()


def four_calls(size: Size) -> Parts:
    """icefall's step: `lm_only_scale` 0.25, `s_range` 5, and float16 of width 512 to prune."""
    (symbols, boundary), lengths = size.targets(), (size.frames, size.tokens + 1)
    am, lm = (size.noise(n, size.classes) for n in lengths)
    narrow = torch.float16 if size.dtype == torch.float32 else size.dtype
    encoded, decoded = (size.noise(n, 512, dtype=narrow) for n in lengths)
    options = {"boundary": boundary, "rnnt_type": size.rnnt_type, "reduction": "sum"}
    smoothing = {"lm_only_scale": 0.25, "am_only_scale": size.am_only_scale, "return_grad": True}
    smoothing |= options
    _, occupancies = k2grad.rnnt_loss_smoothed(lm, am, symbols, 0, **smoothing)
    kept = k2grad.get_rnnt_prune_ranges(*occupancies, boundary, 5)
    logits, grad = size.noise(*kept.shape[1:], size.classes), size.noise(*kept.shape[1:], 512)
    grad = grad.detach().to(narrow)

    def smoothed(k2: Any, widen: Any) -> Tensor:
        loss, _ = k2.rnnt_loss_smoothed(widen(lm), widen(am), symbols, 0, **smoothing)
        return with_backward(loss, am, lm)

    def ranges(k2: Any, _: Any) -> Tensor:
        return k2.get_rnnt_prune_ranges(*occupancies, boundary, 5)[:, 0]  # later windows may tie

    def pruning(k2: Any, _: Any) -> Tensor:
        results = k2.do_rnnt_pruning(encoded, decoded, kept)
        torch.autograd.grad(results, (encoded, decoded), (grad, grad))
        return results[1].detach()

    def pruned(k2: Any, widen: Any) -> Tensor:
        loss = k2.rnnt_loss_pruned(widen(logits), symbols, kept, 0, **options)
        return with_backward(loss, logits)

    return {
        "rnnt_loss_smoothed": beside_k2(smoothed),
        "get_rnnt_prune_ranges": beside_k2(ranges),
        "do_rnnt_pruning": beside_k2(pruning),
        "rnnt_loss_pruned": beside_k2(pruned),
    }


def full(size: Size) -> Parts:
    symbols, boundary = size.targets()
    logits = size.noise(size.frames, size.tokens + 1, size.classes)
    lengths = boundary[:, 3].clone(), boundary[:, 2].clone()

    def step(k2: Any, widen: Any) -> Tensor:
        if k2 is k2grad:
            loss = k2grad.nn.functional.rnnt_loss(logits, symbols, *lengths, blank=0)
        else:
            loss = k2.rnnt_loss(widen(logits), symbols, 0, boundary)
        return with_backward(loss, logits)

    return {"rnnt_loss": beside_k2(step)}


def tdt(size: Size) -> Parts:
    """Parakeet's durations, beside the plain loss of the same logits, whose value is another."""
    (symbols, boundary), functional = size.targets(), k2grad.nn.functional
    logits = size.noise(size.frames, size.tokens + 1, size.classes + 5)
    given = logits, symbols, boundary[:, 3].clone(), boundary[:, 2].clone()

    def plain() -> None:
        with_backward(functional.rnnt_loss(*given, blank=0), logits)

    def ours() -> Tensor:
        return with_backward(functional.tdt_loss(*given, range(5), blank=0, sigma=0.05), logits)

    plain()  # with its self-check
    return {"tdt_loss": Workload({OURS: ours, "k2grad's rnnt_loss": plain})}


def joint(size: Size) -> Parts:
    """A ReLU joiner of width 640, with its weights in the logits' type."""
    symbols, boundary = size.targets()
    encoded, decoded = (size.noise(n, 640) for n in (size.frames, size.tokens + 1))
    layer = torch.nn.Linear(640, size.classes).to("cuda", size.dtype)
    inputs, rest = (encoded, decoded, *layer.parameters()), (symbols, *boundary.T[[3, 2]])
    grad = size.noise(size.frames, size.tokens + 1, size.classes).detach()

    def joiner(x: Tensor, y: Tensor) -> Tensor:
        return layer((x + y).relu())

    def ours() -> Tensor:
        loss = k2grad.nn.functional.joint_rnnt_loss(encoded, decoded, joiner, *rest, blank=0)
        return with_backward(loss, *inputs)

    def alone(forwards: int) -> None:
        logits = [joiner(encoded[:, :, None], decoded[:, None]) for _ in range(forwards)]
        torch.autograd.grad(logits[0], inputs, grad)

    steps = {
        OURS: ours,
        "the joiner alone": partial(alone, 1),
        "the joiner alone, with a second forward": partial(alone, 2),
    }
    return {"joint_rnnt_loss": Workload(steps)}


def ctc(size: Size) -> Parts:
    """simgpu cannot price torch's own, which is a kernel that it does not see into."""
    symbols, boundary = size.targets()
    values = size.noise(size.frames, size.classes).log_softmax(-1).transpose(0, 1).contiguous()
    rest = symbols, *boundary.cpu().T[[3, 2]], 0, "sum"
    steps = {OURS: lambda: with_backward(k2grad.nn.functional.ctc_loss(values, *rest), values)}
    return {"ctc_loss": Workload(steps)}


def ctc_from_logits(size: Size) -> Parts:
    symbols, boundary = size.targets()
    logits, rest = size.noise(size.frames, size.classes), boundary.cpu().T[[3, 2]]

    def step(is_fused: bool) -> Tensor:
        values = logits if is_fused else logits.log_softmax(-1, torch.float32)
        given = values.transpose(0, 1), symbols, *rest, 0, "sum", False, is_fused
        return with_backward(k2grad.nn.functional.ctc_loss(*given), logits)

    return {"ctc_loss": Workload({OURS: partial(step, True), "unfused": partial(step, False)})}


def swoosh(size: Size) -> Parts:
    x = size.noise(size.frames, 1536)
    y = k2grad.fallback.swoosh_l(x)
    grad = torch.ones_like(y)

    def beside_bytes(step: Step, *moved: Tensor) -> Workload:
        count = sum(tensor.nbytes for tensor in moved)
        floor = partial(simgpu.record, BYTES, memory_bytes=count, is_floor=True)
        return Workload({OURS: step, BYTES: floor})

    return {
        "swoosh_l": beside_bytes(lambda: k2grad.fallback.swoosh_l(x), x, y),
        "its backward": beside_bytes(
            lambda: torch.autograd.grad(y, x, grad, retain_graph=True)[0], x, grad, x
        ),
        "swoosh_l_forward_and_deriv": beside_bytes(
            lambda: k2grad.fallback.swoosh_l_forward_and_deriv(x)[1], x, y, y
        ),
    }


_TYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
_PARAKEET = Size(32, 188, 45, 1025, torch.bfloat16)
WORKLOADS: dict[str, tuple[Callable[[Size], Parts], Size]] = {
    "rnnt-step": (four_calls, Size()),
    "rnnt-full": (full, _PARAKEET),
    "tdt": (tdt, _PARAKEET),
    "rnnt-joint": (joint, _PARAKEET),
    "ctc": (ctc, Size(32, 400)),
    "ctc-logits": (ctc_from_logits, Size(32, 400, classes=5000, dtype=torch.bfloat16)),
    "ctc-logits-1025": (ctc_from_logits, Size(16, 250, 60, 1025)),
    **{f"swoosh-{name}": (swoosh, Size(30, 437, dtype=x)) for name, x in _TYPES.items()},
    **{f"rnnt-step-{n}-classes": (four_calls, Size(classes=n)) for n in (29, 5000)},
    **{f"rnnt-step-{n}-rows": (four_calls, Size(rows=n)) for n in (8, 200)},
    "rnnt-step-am-only": (four_calls, Size(am_only_scale=0.1)),
    "rnnt-step-padded": (four_calls, Size(shortest=0.1)),
    **{f"rnnt-step-{x}": (four_calls, Size(rnnt_type=x)) for x in ("modified", "constrained")},
    **{f"rnnt-step-{x}": (four_calls, Size(dtype=_TYPES[x])) for x in list(_TYPES)[1:]},
    "rnnt-full-29-classes": (full, replace(_PARAKEET, classes=29)),
    "rnnt-full-padded": (full, replace(_PARAKEET, shortest=0.1)),
    **{
        f"rnnt-full-{x}": (full, replace(_PARAKEET, dtype=_TYPES[x]))
        for x in ("float32", "float64")
    },
}


def costs_of(workload: Workload, times: float, card: str | None) -> dict[str, list[simgpu.Cost]]:
    """Each step's cost on each card, for a batch of `times` the rows. Their values must agree."""
    costs, values = {}, {}
    for name, step in workload.steps.items():
        with simgpu.device() as run:
            if name == OURS:
                step()  # with the self-check, and whatever else only a first call does
                run.reset()
            value = step()
            costs[name] = [run.cost(gpu, times) for gpu in simgpu.GPUS]
            if card:
                run.table(card, times)
        if value is not None:
            values[name] = value.detach().cpu()
    check_agreement(values, workload.tolerances)
    return costs


def print_rows(workload: str, part: str, costs: dict[str, list[list[simgpu.Cost]]]) -> None:
    """Each implementation has the costs of one or more steps, which are added up."""
    times = {
        name: [sum(cost.ms for cost in on_card) for on_card in zip(*steps, strict=True)]
        for name, steps in costs.items()
    }
    for name, steps in costs.items():
        cells = [workload, part, name, " / ".join(f"{ms:.3g}" for ms in times[name])]
        cells += [" / ".join(f"{a / b:.2f}" for a, b in zip(times[name], times[OURS], strict=True))]
        cells += [sum(getattr(step[0], key) for step in steps) for key in ("launches", "syncs")]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def report(names: list[str], scale: float, rows: int, card: str | None) -> None:
    print(f"Estimates by simgpu, from {rows} rows of each batch, for {' / '.join(simgpu.GPUS)}\n")
    print("| workload | call | implementation | ms | ratio | launches | waits |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for name in names:
        make, size = WORKLOADS[name]
        lengths = {key: scaled(getattr(size, key), scale) for key in ("frames", "tokens")}
        torch.manual_seed(0)
        with simgpu.device():
            parts = make(replace(size, rows=rows, **lengths))
        found = []
        for part, workload in parts.items():
            found.append(costs_of(workload, size.rows / rows, card))
            print_rows(name, part, {key: [costs] for key, costs in found[-1].items()})
        if make is four_calls:
            print_rows(name, "all four", {key: [each[key] for each in found] for key in found[0]})
