import functools
import gc
import importlib.util
import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import k2grad
from k2grad.ops.index import k2_kernels
from k2grad.runtime import devices
from support import ROOT, gpu, route

DATA = ROOT / "examples" / "data"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# With K2GRAD_BACKEND=k2 this raises if k2 is missing, so that nothing is skipped unnoticed.
k2grad.get_backend()


def pytest_configure(config):
    config.addinivalue_line("markers", "triton: needs Triton")
    gc.set_threshold(50_000)  # collections take a tenth of Numba's time to compile


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaks


def pytest_report_header():
    return (
        f"k2grad: {k2grad.__file__} on {k2grad.get_backend().__name__}, torch {torch.__version__}"
    )


def pytest_runtest_setup(item):
    # The compilers leave millions of objects, which each later collection would walk again.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("cuda") and not gpu.IS_REAL and gpu.WHY_NO_SIMGPU:
        skip_outside_ci(f"there is no GPU, and {gpu.WHY_NO_SIMGPU}")
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        skip_outside_ci("needs Triton")


def skip_outside_ci(reason):
    """CI's runs with no k2, on Linux, are the ones that prove the GPU's code."""
    has_no_k2 = os.environ.get("K2GRAD_BACKEND") == "fallback"
    if os.environ.get("CI") and has_no_k2 and sys.platform == "linux":
        pytest.fail(f"CI may not skip this: {reason}")
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def gpu_run(request):
    """simgpu's record of a `cuda` test, or None on a real GPU. Other tests see no simulator."""
    if gpu.IS_REAL or not request.node.get_closest_marker("cuda"):
        yield None
    else:
        with gpu.simulate() as run:
            yield run


@pytest.fixture
def counted(gpu_run):
    """`with counted() as seen` gives `seen.launches` and `seen.waits`, as lists, on either GPU."""
    return (
        gpu.count_on_a_real_gpu if gpu.IS_REAL else functools.partial(gpu.count_on_simgpu, gpu_run)
    )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def as_device(monkeypatch):
    """For real k2: CPU tensors take the routes of CUDA ones, in child processes too."""
    monkeypatch.setattr(devices, "_as_device", True)
    monkeypatch.setenv("_K2GRAD_AS_DEVICE", "1")


@pytest.fixture(params=["host", "as-device"] if k2grad.get_backend().__name__ == "k2" else ["host"])
def both_routes(request):
    """With real k2, the test runs again as it would on a GPU."""
    if request.param == "as-device":
        request.getfixturevalue("as_device")
    return request.param


@pytest.fixture
def patched():
    with k2grad.patch():
        yield


@pytest.fixture(
    params=[
        "numba",
        pytest.param("torch", marks=pytest.mark.real_k2),  # with no k2, "cuda" is this route
        pytest.param("k2", marks=pytest.mark.real_k2),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch):
    """Each route of the index ops in turn."""
    monkeypatch.setattr(devices, "_as_device", request.param in ("torch", "k2"))
    if request.param == "torch":
        monkeypatch.setattr(k2_kernels, "_native_k2", lambda: None)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(
    params=[
        "numba",
        "torch",
        pytest.param("torch-cuda", marks=pytest.mark.cuda),
        pytest.param("triton-cuda", marks=[pytest.mark.cuda, pytest.mark.triton]),
    ]
)
def kernels(request, monkeypatch):
    """Each set of fused kernels in turn, for the functions that `routed` wraps."""
    name, _, device = request.param.partition("-")
    monkeypatch.setenv("K2GRAD_KERNELS", name)
    monkeypatch.setattr(route, "device", device or "cpu")
    monkeypatch.setattr(route, "seeds", route.seeds if name == "numba" else 20)
    return name


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.fixture
def tokens():
    return k2grad.decoding.Tokens.read(DATA / "tokens.txt")


@pytest.fixture
def clips():
    return dict(np.load(DATA / "log_probs.npz"))


@pytest.fixture
def said(clips):
    lines = dict(line.split(" ", 1) for line in (DATA / "text").read_text().splitlines())
    return {name: lines[name] for name in clips}
