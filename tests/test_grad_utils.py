import weakref

import pytest
import torch

import k2grad
from k2grad import GradExpNormalize, GradInsert, PartialGrad
from support import (
    NAN,
    close,
    grads,
    k2,
    log_probs,
    needs_torch_2,
    same_with_gradients,
    segments_of,
)


def test_make_non_pad_mask():
    assert k2grad.make_non_pad_mask(torch.tensor([0, 2]), 3).tolist() == [
        [False] * 3,
        [True, True, False],
    ]


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 2), ("sum", 1), ("none", 1)])
def test_grad_exp_normalize(reduction, divisor):
    logits, weights = log_probs(2, 3, 4), torch.randn(2, 3, 4)
    expected = grads(logits.log_softmax(-1), [logits], weights)[0]
    expected[1, 2] = weights[1, 2]
    logits.data[1, 2] = NAN
    output = GradExpNormalize.apply(logits, torch.tensor([3, 2]), reduction=reduction)
    close(output, logits, 0)
    close(grads(output, [logits], weights)[0], expected / divisor)
    with pytest.raises(ValueError, match="reduction"):
        GradExpNormalize.apply(logits, torch.tensor([3, 2]), "batch")


@pytest.mark.parametrize("features", [(), (4,), (2, 3, 2)])
@pytest.mark.parametrize("extra", [(), (1,), (2, 5)])
def test_grad_insert(features, extra):
    x, mask = torch.randn(3, *features, requires_grad=True), torch.tensor([2, 0, 1])
    jacobian = torch.randn(3, *extra, *features)
    expected = (
        (jacobian * x.view(3, *[1] * len(extra), *features)).reshape(3, *extra, -1).sum(-1)[[0, 2]]
    )
    jacobian = jacobian.index_fill(0, torch.tensor(1), NAN)
    given = jacobian[:, 0] if extra == (1,) else jacobian
    same_with_gradients(GradInsert.apply(x, expected.detach(), given, mask), expected, [x])


def test_grad_insert_refuses():
    x, mask = torch.ones(2, 3, requires_grad=True), torch.tensor([True, False])
    for output, grad, given in (
        (torch.ones(2), x, mask),
        (torch.ones(1), x.T, mask),
        (torch.ones(1), x, mask[:1]),
        (torch.ones(1, 2), x, mask),
    ):
        with pytest.raises(ValueError, match=r"shape|entries"):
            GradInsert.apply(x, output, grad, given)
    (slope,) = torch.autograd.grad(
        GradInsert.apply(x, torch.ones(1), x, mask), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivative"):
        slope.sum().backward()


class Loss(torch.nn.Module):
    def __init__(self, trainable):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(4), requires_grad=trainable)
        self.calls = 0

    def forward(self, values, targets, lengths, sizes):
        self.calls += 1
        inputs = (values + self.bias).transpose(0, 1)
        losses = k2grad.nn.functional.ctc_loss(inputs, targets, lengths, sizes, reduction="none")
        return losses[losses.isfinite()], losses.isfinite()


BATCH = torch.tensor([1, 2, 3, 3, 1, 2, 1]), torch.tensor([6, 2, 5, 4]), torch.tensor([2, 2, 1, 2])


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("frozen_input", [False, True])
def test_partial_grad_equals_autograd(chunk_size, trainable, frozen_input):
    func, values = Loss(trainable), log_probs(4, 6, 4).requires_grad_(not frozen_input)
    loss, mask = PartialGrad(func, chunk_size=chunk_size)(values, *BATCH)
    assert func.bias.grad is None and mask.tolist() == [True, False, True, True]
    inputs, calls = [x for x in (values, func.bias) if x.requires_grad], func.calls
    same_with_gradients(loss, func(values, *BATCH)[0], inputs)
    assert func.calls == (2 * calls if trainable else calls) + 1
    with torch.no_grad():
        close(PartialGrad(func, chunk_size)(values, *BATCH)[0], loss)


