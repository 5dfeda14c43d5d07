import pytest
import torch
from hypothesis import given

import k2grad
from k2grad.ops.ctc import numba_align
from k2grad.runtime import viterbi
from support import (
    INF,
    NAN,
    backend_free,
    close,
    gpu,
    k2,
    log_probs,
    on_all_kernels,
    pad,
    reference_total,
    rngs,
    route,
    routed,
    speech,
    use_checkpoints,
)

pytestmark = on_all_kernels
forced_align = routed(k2grad.forced_align)


def collapse(labels, blank=0):
    return [x for x in labels.unique_consecutive().tolist() if x not in (blank, -1)]


def check_paths(values, targets, lengths):
    padded, sizes = pad(targets)
    labels, scores = forced_align(values, padded, lengths, sizes)
    needed = k2grad.ctc_min_frames(padded, sizes)
    for row, (target, length) in enumerate(zip(targets, lengths, strict=True)):
        best = reference_total(k2.ctc_graph([target])[0], values[row, :length], log_semiring=False)
        close(scores[row].sum(), best)
        assert (best == -INF) == (needed[row] > length)
        if best == -INF:
            assert (labels[row] == -1).all() and (scores[row] == -INF).all()
        else:
            assert collapse(labels[row]) == target
            assert (labels[row, length:] == -1).all() and not scores[row, length:].any()


@given(rngs)
def test_paths_are_best_and_spell_the_target(monkeypatch, rng):
    use_checkpoints(monkeypatch, rng.choice([True, False]))
    monkeypatch.setattr(numba_align, "_MOST_CELLS", rng.choice([0, 1000]))
    monkeypatch.setattr(viterbi, "BLOCK", rng.randint(1, 5))
    targets = [[rng.randint(1, 3) for _ in range(rng.randint(0, 9))] for _ in range(3)]
    lengths = [rng.randint(0, 14) for _ in targets]
    check_paths(log_probs(3, 14, 4, seed=rng.randrange(99)), targets, lengths)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_paths_at_the_boundaries(monkeypatch, checkpoints):
    use_checkpoints(monkeypatch, checkpoints)
    # Nothing; only blanks; no frames; repeats that just fit; a frame too few; frames to spare.
    targets = [[], [], [1], [2, 2, 3], [2, 2, 3], [3, 1, 1]]
    check_paths(log_probs(6, 9, 4), targets, [0, 2, 0, 4, 3, 9])


def test_real_speech():
    names, values, lengths, targets = speech()
    rows = [names.index(name) for name in ("librivox-0870", "cards-002")]
    padded, sizes = pad([targets[row] for row in rows])
    scores = forced_align(values[rows], padded, torch.tensor(lengths)[rows], sizes)[1]
    close(scores.sum(1), [-14.65783, -11.29194])


@backend_free
@pytest.mark.parametrize(("frames", "tokens"), [(1024, 300), (1025, 3), (2100, 1100), (3073, 2900)])
def test_inputs_of_several_blocks(frames, tokens):
    if tokens > 2000 and route.device == "cuda" and not gpu.IS_REAL:
        pytest.skip("slow on simgpu, where test_sizes.py lowers the window instead")
    frames, tokens = gpu.shortened(frames), gpu.shortened(tokens)
    values, target = (
        log_probs(1, frames, 50, dtype=torch.float64),
        torch.randint(1, 50, (1, tokens)),
    )
    labels, scores = forced_align(values, target, [frames], [tokens])
    assert collapse(labels[0]) == target[0].tolist()
    graph = k2.ctc_graph(target.tolist())
    best = routed(k2grad.intersect_tot_scores, 1)(graph, values, log_semiring=False)
    close(scores.sum(1), best, 1e-12)


def test_another_blank_nan_and_gradient():
    values = log_probs(2, 6, 3).detach()
    values[1, 2, 0] = NAN
    labels, scores = forced_align(
        values.requires_grad_(), torch.tensor([[0, 0]] * 2), [6, 6], [2, 2], blank=2
    )
    assert collapse(labels[0], blank=2) == [0, 0]
    assert (labels[1] == -1).all() and scores[1].isnan().all()
    scores[0].sum().backward()
    close(values.grad[0], torch.nn.functional.one_hot(labels[0], 3))
