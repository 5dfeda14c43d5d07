"""Presses Ctrl-C during each long operation, and prints how long it took to act.

Run it in the tests folder: python -m support.interrupts [SECONDS BEFORE THE SIGNAL ...]
"""

import contextlib
import faulthandler
import itertools
import os
import signal
import sys
import threading
import time

import torch

import k2grad
import k2grad.fallback as k2
from k2grad.decoding import Aligner, Decoder, Tokens
from k2grad.runtime.numba import threads as workers
from support import segments_of

# Only a guard against work that ignores the signal: the first three would run for minutes.
HANG_SECONDS = 30


def frames(count, classes=4):
    return torch.randn(1, count, classes, generator=torch.manual_seed(0)).log_softmax(-1)


def tokens(count):
    return torch.arange(count)[None] % 3 + 1


def ctc(large):
    count, length = (500_000, 100_000) if large else (9, 3)
    values = frames(count).requires_grad_().transpose(0, 1)
    return lambda: k2grad.nn.functional.ctc_loss(values, tokens(length), [count], [length])


def align(large):
    count, length = (500_000, 130_000) if large else (9, 3)
    values = frames(count)
    return lambda: k2grad.forced_align(values, tokens(length), [count], [length])[1]


def totals(large):
    count, classes = (30_000, 1000) if large else (9, 4)
    graph, values = k2.ctc_topo(classes - 1), frames(count, classes)
    return lambda: k2grad.intersect_tot_scores(graph, values)


def transducer(large):
    count, length, classes = (6000, 4000, 1000) if large else (9, 3, 4)
    am, lm = 300 * frames(count, classes), -300 * frames(length + 1, classes)
    return lambda: k2grad.rnnt_loss_simple(lm, am, tokens(length), 0)


def search(large, intersect, *beams):
    count, classes = (5000, 500) if large else (9, 4)
    graph = k2.ctc_topo(classes - 1)
    dense = k2.DenseFsaVec(frames(count, classes), segments_of([count]))
    return lambda: intersect(graph, dense, *beams).scores


def determinize(large):
    """The n-th label from the end is 1, which takes 2^n states."""
    n = 30 if large else 3
    lines = [f"{i} {i + 1} {label} 0" for i in range(1, n) for label in (1, 2)]
    lines = ["0 0 1 0", "0 0 2 0", "0 1 1 0", *lines, f"{n} {n + 1} -1 0", str(n + 1)]
    graph = k2.Fsa.from_str("\n".join(lines))
    return lambda: k2.determinize(graph).scores


def chain(count, label):
    lines = [f"{i} {i + 1} {each} -1" for i in range(count) for each in (label, 1)]
    return k2.arc_sort(
        k2.Fsa.from_str("\n".join([*lines, f"{count} {count + 1} -1 0\n{count + 1}"]))
    )


def intersect(large):
    graph = chain(2000 if large else 3, 0)
    return lambda: k2.intersect(graph, graph).scores


def remove_epsilon(large):
    graph = chain(800 if large else 3, 0)
    return lambda: k2.remove_epsilon(graph).scores


def random_paths(large):
    graphs = k2.create_fsa_vec([chain(5000 if large else 3, 2)])
    return lambda: k2.random_paths(graphs, True, 10_000 if large else 2).values


def decode(large):
    letters = ["<blk>", "|", *"abcdefgh"]
    words = map("".join, itertools.product(letters[2:], repeat=5 if large else 1))
    decoder, values = Decoder(Tokens(letters), words=words), frames(100_000 if large else 9, 10)
    return lambda: torch.tensor(decoder.decode(values)[0].score)


def align_words(large):
    aligner, values = Aligner(Tokens(["<blk>", "|", "a", "b"])), frames(300_000 if large else 9)
    words = ["ab"] * (10_000 if large else 2)
    return lambda: torch.tensor(aligner.align(values, [words])[0].words[-1].end)


OPERATIONS = {
    "Decoder": decode,
    "Aligner": align_words,
    "ctc_loss": ctc,
    "forced_align": align,
    "intersect_tot_scores": totals,
    "rnnt_loss_simple": transducer,
    "intersect_dense": lambda large: search(large, k2.intersect_dense, 0.1),
    "intersect_dense_pruned": lambda large: search(
        large, k2.intersect_dense_pruned, 100, 0.1, 1, 10**6
    ),
    "determinize": determinize,
    "intersect": intersect,
    "remove_epsilon": remove_epsilon,
    "random_paths": random_paths,
}


def seconds_to_stop(call, delay):
    """From the signal until the call has raised and every worker is at rest."""
    start = time.perf_counter() + delay
    faulthandler.dump_traceback_later(delay + HANG_SECONDS, exit=True)
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            with contextlib.suppress(ValueError):  # determinize stops at its limit
                call()
    except KeyboardInterrupt:
        while workers._running:
            time.sleep(0.01)
    faulthandler.cancel_dump_traceback_later()
    return time.perf_counter() - start


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    for name, make in OPERATIONS.items():
        small, large = make(False), make(True)
        expected = small()
        slowest = max(seconds_to_stop(large, float(delay)) for delay in sys.argv[1:] or [0.3])
        assert torch.equal(small(), expected), name
        print(f"{name} {slowest:.2f}", flush=True)
