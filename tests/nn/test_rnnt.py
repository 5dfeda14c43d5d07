"""torchaudio's form of the transducer loss, and the one that runs the joiner."""

import random

import pytest
import torch

import k2grad
from k2grad.nn.functional import joint_rnnt_loss, rnnt_loss
from support import (
    INF,
    backend_free,
    close,
    grads,
    needs_linux,
    needs_torch_2,
    on_all_kernels,
    run_python,
    same_with_gradients,
)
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


@on_all_kernels
def test_the_blank_is_no_target_and_the_joint_loss_has_no_default():
    case = batch([(2, 3), (1, 2)])
    case.symbols[:] = torch.tensor([[1, 4], [2, 2]])
    arguments = case.symbols, *lengths(case)
    message = r"targets\[0, 1\] is 4 in row 0, which is the blank"
    with pytest.raises(ValueError, match=message):
        on_device(rnnt_loss)(case.logits, *arguments)
    with pytest.raises(ValueError, match=message):
        on_device(joint_rnnt_loss)(case.am, case.lm, torch.add, *arguments, blank=-1)
    with pytest.raises(TypeError, match="blank"):
        joint_rnnt_loss(case.am, case.lm, torch.add, *arguments)


class Normed(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(5, **options)

    def forward(self, x, y):
        return self.norm((x + y).flatten(0, 2)).view_as(x + y)


@pytest.mark.parametrize("is_closure", [False, True])
def test_batch_norm_is_refused_before_its_statistics_change(is_closure):
    case, module = batch([(2, 6), (1, 4)]), Normed()
    joiner = (lambda x, y: module(x, y)) if is_closure else module
    before = {name: x.clone() for name, x in module.state_dict().items()}
    with pytest.raises(ValueError, match="batch norm in training mode"):
        joint_losses(case, joiner)
    assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())
    module.eval()
    same_with_gradients(joint_losses(case, joiner), plain_losses(case, joiner), [case.am])
    with torch.no_grad(), pytest.raises(ValueError, match="batch norm"):
        joint_losses(case, Normed(track_running_stats=False).eval())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_norms_over_cells_are_refused():
    case, group = batch([(2, 6), (1, 4)]), torch.nn.GroupNorm(1, 5)
    with pytest.raises(ValueError, match="batch norm"):
        joint_losses(case, torch.jit.script(Normed()))
    for norm in (group, torch.nn.InstanceNorm2d(5)):
        with pytest.raises(ValueError, match="over frames or positions"):
            joint_losses(case, lambda x, y, norm=norm: norm((x + y).movedim(3, 1)).movedim(1, 3))

    def by_cell(x, y):
        return group((x + y).flatten(0, 2)).view_as(x + y)

    same_with_gradients(joint_losses(case, by_cell), plain_losses(case, by_cell), [case.am])


@needs_torch_2
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("change", ["step", "generator", "data", "none"])
def test_a_changed_joiner_is_noticed_in_bfloat16(device, change):
    case, layer = batch([(2, 6), (2, 6)]), torch.nn.Linear(5, 6).to(device)
    case.am, case.lm = case.am.to(device), case.lm.to(device)
    generator = torch.Generator() if change == "generator" else None

    def joiner(x, y):
        kept = torch.rand(5, generator=generator).to(device) > 0.001
        return layer((x + y).tanh() * kept)

    with torch.autocast(device, torch.bfloat16):
        loss = joint_losses(case, joiner).sum()
    with torch.no_grad():
        if change in ("step", "data"):
            (layer.weight if change == "step" else layer.weight.data).add_(
                0.01 * torch.randn(6, 5).sign().to(device)
            )
    if change == "none" or (change, device) == ("data", "cuda"):
        loss.backward()
        assert layer.weight.grad.isnan().any() == (change == "data")
    else:
        with pytest.raises(RuntimeError, match="other logits in backward"):
            loss.backward()


@needs_linux
@backend_free
def test_many_pieces_do_not_bloat_the_heap():
    code = """if True:
        import torch, k2grad
        layer = torch.nn.Linear(8, 500)
        def megabytes(key):
            return next(int(x.split()[1]) for x in open("/proc/self/status") if key in x) / 1e3
        for frames in (30, 1000):
            x, y = torch.randn(2, frames, 8, requires_grad=True), torch.randn(2, 201, 8)
            open("/proc/self/clear_refs", "w").write("5")
            before = megabytes("VmRSS")
            rest = torch.ones(2, 200, dtype=torch.int64), [frames] * 2, [200] * 2
            joiner = lambda x, y: layer(x + y)
            k2grad.nn.functional.joint_rnnt_loss(x, y, joiner, *rest, blank=0).backward()
        print(megabytes("VmHWM") - before)
    """
    assert float(run_python("-c", code)) < 120  # the pieces' logits add up to 800


@needs_torch_2
def test_one_compiled_graph_serves_many_sizes():
    torch._dynamo.reset()
    layer, graphs = torch.nn.Linear(5, 6), []

    def loss(x, y, *rest):
        return joint_rnnt_loss(x, y, lambda a, b: layer(a + b), *rest, blank=0, piece_cells=100)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(loss, backend=backend, dynamic=True, fullgraph=True)
    for rows in range(2, 12):
        case = spoil_padding(batch([(3, 19 - rows)] + [(1, 4)] * (rows - 1)))
        arguments = case.am, case.lm, case.symbols, *lengths(case)
        found, expected = (f(*arguments) for f in (compiled, loss))
        close(found, expected)
        close(*(torch.autograd.grad(x, layer.weight)[0] for x in (found, expected)))
    assert len(graphs) <= 2
