"""Finds where a side departs from plain k2, and cuts the chain down to the steps that matter."""

import collections
import math
import re
from typing import NamedTuple

from support import k2
from support.chains.allowances import Difference, allowed_by
from support.chains.steps import draw_chain

HAS_K2 = k2.__name__ == "k2"
SIDES = ("patched", "fused", "fallback") if HAS_K2 else ("fallback",)
TOLERANCE = 2e-4
FATAL = ("crashed", "hung")


class Finding(NamedTuple):
    side: str
    step: str
    kind: str
    place: int
    detail: str


def differences(plain, other, path=()):
    """Yields the path and both values at each place where two descriptions differ."""
    if isinstance(plain, dict) and isinstance(other, dict):
        for key in {**plain, **other}:
            yield from differences(plain.get(key, "absent"), other.get(key, "absent"), (*path, key))
    elif isinstance(plain, list) and isinstance(other, list) and len(plain) == len(other):
        for place, pair in enumerate(zip(plain, other, strict=True)):
            yield from differences(*pair, (*path, place))
    elif isinstance(plain, float) and isinstance(other, float):
        is_close = math.isclose(plain, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
        if not is_close and not (math.isnan(plain) and math.isnan(other)):
            yield path, plain, other
    elif plain != other:
        yield path, plain, other


def compare(side, chain, records, plain_records, tally):
    """The first finding of one side on one chain, if it has any."""

    def finding(record, kind, detail):
        step, kind = chain[record.place].name, f"{kind} in the {record.part}"
        return Finding(side, step, kind, record.place, detail[:300])

    plain = {record[:2]: record for record in plain_records}
    for record in records:
        if record.outcome in FATAL or (side, record.outcome) == ("fallback", "raised"):
            too = plain[record[:2]].outcome if record[:2] in plain else "did not get there"
            return finding(record, record.outcome, f"{record.value}; plain k2 {too}")
    failed = None
    for record in records:
        expected = plain.get(record[:2])
        if expected is None or expected.outcome in FATAL:
            break
        if expected.outcome != "returned":
            if record.outcome == "returned" and record.part == "call":
                break  # from here on, the sides hold different graphs
            failed = record.place if record.part == "call" else failed
            continue
        tally[f"{side}: results compared"] += record.part == "result"
        if record.outcome == "returned":
            found = list(differences(expected.value, record.value))
        else:
            found = [(("error",), "a result", record.value)]
        if found and record.place == failed:
            break  # the call failed on both sides, at different points
        for path, *values in found:
            steps, before = chain[: record.place + 1], _graph_before(record.place, plain_records)
            row = allowed_by(Difference(side, steps, before, (record.part, *path), *values))
            if row is None and record.outcome != "returned":
                return finding(record, record.outcome, f"{record.value}; plain k2 returned")
            if row is None:
                return finding(record, "differs", "at {}: {}, not {}".format(path, *values[::-1]))
        if found:
            tally[f"allowed: {row}"] += 1
            break
    return None


def _graph_before(place, records):
    seen = [r.value[0] for r in records if r.place < place and r[1:3] == ("result", "returned")]
    return seen[-1] if seen else {"shape": (0, None), "arcs": [], "scores": {"values": []}}


def check(run, chain, sides=SIDES, alone=False, tally=None):
    tally = collections.Counter() if tally is None else tally
    records = {side: run(side, chain, alone) for side in ["plain"] * HAS_K2 + list(sides)}
    for side, each in records.items():
        tally.update(f"{side}: calls that {r.outcome}" for r in each if r.part == "call")
    found = [compare(side, chain, records[side], records.get("plain", []), tally) for side in sides]
    return [finding for finding in found if finding]


def shrink(run, chain, finding):
    """The chain without the steps that the finding does not need, and the finding on that."""
    chain = chain[: finding.place + 1]
    for place in reversed(range(1, len(chain) - 1)):
        shorter = chain[:place] + chain[place + 1 :]
        for found in check(run, shorter, [finding.side]):
            if found[:3] == finding[:3]:
                chain, finding = shorter, found
    return chain, finding


def report(run, seeds, tally):
    """Yields a paragraph for the first finding of each kind. `tally` counts all that happened."""
    for seed in seeds:
        chain = draw_chain(seed)
        for finding in check(run, chain, tally=tally)[:1]:
            error = "" if "differs" in finding.kind else re.sub(r"[\d.]+", "", finding.detail)[:40]
            title = "{}: {} {}".format(*finding)
            tally[kind := f"found: {title} {error}"] += 1
            if tally[kind] > 1:
                continue
            if not check(run, chain, [finding.side], alone=True):
                # An earlier chain damaged a child's memory. Only plain k2 may do that.
                if finding.kind.startswith(FATAL):
                    yield f"{title} at seed {seed}, but only after earlier chains"
                del tally[kind]
                continue
            short, finding = shrink(run, chain, finding)
            lines = [f"    {step.line}" for step in short]
            yield "\n".join([f"{title}, at seed {seed}", *lines, f"  {finding.detail}"])
