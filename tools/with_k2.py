"""Installs real k2 and k2grad into this virtual environment, then runs a command.

By default that is PyPI's k2 1.23.4 with torch 1.13.1. For another build, set K2_WHEEL to its path
or URL, K2_TORCH to the torch version that it was built for, and optionally K2_SHA256.
K2_ALSO_INSTALL names more packages, which are chosen to suit that torch and its numpy.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
CHECKSUMS = {
    "3.10": "1404589732fdb7f6f5bf62297a20dd73318b7b4f2e10dd52dc3d5b6669688a4c",
    "3.11": "5b5f709b12b9cd092b583984d0b7d940c9f898101259c998d68d1f4adefa48d4",
}


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def download_from_pypi(folder: Path) -> Path:
    # The wheels are tagged "py3.11" and so on. Newer pips reject those names, and older ones take
    # the wrong Python's unless they are asked for that very tag.
    major, minor = PYTHON.split(".")
    pip("install", "pip==24.0")
    pip(
        *("download", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"),
        *("--implementation", minor[0], "--python-version", minor[1:], "-d", folder, "k2==1.23.4"),
    )
    (wheel,) = folder.glob("*.whl")
    return wheel.rename(folder / f"k2-1.23.4-cp{major}{minor}-cp{major}{minor}-linux_x86_64.whl")


def fetch(source: str, folder: Path) -> Path:
    url = urllib.parse.urlsplit(source)
    if url.scheme not in ("http", "https", "file"):
        return Path(source)
    wheel = folder / Path(urllib.parse.unquote(url.path)).name
    with urllib.request.urlopen(source) as response, wheel.open("wb") as file:
        shutil.copyfileobj(response, file)
    return wheel


def copy_of_k2grad(folder: Path) -> Path:
    # pip builds inside the source folder, where another tox environment may be building too.
    root, copy = Path(__file__).resolve().parents[1], folder / "source"
    shutil.copytree(root / "k2grad", copy / "k2grad")
    for name in ("README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(root / name, copy)
    return copy


def install(source: str | None, folder: Path) -> None:
    wheel = fetch(source, folder) if source else download_from_pypi(folder)
    if not wheel.is_file():
        sys.exit(f"K2_WHEEL is {source}, but there is no such file")
    expected = os.environ.get("K2_SHA256") or (None if source else CHECKSUMS[PYTHON])
    actual = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if expected and actual != expected.lower():
        sys.exit(f"{wheel.name} has SHA-256 {actual}, but {expected} was expected")
    torch = os.environ.get("K2_TORCH") or "1.13.1"
    numpy = "numpy<2" if tuple(map(int, torch.split(".")[:2])) < (2, 3) else "numpy"
    more = os.environ.get("K2_ALSO_INSTALL", "").split()
    pip("install", "--no-compile", f"torch=={torch}", numpy, "numba", "filetype", "graphviz", *more)
    pip("install", "--no-deps", "--force-reinstall", wheel, copy_of_k2grad(folder))


def main() -> int:
    source = os.environ.get("K2_WHEEL")
    here = f"{platform.system()} {platform.machine()}"
    if not source and (here != "Linux x86_64" or PYTHON not in CHECKSUMS):
        reason = f"PyPI has no usable k2 for Python {PYTHON} on {here}; K2_WHEEL can name a wheel"
        is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        print(f"{'FAILED' if is_ci else 'SKIPPED'}: {reason}")
        return int(is_ci)
    with tempfile.TemporaryDirectory() as folder:
        install(source, Path(folder))
    return subprocess.call(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
