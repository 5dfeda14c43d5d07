"""get_backend() beside a broken k2. Where real k2 is installed, it is real k2 that is broken."""

import importlib.metadata
import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch

import k2grad
from k2grad.diagnosis import k2_faults
from k2grad.diagnosis.k2_build import find_build
from k2grad.ops.index import k2_kernels
from support import backend_free, gpu, needs_posix, run_python

BOTH_CHOICES = """
import os, warnings, k2grad
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(k2grad.get_backend().__name__, k2grad.get_backend().__name__)
print([str(w.message) for w in caught if "k2grad" in str(w.message)])
os.environ["K2GRAD_BACKEND"] = "k2"
try:
    k2grad.get_backend()
except ImportError as error:
    print(error)
k2grad.fallback.install()
"""


def check_both_choices(folder, cause):
    output = run_python("-c", BOTH_CHOICES, cwd=folder, K2GRAD_BACKEND="auto")
    names, warned, error = output.splitlines()
    assert names == "k2grad.fallback k2grad.fallback"
    assert warned.count(cause) == error.count(cause) == warned.count("To mend it") == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('built for another torch')", "another torch"),
        ("import sys; sys.modules['_k2'] = sys; sys.exit('no licence')", "no licence"),
        pytest.param("import ctypes; ctypes.string_at(0)", "SIGSEGV", marks=needs_posix),
    ],
)
def test_a_broken_k2(tmp_path, code, cause):
    (tmp_path / "k2.py").write_text(code)
    check_both_choices(tmp_path, cause)


KILLS = "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def fake_k2(tmp_path):
    def install(code):
        (tmp_path / "k2").mkdir()
        for name in ("k2/__init__.py", "_k2.py"):
            (tmp_path / name).write_text(code)
        return tmp_path

    return install


@gpu.needs_simgpu
def test_the_cuda_index_route_does_not_import_k2(fake_k2):
    code = """if True:
        import k2grad, simgpu, torch
        with simgpu.device():
            x = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
            picked = k2grad.index_select(x, torch.tensor([1, -1, 1], device="cuda"))
            picked.sum().backward()
            print(picked.tolist(), x.grad.tolist())
    """
    variables = {"K2GRAD_BACKEND": "fallback", "PYTHONPATH": gpu.PYTHONPATH}
    output = run_python("-c", code, cwd=fake_k2(KILLS), **variables)
    assert output == "[2.0, 0.0, 2.0] [0.0, 2.0]\n"


def test_the_cuda_index_route_follows_what_is_imported(monkeypatch):
    native = ModuleType("_k2")
    monkeypatch.setitem(sys.modules, "_k2", native)
    for k2, expected in ((None, None), (ModuleType("k2"), native), (k2grad.fallback, None)):
        monkeypatch.setitem(sys.modules, "k2", k2)
        assert k2_kernels._native_k2() is expected


@pytest.mark.parametrize("code", [KILLS, "raise SystemExit('no licence')", ""])
def test_the_real_k2_marker_skips_on_a_broken_k2(fake_k2, code):
    folder = fake_k2(code)
    (folder / "test_it.py").write_text("import pytest\n@pytest.mark.real_k2\ndef test_it(): 1 / 0")
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "k2grad.pytest_plugin"}
    assert "1 skipped" in run_python("-m", "pytest", cwd=folder, **only_ours)


@pytest.fixture
def real_copy(tmp_path):
    """Real k2's files, as links that can be replaced. Returns the path of `_k2`."""
    wheel = importlib.metadata.distribution("k2")
    for file in wheel.files:
        if file.suffix != ".pyc" and ".." not in file.parts:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).symlink_to(file.locate())
    (native,) = tmp_path.glob("_k2.*")
    return native


@pytest.mark.real_k2
def test_real_k2_needs_no_trial():
    build = find_build()
    assert build.is_safe and build.torch.split("+")[0] == torch.__version__.split("+")[0]


