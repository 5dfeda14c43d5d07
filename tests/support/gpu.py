"""The GPU of the `cuda` tests: a real one if there is one, or else tools/simgpu."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import k2grad
from support import ROOT, route

IS_REAL = torch.cuda.is_available()
# With this a child process can import simgpu.
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))


def _version_of(compiler):
    if not shutil.which(compiler):
        return 0
    found = subprocess.run([compiler, "-dumpversion"], capture_output=True, text=True)
    return int(found.stdout.partition(".")[0] or 0)


def _unmet_need():
    """What keeps simgpu from running here, or None."""
    needs = {
        "Linux": sys.platform == "linux",
        "the fallback, as real k2 cannot use it": k2grad.get_backend().__name__ != "k2",
        "a CPU-only torch": not torch.backends.cuda.is_built(),
        "torch 2.13 or newer": torch.__version__ >= "2.13",
        "Triton": importlib.util.find_spec("triton"),
        "gcc and g++ 12 or newer": all(_version_of(name) >= 12 for name in ("gcc", "g++")),
    }
    return next((f"simgpu needs {need}" for need, is_met in needs.items() if not is_met), None)


WHY_NO_SIMGPU = _unmet_need()
needs_simgpu = pytest.mark.skipif(bool(WHY_NO_SIMGPU), reason=str(WHY_NO_SIMGPU))


def shortened(size):
    """A tenth, for torch's kernels on simgpu. Their run on the CPU has the whole size."""
    is_slow = route.device == "cuda" and not IS_REAL and os.environ["K2GRAD_KERNELS"] == "torch"
    return -(-size // 10) if is_slow else size


def simulate():
    import simgpu

    # A process's first backward pass starts a thread for each GPU that it sees. After that, no
    # forked child of any later test could run one.
    torch.zeros((), requires_grad=True).backward()
    return simgpu.device()


@contextlib.contextmanager
def count_on_simgpu(run):
    seen, first = SimpleNamespace(), len(run.launches)
    yield seen
    seen.launches = [x.name for x in run.launches[first:] if x.is_kernel]
    seen.waits = [f"{x.name} at {x.line}" for x in run.launches[first:] if x.syncs]


@contextlib.contextmanager
def count_on_a_real_gpu():
    seen = SimpleNamespace()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profile, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    names = [x.name for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    seen.launches = [name for name in names if not name.startswith(("Memcpy HtoD", "Memcpy DtoH"))]
    seen.waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
