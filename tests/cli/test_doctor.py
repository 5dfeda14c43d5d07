import os
import subprocess
import sys

import numba
import pytest
import torch

import k2grad
from k2grad.cli import self_check
from support import backend_free, k2, needs_posix


def doctor(folder, **variables):
    result = subprocess.run(
        [sys.executable, "-m", "k2grad", "doctor"],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert result.stderr == ""
    lines = [line.split(":", 1) for line in result.stdout.splitlines()]
    return result.returncode, {key.strip(): text.strip() for key, text in lines}


def spare_the_imports(folder):
    """For a run that ends before it would use them."""
    for name, attribute in (("torch", "Tensor"), ("numba", "njit")):
        (folder / f"{name}.py").write_text(f"{attribute} = None")


def test_a_sound_installation(tmp_path):
    status, report = doctor(tmp_path, OMP_NUM_THREADS="1", K2GRAD_KERNELS="auto")
    assert status == 0 and "mend" not in report
    assert (report["torch"], report["numba"]) == (torch.__version__, numba.__version__)
    assert report["k2grad"].startswith(k2grad.__version__)
    assert report["backend"].split()[0] == k2.__name__
    assert k2.__name__ != "k2" or report["k2"].startswith(k2.__dev_version__)
    assert report["kernels"].startswith("numba on the CPU") and report["threads"].startswith("1,")
    for operation in ("CTC", "graphs", "transducers", "swoosh"):
        assert report[operation].startswith("numba on the CPU, as Numba imports")
    assert report["gradient"].startswith("ok")


@pytest.mark.parametrize(("backend", "expected"), [("auto", 0), ("k2", 1)])
@backend_free
def test_a_k2_with_no_native_module(tmp_path, backend, expected):
    (tmp_path / "k2.py").write_text("import sys; sys.path.clear(); import _k2")
    if expected:
        spare_the_imports(tmp_path)
    status, report = doctor(tmp_path, K2GRAD_BACKEND=backend)
    assert status == expected and "_k2 is missing" in report["cause"]
    assert f"torch {torch.__version__.split('+')[0]}" in report["mend"]
    assert report["backend"].startswith("none" if expected else "k2grad.fallback")


@needs_posix
def test_a_torch_that_crashes(tmp_path):
    (tmp_path / "torch.py").write_text("import ctypes; print('noise'); ctypes.string_at(0)")
    status, report = doctor(tmp_path, K2GRAD_BACKEND="auto")
    assert status == 1 and report["torch"] == f"broken, in {tmp_path / 'torch.py'}"
    assert "SIGSEGV" in report["error"] and "reinstall torch==" in report["mend"]
    assert "cause" not in report  # k2 is not to blame


@backend_free
def test_a_broken_numba(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy \\u2717')")
    status, report = doctor(tmp_path, PYTHONIOENCODING="ascii")
    assert status == 1 and report["numba"].startswith("broken") and "older NumPy" in report["error"]
    assert report["torch"] == torch.__version__
    assert report["CTC"].startswith("torch on the CPU, as Numba does not import (ImportError")


def test_a_bad_setting(tmp_path):
    spare_the_imports(tmp_path)
    status, report = doctor(tmp_path, K2GRAD_BACKEND="k3")
    assert status == 1 and "'k3'" in report["backend"]


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    true_totals = k2grad.intersect_tot_scores

    def with_wrong_gradient(*arguments):
        totals = true_totals(*arguments)
        return totals + 0.01 * (totals - totals.detach())

    monkeypatch.setattr(k2grad, "intersect_tot_scores", with_wrong_gradient)
    with pytest.raises(ArithmeticError, match="differs from torch's"):
        self_check.check(lambda key, text: None)
