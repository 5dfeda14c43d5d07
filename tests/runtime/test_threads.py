"""Threads, forks and the compilation cache."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import k2grad
from k2grad.runtime.numba import compiling
from support import backend_free, grads, k2, log_probs, needs_linux, needs_torch_2, run_python


def results(seed):
    values, graph = log_probs(20, 200, 30, seed=seed), k2.ctc_topo(29).requires_grad_(True)
    targets = torch.arange(800).view(20, 40) % 29 + 1
    lengths = torch.arange(181, 201)
    loss = k2grad.nn.functional.ctc_loss(values.transpose(0, 1), targets, lengths, [40] * 20)
    totals = k2grad.intersect_tot_scores(graph, values, lengths)
    return [loss.detach(), totals.detach(), *grads(loss + totals.sum(), [values, graph.scores])]


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def test_the_same_bits_at_any_thread_count(restore_threads):
    found = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        found.append(results(0))
        assert torch.get_num_threads() == count
    assert same_bits(found[0], found[1]) and same_bits(found[0], found[2])


def test_several_callers_at_once():
    expected = [results(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(same_bits, pool.map(results, range(6)), expected))


@needs_linux
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_workers():
    expected = [results(seed) for seed in range(2)]
    loader = torch.utils.data.DataLoader(
        range(2),
        batch_size=None,
        num_workers=2,
        collate_fn=results,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert all(same_bits(*pair) for pair in zip(loader, expected, strict=True))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_says_so_once_at_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(os, "isatty", lambda _: is_terminal)
    notice = compiling._Notice()
    notice.patience = 0.0
    for _ in range(2):
        notice.during(time.sleep, 0.5)
    assert capsys.readouterr().err.count("compiling kernels") == is_terminal


@needs_torch_2
def test_a_thread_that_outlives_the_main_one():
    code = """import threading, torch
def work():
    threading.main_thread().join()
    from k2grad.runtime.isolation import run_isolated
    run_isolated(lambda: print("checked"), torch.device("cpu"))
threading.Thread(target=work).start()"""
    assert "checked" in run_python("-c", code)


@backend_free
def test_an_install_with_no_writable_folder(tmp_path):
    shutil.copytree(
        Path(k2grad.__file__).parent,
        tmp_path / "k2grad",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # A file where each folder would go, since permissions do not bind root.
    blocked = tmp_path / "k2grad" / "ops" / "index" / "__pycache__"
    blocked.touch()
    code = "import k2grad, torch; print(k2grad.__file__)\n"
    code += "print(k2grad.index_select(torch.ones(1), torch.tensor([0])))"
    output = run_python(
        "-c", code, cwd=tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked), NUMBA_CACHE_DIR=""
    )
    assert str(tmp_path) in output and "tensor([1.])" in output
    assert not list(tmp_path.rglob("*.nbi"))
