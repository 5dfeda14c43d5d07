import ast
import re
from pathlib import Path

import pytest

import k2grad
from support import ROOT, k2, run_python

PACKAGE = Path(k2grad.__file__).parent
LAYERS = [
    {"kernels"},
    {"ops", "library"},
    {"backend"},
    {"autograd", "grad_utils", "partial_grad"},
    {"fallback"},
    {"selection"},
    {"lhotse", "nn", "patching"},
    {"cli", "__main__", "pytest_plugin"},
]


def test_the_import_is_free():
    code = "import sys, k2grad; print({'torch', 'numba', 'numpy', 'k2'} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


def test_public_names_load_and_are_typed():
    declared = re.findall(r"import (\w+) as \1", (PACKAGE / "__init__.py").read_text())
    assert sorted(declared) == k2grad.__all__
    assert all(getattr(k2grad, name).__doc__ for name in declared)
    assert (PACKAGE / "py.typed").exists()


def test_imports_run_down_the_layers():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("k2grad."):
                assert level[node.module.split(".")[1]] <= level[own], (path, node.module)


def test_a_broken_k2(tmp_path):
    (tmp_path / "k2.py").write_text("raise ImportError('built for another torch')")
    code = """if True:
        import os, warnings, k2grad
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(k2grad.get_backend().__name__, k2grad.get_backend().__name__)
        print([str(w.message) for w in caught if "k2grad" in str(w.message)])
        os.environ["K2GRAD_BACKEND"] = "k2"
        try:
            k2grad.get_backend()
        except ImportError as error:
            print(error)
    """
    names, warned, error = run_python("-c", code, cwd=tmp_path, K2GRAD_BACKEND="auto").splitlines()
    assert names == "k2grad.fallback k2grad.fallback"
    assert warned.count("another torch") == error.count("another torch") == 1


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("K2GRAD_BACKEND", "k3")
    with pytest.raises(ValueError, match="'k3'"):
        k2grad.get_backend()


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


def test_the_manual_s_code_runs():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    samples = {
        page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for page in pages
    }
    assert samples["README.md"]
    for name, blocks in samples.items():
        try:
            exec(compile("\n".join(blocks), name, "exec"), {})
        finally:
            k2grad.unpatch()
