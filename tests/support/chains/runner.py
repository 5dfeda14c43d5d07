"""Runs chains in forked children, so that a crash or a hang is one more outcome."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import traceback
from typing import NamedTuple

import torch
from numba.core import event

import k2grad
import k2grad.fallback
from k2grad.backend import forking
from support import ROOT, ints
from support.chains.inputs import Inputs

# Processor time for a part of a step, which takes milliseconds. A false alarm on plain k2 only cuts
# a comparison short. The clock, which a busy machine runs down, is only for a deadlock.
SECONDS, PLAIN_SECONDS, CLOCK_FACTOR = 5.0, 0.5, 20
EXTRA_MEMORY = 2 << 30
OURS = k2grad.__path__[0], os.path.dirname(__file__)
# What plain k2 needs after a step, to give what docs/patch.md promises of patched k2.
REMEDIES = {
    "update_scores": "fsa.arcs.values().data[:, 3] = fsa.scores.data.view(torch.int32).clone(); "
    "fsa._invalidate_cache_()"
}
NEED_REAL_K2 = ("online", "rnnt")


class Record(NamedTuple):
    """How a part of a step ended: returned, refused (by k2grad), raised, crashed or hung."""

    place: int
    part: str
    outcome: str
    value: object = None


def describe(k2, value):
    """`value` as plain data, which another process can compare."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "shape": tuple(value.shape), "values": value.tolist()}
    if isinstance(value, k2.RaggedShape):
        return [value.row_splits(axis).tolist() for axis in range(1, value.num_axes)]
    if isinstance(value, k2.RaggedTensor):
        return {"rows": describe(k2, value.shape), **describe(k2, value.values)}
    if isinstance(value, k2.Fsa):
        named = {**dict(value.named_tensor_attr()), **dict(value.named_non_tensor_attr())}
        named.pop("labels_version", None)
        return {
            "shape": value.shape,
            "rows": describe(k2, value.arcs.shape()),
            "arcs": value.arcs.values()[:, :3].tolist(),
            "requires_grad": value.requires_grad,
            **{name: describe(k2, named[name]) for name in sorted(named)},
        }
    if isinstance(value, list | tuple):
        return [describe(k2, item) for item in value]
    if isinstance(value, str):  # which Function made a tensor is no part of its value
        return re.sub(r",?\s+(grad_fn=<\w+>+|requires_grad=True)", "", value)
    return value


def _totals(k2, fsa):
    """Taken from a copy, which leaves the graph's cache as the steps made it."""
    copy = k2.Fsa(fsa.arcs.clone())
    if not copy.num_arcs or not copy.properties & k2.fsa_properties.TOPSORTED_AND_ACYCLIC:
        return None
    copy = copy if len(copy.shape) == 3 else k2.create_fsa_vec([copy])
    return [copy.get_tot_scores(True, log_semiring).tolist() for log_semiring in (True, False)]


def _gradients(inputs, value):
    """For each tensor in `value`, the leaves' gradients of a weighted sum of its finite entries."""
    if isinstance(value, inputs.k2.Fsa):
        return {
            name: _gradients(inputs, tensor) for name, tensor in sorted(value.named_tensor_attr())
        }
    if isinstance(value, list | tuple):
        return [_gradients(inputs, item) for item in value]
    if isinstance(value, inputs.k2.RaggedTensor):
        value = value.values
    if not isinstance(value, torch.Tensor):
        return None
    leaves = [leaf for leaf in inputs.leaves if leaf.requires_grad]
    found = [None] * len(leaves)
    if value.requires_grad and leaves:
        weights = torch.linspace(0.5, 1.5, value.numel()).view(value.shape).to(value)
        found = torch.autograd.grad(
            value, leaves, weights * value.isfinite(), retain_graph=True, allow_unused=True
        )
    pairs = zip(leaves, found, strict=True)
    return [(torch.zeros_like(leaf) if g is None else g).flatten().tolist() for leaf, g in pairs]


class _Timers(event.Listener):
    """End the process when a part of a step takes too long. They wait while Numba compiles."""

    def __init__(self, side):
        self.seconds, self.depth = PLAIN_SECONDS if side == "plain" else SECONDS, 0

    def start(self):
        signal.setitimer(signal.ITIMER_PROF, self.seconds)
        signal.setitimer(signal.ITIMER_REAL, self.seconds * CLOCK_FACTOR)

    def stop(self):
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)

    def on_start(self, _):
        self.depth += 1
        self.stop()

    def on_end(self, _):
        self.depth -= 1
        if not self.depth:
            self.start()


