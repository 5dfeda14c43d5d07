"""Turns the error from `import k2` into its causes, and what mends each."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from k2grad.diagnosis.k2_build import K2Build, find_build

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEELS = "https://k2-fsa.github.io/k2/"


class Fault(NamedTuple):
    cause: str
    remedy: str


def find_faults(error: str) -> list[Fault]:
    """At least one fault. `error` is the exception's type and text, or the news of a crash."""
    build, torch = find_build(), _installed_torch()
    reinstall = (
        f"pip uninstall k2, then pip install --no-deps the k2 wheel for Python {_PYTHON} and "
        f"torch {torch} (see {_WHEELS})"
    )
    # A wheel can be wrong in both ways, and its error shows only the first. The last fault's
    # remedy mends them all.
    faults = [
        *_wrong_torch(error, build, torch, reinstall),
        *_wrong_python(error, build, reinstall),
    ]
    return faults or [_other_fault(error, build, reinstall)]


def describe(error: str) -> str:
    """One line with the causes, the error itself and the remedy."""
    faults = find_faults(error)
    causes = ", and ".join(fault.cause for fault in faults)
    return f"{causes} ({error}). To mend it: {faults[-1].remedy}"


def _installed_torch() -> str:
    version = getattr(sys.modules.get("torch"), "__version__", None)
    try:
        return str(version or importlib.metadata.version("torch"))
    except importlib.metadata.PackageNotFoundError:
        return ""


def _wrong_torch(error: str, build: K2Build, torch: str, reinstall: str) -> Iterator[Fault]:
    told = re.search(r"built (?:using|with|for|against) (?:py)?torch (\d[\w.+]*\w)", error, re.I)
    wanted = told[1] if told else build.torch
    release = (wanted or "").partition("+")[0]
    if wanted and torch and release != torch.partition("+")[0]:
        cause = f"it was built for torch {wanted}, but torch {torch} is installed"
        yield Fault(cause, f"{reinstall}; or keep this k2 and pip install torch=={release}")


def _wrong_python(error: str, build: K2Build, reinstall: str) -> Iterator[Fault]:
    told = re.search(r"compiled for Python (\d+\.\d+)", error)
    tags = [re.search(r"\.(?:cpython-|cp)(\d)(\d+)", name) for name in build.foreign_natives]
    versions = [told[1]] if told else [f"{tag[1]}.{tag[2]}" for tag in tags if tag]
    if versions and _PYTHON not in versions:
        wanted = " or ".join(versions)
        yield Fault(f"it is the wheel for Python {wanted}, but this is Python {_PYTHON}", reinstall)
    elif build.foreign_natives:
        cause = f"it is the wheel for another Python or platform: {build.foreign_natives[0]}"
        yield Fault(cause, reinstall)


def _other_fault(error: str, build: K2Build, reinstall: str) -> Fault:
    if "is not the k2 library" in error:
        cause = f"{build.folder or 'something else'} has k2's name"
        return Fault(cause, "rename it, or take its folder off sys.path")
    if found := re.search(r"No module named '([\w.]+)'", error):
        package = found[1].partition(".")[0]
        if package == "_k2":
            return Fault("its compiled module _k2 is missing", reinstall)
        if package == "k2":
            return Fault("some of its files are missing", reinstall)
        return Fault(f"it needs {package}, which is missing", f"pip install {package}")
    if found := re.search(r"built using CUDA ([\d.]*\d)", error):
        cause = f"it was built for CUDA {found[1]}, and torch for another"
        return Fault(cause, f"{reinstall}, built for torch's CUDA version")
    if found := re.search(r"(lib[\w.+-]+): cannot open shared object", error):
        return _missing_library(found[1], reinstall)
    if re.search(r"(GLIBC|GLIBCXX|CXXABI)_[\d.]+.? not found", error):
        cause = "it was built for newer C and C++ libraries than this system has"
        return Fault(cause, "update them, or build k2 from source")
    if re.search(r"file too short|invalid ELF header|wrong ELF class", error):
        return Fault("its binary is damaged, or is for another platform", reinstall)
    if re.search(r"undefined symbol|Symbol not found|procedure could not be found", error):
        return Fault("its binary was linked against another build of torch", reinstall)
    if error.startswith("Python crashes"):
        return Fault("its binary is damaged, or was built for another torch or CPU", reinstall)
    return Fault("it fails as it loads", reinstall)


def _missing_library(name: str, reinstall: str) -> Fault:
    if name.startswith("libpython"):
        remedy = f"add the folder that holds {name} to LD_LIBRARY_PATH, or use a Python that has it"
        return Fault("it needs Python as a shared library", remedy)
    if re.match(r"lib(cu|nv|torch_cuda|c10_cuda)", name):
        remedy = f"install torch's CUDA build; or {reinstall}, built for the CPU"
        return Fault(f"it is a CUDA build, and torch has not brought {name}", remedy)
    return Fault(f"it needs {name}, which is missing", reinstall)
