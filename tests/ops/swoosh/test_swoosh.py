import pytest
import torch

from k2grad import fallback
from support import INF, NAN, close, grads, on_all_kernels, same_with_gradients
from support.rnnt import noise, on_device

pytestmark = on_all_kernels
sides = pytest.mark.parametrize(
    ("name", "shift", "offset"), [("swoosh_l", 4, 0.035), ("swoosh_r", 1, 0.313261687)]
)


def formula(x, shift, offset):
    x = x.double()
    return torch.logaddexp(x - shift, 0 * x) - 0.08 * x - offset


@sides
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_values_and_gradients(name, shift, offset, dtype):
    x = noise(37, 31, scale=20.0, dtype=dtype)
    x.data[0, :4] = torch.tensor([shift, 6e4, -6e4, 0])
    expected, tolerance = formula(x.T, shift, offset), 1e-13 if dtype == torch.float64 else 1e-6
    values, slopes = on_device(getattr(fallback, f"{name}_forward_and_deriv"))(x.T)
    close(slopes, torch.sigmoid(x.T.double() - shift) - 0.08, tolerance)
    for found in (values, *(on_device(getattr(fallback, name + n))(x.T) for n in ("", "_forward"))):
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        close(found, expected, tolerance)
        same_with_gradients(found, expected, [x], max(tolerance, torch.finfo(dtype).eps))


def test_higher_derivatives():
    x = noise(5, scale=4.0, dtype=torch.float64)
    for function in map(on_device, (fallback.swoosh_l, fallback.swoosh_r_forward_and_deriv)):
        assert torch.autograd.gradcheck(function, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_odd_input():
    swoosh = on_device(fallback.swoosh_l)
    close(swoosh(torch.tensor([NAN, -INF, 1e30])), [NAN, INF, 9.2e29])
    assert swoosh(torch.zeros(0, 3)).shape == (0, 3)
    close(swoosh(torch.tensor(4)), formula(torch.tensor(4), 4, 0.035))
    with pytest.raises(ValueError, match="dropout_prob"):
        swoosh(torch.zeros(1), 1.5)


def test_dropout_counts_only_where_a_gradient_is_wanted():
    x, swoosh = noise(4000), on_device(fallback.swoosh_r)
    found, expected = swoosh(x, 0.25), formula(x, 1, 0.313261687)
    assert 900 < (found == 0).sum() < 1100
    same_with_gradients(found, expected * (found != 0) / 0.75, [x])
    close(swoosh(x.detach(), 0.25), expected)
    assert not grads(swoosh(x, 1.0), [x])[0].any()
