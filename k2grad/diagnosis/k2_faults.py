"""Turns the error from `import k2` into its causes, and what mends each."""

import re
import sys
from typing import NamedTuple

from k2grad.diagnosis.k2_build import K2Build, find_build, installed_version

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEELS = "https://k2-fsa.github.io/k2/"
_NO_LIBRARY = r"(lib[\w.+-]+): cannot open shared object"
# The causes that reinstalling mends, and what their errors hold.
_BROKEN_WHEELS = {
    "its compiled module _k2 is missing": "No module named '_k2[.']",
    "some of its files are missing": "No module named 'k2[.']",
    "it needs {}, which is missing": _NO_LIBRARY,
    "its binary is damaged, or is for another platform": (
        "file too short|invalid ELF header|wrong ELF class"
    ),
    "its binary was linked against another build of torch": (
        "undefined symbol|Symbol not found|procedure could not be found"
    ),
    "its binary is damaged, or was built for another torch or CPU": "^Python crashes",
}


class Fault(NamedTuple):
    cause: str
    remedy: str


def find_faults(error: str) -> list[Fault]:
    """At least one fault. `error` is the exception's type and text, or the news of a crash."""
    build, loaded = find_build(), getattr(sys.modules.get("torch"), "__version__", None)
    torch = str(loaded or installed_version("torch"))
    reinstall = (
        f"pip uninstall k2, then pip install --no-deps the k2 wheel for Python {_PYTHON} and "
        f"torch {torch} (see {_WHEELS})"
    )
    # A wheel can be wrong in both ways, and its error shows only the first. The last fault's
    # remedy mends them all.
    faults = []
    told = re.search(r"built (?:using|with|for|against) (?:py)?torch (\d[\w.+]*\w)", error, re.I)
    wanted = (told[1] if told else build.torch) or ""
    if wanted and torch and (release := wanted.partition("+")[0]) != torch.partition("+")[0]:
        cause = f"it was built for torch {wanted}, but torch {torch} is installed"
        faults = [Fault(cause, f"{reinstall}; or keep this k2 and pip install torch=={release}")]

    told = re.search(r"compiled for Python (\d+\.\d+)", error)
    tags = re.findall(r"\.(?:cpython-|cp)(\d)(\d+)", " ".join(build.foreign_natives))
    versions = [told[1]] if told else list(map(".".join, tags))
    if versions and _PYTHON not in versions:
        cause = f"it is the wheel for Python {' or '.join(versions)}, but this is Python {_PYTHON}"
        faults.append(Fault(cause, reinstall))
    elif build.foreign_natives:
        cause = f"it is the wheel for another Python or platform: {build.foreign_natives[0]}"
        faults.append(Fault(cause, reinstall))
    return faults or [_other_fault(error, build, reinstall)]


def describe(error: str) -> str:
    """One line with the causes, the error itself and the remedy."""
    faults = find_faults(error)
    causes = ", and ".join(fault.cause for fault in faults)
    return f"{causes} ({error}). To mend it: {faults[-1].remedy}"


def _other_fault(error: str, build: K2Build, reinstall: str) -> Fault:
    if "is not the k2 library" in error:
        cause = f"{build.folder or 'something else'} has k2's name"
        return Fault(cause, "rename it, or take its folder off sys.path")
    if found := re.search(r"No module named '(?!_?k2[.'])(\w+)", error):
        return Fault(f"it needs {found[1]}, which is missing", f"pip install {found[1]}")
    if found := re.search(r"built using CUDA ([\d.]*\d)", error):
        cause = f"it was built for CUDA {found[1]}, and torch for another"
        return Fault(cause, f"{reinstall}, built for torch's CUDA version")
    name = found[1] if (found := re.search(_NO_LIBRARY, error)) else ""
    if name.startswith("libpython"):
        remedy = f"add the folder that holds {name} to LD_LIBRARY_PATH, or use a Python that has it"
        return Fault("it needs Python as a shared library", remedy)
    if re.match(r"lib(cu|nv|torch_cuda|c10_cuda)", name):
        remedy = f"install torch's CUDA build; or {reinstall}, built for the CPU"
        return Fault(f"it is a CUDA build, and torch has not brought {name}", remedy)
    if re.search(r"(GLIBC|GLIBCXX|CXXABI)_[\d.]+.? not found", error):
        cause = "it was built for newer C and C++ libraries than this system has"
        return Fault(cause, "update them, or build k2 from source")
    causes = (cause for cause, pattern in _BROKEN_WHEELS.items() if re.search(pattern, error))
    return Fault(next(causes, "it fails as it loads").format(name), reinstall)
