"""The self-check on a GPU gives one verdict whatever its caller is doing, and leaves no trace."""

import contextlib
import importlib
import os
import random
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import k2grad
from k2grad.ops.ctc import totals as ctc
from k2grad.ops.graph import totals as graph
from k2grad.ops.swoosh import functions as swoosh
from k2grad.ops.transducer import lattice as transducer
from support import close, grads, k2, log_probs, needs_posix

pytestmark = [pytest.mark.cuda, pytest.mark.triton]
GPU = torch.device("cuda", 0)
HOMES = ctc, graph, swoosh, transducer


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    for home in HOMES:
        monkeypatch.setattr(home.kernels, "_chosen", {})
        monkeypatch.setattr(home.kernels, "_verdicts", {})


@pytest.fixture
def check_with(monkeypatch):
    """Puts a function in the place of swoosh's check."""
    checks = importlib.import_module("k2grad.ops.swoosh.self_check")
    return lambda check: monkeypatch.setattr(checks, "check", check)


class NoDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, *_):
        raise AssertionError(func)


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, func, *_):
        raise AssertionError(func)


def settings():
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        torch.get_float32_matmul_precision(),
    )


@contextlib.contextmanager
def unusual_settings():
    with contextlib.ExitStack() as stack:
        for write, value, default in [
            (torch.set_default_dtype, torch.bfloat16, torch.float32),
            (torch.use_deterministic_algorithms, True, False),
            (torch.set_anomaly_enabled, True, False),
            (torch.set_float32_matmul_precision, "medium", "highest"),
        ]:
            stack.callback(write, default)
            write(value)
        yield


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.filterwarnings("error:k2grad")
@pytest.mark.parametrize("home", HOMES, ids=lambda home: home.__package__)
def test_every_operation_passes_in_every_mode_at_once(home):
    before = random_states()
    with (
        unusual_settings(),
        torch.inference_mode(),
        torch.autocast("cuda", torch.bfloat16),
        torch.autocast("cpu", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
        torch.device("meta"),
        NoDispatch(),
        NoFunctions(),
    ):
        name = home.kernels.name(GPU)
    assert name == "triton"
    assert random_states() == before


def ctc_loss(values, tokens=2):
    targets = torch.arange(tokens)[None] % 3 + 1
    return k2grad.nn.functional.ctc_loss(values.log_softmax(-1), targets, [len(values)], [tokens])


def by_checkpoint(values):
    return grads(checkpoint(ctc_loss, values, use_reentrant=False), [values])[0]


def after_validation(values):
    with torch.inference_mode():
        ctc_loss(values)
    return grads(ctc_loss(values), [values])[0]


def by_compiler(values):
    return grads(torch.compile(ctc_loss, backend="aot_eager", fullgraph=True)(values), [values])[0]


@pytest.mark.filterwarnings("error:k2grad")
@pytest.mark.parametrize(
    "gradient",
    [by_checkpoint, after_validation, by_compiler, lambda x: torch.func.grad(ctc_loss)(x)],
)
def test_the_first_call_may_be_of_any_kind(gradient):
    values = log_probs(6, 1, 4)
    close(gradient(values.to(GPU)).cpu(), grads(ctc_loss(values), [values])[0])
    assert ctc.kernels.name(GPU) == "triton"


def test_the_settings_of_the_process_change_only_for_a_check_that_they_fail(check_with):
    seen = []

    def check(_):
        seen.append(settings())
        warnings.warn("from Triton", DeprecationWarning, stacklevel=1)
        assert seen[-1] == usual

    usual = settings()
    check_with(check)
    with unusual_settings(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert swoosh.kernels.name(GPU) == "triton"
        assert seen == [settings(), usual]


def test_a_check_may_call_its_operation_and_run_backward(check_with):
    def check(device):
        values = torch.zeros(3, device=device, requires_grad=True)
        k2grad.fallback.swoosh_l(values).sum().backward()
        raise ArithmeticError(swoosh.kernels.name(device))

    check_with(check)
    with pytest.warns(RuntimeWarning, match="ArithmeticError: triton"):
        assert swoosh.kernels.name(GPU) == "torch"


@needs_posix
def test_ctrl_c_ends_the_wait_and_decides_nothing(check_with):
    is_caught = threading.Event()

    def check(_):
        os.kill(os.getpid(), signal.SIGINT)
        is_caught.wait(60)
        raise ArithmeticError

    check_with(check)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    with pytest.raises(KeyboardInterrupt):
        swoosh.kernels.name(GPU)
    signal.signal(signal.SIGINT, before)
    check_with(lambda _: None)
    assert swoosh.kernels.name(GPU) == "triton"
    is_caught.set()


def test_the_capture_of_a_cuda_graph_puts_the_check_off(monkeypatch, check_with):
    checked = []
    check_with(checked.append)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="before the capture"):
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert (swoosh.kernels.name(GPU), checked) == ("torch", [])
    assert (swoosh.kernels.name(GPU), checked) == ("triton", [GPU])


@pytest.mark.parametrize(
    "kernel",
    [
        "ops.ctc.triton_posteriors.collect",
        "ops.ctc.triton_posteriors.loss_gradient",
        "ops.ctc.triton_sweeps.trace_back",
        "ops.graph.triton_sweeps.sum_slots",
        "ops.graph.triton_sweeps.count_arcs",
        "ops.graph.triton_large.redo_rows",
        "runtime.triton.spread.add_posteriors",
    ],
)
def test_the_check_sees_a_kernel_that_does_nothing(monkeypatch, kernel):
    monkeypatch.setattr(f"k2grad.{kernel}", lambda *_, **__: None)
    with unusual_settings(), pytest.warns(RuntimeWarning, match="failed their check"):
        assert (ctc if "ctc" in kernel else graph).kernels.name(GPU) == "torch"


def break_sweeps(monkeypatch, folder, is_broken):
    """Those that `is_broken` picks by their warps read the scores of other frames."""
    sweeps = importlib.import_module(f"k2grad.ops.{folder}.triton_sweeps")
    sweep = sweeps.sweep

    def launch(programs, *args, tasks, warps):
        args = [
            x.flip(1) if is_broken(warps) and i and getattr(x, "ndim", 0) >= 3 else x
            for i, x in enumerate(args)
        ]
        sweep(programs, *args, tasks=tasks, warps=warps)

    monkeypatch.setattr(sweeps, "sweep", launch)


@pytest.mark.parametrize("folder", ["ctc", "graph"])
def test_a_form_is_checked_when_it_is_first_used(monkeypatch, folder):
    break_sweeps(monkeypatch, folder, lambda warps: warps in (2, 32))
    values = log_probs(1, 50, 70)

    def loss(values):
        if folder == "ctc":
            return ctc_loss(values.transpose(0, 1), tokens=40)
        return k2grad.intersect_tot_scores(k2.ctc_topo(69), values, [4]).sum()

    with pytest.warns(RuntimeWarning, match=f"ops.{folder} failed .* in the form") as caught:
        found = [loss(values.to(GPU)).cpu() for _ in range(2)]
    assert sum("k2grad:" in str(each.message) for each in caught) == 1
    close(grads(found[1], [values])[0], grads(loss(values), [values])[0])
    assert ctc.kernels.name(GPU) == graph.kernels.name(GPU) == "triton"
