import collections

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from k2grad.library import make_function, supports_tensorlist
from support import close, needs_torch_2


def doubles(count):
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def make_power(seen):
    def forward(xs, power=2, *, scale=1.0):
        return [scale * x**power for x in xs]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        seen.append((inputs[1], keyword_only_inputs, len(output)))
        ctx.save_for_backward(*inputs[0])
        ctx.power, ctx.scale = inputs[1], keyword_only_inputs["scale"]

    def backward(ctx, grads):
        seen.append(ctx.needs_input_grad)
        pairs = zip(grads, ctx.saved_tensors, strict=True)
        return [g * ctx.scale * ctx.power * x ** (ctx.power - 1) for g, x in pairs], None

    return make_function("power", forward, backward, setup_context)


def test_make_function():
    seen = []
    power, x = make_power(seen), torch.tensor([3.0], requires_grad=True)
    sum(power([x, torch.ones(1)], scale=2.0)).backward()
    assert seen == [(2, {"scale": 2.0}, 2), ([True, False], False)]
    close(x.grad, [12])
    assert gradgradcheck(lambda *xs: tuple(power(list(xs), power=3)), doubles(2))


def test_autograd_is_bypassed_when_nothing_needs_it():
    seen = []
    close(make_power(seen)([torch.tensor(3.0)])[0], 9)
    with torch.no_grad():
        assert not make_power(seen)(doubles(1))[0].requires_grad
    assert not seen


@needs_torch_2
def test_under_torch_func():
    power = make_power([])
    close(
        torch.func.vmap(torch.func.grad(lambda x: power([x])[0]))(torch.tensor([1.0, 2.0])), [2, 4]
    )


def test_gradients_are_never_dropped_silently():
    with pytest.raises(RuntimeError, match="my_sine cannot be differentiated"):
        make_function("my_sine", torch.sin)(*doubles(1)).sum().backward()
    with pytest.raises(ValueError, match="keyword-only input 'scale'"):
        make_power([])(doubles(1), scale=doubles(1)[0])


@supports_tensorlist
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, xs, sizes, y, answer=None):
        ctx.save_for_backward(y, *xs)
        ctx.answer = answer
        return [x * y for x in xs], len(sizes)

    @staticmethod
    def backward(ctx, grads, _):
        y, *xs = ctx.saved_tensors
        if ctx.answer:
            return ctx.answer(grads)
        to_xs = [
            g * y if needed else None
            for g, needed in zip(grads, ctx.needs_input_grad[0], strict=True)
        ]
        return to_xs, None, sum(g * x for g, x in zip(grads, xs, strict=True))


@supports_tensorlist
class Stacked(torch.autograd.Function):
    @staticmethod
    def forward(xs):
        return torch.stack(xs)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return list(grad)


def test_supports_tensorlist():
    fixed = torch.randn(3, dtype=torch.float64)
    assert Scaled.apply([fixed], [4, 5], fixed)[1] == 2
    assert gradcheck(lambda a, b, y: tuple(Scaled.apply([a, fixed, b], [1], y)[0]), doubles(3))
    assert gradcheck(lambda *xs: Stacked.apply(list(xs)), doubles(2))


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        (lambda g: (g[:1], None, None), r"\(\[Tensor\], None, None\)"),
        (lambda g: (g[0], None, None), r"\(Tensor, None, None\)"),
        (lambda g: (g, None, g), r"\(\[Tensor, Tensor\], None, \["),
    ],
)
def test_a_wrong_structure_shows_both(answer, shown):
    outputs, _ = Scaled.apply(doubles(2), [1], doubles(1)[0], lambda g: (*answer(g), None))
    with pytest.raises(
        RuntimeError,
        match=rf"Scaled returned {shown[:-2]}.*inputs were \(\[Tensor, Tensor\], \[int\], Tensor",
    ):
        sum(outputs).sum().backward()


@needs_torch_2
def test_lists_keep_their_gradients_under_torch_compile():
    def call(x):
        return Scaled.apply([x * 1], [], torch.full((3,), 3.0))[0][0] + x

    x = torch.ones(3, requires_grad=True)
    torch.compile(call, backend="aot_eager")(x).sum().backward()
    close(x.grad, [4] * 3)


def test_empty_lists_and_named_tuples():
    Pair = collections.namedtuple("Pair", "x rest")
    seen = []

    def backward(ctx, grad, rest):
        seen.append((ctx.needs_input_grad, rest))
        return ((grad, []),)

    result = make_function("copy", lambda pair: Pair(pair.x * 1, []), backward)(
        Pair(*doubles(1), [])
    )
    result.x.sum().backward()
    assert seen == [(((True, []),), [])]


def test_once_differentiable_guards_lists():
    backward = torch.autograd.function.once_differentiable(lambda ctx, grads: grads[0] * 2)
    (x,) = doubles(1)
    loss = make_function("twice", lambda x: [x * 2], backward)(x)[0].square() + x.square()
    (slope,) = torch.autograd.grad(loss.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="once_differentiable"):
        slope.sum().backward()


def test_tensors_in_a_subclass_of_list_get_their_gradient():
    class Parts(list):
        pass

    x = torch.ones((), requires_grad=True)
    make_function("total", lambda parts: sum(parts), lambda _, grad: [grad, grad])(
        Parts([x, x])
    ).backward()
    assert x.grad == 2
