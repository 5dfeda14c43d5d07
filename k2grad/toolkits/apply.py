"""`apply_to`."""

from collections.abc import Iterator
from typing import TypeVar

from torch.nn import Module

from k2grad.toolkits import nemo, transformers
from k2grad.toolkits.common import is_a

_Model = TypeVar("_Model", bound=Module)
_Change = tuple[Module, str, object]  # what gets the attribute, its name, and its value


def apply_to(model: _Model) -> _Model:
    """Give a transformers or NeMo model k2grad's loss in place of its own.

    The losses and gradients stay the toolkit's, under each of its reductions and options. No other
    model changes, and neither do this one's weights or configuration. So a copy or a pickle keeps
    k2grad's loss, and a model that is loaded from a checkpoint needs the call again.

    Args:
        model: transformers' `ParakeetForTDT`, `ParakeetForRNNT` or `ParakeetForCTC`, or NeMo's
            RNN-T, TDT, hybrid or CTC model. It may be inside a wrapper, such as `torch.compile`'s.

    Returns:
        The same model.

    Raises:
        TypeError: k2grad does not know the model.
        ValueError: It does not know the model's loss, or an option of it. Nothing has changed.
    """
    changes = list(_changes(model)) if isinstance(model, Module) else []
    if not changes:
        raise _unknown(model)
    for owner, name, value in changes:
        setattr(owner, name, value)
    return model


def _changes(module: Module) -> Iterator[_Change]:
    if is_a(module, *transformers.MODELS):
        yield module, "loss_function", transformers.loss_function_for(module)
    elif is_a(module, *nemo.MODELS):
        yield from nemo.changes(module)
    elif is_a(module, "transformers.PreTrainedModel", "nemo.ModelPT"):
        raise _unknown(module)
    else:  # a wrapper would take the attribute itself, and the model would never see it
        for child in module.children():
            yield from _changes(child)


def _unknown(model: object) -> TypeError:
    return TypeError(
        f"apply_to does not know {type(model).__name__}. It takes "
        f"{', '.join([*transformers.MODELS, *nemo.MODELS])} and their subclasses; "
        "in any other model, call a loss of k2grad.nn yourself"
    )
