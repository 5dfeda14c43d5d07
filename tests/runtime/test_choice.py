"""Which kernels run, the guard on Triton, and life without Numba or float64."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import k2grad
from k2grad.ops.ctc import totals as ctc
from k2grad.ops.graph import totals as graph
from k2grad.ops.swoosh import functions as swoosh
from k2grad.ops.transducer import lattice as transducer
from k2grad.runtime import devices
from support import close, grads, k2, log_probs, pad, run_python, speech

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("value", "device", "expected"),
    [("", "cpu", "numba"), ("auto", "mps", "torch"), ("torch", "cpu", "torch")],
)
def test_the_choice(monkeypatch, value, device, expected):
    monkeypatch.setenv("K2GRAD_KERNELS", value)
    assert ctc.kernels.name(torch.device(device)) == expected


def test_an_unknown_name(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "cuda")
    with pytest.raises(ValueError, match="auto, numba, triton or torch, not 'cuda'"):
        k2grad.nn.functional.ctc_loss(log_probs(3, 2), torch.tensor([1]), [3], [1])


@pytest.mark.parametrize("blocked", [True, pytest.param(False, marks=pytest.mark.triton)])
def test_triton_that_cannot_run_is_an_error(blocked):
    code = f"""if True:
        import sys, torch, k2grad
        sys.modules.update({{"triton": None}} if {blocked} else {{}})
        try:
            k2grad.forced_align(torch.zeros(1, 3, 2), [[1]], [3], [1])
        except (ImportError, ValueError) as error:
            print(error)"""
    output = run_python("-c", code, K2GRAD_KERNELS="triton", TRITON_INTERPRET="0")
    assert ("does not import" if blocked else "TRITON_INTERPRET=1") in output


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.parametrize(
    ("broken", "value", "expected"),
    [
        ("ctc.triton_sweeps.sweep", None, ["torch", "triton"]),
        ("graph.triton_kernels.TritonPass.trace_back", lambda *_: None, ["triton", "torch"]),
    ],
)
def test_the_guard_demotes_only_the_operation_that_fails(monkeypatch, broken, value, expected):
    monkeypatch.setattr(f"k2grad.ops.{broken}", value)
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [each.kernels._guarded_triton(GPU)[0] for each in (ctc, graph)] == expected
    (warning,) = (str(w.message) for w in caught if "failed their check" in str(w.message))
    assert f"k2grad.ops.{broken.partition('.')[0]} " in warning
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("home", "launcher"),
    [
        (transducer, "transducer.triton_pair_gradients.pair_backward"),
        (swoosh, "swoosh.triton_kernels.swoosh"),
    ],
)
def test_the_guard_passes_sound_kernels_and_sees_one_that_does_nothing(monkeypatch, home, launcher):
    assert home.kernels._guarded_triton(GPU)[0] == "triton"
    monkeypatch.setattr(f"k2grad.ops.{launcher}", lambda _, out, *rest: out.zero_())
    assert home.kernels._guarded_triton(GPU)[0] == "torch"


@pytest.mark.parametrize(
    ("source", "reason", "warns"),
    [
        ("raise ModuleNotFoundError(name='triton')", "Triton is not installed", False),
        ("raise OSError('no libcuda')", "Triton does not import (OSError: no libcuda)", True),
        ("__version__ = '2.3.1'", "Triton 2.3.1 is older than the 3.0 that torch 2.4 brings", True),
    ],
)
def test_why_a_gpu_gets_the_torch_kernels(monkeypatch, tmp_path, recwarn, source, reason, warns):
    (tmp_path / "triton.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    monkeypatch.setitem(sys.modules, "triton", None)
    del sys.modules["triton"]
    for name in ("_import_error", "_without_triton"):
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    choice, gpu = devices.KernelChoice("k2grad.ops.ctc"), torch.device("cuda", 0)
    assert (choice.name(gpu), choice.reason(gpu)) == ("torch", reason)
    assert [reason in str(warning.message) for warning in recwarn] == [True] * warns


@pytest.mark.cuda
@pytest.mark.triton
def test_the_ctc_sweep_of_a_triton_with_no_gather(monkeypatch):
    from k2grad.ops.ctc import triton_kernels, triton_sweeps

    monkeypatch.setattr(triton_kernels, "HAS_GATHER", False)
    monkeypatch.setattr(triton_sweeps, "_shift", triton_sweeps._shift_through_memory)
    for name, value in (("WINDOW", 32), ("OVERLAP", 8)):  # so that programs share a target
        monkeypatch.setattr(triton_kernels, name, value)
    values, targets = log_probs(2, 44, 4, dtype=torch.float64), [[1, 2, 3] * 12, [2, 2]]
    padded, sizes = pad(targets)
    found = []
    for name in ("triton", "numba"):
        monkeypatch.setenv("K2GRAD_KERNELS", name)
        loss = k2grad.nn.functional.ctc_loss(values.cuda().transpose(0, 1), padded, [44, 5], sizes)
        labels, _ = k2grad.forced_align(values.cuda(), padded, [44, 5], sizes)
        found.append([loss, *grads(loss, [values]), labels])
    for actual, expected in zip(*found, strict=True):
        close(actual, expected, 1e-12)


EVERYTHING = """if True:
    k2 = k2grad.get_backend()
    x = torch.linspace(-3, 0, 48).view(2, 6, 4).sin().requires_grad_()
    targets, den = torch.tensor([[1, 2], [3, 3]]), k2.ctc_topo(3)
    words = k2.Fsa.from_str("0 1 1 -0.5\\n0 1 2 -1\\n1 2 -1 0\\n2")
    nums = k2.connect(k2.compose(den, k2.arc_sort(k2.create_fsa_vec([words] * 2))))
    dense = k2.DenseFsaVec(x, torch.tensor([[0, 0, 6], [1, 0, 5]], dtype=torch.int32))
    loss = k2grad.nn.functional.ctc_loss(x.transpose(0, 1), targets, [6, 5], [2, 2])
    loss += k2grad.nn.LFMMILoss(den)(x, nums) + k2grad.ctc_loss(k2.ctc_graph([[1], [2]]), dense)
    loss += k2grad.forced_align(x, targets, [6, 5], [2, 2])[1].sum()
    found = [loss.item(), *torch.autograd.grad(loss, x)[0].flatten().tolist()]
