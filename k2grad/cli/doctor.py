"""`k2grad doctor`. Each check runs in a process of its own, which may crash."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import k2grad
from k2grad import selection
from k2grad.diagnosis import k2_faults, trial
from k2grad.diagnosis.k2_build import find_build, folder_of, installed_version

# Each package that is tried, and a name that tells it from a stray folder.
_REQUIRED = {"torch": "Tensor", "numpy": "ndarray", "numba": "njit"}
_TRIED = {**_REQUIRED, "k2": "Fsa"}
_OPTIONAL = ("triton", "lhotse")
_SELF_CHECK = """
import os
os.environ["K2GRAD_BACKEND"] = {backend!r}
from k2grad.cli.self_check import check
check(tell)
"""


def doctor() -> int:
    """Print the report. The result is 0 if k2grad works as it is set up, else 1."""
    _show("k2grad", f"{k2grad.__version__}, in {Path(k2grad.__file__).parent}")
    _show("python", f"{platform.python_version()} on {platform.platform()}, {sys.executable}")
    with ThreadPoolExecutor(len(_TRIED)) as pool:
        trials = dict(zip(_TRIED, pool.map(trial.try_import, _TRIED, _TRIED.values()), strict=True))
    for name in _REQUIRED:
        _report_required(name, trials[name])
    k2_error = trials["k2"].error
    _report_k2(trials["k2"], has_torch=trials["torch"].error is None)
    for name in _OPTIONAL:
        _show(name, installed_version(name) or "not installed (optional)")

    try:
        choice = selection.backend_choice()
    except ValueError as error:
        _show("backend", f"none: {error}")
        return 1
    if choice == "k2" and k2_error:
        _show("backend", "none: K2GRAD_BACKEND=k2, but k2 does not import")
        return 1
    backend = "fallback" if choice == "fallback" or k2_error else "k2"
    _show("backend", f"{'k2' if backend == 'k2' else 'k2grad.fallback'} (K2GRAD_BACKEND={choice})")
    if trials["torch"].error or trials["numpy"].error:
        _show("gradient", "not checked: it needs torch and numpy")
        return 1
    return 0 if _report_self_check(backend) and not trials["numba"].error else 1


def _show(key: str, text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # an error's text may be in any script
    line = f"{key + ':':<9} {text}".encode(encoding, "backslashreplace").decode(encoding)
    print(line, flush=True)


def _report_required(name: str, result: trial.Trial) -> None:
    if result.error is None:
        _show(name, result.facts["version"])
    elif trial.is_absent(name, result.error):
        _show(name, "not installed")
        _show("  mend", f"pip install {name}")
    else:
        folder = folder_of(name)
        _show(name, f"broken, in {folder}" if folder else "broken")
        _show("  error", result.error)
        version = installed_version(name) if name == "torch" else None  # the one that k2 needs
        pin = f"=={version.partition('+')[0]}" if version else ""
        _show("  mend", f"pip install --force-reinstall {name}{pin}")


def _report_k2(result: trial.Trial, has_torch: bool) -> None:
    if trial.is_absent("k2", result.error):
        _show("k2", "not installed (optional: the fallback stands in for it)")
        return
    build = find_build()
    folder = f", in {build.folder}" if build.folder else ""
    if result.error is None:
        version = result.facts["version"] or installed_version("k2") or "unknown version"
        _show("k2", version + (f", built for torch {build.torch}" if build.torch else "") + folder)
    elif not has_torch:
        _show("k2", f"installed{folder}, but it needs a working torch")
    else:
        _show("k2", f"installed but broken{folder}")
        _show("  error", result.error)
        faults = k2_faults.find_faults(result.error)
        for fault in faults:
            _show("  cause", fault.cause)
        _show("  mend", faults[-1].remedy)


def _report_self_check(backend: str) -> bool:
    if sys.stderr.isatty():
        note = "checking a gradient; the first run compiles a kernel"
        print(note, end="\r", file=sys.stderr, flush=True)
    result = trial.try_code(_SELF_CHECK.format(backend=backend))
    if sys.stderr.isatty():
        print(" " * len(note), end="\r", file=sys.stderr, flush=True)
    for key, text in result.facts.items():
        _show(key, text)
    if result.error:
        _show("gradient", f"FAILED: {result.error}")
        if "Numpy is not available" in result.error:
            _show("  mend", "this torch cannot use this numpy: pip install 'numpy<2'")
        elif result.crashed and backend == "k2":
            _show("  mend", "if it passes with K2GRAD_BACKEND=fallback, reinstall k2")
    return result.error is None
