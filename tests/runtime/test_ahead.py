"""Kernels that compile in forks, while the process compiles another."""

from support import backend_free, needs_linux, run_python

pytestmark = [backend_free, needs_linux]

_TOYS = """
import gc, os, signal, threading, torch
from k2grad.runtime import ahead
from k2grad.runtime.numba.jit import borrowing_kernel

torch.set_num_threads(2)
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), to_fork))

def kernel(name):
    def double(x):
        return 2 * x
    double.__qualname__ = name
    return borrowing_kernel(double)

def case(name):
    first, later = kernel(f"first_{name}"), kernel(f"later_{name}")
    with ahead.expecting(lambda: [[lambda: first(1), lambda: later(1)]]):
        found = first(2) + later(3)
    print(name, found, "in a fork" if later.stats.cache_hits else "here")

to_fork = signal.SIGUSR1
case("signalled")
to_fork = signal.SIGTERM
case("killed")
to_fork = 0
threading.Thread(target=threading.Event().wait, daemon=True).start()
case("threaded")
assert gc.isenabled()
"""


def test_a_fork_does_no_harm_and_is_never_needed(tmp_path):
    (script := tmp_path / "toys.py").write_text(_TOYS)
    lines = run_python(str(script), NUMBA_CACHE_DIR=str(tmp_path)).splitlines()
    assert lines == ["signalled 10 in a fork", "killed 10 here", "threaded 10 here"]


def test_rehearsals_reach_only_the_kernels_that_their_loss_does():
    code = """if True:
        import torch, k2grad
        from k2grad.ops.ctc import graphs
        from k2grad.ops.transducer import numba_kernels
        from k2grad.runtime import ahead

        am, lm = (torch.randn(2, n, 5, requires_grad=True) for n in (9, 4))
        y = torch.ones(2, 3, dtype=torch.int64)
        simple, found = k2grad.rnnt_loss_smoothed(lm, am, y, 0, 0.25, 0.0, return_grad=True)
        ranges = k2grad.get_rnnt_prune_ranges(*found, None, 2)
        logits = sum(k2grad.do_rnnt_pruning(am, lm, ranges))
        (simple + k2grad.rnnt_loss_pruned(logits, y, ranges, 0)).backward()
        k2 = k2grad.get_backend()
        k2grad.nn.functional.lfmmi_loss(am, k2.ctc_graph([[1], [2]]), k2.ctc_topo(4)).backward()
        for rehearsals in numba_kernels.rehearsals, graphs.rehearsals:
            for dtype in torch.float32, torch.float64:
                ahead._rehearse(lambda: rehearsals(dtype), groups := [])
                print(any(groups))
    """
    assert run_python("-c", code) == "False\nTrue\n" * 2