@pytest.mark.real_k2
def test_real_k2_for_another_torch(tmp_path, real_copy):
    record = tmp_path / "k2" / "torch_version.py"
    text = record.read_text().replace(find_build().torch, "1.9.0")
    record.unlink()
    record.write_text(text)
    check_both_choices(tmp_path, f"built for torch 1.9.0, but torch {torch.__version__} is")


@pytest.mark.real_k2
def test_real_k2_cut_short(tmp_path, real_copy):
    with real_copy.open("rb") as file:
        start = file.read(real_copy.stat().st_size // 4)
    real_copy.unlink()
    real_copy.write_bytes(start)
    check_both_choices(tmp_path, "binary is damaged")


@pytest.fixture
def causes(tmp_path, monkeypatch):
    (tmp_path / "k2").mkdir()
    (tmp_path / "k2" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    return lambda error: [fault.cause for fault in k2_faults.find_faults(error)]


def test_a_wheel_that_is_wrong_twice(tmp_path, causes):
    (tmp_path / "_k2.cpython-39-x86_64-linux-gnu.so").touch()
    (tmp_path / "k2-1.0.dist-info").mkdir()
    (tmp_path / "k2-1.0.dist-info" / "METADATA").write_text("Requires-Dist: torch (==1.7.1)\n")
    for_torch, for_python = causes("ModuleNotFoundError: No module named '_k2'")
    assert f"torch 1.7.1, but torch {torch.__version__}" in for_torch
    assert f"Python 3.9, but this is Python 3.{sys.version_info.minor}" in for_python


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("No module named '_k2'", "_k2 is missing"),
        ("No module named 'graphviz'", "needs graphviz"),
        ("k2 was built using CUDA 11.7 But you are using CUDA 12.1 to run it.", "for CUDA 11.7,"),
        ("libnvToolsExt.so.1: cannot open shared object file", "a CUDA build"),
        ("libpython3.11.so.1.0: cannot open shared object file", "Python as a shared library"),
        ("libk2context.so: cannot open shared object file", "needs libk2context.so"),
        ("_k2.so: undefined symbol: _ZN3c104impl8GPUTrace13gpuTraceStateE", "build of torch"),
        ("libstdc++.so.6: version `GLIBCXX_3.4.29' not found", "C++ libraries"),
        ("Python version mismatch: module was compiled for Python 3.8, but", "for Python 3.8,"),
        ("<module 'k2'> is not the k2 library", "has k2's name"),
    ],
)
def test_each_error_has_its_cause(causes, error, cause):
    (found,) = causes(f"ImportError: {error}")
    assert cause in found


@backend_free
def test_workers_do_not_repeat_the_warning(tmp_path):
    (tmp_path / "k2").mkdir()
    (tmp_path / "k2" / "torch_version.py").write_text("k2_torch_version = '1.9.0'")
    (tmp_path / "k2" / "__init__.py").write_text("from . import torch_version; 1 / 0")
    (tmp_path / "script.py").write_text(
        "import multiprocessing, k2grad\n"
        "print(k2grad.get_backend().__name__, flush=True)\n"
        "try:\n"
        "    import k2\n"
        "except ZeroDivisionError:  # which leaves k2.torch_version behind\n"
        "    k2grad.fallback.install()\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )
    result = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env={**os.environ, "K2GRAD_BACKEND": "auto"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["k2grad.fallback"] * 2 and "Traceback" not in result.stderr
    assert result.stderr.count("script.py:2: UserWarning") == result.stderr.count("1.9.0,") == 1


@pytest.mark.filterwarnings("error")
def test_an_absent_k2_is_no_news(monkeypatch):
    monkeypatch.setitem(sys.modules, "k2", None)
    monkeypatch.setenv("K2GRAD_BACKEND", "auto")
    assert k2grad.get_backend() is k2grad.fallback
    monkeypatch.setenv("K2GRAD_BACKEND", "k2")
    with pytest.raises(ImportError, match="not installed"):
        k2grad.get_backend()


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("K2GRAD_BACKEND", "k3")
    with pytest.raises(ValueError, match="'k3'"):
        k2grad.get_backend()
