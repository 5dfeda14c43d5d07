"""Runs each workload beside every peer that is installed, and prints a Markdown table.

"ratio" is a row's time over that of its workload's first row. Peak memory is what one step adds
to a new process, or to the GPU, its gradient included. With --simulate the times are estimates for
three GPUs, which need none: see tools/simgpu/README.md. With --calls it times every call,
or those that hold the given words: see calls.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import torch

import k2grad

FIRST_CALL = "first-call"


def first_call(kind: str) -> float:
    values = torch.randn(8, 100, 32, requires_grad=True)
    start = time.perf_counter()
    if kind == "ctc":
        targets = torch.ones(8, 10, dtype=torch.int64)
        loss = k2grad.nn.functional.ctc_loss(values.transpose(0, 1), targets, [100] * 8, [10] * 8)
    elif kind == "pruned":
        lm, symbols = torch.randn(8, 11, 32, requires_grad=True), torch.ones(8, 10).long()
        loss, found = k2grad.rnnt_loss_smoothed(lm, values, symbols, 0, 0.25, 0, return_grad=True)
        ranges = k2grad.get_rnnt_prune_ranges(*found, None, 5)
        logits = sum(k2grad.do_rnnt_pruning(values, lm, ranges))
        loss = loss + k2grad.rnnt_loss_pruned(logits, symbols, ranges, 0)
    else:
        k2 = k2grad.get_backend()
        graphs = k2.ctc_graph([[1, row + 2] for row in range(8)])
        if kind == "lfmmi-other":  # with scores, they take the kernels for any graph
            graphs.scores = -torch.rand(graphs.num_arcs)
        loss = k2grad.nn.functional.lfmmi_loss(values, graphs, k2.ctc_topo(31))
    loss.backward()
    return time.perf_counter() - start


def report_first_calls() -> None:
    """The ratios are to the time of importing torch, which is taken just before."""
    timed = "import time; t = time.perf_counter(); import torch; print(time.perf_counter() - t)"
    for kind in ("ctc", "lfmmi", "lfmmi-other", "pruned"):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                importing = float(subprocess.check_output([sys.executable, "-c", timed]))
                seconds = measure.in_new_process("--first-call", kind, NUMBA_CACHE_DIR=cache)
                row = f"{kind}, {state} cache | {1e3 * seconds:,.0f} | {seconds / importing:.2f}"
                print(f"| {FIRST_CALL} | {row} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each workload")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a smoke test")
    parser.add_argument("--no-memory", action="store_true", help="skip the slow memory column")
    parser.add_argument("--k2", type=Path, help="a k2 wheel or package folder, to run its Python")
    parser.add_argument("--calls", action="store_true", help="time single calls, worst first")
    parser.add_argument("--simulate", action="store_true", help="estimate the times on GPUs")
    parser.add_argument("--rows", type=int, default=2, help="how many rows to simulate")
    parser.add_argument("--launches", metavar="CARD", help="list the simulated launches on a card")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.first_call:
        print(json.dumps(first_call(args.first_call)))
        return
    if args.calls:
        import calls

        sizes = [*calls.SIZES] if args.scale >= 1 else ["tiny"]
        calls.report(args.workloads, sizes, args.seconds / 10)  # a call is short
        return

    import k2_python

    if args.k2 and not (args.k2.is_file() or (args.k2 / "rnnt_loss.py").is_file()):
        parser.error(f"--k2 {args.k2} is neither a wheel nor a folder with k2's rnnt_loss.py")
    k2_python.source = args.k2 or k2_python.source
    if args.simulate:
        import estimates

        if set(args.workloads) - set(estimates.WORKLOADS):
            parser.error(f"the simulated workloads are {', '.join(estimates.WORKLOADS)}")
        if args.launches not in (None, *estimates.simgpu.GPUS):
            parser.error(f"the cards are {', '.join(estimates.simgpu.GPUS)}")
        names = args.workloads or [*estimates.WORKLOADS]
        estimates.report(names, args.scale, args.rows, args.launches)
        return
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    import decoding  # after the above, which times the imports too
    import device_routes
    import recipes
    import streaming
    import workloads

    workloads.device = workloads.transducers.device = args.device
    modules = workloads, recipes, streaming, decoding, device_routes
    makers = {name: make for module in modules for name, make in module.WORKLOADS.items()}

    if args.peak_of:
        make = makers[args.workloads[0]]
        make(0.01 * args.scale).run(args.peak_of)  # loads the kernels
        print(json.dumps(measure.peak_mb(make(args.scale), args.peak_of)))
        return
    on_gpu = args.device == "cuda"
    known = [*workloads.FUSED] if on_gpu else [*makers, FIRST_CALL]
    if set(args.workloads) - set(known):
        parser.error(f"the workloads are {', '.join(known)}")

    where = torch.cuda.get_device_name() if on_gpu else f"{args.threads} threads"
    print(f"torch {torch.__version__}, {workloads.k2.__name__}, {where}\n")
    print("| workload | implementation | median ms | ratio | peak MB |" + " GPU busy ms |" * on_gpu)
    print("| --- | --- | ---: | ---: | ---: |" + " ---: |" * on_gpu)
    for name in args.workloads or known:
        if name == FIRST_CALL:
            report_first_calls()
            continue
        workload = makers[name](args.scale)
        measure.check_values(workload)
        medians = measure.median_seconds(workload, args.seconds, min_rounds=3)
        for step, seconds in medians.items():
            peak = ""
            if on_gpu and not args.no_memory:
                peak = f"{measure.peak_gpu_mb(workload, step):,.0f}"
            elif not args.no_memory and sys.platform == "linux":
                options = (
                    "--peak-of",
                    step,
                    "--scale",
                    str(args.scale),
                    "--threads",
                    str(args.threads),
                    *(["--k2", str(args.k2)] if args.k2 else []),
                )
                peak = f"{measure.in_new_process(name, *options):,.0f}"
            ratio, shown = seconds / next(iter(medians.values())), float(f"{1e3 * seconds:.3g}")
            busy = f" {measure.kernel_ms(workload, step):.3g} |" if on_gpu else ""
            print(f"| {name} | {step} | {shown:,g} | {ratio:.2f} | {peak} |{busy}", flush=True)


if __name__ == "__main__":
    main()
