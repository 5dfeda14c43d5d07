"""k2's transducer losses on any torch. They are plain Python but for two calls of its C++."""

import importlib.util
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from torch import Tensor

import k2grad

_installed = importlib.util.find_spec("k2")
# The package's folder or a wheel, which `run.py --k2` names. It is read, and never imported.
source = Path(_installed.origin).parent if _installed and _installed.origin else None


def load(forward: Callable[..., Tensor], backward: Callable[..., Any]) -> dict[str, ModuleType]:
    """Its `rnnt_loss` module by a name with its version, or nothing if there is no k2 to read."""
    if source is None:
        return {}
    folder: Any = source
    if source.is_file():
        wheel = zipfile.ZipFile(source)
        (inner,) = (name for name in wheel.namelist() if name.endswith("k2/rnnt_loss.py"))
        folder = zipfile.Path(wheel, inner).parent
    native = SimpleNamespace(
        mutual_information_forward=forward, mutual_information_backward=backward
    )
    with mock.patch.dict(sys.modules, _k2=native):
        for name in ("mutual_information", "rnnt_loss"):
            module = sys.modules[f"k2_python.{name}"] = ModuleType(f"k2_python.{name}")
            module.__package__, file = "k2_python", folder / f"{name}.py"
            exec(compile(file.read_text(encoding="utf-8"), str(file), "exec"), vars(module))
    start = (folder / "__init__.py").read_text(encoding="utf-8")
    version = re.search(r"__(?:dev_)?version__ = ['\"](\d+\.\d+\.\d+)", start)
    return {f"k2 {version[1] if version else '(version unknown)'}, its Python": module}


def forward(px: Tensor, py: Tensor, boundary: Tensor | None, _: Tensor) -> Tensor:
    """What `_k2.mutual_information_forward` returns, by k2grad."""
    return k2grad.mutual_information_recursion(px, py, boundary)


def backward(px: Tensor, py: Tensor, boundary: Tensor | None, _: Tensor, grad: Tensor) -> Any:
    """What `_k2.mutual_information_backward` returns, by k2grad."""
    _, occupancies = k2grad.mutual_information_recursion(px, py, boundary, return_grad=True)
    return [(x * grad[:, None, None]).contiguous() for x in occupancies]
