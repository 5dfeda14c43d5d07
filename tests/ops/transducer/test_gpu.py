"""What only the Triton kernels have: forms by size and alignment, and few launches and waits."""

import pytest
import torch

import k2grad
from k2grad.nn import functional
from k2grad.ops.transducer import lattice
from support import NAN, close, grads, same_with_gradients
from support.rnnt import RNNT_TYPES, batch, noise, spoil_padding

triton_kernels = pytest.importorskip("k2grad.ops.transducer.triton_kernels", reason="needs Triton")
pytestmark = [pytest.mark.cuda, pytest.mark.triton]


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")


def cuda(*tensors):
    return [x.detach().cuda().requires_grad_(x.requires_grad) for x in tensors]


def step(am, lm, symbols, boundary, rnnt_type="regular", counted=None, chosen=None):
    """icefall's four calls. With `counted`, it returns what each part asked of the GPU."""
    options, seen = (boundary, rnnt_type, 0.1, "sum"), []

    def part(function, *arguments):
        if counted is None:
            return function(*arguments)
        with counted() as own:
            result = function(*arguments)
        seen.append(own)
        return result

    simple, shares = part(k2grad.rnnt_loss_smoothed, lm, am, symbols, 0, 0.25, 0.0, *options, True)
    ranges = part(k2grad.get_rnnt_prune_ranges, *shares, boundary, 5)
    ranges = ranges if chosen is None else chosen  # rounding decides between windows that tie
    logits = torch.add(*part(k2grad.do_rnnt_pruning, am, lm, ranges))
    pruned = part(k2grad.rnnt_loss_pruned, logits, symbols, ranges, 0, *options)
    found = part(torch.autograd.grad, simple + pruned, [am, lm])
    return seen or [simple, pruned, ranges, *found]


def step_inputs(ends=((40, 70), (9, 33), (0, 5))):
    case = batch(ends, 500)
    return case.am, case.lm, case.symbols, case.boundary


@pytest.mark.parametrize("rnnt_type", RNNT_TYPES)
def test_the_pruned_step_is_the_cpus_in_few_launches_and_three_waits(
    monkeypatch, counted, rnnt_type
):
    given = step_inputs()
    moved = cuda(*given)
    found, parts = step(*moved, rnnt_type), step(*moved, rnnt_type, counted)
    assert [len(part.waits) for part in parts] == [1, 1, 0, 1, 0]
    assert sum(len(part.launches) for part in parts) <= 40
    monkeypatch.setenv("K2GRAD_KERNELS", "numba")
    for ours, theirs in zip(found, step(*given, rnnt_type, None, found[2].cpu()), strict=True):
        close(ours, theirs)


def test_integers_on_the_host_cost_no_wait(counted):
    am, lm, symbols, boundary = step_inputs()
    am, lm = cuda(am, lm)
    with counted() as seen:
        k2grad.rnnt_loss_simple(lm, am, symbols, 0, boundary).backward()
    assert not seen.waits


def test_the_same_bits_each_time_and_with_tf32():
    given = cuda(*step_inputs())
    first = step(*given)
    torch.set_float32_matmul_precision("medium")
    try:
        assert all(map(torch.equal, first, step(*given)))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(127, torch.float32), (131, torch.float32), (1025, torch.bfloat16), (2051, torch.float32)],
)
def test_each_class_of_cells_that_start_anywhere(monkeypatch, classes, dtype):
    """Each of the first and last classes, which no vector may cover, holds NaN in some row."""
    case = spoil_padding(batch([(2, 3)] * 17 + [(1, 2)], classes, dtype=dtype, blank=classes - 1))
    for row, column in enumerate(range(-8, 8)):
        case.logits.data[row, 1, 1, column] = NAN
    lengths = case.boundary[:, 3], case.boundary[:, 2]
    logits = case.logits.cuda()
    found = functional.rnnt_loss(logits, case.symbols, *lengths, reduction="none").cpu()
    (grad,) = grads(found, [case.logits])
    monkeypatch.setenv("K2GRAD_KERNELS", "torch")
    exact = case.logits.double()
    expected = functional.rnnt_loss(exact, case.symbols, *lengths, reduction="none")
    close(found, expected)
    assert found.isnan().tolist() == [True] * 16 + [False] * 2
    close(grad[16:], grads(expected, [exact])[0][16:], max(torch.finfo(dtype).eps, 1e-6))


@pytest.mark.parametrize("columns", [slice(1, None), slice(0, -5)])
def test_a_slice_of_the_classes(columns):
    case = batch([(2, 3), (1, 2)], 140)
    rest = case.symbols % 130, 0, case.boundary
    part = case.logits.cuda()[..., columns]
    whole = k2grad.rnnt_loss(part.contiguous(), *rest)
    same_with_gradients(k2grad.rnnt_loss(part, *rest), whole, [case.logits], 1e-6)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("symbols", (1, 1), 2**40, r"symbols\[1, 1\]"),
        ("symbols", (0, 0), -1, r"symbols\[0, 0\]"),
        ("boundary", (1, 2), 2**33, "row 1 the symbols"),
        ("boundary", (1, 3), 2**32 + 1, "row 1 the frames"),
        ("boundary", (0, 0), -(2**62), "row 0 the symbols"),
        ("boundary", (0, 1), 7, "row 0 the frames"),
        ("ranges", (1, 2, 1), 0, r"ranges\[1, 2\]"),
        ("ranges", (0, 4), torch.arange(2) + 2**32, r"ranges\[0, 4\]"),
        ("ranges", (0, 0), torch.arange(2) - 1, r"ranges\[0, 0\]"),
    ],
)
def test_bad_integers_on_the_gpu(name, place, value, message):
    case = batch([(3, 5), (2, 4)])
    case.ranges = torch.arange(2).repeat(2, 5, 1) + torch.tensor([0, 0, 1, 2, 2])[:, None]
    getattr(case, name)[place] = value
    logits, *integers = cuda(case.logits[:, :, :2], case.symbols, case.ranges, case.boundary)
    with pytest.raises(ValueError, match=message):
        k2grad.rnnt_loss_pruned(logits, *integers[:2], 0, integers[2])
    # What the kernels would be given, had the integers changed after the check.
    symbols, ranges, boundary = integers
    _, copies = triton_kernels.flagged_targets(symbols, boundary, ranges, (5, 2, 5, 0, -1, -1))
    bands = triton_kernels.softmax_scores(lattice.Softmax(logits.detach(), copies.cells, 0, 0))
    given = lattice.Lattice(*bands[:2], copies.starts, copies.boundary, 3, True, False)
    assert not triton_kernels.sums(given, True, None)[0].isnan().any()