def test_partial_grad_frees_the_lattice_and_finds_a_closure_s_tensors():
    weights, values, lattices = torch.randn(12, requires_grad=True), log_probs(2, 4, 3), []
    graph = k2.ctc_topo(2)
    graph.scores = weights.tanh()

    def func(x, _, lengths, __):
        dense = k2.DenseFsaVec(torch.dropout(x, 0.3, True), segments_of(lengths))
        lattice = k2grad.intersect_dense(graph, dense, 50.0)
        lattices.append(weakref.ref(lattice.scores))
        return k2grad.get_tot_scores(lattice, True, True), torch.ones(len(x), dtype=torch.bool)

    shifted = values + weights[:3]
    torch.manual_seed(1)
    loss, _ = PartialGrad(func)(shifted, None, [4, 3], None)
    assert lattices[0]() is None
    torch.manual_seed(1)
    same_with_gradients(loss, func(shifted, None, [4, 3], None)[0], [values, weights])


@pytest.mark.parametrize("mask", [[True] * 3, [True, False, True], [False, True, False]])
@pytest.mark.parametrize("share", [1, 1e-3])
def test_partial_grad_of_rows_that_depend_on_each_other(mask, share):
    def func(x, *_):
        return (x - share * x.mean(0)).square().sum((1, 2))[torch.tensor(mask)], torch.tensor(mask)

    values = log_probs(3, 4, 2)
    losses = PartialGrad(func)(values, None, None, None)[0], func(values)[0]
    weights = torch.tensor([3.0, 1.0, -2.0])[: sum(mask)]
    close(*(grads(loss, [values], weights)[0] for loss in losses))


def test_partial_grad_takes_no_rounding_for_a_dependence():
    calls, matrix = [], torch.randn(8, 8)

    def func(x, *_):
        calls.append(1)
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ matrix).tanh().sum((1, 2)), torch.ones(len(x), dtype=torch.bool)

    PartialGrad(func)(log_probs(9, 4, 8), None, None, None)[0].sum().backward()
    assert len(calls) == 1


def test_partial_grad_second_derivatives():
    func, values = Loss(True), log_probs(4, 6, 4)
    losses = PartialGrad(func, 2)(values, *BATCH)[0], func(values, *BATCH)[0]
    slopes = [
        torch.autograd.grad(loss.square().sum(), values, create_graph=True)[0] for loss in losses
    ]
    same_with_gradients(*slopes, [values, func.bias], 1e-4)


def test_partial_grad_notices_a_changed_func():
    func = Loss(True)
    loss, _ = PartialGrad(func)(log_probs(4, 6, 4), *BATCH)
    func.bias.data += 1
    with pytest.raises(RuntimeError, match="has changed"):
        loss.sum().backward()


def test_partial_grad_with_loss_scaling_hooks_and_edits():
    weight, values = torch.ones((), requires_grad=True), torch.ones(2, 1).half().requires_grad_()
    weight.register_hook(lambda grad: grad / 2)
    mask = torch.ones(2, dtype=torch.bool)
    tiny = PartialGrad(lambda x, *_: (x.add_(1).float()[:, 0] * 2**-30, mask))(
        values, None, None, None
    )[0]
    (
        tiny.sum() * 2**20
        + PartialGrad(lambda x, *_: (weight * x[:, 0].float(), mask))(
            values.detach(), None, None, None
        )[0].sum()
    ).backward()
    close(values.grad * 2**10, [[1], [1]])
    close(weight.grad, 1)


@needs_torch_2
def test_the_functions_under_torch_compile():
    def loss(x):
        normalized = GradExpNormalize.apply(x, torch.tensor([3, 2]), "sum")
        return GradInsert.apply(normalized, torch.ones(1), x.detach(), torch.tensor([0, 1])).sum()

    values = log_probs(2, 3, 4)
    close(
        torch.autograd.grad(torch.compile(loss, backend="aot_eager")(values), values)[0],
        grads(loss(values), [values])[0],
    )
