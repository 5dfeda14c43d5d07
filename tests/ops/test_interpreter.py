"""TRITON_INTERPRET=1 runs the Triton kernels on CPU tensors, and needs no Numba."""

import pytest

from support import close, run_python

EACH_OPERATION = """if True:
    import torch, k2grad
    x = torch.linspace(-3, 3, 24).view(2, 4, 3).sin().requires_grad_()
    targets = torch.tensor([[1, 2], [2, 1]])
    loss = k2grad.nn.functional.ctc_loss(x.transpose(0, 1), targets, [4, 3], [2, 1])
    loss += k2grad.intersect_tot_scores(k2grad.get_backend().ctc_topo(2), x).sum()
    loss += k2grad.rnnt_loss_simple(x[:, :3], k2grad.fallback.swoosh_l(x), targets, 0)
    loss += k2grad.rnnt_loss(x[:, :, None] * x[:, None, :3], targets, 0)
    found = [loss.item(), *torch.autograd.grad(loss, x)[0].flatten().tolist()]
"""


@pytest.mark.triton
def test_each_operation_runs():
    exec(EACH_OPERATION, expected := {})
    code = f"import sys; sys.modules['numba'] = None\n{EACH_OPERATION}print(*found)"
    output = run_python("-c", code, K2GRAD_KERNELS="triton", TRITON_INTERPRET="1")
    close(list(map(float, output.split())), expected["found"])
