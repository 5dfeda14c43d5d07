"""The benchmark runs, and its peers' values agree. Nothing here is timed."""

import importlib.util
import inspect

import pytest

import k2grad
from support import ROOT, close, gpu, grads, k2, run_python
from support.rnnt import batch

NAMES = "ctc-char ctc-speech hard-mixed wsj lfmmi hessian-wsj align index-add phantom-100 patch hlg"
NAMES += " read learn-den patch-search rnnt-smoothed rnnt-pruning rnnt-pruned rnnt-joint swoosh"
NAMES += " rnnt-search-lg online numerators wsj-one-row bigram mmi-bpe"
NAMES += " device-ctc" + " host-ctc host-graphs host-copies host-rnnt" * bool(
    importlib.util.find_spec("triton")
)
NAMES += " decode-closed decode-graph decode-hour align-words-hour"


def test_workloads_run_and_agree():
    options = "--scale", "0.05", "--seconds", "0", "--threads", "1", "--no-memory"
    output = run_python(ROOT / "benchmarks" / "run.py", *NAMES.split(), *options, K2GRAD_DATA="")
    assert {line.split()[1] for line in output.splitlines()[4:]} == set(NAMES.split())


def test_every_public_function_is_timed_worst_first():
    options = "--calls", "--scale", "0.05", "--seconds", "0", "--threads", "1"
    output = run_python(ROOT / "benchmarks" / "run.py", *options)
    ratios = [float(line.split("|")[1].strip() or "inf") for line in output.splitlines()[4:]]
    assert ratios == sorted(ratios) and ratios[0] < float("inf")
    functions = {name for name in k2grad.__all__ if inspect.isfunction(getattr(k2grad, name))}
    untimed = {name for name in functions if f"k2grad.{name}(" not in output}
    assert untimed == {"apply_to", "get_backend", "patch", "unpatch"}  # which a program calls once


@gpu.needs_simgpu
def test_estimates_are_printed():
    names = "rnnt-step rnnt-full rnnt-joint ctc swoosh-bfloat16".split()
    output = run_python(ROOT / "benchmarks" / "run.py", "--simulate", "--scale", "0.03", *names)
    rows = [line.strip("| ").split(" | ") for line in output.splitlines()[4:]]
    assert {row[0] for row in rows} == set(names)
    times = {row[1]: [*map(float, row[3].split("/"))] for row in rows if row[2] == "k2grad"}
    each, together = list(times.values())[:4], times["all four"]
    assert min(map(min, each)) > 0
    assert together == pytest.approx(list(map(sum, zip(*each, strict=True))), rel=0.02)


@pytest.mark.real_k2
def test_k2s_python_with_our_recursion_is_k2(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import k2_python

    ((name, module),) = k2_python.load(k2_python.forward, k2_python.backward).items()
    assert name.startswith("k2 1.2") and module.rnnt_loss is not k2.rnnt_loss
    case = batch([(3, 6), (2, 4)])
    found, expected = (
        x.rnnt_loss(case.logits, case.symbols, 0, case.boundary) for x in (module, k2)
    )
    close(found, expected)
    close(grads(found, [case.logits])[0], grads(expected, [case.logits])[0])
