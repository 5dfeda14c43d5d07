"""Seeded chains of k2's calls, plain and patched. docs/testing.md has the long form."""

import collections

import pytest

pytest.importorskip("resource")

from support import ROOT, needs_linux
from support.chains.allowances import ALLOWANCES
from support.chains.compare import HAS_K2, check, report
from support.chains.runner import chain_runner
from support.chains.steps import Step

pytestmark = needs_linux


@pytest.fixture(scope="module")
def run():
    with chain_runner() as run:
        yield run


def test_whatever_plain_k2_returns_patched_k2_returns(run):
    tally = collections.Counter()
    assert "\n\n".join(report(run, range(150), tally)) == ""
    assert tally["fallback: calls that returned"] > 400
    assert tally["patched: results compared"] > 400 or not HAS_K2


def test_a_crash_is_found(run):
    chain = [Step("crash", "import os; os.abort()", 0)]
    assert {finding.kind for finding in check(run, chain)} == {"crashed in the call"}


@pytest.mark.real_k2
def test_a_difference_is_found(run):
    chain = [Step("differ", "fsa = k2.linear_fsa([1]); out = k2.union.__module__", 0)]
    assert [finding.kind for finding in check(run, chain)] == ["differs in the result"] * 3


def test_each_allowance_is_in_the_docs():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("patch.md", "fallback.md"))
    assert [words for words in ALLOWANCES if words not in text] == []
