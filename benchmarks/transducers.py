"""The transducer workloads, on one batch of LibriSpeech's lengths.

The lengths are from k2-fsa's transducer-loss-benchmarking, by Fangjun Kuang.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import k2_python
import numpy as np
import torch
from measure import FLOOR, OURS, Step, Workload
from torch import Tensor

import k2grad

FRAMES = """433 288 325 342 381 360 419 396 323 133 320 326 361 312 354 282 370 393 335 354 236 185
336 283 347 76 327 54 80 437"""
TOKENS = (
    "101 73 92 83 77 73 73 77 59 32 70 87 72 76 80 67 76 89 93 93 32 53 82 78 67 18 70 18 19 64"
)
CLASSES, RANGE, HIDDEN = 500, 5, 512
k2 = k2grad.get_backend()
LIBRARIES = {OURS: k2grad, "k2": k2} if k2.__name__ == "k2" else {OURS: k2grad}
device = "cpu"


def noise(*shape: int) -> Tensor:
    values = 2 * np.random.default_rng(shape).standard_normal(shape, np.float32)
    return torch.from_numpy(values).to(device).requires_grad_()


class Batch:
    def __init__(self, scale: float, rows: int = 30, classes: int = CLASSES) -> None:
        frames, tokens = (
            [max(round(int(n) * scale), 2) for n in text.split()[:rows]]
            for text in (FRAMES, TOKENS)
        )
        self.shape = rows, max(frames), max(tokens) + 1
        ends = [[0, 0, *pair] for pair in zip(tokens, frames, strict=True)]
        self.boundary = torch.tensor(ends, device=device)
        symbols = np.random.default_rng(0).integers(1, classes, (rows, max(tokens)))
        self.symbols = torch.from_numpy(symbols).to(device)
        self.am, self.lm = (noise(rows, size, classes) for size in self.shape[1:])

    def smoothed(self, library: Any, am_only_scale: float = 0.0) -> Any:
        arguments = self.lm, self.am, self.symbols, 0, 0.25, am_only_scale, self.boundary
        return library.rnnt_loss_smoothed(*arguments, reduction="sum", return_grad=True)

    def ranges(self) -> Tensor:
        return k2grad.get_rnnt_prune_ranges(*self.smoothed(k2grad)[1], self.boundary, RANGE)


def differentiated(loss: Callable[[], Tensor], *inputs: Tensor) -> Step:
    def step() -> Tensor:
        torch.autograd.grad(result := loss(), inputs)
        return result.detach()

    return step


def on_each(loss: Callable[[Any], Tensor], *inputs: Tensor) -> dict[str, Step]:
    return {
        name: differentiated(lambda library=library: loss(library), *inputs)
        for name, library in LIBRARIES.items()
    }


def read_and_rewritten(logits: Tensor) -> Step:
    """A loss must read its logits, and then read them again to write their gradient."""
    values = logits.detach()
    return lambda: values.sum() + (values * 2).flatten()[0]


def smoothed(scale: float, spread: float = 1.0) -> Workload:
    batch = Batch(scale)
    am, lm = batch.am.detach().mul_(spread), batch.lm.detach().mul_(spread)

    def floor() -> Tensor:
        exps = am.exp()
        products = exps @ lm.mT
        return (products @ lm)[0, 0, 0] + (products.mT @ exps)[0, 0, 0]

    steps = on_each(lambda library: batch.smoothed(library)[0], batch.am, batch.lm)
    # k2's normaliser underflows on large logits, so there its value is wrong.
    return Workload({**steps, FLOOR: floor}, {"k2": 1e-4 if spread == 1 else 1.0})


def recursion(scale: float) -> Workload:
    batch = Batch(scale)
    rows, frames, positions = batch.shape
    scores = noise(rows, positions - 1, frames + 1), noise(rows, positions, frames)
    return Workload(
        on_each(lambda k2: k2.mutual_information_recursion(*scores, batch.boundary).sum(), *scores)
    )


def ranges(scale: float) -> Workload:
    batch = Batch(scale)
    arguments = *batch.smoothed(k2grad)[1], batch.boundary, RANGE
    return Workload(
        {
            name: lambda k2=k2: k2.get_rnnt_prune_ranges(*arguments).float().mean()
            for name, k2 in LIBRARIES.items()
        },
        {"k2": 1e-2},  # the order of a sum decides between windows that tie
    )


def pruning(scale: float) -> Workload:
    batch = Batch(scale)
    kept = batch.ranges()
    grad = noise(*kept.shape, CLASSES).detach()

    def by_torch(am: Tensor, lm: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Faster than k2 1.23.4, which gathers from a (B, T, S + 1, C) view."""
        index = kept.flatten(1)[:, :, None].expand(-1, -1, CLASSES)
        return am[:, :, None].expand_as(grad), lm.gather(1, index).view_as(grad)

    def step(prune: Callable[..., Any]) -> Tensor:
        results = prune(batch.am, batch.lm, kept)
        return torch.autograd.grad(results, (batch.lm, batch.am), (grad, grad))[0][0]

    functions = {name: k2.do_rnnt_pruning for name, k2 in LIBRARIES.items()} | {"torch": by_torch}
    return Workload({name: lambda f=f: step(f) for name, f in functions.items()}, {"k2": 1e-3})