@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
def test_second_derivatives_in_float32(durations):
    logits, given = noise(2, 12, 4, 9).float().detach(), ([[1, 2, 3]] * 2, [12, 9], [3, 2])
    products = []
    for x in (logits.clone().requires_grad_(), logits.cuda().requires_grad_()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("K2GRAD_KERNELS", "triton" if x.is_cuda else "torch")
            if durations:
                loss = functional.tdt_loss(x, *given, durations, blank=0)
            else:
                loss = functional.rnnt_loss(x, *given, blank=0)
            (first,) = torch.autograd.grad(loss, x, create_graph=True)
            products += torch.autograd.grad(first.square().sum(), x)
    close(products[1].cpu(), products[0], 1e-4)


@pytest.mark.parametrize("position", [-1, 4, 2**32])
@pytest.mark.parametrize("pass_on", [torch.Tensor.contiguous, torch.clone])
def test_a_position_outside_lm_is_nan_and_then_an_error(position, pass_on):
    case = batch([(3, 5), (2, 4)])
    ranges = torch.arange(2).repeat(2, 5, 1)
    ranges[1, 4, 1] = position  # in padding, where the loss alone would not mind
    am, lm, moved = cuda(case.am, case.lm, ranges)
    kept = sum(k2grad.do_rnnt_pruning(am, lm, moved))
    assert kept.isnan().any(3).nonzero().tolist() == [[1, 4, 1]]
    assert grads(kept, [lm])[0].sum() == 19 * 5
    with pytest.raises(ValueError, match=r"ranges\[1, 4\].*lm has 4 positions"):
        k2grad.rnnt_loss_pruned(kept, case.symbols, pass_on(moved), 0, case.boundary)
    with pytest.raises(ValueError, match="lm has 4 positions"):
        k2grad.do_rnnt_pruning(am, lm, ranges)


def test_pruning_by_any_positions_and_its_second_derivative():
    lm, ranges = noise(2, 5, 260), torch.randint(5, (2, 19, 3))
    found = k2grad.do_rnnt_pruning(torch.zeros(2, 19, 1).cuda(), lm.cuda(), ranges.cuda())[1].cpu()
    expected = lm[torch.arange(2)[:, None, None], ranges]
    same_with_gradients(found, expected, [lm])
    firsts = [
        torch.autograd.grad(x.pow(3).sum(), lm, create_graph=True)[0] for x in (found, expected)
    ]
    same_with_gradients(*firsts, [lm])


@pytest.mark.filterwarnings("ignore:k2grad. s_range")
@pytest.mark.parametrize("is_regular", [True, False])
def test_ranges_of_more_frames_than_a_tile(monkeypatch, is_regular):
    px, py = noise(3, 70, 600 + is_regular).detach(), noise(3, 71, 600, seed=1).detach()
    boundary = torch.tensor([[0, 0, 70, 600], [3, 5, 60, 530], [0, 0, 50, 9]])
    found = k2grad.get_rnnt_prune_ranges(*cuda(px, py, boundary), 3)
    monkeypatch.setenv("K2GRAD_KERNELS", "numba")
    assert torch.equal(found.cpu(), k2grad.get_rnnt_prune_ranges(px, py, boundary, 3))


def test_a_loss_frees_its_bands_in_backward():
    am, lm, *rest = cuda(*step_inputs())
    before = torch.cuda.memory_allocated()
    loss = k2grad.rnnt_loss_simple(lm * 1, am * 1, rest[0], 0, rest[1])
    torch.autograd.grad(loss, [am, lm])
    assert torch.cuda.memory_allocated() - before < 8192


def test_the_joint_loss_takes_several_rows_at_once():
    case, sizes = spoil_padding(batch([(4, 6), (2, 0), (3, 5), (0, 3), (4, 6)])), []
    rest = case.symbols, case.boundary[:, 3], case.boundary[:, 2]
    weight = noise(5, 5)

    def joiner(x, y):
        sizes.append(len(x))
        return (x + y).tanh() @ weight.cuda()

    am, lm = case.am.cuda(), case.lm.cuda()
    found = functional.joint_rnnt_loss(am, lm, joiner, *rest, blank=0, reduction="none")
    assert sizes == [1, 4]
    logits = joiner(am.nan_to_num()[:, :, None], lm.nan_to_num()[:, None])
    expected = functional.rnnt_loss(logits, *rest, 0, reduction="none")
    same_with_gradients(found, expected, [case.am, case.lm, weight])
