"""Reads what the installed k2 was built for from its files, without importing it."""

import contextlib
import importlib.metadata
import os
import re
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from typing import NamedTuple


class K2Build(NamedTuple):
    folder: Path | None = None
    torch: str | None = None
    is_safe: bool = False  # its files are whole, and it refuses another torch before they load
    foreign_natives: tuple[str, ...] = ()  # `_k2` binaries, if this Python can load none of them


def folder_of(name: str) -> Path | None:
    """The folder of the package of that name on sys.path, or the module's file."""
    spec = PathFinder.find_spec(name)
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def installed_version(name: str) -> str:
    """Empty if there is no such package."""
    return next((x.version for x in importlib.metadata.distributions(name=name)), "")


def find_build() -> K2Build:
    folder = folder_of("k2")
    if folder is None:
        return K2Build()
    recorded = None
    with contextlib.suppress(OSError):
        text = (folder / "torch_version.py").read_text(encoding="utf-8", errors="replace")
        recorded = re.search(r"""^k2_torch_version\s*=\s*["'](\d[^"']*)""", text, re.MULTILINE)
    wheel = next(iter(importlib.metadata.distributions(name="k2", path=[str(folder.parent)])), None)
    requirements = "\n".join((wheel.requires if wheel else None) or ())
    torch = recorded or re.search(r"^torch\s*\(?==\s*([\w.+]+)", requirements, re.MULTILINE)
    natives = sorted(
        path.name for kind in ("so", "pyd") for path in folder.parent.glob(f"_k2.*{kind}")
    )
    is_loadable = any(f"_k2{suffix}" in natives for suffix in EXTENSION_SUFFIXES)
    return K2Build(
        folder,
        torch[1] if torch else None,
        is_safe=recorded is not None and (wheel is None or _is_as_installed(wheel)),
        foreign_natives=() if is_loadable else tuple(natives),
    )


def _is_as_installed(wheel: importlib.metadata.Distribution) -> bool:
    """False if a binary was cut short, or the check of torch's version was edited out."""
    try:
        return all(
            os.path.getsize(file.locate()) == file.size
            for file in wheel.files or ()
            if file.size and file.name.endswith((".so", ".pyd", ".dylib", "__init__.py"))
        )
    except OSError:
        return False