def _failure(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_meant = frame.filename.startswith(OURS) and frame.line.startswith("raise ")
    is_meant |= "leaf variable" in str(error).lower()  # torch's rules for a tensor of the user's
    message = " ".join(str(error).split("Please read")[0].split())[:200]
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return "refused" if is_meant else "raised", f"{type(error).__name__}: {message} ({where})"


def _run_chain(side, chain, send, timers):
    k2 = k2grad.fallback if side == "fallback" else k2grad.get_backend()
    inputs = Inputs(k2)
    torch.manual_seed(0)
    names = {name: getattr(inputs, name) for name in dir(inputs) if name[0] != "_"}
    names.update(copy=copy, ints=ints, pickle=pickle, torch=torch)

    def attempt(place, part, function, *arguments):
        send((place, part, "crashed"))  # stands unless the next record replaces it
        timers.start()
        try:
            send((place, part, "returned", function(*arguments)))
        except Exception as error:
            send((place, part, *_failure(error)))

    for place, (name, line, seed) in enumerate(chain):
        if side == "fallback" and name in NEED_REAL_K2:
            break
        inputs.rng.seed(seed)
        names["out"] = None
        remedy = REMEDIES.get(name, "") if side == "plain" else ""
        attempt(place, "call", exec, f"{line}\n{remedy}", names)
        if "fsa" not in names:
            break
        if not line.endswith("# unseen") or place == len(chain) - 1:
            results = names["fsa"], names["out"]
            attempt(place, "result", describe, k2, results)
            attempt(place, "totals", _totals, k2, names["fsa"])
            attempt(place, "gradient", _gradients, inputs, results)
    names.clear()  # so that a crash in a destructor is this chain's


def _limit_child():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + EXTRA_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # k2's stack traces
    os.dup2(2, 1)


class _Child:
    """A fork of the server that runs one side's chains, until one of them ends it."""

    def __init__(self, side):
        self.pipe, far_end = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                self._work(side, far_end)
            finally:
                os._exit(1)
        far_end.close()

    def _work(self, side, pipe):
        _limit_child()
        # So that k2's own pruned search runs, as in an ordinary process. The server never used it.
        forking._first_pid = os.getpid()
        event.register("numba:compiler_lock", timers := _Timers(side))
        if side in ("patched", "fused"):
            k2grad.patch(fuse=side == "fused")
        while True:
            _run_chain(side, pipe.recv(), pipe.send, timers)
            timers.stop()
            pipe.send(None)

    def run(self, chain):
        records = {}
        try:
            self.pipe.send(chain)
            while message := self.pipe.recv():
                records[message[:2]] = message
        except (EOFError, OSError):
            code = self.end()
            outcome = "hung" if -code in (signal.SIGPROF, signal.SIGALRM) else "crashed"
            *earlier, last = records.values() or [(0, "call")]
            return [*earlier, (*last[:2], outcome, f"exit code {code}")]
        return list(records.values())

    def end(self):
        os.kill(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pipe.close()
        self.pid = None
        return code


def _serve():
    """Makes no call of k2's itself: one could crash it, or start threads that a fork loses."""
    torch.set_num_threads(1)
    # Imports that each child would repeat: patch()'s, and those of torch's first backward.
    with k2grad.patch():
        torch.ones(1, requires_grad=True).backward(torch.ones(1))
    gc.freeze()
    children = {}
    while sys.stdin.buffer.peek():
        side, chain, alone = pickle.load(sys.stdin.buffer)
        child = (None if alone else children.pop(side, None)) or _Child(side)
        pickle.dump(child.run(chain), sys.stdout.buffer)
        sys.stdout.flush()
        if child.pid and alone:
            child.end()
        elif child.pid:
            children[side] = child
    for child in children.values():
        child.end()


@contextlib.contextmanager
def chain_runner():
    """Gives `run(side, chain, alone)`, which returns records. Alone, a chain gets a new child."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONHASHSEED": "0",  # k2 walks sets of attribute names
        "PYTHONFAULTHANDLER": "",
        "OMP_NUM_THREADS": "1",
        # glibc then fills new and freed memory, so that reading either has one effect.
        "GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"
        ":glibc.malloc.arena_max=1",
    }
    command = [sys.executable, "-m", "support.chains.runner"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    folder = ROOT / "tests"  # from the root, `-m` would find the source and not the installed wheel
    with subprocess.Popen(command, cwd=folder, env={**os.environ, **variables}, **pipes) as server:

        def run(side, chain, alone=False):
            pickle.dump((side, [tuple(step) for step in chain], alone), server.stdin)
            server.stdin.flush()
            return [Record(*fields) for fields in pickle.load(server.stdout)]

        yield run


if __name__ == "__main__":
    _serve()
