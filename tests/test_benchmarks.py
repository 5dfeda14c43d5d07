"""The benchmark runs, and its peers' values agree. Nothing here is timed."""

import importlib.util

from support import ROOT, run_python

NAMES = "ctc-char ctc-speech hard-mixed wsj lfmmi hessian-wsj align index-add phantom-100 patch hlg"
NAMES += " read learn-den patch-search rnnt-smoothed rnnt-pruning rnnt-pruned rnnt-joint swoosh"
NAMES += " rnnt-search-lg online numerators wsj-one-row bigram mmi-bpe"
NAMES += " device-ctc" + " host-ctc host-graphs host-copies" * bool(
    importlib.util.find_spec("triton")
)
NAMES += " decode-closed decode-graph decode-hour align-words-hour"


def test_workloads_run_and_agree():
    options = "--scale", "0.05", "--seconds", "0", "--threads", "1", "--no-memory"
    output = run_python(ROOT / "benchmarks" / "run.py", *NAMES.split(), *options, K2GRAD_DATA="")
    assert {line.split()[1] for line in output.splitlines()[4:]} == set(NAMES.split())
