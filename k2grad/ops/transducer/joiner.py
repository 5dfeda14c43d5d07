"""Calls a user's joiner on one piece, and makes sure that a second call can repeat the first."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from k2grad.runtime.checks import check_floats
from k2grad.runtime.versions import is_compiling

Joiner = Callable[[Tensor, Tensor], Tensor]

_BATCH_NORM = (
    "the joiner has a batch norm in training mode, which would see one piece of the batch at a "
    "time; put it in eval mode, use layer norm, or call rnnt_loss"
)
_CHANGED = (
    "k2grad: the joiner gives other logits in backward than in the forward call of "
    "joint_rnnt_loss, as {}. Its weights and its mode must not change in between, and its random "
    "numbers must come from the default generators of torch or `random`"
)


def _version(weight: Tensor) -> int:
    """A fused optimizer does not raise it, which leaves those to `Record.compare`."""
    return getattr(weight, "_version", 0)


@contextlib.contextmanager
def _no_shared_casts() -> Iterator[None]:
    """With autocast's cache, the pieces' gradients for a weight would be summed in a half type."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)


def logits_of(joiner: Joiner, frames: Tensor, positions: Tensor, classes: int | None) -> Tensor:
    """(n, t, E) and (n, u, D) -> (n, t, u, C)."""
    with contextlib.nullcontext() if is_compiling() else _no_shared_casts():
        logits = joiner(frames.unsqueeze(2), positions.unsqueeze(1))
    check_floats("the joiner's result", logits)
    sizes = *frames.shape[:2], positions.shape[1]
    if logits.dim() != 4 or logits.shape[:3] != sizes or classes not in (None, logits.shape[3]):
        raise ValueError(
            f"the joiner must return (n, t, u, C) = {(*sizes, classes or 'C')} logits for this "
            f"piece, but returned {tuple(logits.shape)}"
        )
    return logits


class Watch(TorchFunctionMode):
    """Sees a joiner's first call. It refuses norms over cells, and notes weights and generators."""

    def __init__(self, joiner: Joiner) -> None:
        super().__init__()
        if not is_compiling() and isinstance(joiner, torch.nn.Module):
            for part in joiner.modules():  # no mode sees inside TorchScript
                if part.training and "BatchNorm" in getattr(part, "original_name", ""):
                    raise ValueError(_BATCH_NORM)
        self.weights: list[Tensor] = []
        self.has_generator = False
        self._counter: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_training = kwargs.get("training", len(args) > 5 and args[5] is True)
        if name == "batch_norm_stats" or (name == "batch_norm" and is_training):
            if self._counter is not None:  # the module has counted this batch already
                self._counter.sub_(1)
            raise ValueError(_BATCH_NORM)
        is_norm = name in ("group_norm", "instance_norm") and kwargs.get("use_input_stats", True)
        # A first piece has one row, so a sample with more than its channels spans many cells.
        if is_norm and not is_compiling() and len(args[0]) == 1 and args[0][0, 0].numel() > 1:
            raise ValueError(
                f"the joiner applies {name} over frames or positions, which would see one piece of "
                "a row at a time; use layer norm, or call rnnt_loss"
            )
        if not is_compiling():
            self.weights += [
                x for x in (*args, *kwargs.values()) if isinstance(x, torch.nn.Parameter)
            ]
            generator = kwargs.get("generator")
            defaults = None, torch.default_generator, *torch.cuda.default_generators
            self.has_generator |= not any(generator is default for default in defaults)
            if name == "add_":
                is_count = args[0].dtype == torch.int64 and not args[0].dim()
                self._counter = args[0] if is_count else None
        return func(*args, **kwargs)


class Record:
    """What the forward call saw, for each piece's second call.

    Nothing here allocates a tensor for a piece. Small ones that outlive a piece's large ones would
    keep the C library from using their memory again.
    """

    def __init__(self, pieces: int, device: torch.device) -> None:
        self.scores: Tensor | None = None  # (2, N, T, U + 1), once the forward call has ended
        self._python_states: list[Any] = []
        # On a GPU, the checkpoint keeps torch's random states.
        size = len(torch.get_rng_state()) if device.type == "cpu" else 0
        self._states = torch.empty((pieces, size), dtype=torch.uint8, device="cpu")
        self._marks: list[tuple[Tensor, int]] = []
        self._has_generator = False

    def note_random_state(self) -> int:
        """Returns the piece's number."""
        states, state = self._python_states, random.getstate()
        if self._states.shape[1]:
            self._states[len(states)] = torch.get_rng_state()
        states.append(states[-1] if states and states[-1] == state else state)
        return len(states) - 1

    def close(self, scores: Tensor, watch: Watch) -> None:
        self.scores, self._has_generator = scores.detach(), watch.has_generator
        self._marks = [(x, _version(x)) for x in watch.weights if not x.is_inference()]

    @contextlib.contextmanager
    def repeating(self, number: int) -> Iterator[None]:
        """Within it, the random states are those that this piece first met."""
        if self._has_generator:
            raise RuntimeError(_CHANGED.format("it draws from a generator of its own"))
        if any(_version(weight) != mark for weight, mark in self._marks):
            raise RuntimeError(_CHANGED.format("one of its weights was changed in place"))
        python_state, state = random.getstate(), torch.get_rng_state()
        random.setstate(self._python_states[number])
        if self._states.shape[1]:
            torch.set_rng_state(self._states[number].clone())
        try:
            yield
        finally:
            random.setstate(python_state)
            torch.set_rng_state(state)
        # A joiner may edit its own weights, as an embedding with `max_norm` does.
        self._marks = [(weight, _version(weight)) for weight, _ in self._marks]

    def compare(
        self, region: tuple[slice, ...], scores: Tensor, logits: Tensor, blank: int
    ) -> None:
        """On a GPU an error would need a wait, so there a difference makes the gradient NaN."""
        assert self.scores is not None
        before = self.scores[(slice(None), *region)]
        changes = scores.detach().sub(before).div_(1 - before).nan_to_num_(0.0)
        # A sum in another order rounds a few logits the other way, and a new weight moves most.
        slack = max(torch.finfo(logits.dtype).eps / 16, 2e-6)
        is_changed = torch.linalg.vector_norm(changes, 1) > slack * changes.numel()
        if not logits.is_cpu:
            logits.data[..., blank].masked_fill_(is_changed, math.nan)
        elif is_changed:
            raise RuntimeError(_CHANGED.format("a comparison shows"))
