"""Saving a training run, and taking it up again."""

from pathlib import Path
from typing import Any

import torch

from common.command import load_saved, replacing


def save(path: Path, epoch: int, settings: dict[str, Any], **parts: Any) -> None:
    states = {name: part.state_dict() for name, part in parts.items()}
    with replacing(path) as scratch:
        torch.save({"epoch": epoch, "settings": settings, **states}, scratch)


def resume(path: Path, settings: dict[str, Any], **parts: Any) -> int:
    """Loads the parts, if there is a checkpoint, and returns the number of epochs done."""
    if not path.exists():
        return 0
    advice = "remove it, or choose another --exp-dir"
    try:
        saved = load_saved(path)
        changed = [name for name, value in settings.items() if saved["settings"][name] != value]
        for name, part in () if changed else parts.items():
            part.load_state_dict(saved[name])
    except Exception as error:  # a damaged pickle fails in many ways
        raise ValueError(f"{path}: this is not a checkpoint of train.py; {advice}") from error
    if changed:
        raise ValueError(f"{path}: that run differs in its {' and '.join(changed)}; {advice}")
    return int(saved["epoch"])
