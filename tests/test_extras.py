"""No requirement or extra moves the user's torch, to which their k2 is tied."""

import configparser
import importlib.metadata
import json
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT, backend_free, run_python

SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg", encoding="utf-8")
EXTRAS = {name: text.strip().splitlines() for name, text in SETUP["options.extras_require"].items()}
REQUIRED = SETUP["options"]["install_requires"].strip().splitlines()
# What each torch pins on Linux.
TRITON_OF = {"2.4.0": "3.0.0", "2.5.1": "3.1.0", "2.7.0": "3.3.0", "2.11.0": "3.6.0"}


def metadata(name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requirements), ""])


def releases(torch, triton):
    return {
        f"torch-{torch}": metadata("torch", torch, f"triton=={triton}"),
        f"triton-{triton}": metadata("triton", triton),
    }


def pip_would_install(folder, installed, requirements):
    """By pip's own resolver, from empty wheels with the real ones' pins."""
    for torch, triton in TRITON_OF.items():
        for name, text in releases(torch, triton).items():
            with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{name}.dist-info/METADATA", text)
                wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    for name, text in installed.items():
        (place := folder / "site" / f"{name}.dist-info").mkdir(parents=True)
        (place / "METADATA").write_text(text)
    report = run_python(
        *("-m", "pip", "--isolated", "install", "--dry-run", "--quiet", "--report", "-"),
        *("--no-index", "--find-links", folder, *requirements),
        PYTHONPATH=str(folder / "site"),
    )
    return [each["metadata"]["name"] for each in json.loads(report)["install"]]


@backend_free
@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch pin Triton")
@pytest.mark.parametrize(
    ("torch", "extra", "expected"),
    [("2.4.0", EXTRAS["cuda"], []), ("2.7.0", ["triton>=3.6"], ["torch", "triton"])],
    ids=["the extra", "a floor, which would move it"],
)
def test_the_cuda_extra_keeps_torch_and_its_triton(tmp_path, torch, extra, expected):
    wanted = [each for each in REQUIRED if each.startswith("torch")] + extra
    found = pip_would_install(tmp_path, releases(torch, TRITON_OF[torch]), wanted)
    assert sorted(found) == expected


@pytest.mark.parametrize("extra", EXTRAS)
def test_nothing_that_an_extra_brings_is_tied_to_a_torch(extra):
    """It follows the requirements of those packages that are installed."""
    waiting, seen = [*REQUIRED, *EXTRAS[extra]], set()
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        assert name not in ("torchaudio", "torchvision", "k2")  # each pins one torch
        if name == "torch":
            assert all(map(requirement.specifier.contains, ["1.13.1", *TRITON_OF]))
        elif name == "triton" or name.startswith("nvidia-"):  # which torch pins
            assert not requirement.specifier
        elif name not in seen:
            seen.add(name)
            for package in importlib.metadata.distributions(name=name):
                waiting += package.requires or []
    assert "numba" in seen
