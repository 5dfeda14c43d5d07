"""Bad input, sizes, threads, memory, and the transducer losses under torch's transforms."""

import os
import tracemalloc

import pytest
import torch

import k2grad
from k2grad.fallback import swoosh_l
from k2grad.nn import functional
from support import close, grads, needs_torch_2, on_all_kernels, route
from support.rnnt import batch, noise, on_device, spoil_padding

CASE = batch([(3, 5), (2, 4)])
LOGITS, AM, LM, SYMBOLS, BOUNDARY = CASE.logits, CASE.am, CASE.lm, CASE.symbols, CASE.boundary
RANGES = torch.arange(4).repeat(2, 5, 1)
PX, PY = torch.zeros(2, 3, 6), torch.zeros(2, 4, 5)


def edited(tensor, place, value):
    copy = tensor.clone()
    copy[place] = value
    return copy


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rnnt_loss", (LOGITS, edited(SYMBOLS, (1, 1), 5), 0), r"symbols\[1, 1\] is 5 in row 1"),
        ("rnnt_loss_simple", (LM, AM, edited(SYMBOLS, (0, 2), -1), 0), "is -1 in row 0"),
        (
            "rnnt_loss",
            (LOGITS, SYMBOLS, 0, edited(BOUNDARY, (1, 3), 6)),
            "gives row 1 the frames from 0 to 6",
        ),
        (
            "rnnt_loss",
            (LOGITS, SYMBOLS, 0, edited(BOUNDARY, (1, 0), 3)),
            "row 1 the symbols from 3 to 2",
        ),
        ("rnnt_loss", (LOGITS, SYMBOLS, 0, BOUNDARY[:1]), r"boundary must have shape \(B, 4\)"),
        ("rnnt_loss", (LOGITS, SYMBOLS[:, :2], 0), r"\(B, S\) = \(2, 3\), but has \(2, 2\)"),
        ("rnnt_loss", (LOGITS, SYMBOLS, 5), "blank is 5, but there are 5 classes"),
        ("rnnt_loss", (LOGITS, SYMBOLS, 0, None, "odd"), "rnnt_type must be"),
        ("rnnt_loss", (LOGITS, SYMBOLS, 0, None, "regular", 0.0, None), "reduction must be"),
        ("rnnt_loss", (LOGITS[0], SYMBOLS, 0), "logits must have shape"),
        ("rnnt_loss", (LOGITS[:1, :1, :1].expand(1, 2**14, 2**14, 5), SYMBOLS, 0), "the limits"),
        ("rnnt_loss_simple", (LM[:, :, :4], AM, SYMBOLS, 0), "lm must have shape"),
        (
            "rnnt_loss_pruned",
            (LOGITS, SYMBOLS, edited(RANGES, (1, 2, 3), 7), 0),
            r"2, 7\] in row 1",
        ),
        ("rnnt_loss_pruned", (LOGITS, SYMBOLS, RANGES - 1, 0), r"ranges\[0, 0\] is \[-1"),
        ("rnnt_loss_pruned", (LOGITS, SYMBOLS, RANGES, 1, None, "regular", 0, "sum", True), "HAT"),
        ("do_rnnt_pruning", (AM, LM, RANGES + 1), r"3, 4\] in row 0, but lm has 4 positions"),
        ("get_rnnt_prune_ranges", (PX, PY, BOUNDARY, 0), "s_range must be at least 1"),
        ("get_rnnt_prune_ranges", (PX, PY, -BOUNDARY, 2), "boundary gives row 0"),
        ("mutual_information_recursion", (PX[:, :, :4], PY), "px must have shape"),
        ("mutual_information_recursion", (PX, PY, BOUNDARY + 1), "boundary gives row 0"),
    ],
)
def test_bad_input(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(k2grad, name)(*arguments)


def test_bad_types():
    with pytest.raises(TypeError, match="symbols must hold integers"):
        k2grad.rnnt_loss(LOGITS, SYMBOLS.float(), 0)
    with pytest.raises(TypeError, match="logits must have a floating-point dtype"):
        k2grad.rnnt_loss(LOGITS.long(), SYMBOLS, 0)


def test_edits_after_the_forward_call():
    symbols, boundary, logits = SYMBOLS.clone(), BOUNDARY.clone(), 1 * LOGITS
    loss, expected = (k2grad.rnnt_loss(logits, symbols, 0, boundary) for _ in range(2))
    (wanted,) = grads(expected, [LOGITS])
    symbols.fill_(10**9), boundary.fill_(10**9)
    assert torch.equal(grads(loss, [LOGITS])[0], wanted)
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def step(am, lm, symbols=SYMBOLS, boundary=BOUNDARY, with_joint=True):
    """Every loss, as one number."""
    simple, shares = k2grad.rnnt_loss_smoothed(
        lm, am, symbols, 0, 0.2, 0.1, boundary, return_grad=True
    )
    ranges = k2grad.get_rnnt_prune_ranges(*shares, boundary, 3)
    kept = sum(k2grad.do_rnnt_pruning(am, lm, ranges)).tanh()
    logits, lengths = am[:, :, None] * lm[:, None], (boundary[:, 3], boundary[:, 2])
    losses = [
        simple,
        k2grad.rnnt_loss_simple(lm, am, symbols, 0, boundary, "modified"),
        k2grad.rnnt_loss_pruned(kept, symbols, ranges, 0, boundary, use_hat_loss=True),
        k2grad.rnnt_loss(logits, symbols, 0, boundary, "constrained", 0.1, "sum"),
        k2grad.mutual_information_recursion(
            logits[:, :, 1:, 0].mT, logits[..., 1].mT, boundary
        ).sum(),
        functional.rnnt_loss(logits, symbols, *lengths, 0),
        swoosh_l(am).mean(),
    ]
    if with_joint:
        losses.append(
            functional.joint_rnnt_loss(am, lm, lambda x, y: x * y, symbols, *lengths, blank=0)
        )
    return torch.stack(losses).sum()


@needs_torch_2
@pytest.mark.parametrize("backend", os.environ.get("K2GRAD_TEST_COMPILERS", "aot_eager").split())
def test_the_losses_compile_whole(backend):
    torch._dynamo.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    # The next test has the joint loss at sizes that vary.
    for ends in ([(3, 5), (2, 4)], [(4, 7), (0, 6), (1, 1)]):
        case = batch(ends, seed=3)
        arguments = case.am, case.lm, case.symbols, case.boundary, len(ends) == 2
        losses = compiled(*arguments), step(*arguments)
        found, expected = ([loss, *torch.autograd.grad(loss, arguments[:2])] for loss in losses)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="is 9 in row 0"):
        compiled(case.am, case.lm, torch.full_like(case.symbols, 9), case.boundary, False)


