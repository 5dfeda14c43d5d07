import pytest
import torch
from hypothesis import HealthCheck, settings

import k2grad
from k2grad.ops import index_routes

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


def pytest_report_header():
    return (
        f"k2grad: {k2grad.__file__} on {k2grad.get_backend().__name__}, torch {torch.__version__}"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def patched():
    with k2grad.patch():
        yield


@pytest.fixture(
    params=[
        "numba",
        "torch",
        pytest.param("k2", marks=pytest.mark.real_k2),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch):
    """Each route of the index ops in turn."""
    forced = request.param if request.param in ("torch", "k2") else None
    monkeypatch.setattr(index_routes, "_forced_route", forced)
    return "cuda" if request.param == "cuda" else "cpu"