def pruned(scale: float) -> Workload:
    batch = Batch(scale)
    kept = batch.ranges()
    logits = noise(*kept.shape, CLASSES)
    steps = on_each(
        lambda k2: k2.rnnt_loss_pruned(logits, batch.symbols, kept, 0, batch.boundary), logits
    )
    return Workload({**steps, FLOOR: read_and_rewritten(logits)})


def step(classes: int, scale: float) -> Workload:
    """icefall's two losses and the choice of ranges. k2's Python runs on k2grad's recursion."""
    batch = Batch(scale, 30 if classes < CLASSES else 8, classes)
    logits = noise(*(kept := batch.ranges()).shape, classes)

    def loss(k2: Any) -> Tensor:
        simple, occupancies = batch.smoothed(k2)
        k2.get_rnnt_prune_ranges(*occupancies, batch.boundary, RANGE)
        return simple + k2.rnnt_loss_pruned(logits, batch.symbols, kept, 0, batch.boundary)

    libraries = {**LIBRARIES, **k2_python.load(k2_python.forward, k2_python.backward)}
    inputs = batch.am, batch.lm, logits
    steps = {name: differentiated(partial(loss, k2), *inputs) for name, k2 in libraries.items()}
    return Workload({**steps, FLOOR: read_and_rewritten(logits)})


def full(scale: float) -> Workload:
    batch = Batch(scale, rows=4)
    logits = noise(*batch.shape, CLASSES)
    steps = on_each(lambda k2: k2.rnnt_loss(logits, batch.symbols, 0, batch.boundary), logits)
    if importlib.util.find_spec("torchaudio"):
        loss = importlib.import_module("torchaudio.functional").rnnt_loss
        rest = [x.int().contiguous() for x in (batch.symbols, *batch.boundary.T[[3, 2]])]
        steps["torchaudio"] = differentiated(lambda: loss(logits, *rest, blank=0), logits)
    return Workload({**steps, FLOOR: read_and_rewritten(logits)})


def tdt(scale: float) -> Workload:
    """Parakeet's classes and durations. The plain loss of the same logits serves as the floor."""
    frames, tokens, losses = (
        max(round(188 * scale), 2),
        max(round(45 * scale), 2),
        k2grad.nn.functional,
    )
    logits, targets = noise(4, frames, tokens + 1, 1025 + 5), torch.randint(1024, (4, tokens))
    rest = targets.to(device), *torch.tensor([[frames] * 4, [tokens] * 4], device=device)
    steps = {OURS: lambda: losses.tdt_loss(logits, *rest, range(5), sigma=0.05)}
    if importlib.util.find_spec("transformers"):
        theirs = importlib.import_module("transformers.loss.loss_tdt").tdt_loss
        steps["transformers"] = lambda: theirs(
            *logits.split([1025, 5], 3), *rest, 1024, [*range(5)], 0.05, "mean_batch"
        )
    steps[FLOOR] = lambda: losses.rnnt_loss(logits, *rest)
    return Workload({name: differentiated(loss, logits) for name, loss in steps.items()})


def joint(scale: float) -> Workload:
    batch = Batch(scale)
    encoded, decoded = (noise(batch.shape[0], size, HIDDEN) for size in batch.shape[1:])
    torch.manual_seed(0)
    layer, losses = torch.nn.Linear(HIDDEN, CLASSES).to(device), k2grad.nn.functional
    targets = batch.symbols, batch.boundary[:, 3], batch.boundary[:, 2]

    def joiner(x: Tensor, y: Tensor) -> Tensor:
        return layer((x + y).tanh())

    steps = {
        OURS: lambda: losses.joint_rnnt_loss(encoded, decoded, joiner, *targets, blank=0),
        "the joiner, then rnnt_loss": lambda: losses.rnnt_loss(
            joiner(encoded[:, :, None], decoded[:, None]), *targets, blank=0
        ),
    }
    inputs = encoded, decoded, *layer.parameters()
    return Workload({name: differentiated(loss, *inputs) for name, loss in steps.items()})


def swoosh(scale: float) -> Workload:
    x = noise(30, max(round(437 * scale), 2), 1536)
    grad = torch.ones_like(x)

    def step(function: Callable[[Tensor], Tensor]) -> Tensor:
        torch.autograd.grad(y := function(x), x, grad)
        return y.detach()[0]

    functions = {
        OURS: k2grad.fallback.swoosh_l,
        "torch": lambda x: torch.nn.functional.softplus(x - 4) - 0.08 * x - 0.035,
        **({"k2": k2.swoosh_l} if "k2" in LIBRARIES else {}),
    }
    return Workload({name: lambda f=f: step(f) for name, f in functions.items()})


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "rnnt-smoothed": smoothed,
    "rnnt-smoothed-hard": lambda scale: smoothed(scale, 100.0),
    "rnnt-recursion": recursion,
    "rnnt-ranges": ranges,
    "rnnt-pruning": pruning,
    "rnnt-pruned": pruned,
    "rnnt-step-29": partial(step, 29),
    "rnnt-step-4336": partial(step, 4336),
    "rnnt-full": full,
    "tdt": tdt,
    "rnnt-joint": joint,
    "swoosh": swoosh,
}
