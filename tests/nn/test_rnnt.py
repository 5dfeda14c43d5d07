"""torchaudio's form of the transducer loss, and the one that runs the joiner."""

import random

import pytest
import torch

import k2grad
from k2grad.nn.functional import joint_rnnt_loss, rnnt_loss
from support import INF, close, grads, needs_torch_2, on_all_kernels, same_with_gradients
from support import rnnt as plain
from support.rnnt import batch, on_device, spoil_padding

ENDS = [(4, 6), (2, 0), (0, 3), (0, 0), (5, 2)]


def lengths(case):
    return case.boundary[:, 3].int(), case.boundary[:, 2].int()


@on_all_kernels
def test_the_blank_is_last_and_the_mean_is_over_rows():
    case = spoil_padding(batch([(4, 6), (0, 3), (5, 2)], blank=4))
    expected = plain.losses(plain.full(case.logits), case.symbols, case.boundary, 4)
    found = on_device(k2grad.nn.RNNTLoss())(case.logits, case.symbols.int(), *lengths(case))
    same_with_gradients(found, expected.mean(), [case.logits])


@on_all_kernels
def test_without_the_log_softmax():
    case = spoil_padding(batch(ENDS))
    scores = case.logits
    expected = plain.losses(lambda b, t, s: scores[b, t, s].double(), case.symbols, case.boundary)
    found = on_device(rnnt_loss)(scores, case.symbols, *lengths(case), 0, -1, "none", False)
    same_with_gradients(found, expected, [scores])


@on_all_kernels
def test_clamp_comes_before_the_incoming_gradient():
    case = spoil_padding(batch(ENDS))
    expected = plain.losses(plain.full(case.logits), case.symbols, case.boundary)
    (free,), weights = grads(expected, [case.logits]), torch.tensor([-3.0, 1, 0.25, 1, 0])
    found = on_device(rnnt_loss)(case.logits, case.symbols, *lengths(case), 0, 0.1, "none")
    close(found, expected)
    assert free.abs().max() > 0.5
    close(
        grads(found, [case.logits], weights)[0],
        free.clamp(-0.1, 0.1) * weights[:, None, None, None],
    )
    (first,) = torch.autograd.grad(found[0], case.logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="clamp"):
        first.square().sum().backward()


@pytest.mark.parametrize(
    ("targets", "frames", "tokens", "message"),
    [
        ([[1, 1], [1, 7]], [3, 3], [2, 2], r"targets\[1, 1\] is 7 in row 1"),
        (
            [[1, 1], [1, 1]],
            [3, 4],
            [2, 2],
            "(logit|input)_lengths gives row 1 the frames from 0 to 4",
        ),
        ([[1, 1], [1, 1]], [3, 3], [-1, 2], "target_lengths gives row 0 the symbols from 0 to -1"),
        ([[1, 1], [1, 1]], [3], [2, 2], r"_lengths must have shape \(2,\)"),
        ([[1], [1]], [3, 3], [1, 1], "targets must have shape"),
    ],
)
def test_bad_input(targets, frames, tokens, message):
    zeros = torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match=message):
        rnnt_loss(torch.zeros(2, 3, 3, 4), targets, frames, tokens)
    with pytest.raises(ValueError, match=message):
        joint_rnnt_loss(zeros, zeros, torch.add, targets, frames, tokens, blank=0)


