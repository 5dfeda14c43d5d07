import pytest
import torch

from k2grad import fallback
from k2grad.ops.swoosh.functions import kernels as choice
from support import INF, NAN, close, grads, on_all_kernels, route, same_with_gradients
from support.rnnt import noise, on_device

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
sides = pytest.mark.parametrize(
    ("name", "shift", "offset"), [("swoosh_l", 4, 0.035), ("swoosh_r", 1, 0.313261687)]
)


def formula(x, shift, offset):
    x = x.double()
    return torch.logaddexp(x - shift, 0 * x) - 0.08 * x - offset


@on_all_kernels
@sides
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_gradients(name, shift, offset, dtype):
    x = noise(37, 31, scale=20.0, dtype=dtype)
    x.data[0, :4] = torch.tensor([shift, 6e4, -6e4, 0])
    expected, tolerance = formula(x.T, shift, offset), 1e-13 if dtype == torch.float64 else 1e-6
    values, slopes = on_device(getattr(fallback, f"{name}_forward_and_deriv"))(x.T)
    derivative = torch.sigmoid(x.T.double() - shift) - 0.08
    close(slopes, derivative, tolerance)
    same_with_gradients(slopes, derivative, [x], max(tolerance, torch.finfo(dtype).eps))
    for found in (values, *(on_device(getattr(fallback, name + n))(x.T) for n in ("", "_forward"))):
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        close(found, expected, tolerance)
        same_with_gradients(found, expected, [x], max(tolerance, torch.finfo(dtype).eps))


@on_all_kernels
def test_higher_derivatives():
    x = noise(5, scale=4.0, dtype=torch.float64)
    for function in map(on_device, (fallback.swoosh_l, fallback.swoosh_r_forward_and_deriv)):
        assert torch.autograd.gradcheck(function, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@on_all_kernels
def test_odd_input():
    swoosh = on_device(fallback.swoosh_l)
    close(swoosh(torch.tensor([NAN, -INF, 1e30])), [NAN, INF, 9.2e29])
    assert swoosh(torch.zeros(0, 3)).shape == (0, 3)
    close(swoosh(torch.tensor(4)), formula(torch.tensor(4), 4, 0.035))
    with pytest.raises(ValueError, match="dropout_prob"):
        swoosh(torch.zeros(1), 1.5)


@on_all_kernels
def test_dropout_counts_only_where_a_gradient_is_wanted():
    x, swoosh = noise(4000), on_device(fallback.swoosh_r)
    found, expected = swoosh(x, 0.25), formula(x, 1, 0.313261687)
    assert 900 < (found == 0).sum() < 1100
    same_with_gradients(found, expected * (found != 0) / 0.75, [x])
    close(swoosh(x.detach(), 0.25), expected)
    assert not grads(swoosh(x, 1.0), [x])[0].any()


@on_all_kernels
def test_views_that_are_misaligned_or_negated():
    whole = noise(2051, dtype=torch.bfloat16).detach().to(route.device)
    imaginary = torch.complex(whole.float(), whole.float()).conj().imag
    for x in (whole[1:], imaginary, imaginary[:1]):
        close(fallback.swoosh_r_forward(x), formula(x.cpu(), 1, 0.313261687))
    x, weights = whole[1:].requires_grad_(), whole.float()[1:]
    found, expected = fallback.swoosh_l(x), formula(x, 4, 0.035)
    close(grads(found, [x], weights)[0], grads(expected, [x], weights)[0], 1e-2)


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_call_is_one_launch_and_no_wait(monkeypatch, counted, dtype):
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    x, weights = torch.randn(2, 3000, device="cuda")
    x, weights = x.to(dtype).requires_grad_(), weights.to(torch.promote_types(dtype, torch.float32))
    fallback.swoosh_l(x)  # with its self-check
    with counted() as seen:
        torch.autograd.grad(fallback.swoosh_l(x), x, weights)
        fallback.swoosh_r_forward_and_deriv(x.detach())
    assert (seen.launches, seen.waits) == (["swoosh"] * 3, [])


@pytest.mark.cuda
@pytest.mark.triton
@pytest.mark.parametrize("call", ["values", "with the derivative", "backward"])
def test_a_fault_in_one_call_of_one_type_is_found(monkeypatch, call):
    from k2grad.ops.swoosh import triton_kernels

    def faulty(tiles, x, values, derivative, grad, *rest):
        sound(tiles, x, values, derivative, grad, *rest)
        kind = "values" if derivative is None else "with the derivative"
        if x.dtype == torch.bfloat16 and call == (kind if grad is None else "backward"):
            (values if derivative is None else derivative)[-1] = 7

    sound, x = triton_kernels.swoosh, noise(9, dtype=torch.bfloat16)
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    monkeypatch.setattr(triton_kernels, "swoosh", faulty)
    monkeypatch.setattr(choice, "_verdicts", {})
    with pytest.warns(RuntimeWarning, match="failed their check.*bfloat16"):
        found = fallback.swoosh_l(x.cuda())
    same_with_gradients(found, formula(x, 4, 0.035), [x], 1e-2)
