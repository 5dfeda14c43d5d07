import pytest
import torch
from hypothesis import given
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import k2grad
from k2grad.ops.index import k2_kernels
from support import close, ints, k2, rngs

DTYPES = [torch.int32, torch.int64, torch.float32, torch.float64, torch.float16, torch.bfloat16]


def strided(rng, shape, dtype, device):
    values = torch.randint(-8, 8, (*shape, 2), device=device).to(dtype)[..., 0]
    if rng.random() < 0.3:
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    return values if rng.random() < 0.5 else values.contiguous()


@given(rngs)
def test_add_and_select_match_a_loop(device, rng):
    dtype, tail = rng.choice(DTYPES), rng.choice([(), (), (1,), (3,), (2, 3), (0,)])
    size, count = rng.randint(0, 5), rng.randint(0, 9)
    picks = [rng.randint(-1, size - 1) for _ in range(count)]
    index = (
        torch.tensor([[i, 99] for i in picks]).view(-1, 2).to(device, rng.choice(DTYPES[:2]))[:, 0]
    )
    value, out = (strided(rng, (n, *tail), dtype, device) for n in (count, size))
    selected, expected = k2grad.index_select(out, index, 7), out.double().clone()
    assert (selected.dtype, selected.shape) == (dtype, (count, *tail))
    for row, pick in enumerate(picks):
        close(selected[row], out[pick] if pick >= 0 else torch.full(tail, 0 if tail else 7))
        if pick >= 0:
            expected[pick] += value[row]
    assert k2grad.index_add(index, value, out) is None
    close(out, expected, 0)


@pytest.mark.real_k2
def test_the_k2_route_calls_k2(monkeypatch):
    native, calls = k2_kernels._native_k2(), []
    for name in ("index_add", "index_select"):
        real = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *a, n=name, f=real: calls.append(n) or f(*a))
    monkeypatch.setattr("k2grad.runtime.devices._as_device", True)
    k2grad.index_select(torch.ones(2, requires_grad=True), ints([1])).sum().backward()
    k2grad.index_add(ints([1]), torch.tensor([1]), torch.tensor([1, 2]))  # k2 has no int64
    assert calls == ["index_select", "index_add"]


@pytest.mark.parametrize("bad", [3, -2, 2**30, 2**32])
def test_out_of_range_writes_nothing(device, bad):
    index, out = torch.tensor([0, bad], device=device), torch.zeros(3, device=device)
    with pytest.raises(IndexError, match=rf"index\[1\] is {bad}"):
        k2grad.index_add(index, torch.ones(2, device=device), out)
    assert not out.any()
    with pytest.raises(IndexError, match=rf"index\[1\] is {bad}"):
        k2grad.index_select(out, index)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_summed_in_float32(device, dtype):
    out = torch.zeros(1, dtype=dtype, device=device)
    k2grad.index_add(ints([0] * 4096, device), out.new_ones(4096), out)
    assert out.item() == 4096


def test_derivatives(device):
    src = torch.randn(4, 2, dtype=torch.float64, device=device, requires_grad=True)
    index = ints([3, -1, 0, 3], device)
    ragged = k2.RaggedTensor([[0, 0, 2], [], [-1, 3]]).to(torch.device(device))

    def added(x):
        out = x * 2
        k2grad.index_add(index, x.sin(), out)
        return out

    close(k2grad.index_and_sum(src, ragged), torch.stack([2 * src[0] + src[2], 0 * src[0], src[3]]))
    for call in (
        lambda x: k2grad.index_select(x, index),
        lambda x: k2grad.index_and_sum(x, ragged),
        added,
    ):
        assert gradcheck(call, src, nondet_tol=1e-12)
        assert gradgradcheck(call, src, nondet_tol=1e-12)


def test_the_index_may_be_edited_before_backward(device):
    src, index = torch.ones(2, device=device, requires_grad=True), ints([1], device)
    out = k2grad.index_select(src, index)
    index.fill_(10**6)
    out.sum().backward()
    close(src.grad, [0, 1])


def test_value_may_share_memory_with_in_out(device):
    out = torch.tensor([1.0, 2.0, 4.0], device=device)
    k2grad.index_add(ints([1, 2, 0], device), out, out)
    close(out, [5, 3, 6])


def test_autograd_notices_the_write():
    factor = torch.ones(2)
    product = torch.ones(2, requires_grad=True) * factor
    k2grad.index_add(ints([0]), torch.ones(1), factor)
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        k2grad.index_select(forward_ad.make_dual(torch.ones(2), torch.ones(2)), ints([0]))


@pytest.mark.parametrize(
    ("index", "value", "out", "error", "message"),
    [
        (torch.zeros(1), torch.ones(1), torch.ones(1), TypeError, "int32 or int64"),
        ([0], torch.ones(1), torch.ones(1), TypeError, "must be a torch.Tensor"),
        (ints([[0]]), torch.ones(1), torch.ones(1), ValueError, "1-D"),
        (ints([0]), torch.ones(2), torch.ones(1), ValueError, "shape"),
        (ints([0]), torch.ones(1, 2), torch.ones(1, 3), ValueError, "shape"),
        (ints([0]), torch.ones(1).double(), torch.ones(1), TypeError, "dtype"),
        (ints([0]), torch.ones(1), torch.ones(1).expand(2), ValueError, "expanded"),
        (ints([0]), torch.ones(1), torch.ones(1, requires_grad=True), ValueError, "leaf"),
    ],
)
def test_bad_arguments(index, value, out, error, message):
    with pytest.raises(error, match=message):
        k2grad.index_add(index, value, out)