"""


def test_with_no_numba(monkeypatch):
    names = {"torch": torch, "k2grad": k2grad}
    exec(EVERYTHING, names)
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    code = f"import sys; sys.modules['numba'] = None; import torch, k2grad\n{EVERYTHING}"
    result = subprocess.run(
        [sys.executable, "-c", code + "print(*found)"], capture_output=True, text=True, check=True
    )
    close(list(map(float, result.stdout.split())), names["found"])
    assert result.stderr.count("k2grad: Numba does not import") == 1


def test_other_kernels_do_not_load_numba():
    code = """if True:
        import sys, torch, k2grad
        x = torch.zeros(3, 1, 2, requires_grad=True)
        k2grad.nn.functional.ctc_loss(x, torch.tensor([[1]]), [3], [1]).backward()
        k2grad.forced_align(x, [[1]] * 3, [1] * 3, [1] * 3)
        print("numba" in sys.modules)"""
    assert run_python("-c", code, K2GRAD_KERNELS="torch").strip() == "False"


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, func
        return result


def test_a_device_with_no_float64(monkeypatch):
    values, lengths, targets = (part[3:7] for part in speech()[1:])
    values, (padded, sizes) = values.requires_grad_(), pad(targets[1:] + targets[:1])
    den, nums = k2.ctc_topo(31).requires_grad_(True), k2.ctc_graph(targets)

    def results():
        loss = k2grad.nn.functional.ctc_loss(
            values.transpose(0, 1), padded, lengths, sizes, 0, "none", True
        )
        mmi = k2grad.nn.functional.lfmmi_loss(values, nums, den, lengths, reduction="none")
        best = k2grad.forced_align(values, padded, lengths, sizes)[1].sum(1)
        return loss, mmi, best, *grads(loss, [values]), *grads(mmi, [values, den.scores])

    expected, widest = results(), devices.widest_float
    monkeypatch.setenv("K2GRAD_KERNELS", "torch")
    for module in list(sys.modules.values()):
        if vars(module or sys).get("widest_float") is widest:
            monkeypatch.setattr(module, "widest_float", lambda _: widest(torch.device("mps")))
    with NoFloat64():
        found = results()
    for actual, wanted in zip(found, expected, strict=True):
        close(actual, wanted, 2e-4)
