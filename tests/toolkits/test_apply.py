"""What `apply_to` and the manual's page do with no toolkit."""

import pytest
import torch

import k2grad
from k2grad.toolkits.transformers import _joined
from support import close, grads, run_python
from support.toolkits import plain_rnnt_losses, run_sample


@pytest.mark.parametrize("model", [torch.nn.Sequential(torch.nn.Linear(1, 1)), "a name", None])
def test_an_unknown_model_is_refused(model):
    with pytest.raises(TypeError, match=f"does not know {type(model).__name__}.*ParakeetForTDT"):
        k2grad.apply_to(model)


def test_no_toolkit_is_imported():
    code = (
        "import sys; from k2grad import apply_to; print({'nemo', 'transformers'} & {*sys.modules})"
    )
    assert run_python("-c", code).strip() == "set()"


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def halves(x):
    return x[..., :4], x[..., 4:]


@pytest.mark.parametrize(
    ("split", "is_shared"),
    [
        (halves, True),
        (lambda x: halves((2 * x).view(3, 2, 1, 6).squeeze(2)), True),
        (lambda x: halves(Reversed.apply(x)), False),
        (lambda x: halves(x.transpose(0, 1)), False),
        (lambda x: (x[..., 2:], x[..., :2]), False),
        (lambda x: (x[..., :4], x[..., 4:].detach()), False),
        (lambda x: (x[..., :4], x[..., 4:] * 2), False),
        (lambda x: halves(x[:1]), False),
    ],
)
def test_two_slices_are_joined_with_no_copy_where_that_is_right(split, is_shared):
    x = torch.randn(2, 3, 6, requires_grad=True)
    parts = split(x)
    joined, expected = _joined(*parts), torch.cat(parts, -1)
    assert (joined.data_ptr() == parts[0].data_ptr()) == is_shared
    weights = torch.randn(expected.shape)
    close(joined, expected, 0)
    close(*grads(joined, [x], weights), *grads(expected, [x], weights), 0)


def test_the_torchaudio_sample():
    names = run_sample("torchaudio")
    inputs = [names[x] for x in ("logits", "targets", "logit_lengths", "target_lengths")]
    expected = plain_rnnt_losses(*inputs, blank=0).mean()
    close(names["loss"], expected)
    close(inputs[0].grad, *grads(expected, inputs[:1]))