class Joiner(torch.nn.Module):
    """It keeps the dropout masks of the forward call, and the size of every call."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(5, 6), dropout
        self.masks, self.cells = [], []

    def forward(self, x, y):
        assert x.shape[2] == y.shape[1] == 1
        hidden = (x + y).tanh()
        self.masks.append(torch.nn.functional.dropout(torch.ones_like(hidden), self.dropout))
        self.cells.append(hidden[..., 0].numel())
        return self.layer(hidden * self.masks[-1])


def plain_losses(case, joiner, blank=0):
    logits = joiner(case.am.nan_to_num()[:, :, None], case.lm.nan_to_num()[:, None])
    return plain.losses(plain.full(logits), case.symbols, case.boundary, blank)


def joint_losses(case, joiner, blank=0, **options):
    arguments = case.am, case.lm, joiner, case.symbols, *lengths(case)
    return joint_rnnt_loss(*arguments, blank=blank, reduction="none", **options)


@pytest.mark.parametrize("piece_cells", [None, 11, 2])
def test_the_joint_loss_is_plain_autograds_and_skips_padding(piece_cells):
    case, joiner = spoil_padding(batch(ENDS)), Joiner()
    found = joint_losses(case, joiner, blank=-1, piece_cells=piece_cells)
    assert sum(joiner.cells) == 5 * 6 + 3 + 6 * 2 and max(joiner.cells) <= (piece_cells or 30)
    assert found[1] == INF and found[3] == 0
    inputs = [case.am, case.lm, *joiner.parameters()]
    same_with_gradients(found, plain_losses(case, joiner, 5), inputs)
    with torch.no_grad():
        close(joint_losses(case, joiner, blank=-1), found)


def test_dropout_is_the_same_in_backward():
    case, joiner = batch([(2, 6), (2, 6)]), Joiner(0.5)
    found = joint_losses(case, joiner, piece_cells=6)
    mask, state = torch.cat(joiner.masks, 1).view(2, 6, 3, 5), torch.get_rng_state()
    expected = plain_losses(case, lambda x, y: joiner.layer((x + y).tanh() * mask))
    same_with_gradients(found, expected, [case.am, case.lm, *joiner.parameters()])
    assert torch.equal(state, torch.get_rng_state())


@needs_torch_2  # whose own product of half types sums in float32
def test_under_autocast_many_pieces_add_up_in_float32():
    case, joiner = batch([(1, 300)]), Joiner()
    with torch.autocast("cpu"):
        found = joint_losses(case, joiner, piece_cells=2)
        logits = joiner(case.am[:, :, None], case.lm[:, None])
        expected = rnnt_loss(logits, case.symbols, *lengths(case), 0, reduction="none")
    assert logits.dtype == torch.bfloat16 and torch.is_autocast_cache_enabled()
    close(found, expected, 1e-4)
    inputs = [case.am, case.lm, *joiner.parameters()]
    for ours, theirs in zip(grads(found, inputs), grads(expected, inputs), strict=True):
        assert (ours - theirs).norm() < 0.006 * theirs.norm()


def test_only_one_pieces_activations_wait_for_backward():
    case, joiner, saved = batch([(9, 50)] * 2), Joiner(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        joint_losses(case, joiner, piece_cells=50)
    assert 0 < sum(x[..., 0].numel() for x in saved if x.dim() == 4 and x.shape[3] == 6) <= 50


def test_with_no_frames_the_joiner_still_gets_a_gradient():
    case, joiner = batch([(2, 0), (0, 0)]), Joiner()
    losses = joint_losses(case, joiner)
    losses.sum().backward()
    assert losses.tolist() == [INF, 0] and not joiner.layer.weight.grad.any()


def test_pythons_random_numbers_are_the_same_in_backward():
    case, gains = batch([(2, 6)]), []
    found = joint_losses(
        case, lambda x, y: gains.append(random.random()) or gains[-1] * x * y, piece_cells=3
    )
    by_frame, state = torch.tensor(gains)[:, None, None], random.getstate()
    same_with_gradients(
        found, plain_losses(case, lambda x, y: by_frame * x * y), [case.am, case.lm]
    )
    assert state == random.getstate()


def test_a_joiner_that_changed_before_backward_is_an_error():
    joiner = Joiner()
    loss = joint_losses(batch([(2, 6)] * 2), joiner).sum()
    joiner.layer.weight.data[3] += 0.1
    with pytest.raises(RuntimeError, match="other logits in backward"):
        loss.backward()


def test_a_joiner_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"the joiner must return .* returned \(1, 3, 1, 5\)"):
        joint_losses(batch([(2, 3)]), lambda x, y: x)
