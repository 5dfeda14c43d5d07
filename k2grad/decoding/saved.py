"""Writes files whole, and reads what `torch.save` wrote without running code that it names."""

import contextlib
import io
import pickle
import shutil
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# Before this, `weights_only` can be made to run code, and cannot be told of k2's classes.
HAS_SAFE_LOADER = torch.__version__ >= (2, 6)  # type: ignore[operator]
_REFUSAL = "it is damaged, or holds an object that is not safe to load"
_HARMLESS = """
    __builtin__.set builtins.set collections.OrderedDict torch.Size torch.device
    torch._utils._rebuild_parameter torch._utils._rebuild_tensor_v2
""".split()


def own_table(graph: Path) -> Path:
    """Where a saved graph's words go. A plain words.txt may be other graphs' table."""
    return graph.with_suffix(".words.txt")


def default_table(graph: Path) -> Path:
    return own_table(graph) if own_table(graph).exists() else graph.with_name("words.txt")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file of the same name, which becomes `path` only if the block succeeds."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".unfinished-") as folder:
        scratch = Path(folder, path.name)
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)


def load_saved(path: Path, classes: dict[str, type] | None = None) -> Any:
    """Tensors, on the CPU, in plain containers. `classes` are others, by the names in the file."""
    if not HAS_SAFE_LOADER:
        return _load_on_old_torch(path, classes or {})
    with torch.serialization.safe_globals([(kind, name) for name, kind in (classes or {}).items()]):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # whose message advises the unsafe way
            raise pickle.UnpicklingError(_REFUSAL) from None


@contextlib.contextmanager
def safe_torch_load() -> Iterator[None]:
    """For another library, which trusts `weights_only`."""
    original = torch.load
    if not HAS_SAFE_LOADER:
        vars(torch)["load"] = lambda path, *_, **__: _load_on_old_torch(Path(path), {})
    try:
        yield
    finally:
        vars(torch)["load"] = original


def _load_on_old_torch(path: Path, classes: dict[str, type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (full := f"{module}.{name}") in classes:
                return classes[full]
            if full not in _HARMLESS:
                raise pickle.UnpicklingError(_REFUSAL)
            return super().find_class(module, name)

        def load(self) -> Any:
            # torch has set this. For anything but a tensor's storage, it may write a file.
            fetch = self.persistent_load
            setattr(self, "persistent_load", lambda key: fetch(("storage", *key[1:])))  # noqa: B010
            return super().load()

    safe = types.SimpleNamespace(
        Unpickler=Unpickler, load=lambda file: pickle.Unpickler.load(Unpickler(file))
    )
    # Not `torch.load`, which hands TorchScript to its compiler, and unpacks a tar file to disk.
    private: Any = torch.serialization
    with path.open("rb") as file:
        if not private._is_zipfile(file):
            return private._legacy_load(io.BytesIO(file.read()), "cpu", safe)
        with private._open_zipfile_reader(file) as archive:
            return private._load(archive, "cpu", safe)
