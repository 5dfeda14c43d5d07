"""The long form of tests/patching/test_chains.py. Run it in the tests folder."""

import argparse
import collections
import sys

from support.chains.compare import HAS_K2, SIDES, report
from support.chains.runner import chain_runner
from support.chains.steps import draw_chain

parser = argparse.ArgumentParser("python -m support.chains", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=10000, help="the number of chains")
parser.add_argument("--replay", type=int, metavar="SEED", help="show what each side gives")
options = parser.parse_args()

with chain_runner() as run:
    if options.replay is not None:
        options.first, options.count = options.replay, 1
        chain = draw_chain(options.replay)
        for side in ["plain"] * HAS_K2 + list(SIDES):
            for place, part, *ending in run(side, chain):
                print(side, chain[place].line if part == "call" else f"    {part}", *ending)
    tally, status = collections.Counter(), 0
    for paragraph in report(run, range(options.first, options.first + options.count), tally):
        print(paragraph, end="\n\n", flush=True)
        status = 1
for name, count in sorted(tally.items()):
    print(f"{count:7} {name}")
sys.exit(status)
