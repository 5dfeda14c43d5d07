"""What only a GPU can show. The invariant suites run there through the `kernels` fixture."""

import os

import pytest
import torch

import k2grad
from k2grad.cli import self_check
from k2grad.ops.ctc import totals as ctc
from k2grad.ops.graph import totals as graph
from k2grad.ops.swoosh import functions as swoosh
from k2grad.ops.transducer import lattice as transducer
from support import close, gpu, grads, k2, log_probs, needs_torch_2, segments_of

pytestmark = pytest.mark.cuda
functional = k2grad.nn.functional
CALLS = ["ctc", "align", "totals", "best", "lfmmi", "module", "k2 ctc", "rnnt", "joint", "pruned"]
# A real GPU shows a race only by chance, so it gets many. simgpu finds every one in a small case.
ROWS, FRAMES, TOKENS, CLASSES = (6, 150, 40, 70) if gpu.IS_REAL else (3, 24, 5, 9)


@pytest.fixture(params=["auto", "torch"], autouse=True)
def _kernels(request, monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", request.param)


def pruned_step(x, targets, frames, counts):
    """Four calls, with windows so wide that no tie between two of them matters."""
    am, lm = k2grad.fallback.swoosh_l(x), x[:, : TOKENS + 1]
    boundary = torch.stack([0 * counts, 0 * counts, counts, frames], 1)
    simple, shares = k2grad.rnnt_loss_smoothed(
        lm, am, targets, 0, boundary=boundary, return_grad=True
    )
    ranges = k2grad.get_rnnt_prune_ranges(*shares, boundary, TOKENS + 1)
    logits = sum(k2grad.do_rnnt_pruning(am, lm, ranges))
    return simple + k2grad.rnnt_loss_pruned(logits, targets, ranges, 0, boundary)


def make_call(name, device, rows=ROWS, frames=FRAMES):
    """A function of log-probs, with its other arguments on `device`, and its inputs."""
    rng = torch.Generator().manual_seed(1)
    targets = torch.randint(1, CLASSES, (rows, TOKENS), generator=rng)
    counts = [frames - 3 * (row % 9) for row in range(rows)]
    nums, den = k2.ctc_graph(targets.tolist()).to(device), k2.ctc_topo(CLASSES - 1).to(device)
    den.scores = scores = torch.randn(den.num_arcs, generator=rng).to(device).requires_grad_()
    rest = [t.to(device) for t in (targets, torch.tensor(counts), torch.full((rows,), TOKENS))]
    overlapping = torch.tensor([[0, start, frames - 20] for start in range(20)], device=device)
    module, prepared = k2grad.nn.LFMMILoss(den, reduction="mean"), k2grad.prepare_graphs(nums)
    call = {
        "ctc": lambda x: functional.ctc_loss(x.transpose(0, 1), *rest),
        "align": lambda x: k2grad.forced_align(x, *rest)[1],
        "totals": lambda x: k2grad.intersect_tot_scores(den, x, segments=overlapping),
        "best": lambda x: k2grad.intersect_tot_scores(den, x, rest[1], log_semiring=False),
        "lfmmi": lambda x: functional.lfmmi_loss(x, nums, den, rest[1]),
        "module": lambda x: module(x, prepared, rest[1]),
        "rnnt": lambda x: functional.rnnt_loss(
            x[:, :, None] * x[:, None, : TOKENS + 1] / 9, *rest, 0
        ),
        "joint": lambda x: functional.joint_rnnt_loss(
            x, x[:, : TOKENS + 1], torch.add, *rest, blank=0
        ),
        "pruned": lambda x: pruned_step(x, *rest),
        "k2 ctc": lambda x: k2grad.ctc_loss(
            nums, k2.DenseFsaVec(x, segments_of(counts)), 10, 0.1, "mean", True, rest[2]
        ),
    }[name]
    return call, [log_probs(rows, frames, CLASSES).detach().to(device).requires_grad_(), scores]


def results(call, inputs):
    output = call(inputs[0])
    return [output, *grads(output, inputs)]


@pytest.mark.triton
def test_auto_chooses_triton(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "auto")
    operations = ctc, graph, swoosh, transducer
    assert {each.kernels.name(torch.device("cuda", 0)) for each in operations} == {"triton"}


@pytest.mark.triton
def test_the_doctor_reports_the_gpu():
    report, expected = {}, {"auto": "triton"}.get(os.environ["K2GRAD_KERNELS"], "torch")
    self_check.check(report.__setitem__)
    assert report["kernels"].endswith(f"{expected} on {torch.cuda.get_device_name(0)}")
    assert report["gradient"].startswith("ok")


@pytest.mark.parametrize("name", CALLS)
def test_everything_on_the_gpu_agrees_with_the_cpu(monkeypatch, name):
    found = results(*make_call(name, "cuda"))
    monkeypatch.setenv("K2GRAD_KERNELS", "numba")
    for others in ("cpu", "cuda"):
        for actual, expected in zip(found, results(*make_call(name, others)), strict=True):
            assert actual.is_cuda
            close(actual, expected, 2e-6)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_patched_lattice_pipeline(fuse):
    def run(device):
        values = log_probs(2, 20, 5).detach().to(device).requires_grad_()
        graphs = k2.ctc_graph([[1, 2, 2], [4]], device=device)
        topology = k2.create_fsa_vec([k2.ctc_topo(4, device=device)])
        with k2grad.patch(fuse=fuse):
            dense = k2.DenseFsaVec(values, segments_of([20, 15]))
            total = k2.intersect_dense(graphs, dense, 100.0).get_tot_scores(True, True).sum()
            total = total - k2.ctc_loss(graphs, dense, 100.0)
            best = k2.shortest_path(k2.intersect_dense_pruned(topology, dense, 20, 8, 3, 99), True)
        return results(lambda _: total + best.scores.sum(), [values])

    for actual, expected in zip(run("cuda"), run("cpu"), strict=True):
        assert actual.is_cuda
        close(actual, expected)


def test_the_fallback_compares_graphs_on_a_gpu():
    a, b = (k2grad.fallback.linear_fsa([1, label], device="cuda") for label in (2, 3))
    assert [k2grad.fallback.is_rand_equivalent(a, x, True, npath=2) for x in (a, b)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", CALLS)
def test_one_wait_for_the_gpu(name, counted):
    if (
        name in ("rnnt", "joint", "pruned")
        and transducer.kernels.name(torch.device("cuda", 0)) == "torch"
    ):
        pytest.skip("the loop in torch also fetches its number of steps")
    call, inputs = make_call(name, "cuda")
    results(call, inputs)
    with counted() as seen:
        results(call, inputs)
    assert len(seen.waits) == (3 if name == "pruned" else 1), seen.waits


@pytest.mark.parametrize("name", CALLS)
def test_deterministic_mode_gives_the_same_bits(name):
    rows, repeats = (140, 4) if gpu.IS_REAL else (ROWS, 2)  # more programs than processors
    call, inputs = make_call(name, "cuda", rows=rows)
    torch.use_deterministic_algorithms(True)  # which also fills new memory with NaN
    try:
        first, *others = (results(call, inputs) for _ in range(repeats))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    for actual, expected in zip(results(call, inputs), first, strict=True):
        close(actual, expected)


@pytest.mark.triton
@pytest.mark.parametrize("name", ["ctc", "align", "module"])
def test_launches_do_not_grow_with_the_frames(monkeypatch, name, counted):
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")
    launches = []
    for frames in (FRAMES, 4 * FRAMES):
        call, inputs = make_call(name, "cuda", frames=frames)
        results(call, inputs)
        with counted() as seen:
            results(call, inputs)
        launches.append(len(seen.launches))
    assert 0 < launches[1] <= launches[0]


@pytest.mark.triton
@pytest.mark.parametrize("name", CALLS)
def test_other_sizes_compile_nothing_new(monkeypatch, name):
    """Batches differ in their sizes, and so in where the tensors within one buffer start."""
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")
    results(*make_call(name, "cuda"))
    monkeypatch.setattr(
        "triton.JITFunction.warmup", lambda kernel, *_, **__: pytest.fail(f"{kernel}")
    )
    for rows, frames in ((ROWS - 1, FRAMES + 1), (ROWS + 2, FRAMES + 3)):
        results(*make_call(name, "cuda", rows, frames))


@pytest.mark.parametrize("name", ["ctc", "module"])
def test_another_stream_and_autocast(name):
    call, inputs = make_call(name, "cuda")
    expected = results(call, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        found = results(call, inputs)
    torch.cuda.synchronize()
    for actual, wanted in zip(found, expected, strict=True):
        close(actual, wanted)


def test_a_loss_holds_no_memory_after_backward():
    call, (values, _) = make_call("ctc", "cuda")
    call(values * 1).backward()
    before, loss = torch.cuda.memory_allocated(), call(values * 1)
    loss.backward()
    assert torch.cuda.memory_allocated() - before < 4096
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@needs_torch_2
@pytest.mark.parametrize("name", ["ctc", "module"])
def test_compile(name):
    torch.compiler.reset()
    call, inputs = make_call(name, "cuda")
    backend = "inductor" if gpu.IS_REAL else "aot_eager"  # Inductor needs a CUDA build
    loss = torch.compile(call, fullgraph=True, backend=backend)(inputs[0])
    found = [loss, *torch.autograd.grad(loss, inputs[0])]
    for actual, expected in zip(found, results(call, inputs), strict=False):
        close(actual, expected)


@needs_torch_2
@pytest.mark.parametrize("name", ["ctc", "lfmmi"])
def test_torch_func(name):
    call, inputs = make_call(name, "cuda")
    each = torch.func.vmap(torch.func.grad(call))(inputs[0].detach()[None])
    close(each[0], results(call, inputs)[1])


@pytest.mark.triton
@pytest.mark.parametrize("name", ["ctc", "graph"])
def test_histories_and_gradients_past_32_bits(monkeypatch, name):
    if not gpu.IS_REAL or torch.cuda.get_device_properties(0).total_memory < 70 << 30:
        pytest.skip("needs a real GPU with 70 GiB")
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")
    monkeypatch.setattr("k2grad.runtime.blocks.HISTORY_BYTES", 20 << 30)
    targets = torch.randint(1, 1100, (1, 300))
    one = k2.ctc_graph(targets.tolist())

    def last_row(x):
        rows = len(x)
        if name == "graph":
            totals = k2grad.intersect_tot_scores(one, x)
        else:
            rest = targets.expand(rows, -1), [1000] * rows, [300] * rows
            totals = functional.ctc_loss(x.transpose(0, 1), *rest, reduction="none")
        return totals[-1].item(), grads(totals, [x])[0][-1].clone()

    values = torch.randn(2000, 1000, 1100, device="cuda", requires_grad=True)
    found, expected = last_row(values), last_row(values[-1:])
    del values
    torch.cuda.empty_cache()
    for actual, wanted in zip(found, expected, strict=True):
        close(actual, wanted, 1e-7)
