import re
from pathlib import Path

import pytest

import k2grad
from support import k2, run_python

PACKAGE = Path(k2grad.__file__).parent


def test_the_import_is_free():
    heavy = {"torch", "numba", "numpy", "triton", "k2", "lhotse"}
    code = f"import sys, k2grad, k2grad.cli; print({heavy} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


def test_public_names_load_and_are_typed():
    declared = re.findall(r"import (\w+) as \1", (PACKAGE / "__init__.py").read_text())
    assert sorted(declared) == k2grad.__all__
    assert all(getattr(k2grad, name).__doc__ for name in declared)
    assert (PACKAGE / "py.typed").exists()


def test_quickstart():
    output = run_python("quickstart.py")
    for expected in (
        f"Backend: {k2.__name__}.",
        "greedy:    FOUR QUEEN OF CLOVES",
        "graph:     FOUR QUEEN OF CLUBS",
        "(2 of 92",
        "(1 of 92",
        "closed",
    ):
        assert expected in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses == sorted(set(losses), reverse=True) and losses[0] == pytest.approx(
        15.511, abs=0.002
    )
