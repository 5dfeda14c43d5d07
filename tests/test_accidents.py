"""Accidents that could end the process, and so happen in a child: Ctrl-C, edits, forks, caches."""

import pytest

from support import ROOT, backend_free, needs_linux, run_python
from support.edits import CALLS, EDITS
from support.interrupts import OPERATIONS


def run_support(name, *arguments):
    return run_python("-m", f"support.{name}", *arguments, cwd=ROOT / "tests").splitlines()


@backend_free
@needs_linux
def test_ctrl_c_stops_each_kernel_and_leaves_it_usable():
    assert [line.split()[0] for line in run_support("interrupts")] == list(OPERATIONS)


@backend_free
@needs_linux
def test_ctrl_c_while_a_kernel_compiles(tmp_path):
    code = """if True:
        import signal, threading, torch, k2grad
        from numba.core import event
        signal.signal(signal.SIGINT, signal.default_int_handler)
        select, presses = k2grad.index_select, [signal.SIGINT]
        class Press(event.Listener):
            def on_start(self, _):
                if presses:
                    signal.pthread_kill(threading.main_thread().ident, presses.pop())
            def on_end(self, _): pass
        event.register("numba:run_pass", Press())
        for _ in range(2):
            try:
                print(select(torch.ones(1), torch.tensor([0])).tolist())
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)) == "interrupted\n[1.0]\n"


@pytest.mark.usefixtures("both_routes")
def test_no_call_trusts_an_edited_index():
    expected = [f"{edit}, {call}: refused" for edit in EDITS for call in CALLS]
    large = ["a large graph: refused"] * 10
    assert run_support("edits") == [*large, *expected, *["dense row splits: refused"] * 9]


@needs_linux
def test_a_forked_child_searches_and_connects_after_its_parent_did():
    code = """if True:
        import os, signal, torch, k2grad
        k2grad.patch()
        k2 = k2grad.get_backend()
        torch.set_num_threads(1)
        def search():
            values = torch.randn(2, 70, 4, generator=torch.manual_seed(0))
            graph = k2.Fsa.from_str("0 1 1 5 1\\n0 2 2 6 2\\n2 3 -1 -1 3\\n3", acceptor=False)
            graphs = k2.create_fsa_vec([graph.requires_grad_(True), k2.ctc_topo(1)])
            assert all(k2.connect(each).requires_grad for each in (graph, graphs))
            lattice = k2.get_lattice(values, torch.tensor([70, 50]), k2.ctc_topo(3))
            return [str(x) for x in (k2.connect(graph), k2.connect(graphs), lattice)]
        expected = search()
        if not os.fork():
            signal.alarm(200)
            os._exit(search() != expected)
        print(os.wait()[1])
    """
    assert run_python("-c", code) == "0\n"


@backend_free
def test_a_damaged_cache_is_compiled_again(tmp_path):
    code = "import torch, k2grad; print(k2grad.index_select(torch.ones(1), torch.tensor([0])))"
    run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path))
    for suffix in (".nbi", ".nbc"):
        files = list(tmp_path.rglob(f"*{suffix}"))
        for keep, path in zip([0, 40], files, strict=True):
            path.write_bytes(path.read_bytes()[:keep])
        assert run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)) == "tensor([1.])\n"
        assert all(path.stat().st_size > 40 for path in files)


@backend_free
@pytest.mark.parametrize("name", ["_get_module_for_linking", "_optimize_final_module"])
def test_a_numba_that_links_otherwise_still_compiles(name, monkeypatch):
    from numba.core import codegen

    from k2grad.runtime.numba import jit

    library = codegen.CPUCodeLibrary
    monkeypatch.setattr(library, "renamed", getattr(library, name), raising=False)
    for user in (library.finalize, library.serialize_using_object_code):
        names = tuple("renamed" if x == name else x for x in user.__code__.co_names)
        monkeypatch.setattr(user, "__code__", user.__code__.replace(co_names=names))
    monkeypatch.delattr(library, name)
    monkeypatch.setattr(jit.compiling, "add_cache", lambda _: None)
    double = jit.borrowing(lambda x: 2 * x)
    assert jit.borrowing_kernel(lambda x: double(x) + 1)(2) == 5


@backend_free
def test_a_numba_without_its_private_names_costs_only_features():
    code = """if True:
        import numba, numba.core.event, torch
        from types import FunctionType
        del numba.core.event.register
        numba.njit = lambda *given, **_: given[0] if given else lambda function: function
        import k2grad
        from k2grad.runtime.numba import jit
        double = jit.kernel(lambda x: 2 * x)  # which has no `compile`, cache or options
        print(double(2), isinstance(double, FunctionType), jit.njit is not None)
    """
    assert run_python("-c", code) == "4 True True\n"