@needs_torch_2
def test_the_joint_loss_settles_after_two_compilations():
    def loss(am, lm, *integers):
        return functional.joint_rnnt_loss(am, lm, torch.add, *integers, blank=0, piece_cells=100)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    graphs, compiled = [], torch.compile(loss, backend=backend, dynamic=True, fullgraph=True)
    for rows, frames, symbols in [(2, 13, 6), (2, 11, 7), (6, 47, 8), (9, 70, 10), (7, 31, 11)]:
        case = batch([(symbols, frames)] * rows)
        arguments = case.am, case.lm, case.symbols, case.boundary[:, 3], case.boundary[:, 2]
        close(compiled(*arguments), loss(*arguments))
    assert len(graphs) == 2


@needs_torch_2
def test_torch_func():
    am, lm = AM.detach().double(), LM.detach().double()
    both = torch.stack([am, am.flip(1)])
    found = torch.func.vmap(torch.func.grad(step), (0, None))(both, lm)
    for item, grad in zip(both, found, strict=True):
        close(grad, torch.autograd.grad(step(item := item.clone().requires_grad_(), lm), item)[0])
    direction = noise(*lm.shape, dtype=torch.float64).detach()
    along = torch.func.grad(lambda x: (torch.func.grad(step, 1)(am, x) * direction).sum())(lm)
    close(along, torch.autograd.functional.hvp(lambda x: step(am, x), lm, direction)[1])


def test_finite_differences():
    inputs = [x.detach().double().requires_grad_() for x in (AM, LM)]
    assert torch.autograd.gradcheck(step, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(step, inputs, fast_mode=True)


def test_the_same_bits_at_any_thread_count():
    case, before, found = (
        batch([(30, 90), (11, 70), (25, 99)] * 6, 130),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            rest = case.symbols, 0, case.boundary
            loss = k2grad.rnnt_loss(case.logits, *rest)
            loss = loss + k2grad.rnnt_loss_simple(case.lm, case.am, *rest)
            loss = loss + k2grad.rnnt_loss_smoothed(case.lm, case.am, *rest[:2], boundary=rest[2])
            found.append([loss, *grads(loss, [case.logits, case.am, case.lm])])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, found[0] * 2, found[1] + found[2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_is_the_only_large_tensor(dtype):
    case = batch([(40, 200)] * 2, 1000, dtype=dtype)
    size = case.logits.numel() * case.logits.element_size()
    k2grad.rnnt_loss(LOGITS, SYMBOLS, 0).backward()
    tracemalloc.start()  # which sees NumPy's memory, as the profiler sees torch's
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            k2grad.rnnt_loss(case.logits, case.symbols, 0).backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < peak < 1.25 * size
    assert max(event.self_cpu_memory_usage for event in profile.events()) < size / 5


@on_all_kernels
def test_offsets_past_2_to_the_31(kernels):
    """The rows lie far apart in memory that is never touched, and so never made."""
    if os.name == "nt":
        pytest.skip("it would take the memory")
    case, gap = spoil_padding(batch([(2, 3), (1, 2), (2, 2)], dtype=torch.float16)), 2**30 + 1
    memory = torch.empty(2 * gap + 45, dtype=torch.float16, device=route.device)
    far = memory.as_strided(case.logits.shape, (gap, 15, 5, 1)).copy_(case.logits.detach())
    rest = case.symbols, 0, case.boundary, "regular", 0.0, "none"
    found, wanted = (
        on_device(k2grad.rnnt_loss)(x.requires_grad_(), *rest) for x in (far, case.logits)
    )
    assert torch.equal(found, wanted)
    assert torch.equal(grads(found, [far])[0].cpu(), grads(wanted, [case.logits])[0])
