import ast
import re
from pathlib import Path

import pytest

import k2grad
from k2grad.runtime.numba import jit
from support import k2, run_python

PACKAGE = Path(k2grad.__file__).parent


def test_the_import_is_free():
    heavy = {"torch", "numba", "numpy", "triton", "k2", "lhotse"}
    code = f"import sys, k2grad, k2grad.cli; print({heavy} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


def test_public_names_load_and_are_typed():
    declared = re.findall(r"\b(\w+) as \1\b", (PACKAGE / "__init__.py").read_text())
    assert sorted(declared) == k2grad.__all__
    assert all(getattr(k2grad, name).__doc__ for name in declared)
    assert (PACKAGE / "py.typed").exists()


def names_in_kernels(nodes):
    for node in nodes:
        decorators = set(map(ast.unparse, getattr(node, "decorator_list", [])))
        for statement in node.body if decorators & set(vars(jit)) else []:
            yield from (each.id for each in ast.walk(statement) if isinstance(each, ast.Name))


def test_the_cache_stamp_covers_all_that_kernels_take_from_other_files():
    """Numba compiles the functions and the constants that a kernel names into its cached code."""
    sources = []
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        nodes = ast.parse(text).body if "numba.jit import" in text else []
        used = set(names_in_kernels(nodes))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("k2grad."):
                module = PACKAGE.parent.joinpath(*node.module.split("."))
                for name in (x.name for x in node.names if (x.asname or x.name) in used):
                    source = (module / name if module.is_dir() else module).with_suffix(".py")
                    assert source in jit.stamped_files(path.parent), (path, name)
                    sources.append(source)
    assert PACKAGE / "runtime" / "scores.py" in sources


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
