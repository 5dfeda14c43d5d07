"""What transformers and NeMo have in common: classes that are known by name, and reductions."""

from torch import Tensor

_REDUCTIONS = ("mean", "mean_batch", "mean_volume", "sum", "none")


def name_of(definition: object) -> str:
    """A class's or a function's package and name, without the modules between, which may move."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    return f"{package}.{getattr(definition, '__name__', type(definition).__name__)}"


def is_a(value: object, *names: str) -> bool:
    return any(name_of(kind) in names for kind in type(value).__mro__)


def reduce(losses: Tensor, target_lengths: Tensor, reduction: str) -> Tensor:
    """(N,) losses -> the loss, by the toolkits' names, whose "mean" is not k2grad's."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    if reduction == "mean":
        return (losses / target_lengths.to(losses.device)).mean()
    if reduction == "mean_batch":
        return losses.mean()
    if reduction == "mean_volume":
        return losses.sum() / target_lengths.to(losses.device).sum()
    return losses.sum() if reduction == "sum" else losses
