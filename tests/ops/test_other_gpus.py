"""Every kernel runs on the oldest Triton, and compiles for GPUs that simgpu cannot stand for."""

import os

import pytest

from support import ROOT, gpu, run_python

pytestmark = gpu.needs_simgpu
DECLARED = [
    ".".join([*path.relative_to(ROOT).with_suffix("").parts, part.partition("(")[0]])
    for path in (ROOT / "k2grad").rglob("*.py")
    for part in path.read_text(encoding="utf-8").split("@Kernel\ndef ")[1:]
]


def version_after_every_kernel(*target, path=gpu.PYTHONPATH):
    script = ROOT / "tests" / "support" / "compile_kernels.py"
    version, *done = run_python(
        script, *target, K2GRAD_KERNELS="triton", PYTHONPATH=path
    ).splitlines()
    assert DECLARED
    assert set(done) == {f"{name} {place}" for name in DECLARED for place in ("simgpu", *target)}
    return version


@pytest.mark.parametrize("target", os.environ.get("K2GRAD_TEST_GPUS", "gfx942").split())
def test_every_kernel_compiles(target):
    version_after_every_kernel(target)


def test_every_kernel_runs_on_the_oldest_triton():
    if not os.path.isdir(folder := os.environ.get("K2GRAD_TEST_OLD_TRITON", "")):
        assert not (folder and os.environ.get("CI")), "CI must have the oldest Triton"
        pytest.skip("needs Triton 3.0 in the folder K2GRAD_TEST_OLD_TRITON, as under tox")
    path = os.pathsep.join([folder, gpu.PYTHONPATH])
    assert version_after_every_kernel(path=path).startswith("triton 3.0.")
