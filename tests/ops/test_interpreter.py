"""TRITON_INTERPRET=1 runs the Triton kernels on CPU tensors, and needs no Numba."""

import pytest

from support import close, run_python

EACH_OPERATION = """if True:
    import torch, k2grad
    x = torch.linspace(-3, 3, 24).view(2, 4, 3).sin().requires_grad_()
    targets = torch.tensor([[1, 2], [2, 1]])
    loss = k2grad.nn.functional.ctc_loss(x.transpose(0, 1), targets, [4, 3], [2, 1])
    loss += k2grad.intersect_tot_scores(k2grad.get_backend().ctc_topo(2), x).sum()
    lm, am, boundary = x[:, :3], k2grad.fallback.swoosh_l(x), torch.tensor([[0, 0, 2, 4]] * 2)
    simple, occupancies = k2grad.rnnt_loss_simple(lm, am, targets, 0, return_grad=True)
    ranges = k2grad.get_rnnt_prune_ranges(*occupancies, boundary, 2)
    logits = sum(k2grad.do_rnnt_pruning(am, lm, ranges))
    loss += simple + k2grad.rnnt_loss_pruned(logits, targets, ranges, 0, boundary)
    found = [loss.item(), *torch.autograd.grad(loss, x)[0].flatten().tolist()]
"""


@pytest.mark.triton
def test_each_operation_runs(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "torch")
    exec(EACH_OPERATION, expected := {})
    code = f"import sys; sys.modules['numba'] = None\n{EACH_OPERATION}print(*found)"
    output = run_python("-c", code, K2GRAD_KERNELS="triton", TRITON_INTERPRET="1")
    close(list(map(float, output.split())), expected["found"])
