"""install() and the pytest plugin, each in a process of its own."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from support import k2, run_python


def test_install_and_undo(tmp_path):
    code = """if True:
        import sys, k2grad, torch
        with k2grad.fallback.install():
            import _k2, k2, k2.ragged as k2r, k2.version
            from k2 import Fsa, fsa_properties
            from k2.fsa_algo import arc_sort, remove_epsilon_iterative_tropical
            from k2.rnnt_decode import RnntDecodingConfig
            from k2.torch_version import k2_torch_version
            from k2.version.version import __version__
            assert (__version__, k2_torch_version) == ("1.24.4", torch.__version__)
            assert RnntDecodingConfig is _k2.RnntDecodingConfig
            from k2.utils import create_fsa_vec
            assert k2 is k2grad.fallback and not k2.with_cuda and k2.version.__version__
            assert _k2.index_select(torch.ones(1), torch.tensor([-1])) == 0
            graph = k2.linear_fsa([1])
            graph.aux_labels = k2r.RaggedTensor([[1, 2], []])
            torch.save(graph.as_dict(), "graph.pt")
        assert "k2" not in sys.modules and "_k2" not in sys.modules
    """
    run_python("-c", code, cwd=tmp_path)
    assert b"_k2.ragged\nRaggedTensor" in (tmp_path / "graph.pt").read_bytes()
    # Before torch 2.6, unpickling imports `_k2` by name. After it, real k2 would own that name.
    needs_install = torch.__version__ < "2.6" or importlib.util.find_spec("_k2")
    setup = "fallback.install()" if needs_install else "get_backend()"
    code = f"import k2grad, torch; k2grad.{setup}\n"
    code += "print(torch.load('graph.pt')['aux_labels'].tolist())"
    assert run_python("-c", code, cwd=tmp_path).strip() == "[[1, 2], []]"


@pytest.mark.parametrize("choice", ["auto", "real", "fallback", None])
def test_the_plugin(tmp_path, choice):
    is_real = k2.__name__ == "k2" and choice != "fallback"
    name = "k2" if is_real else "k2grad.fallback"
    if choice:
        (tmp_path / "conftest.py").write_text("import k2")
    (tmp_path / "test_it.py").write_text(
        "import sys, pytest\n"
        f"assert ('torch' in sys.modules) == {bool(choice)}\n"
        f"def test_fixture(k2): assert k2.__name__ == {name!r}\n"
        "@pytest.mark.real_k2\n"
        "def test_marker(): pass\n"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--strict-markers",
        *([f"--k2={choice}"] * bool(choice)),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if choice == "real" and not is_real:
        assert (
            result.returncode == pytest.ExitCode.USAGE_ERROR and "does not import" in result.stderr
        )
    else:
        assert ("2 passed" if is_real else "1 passed, 1 skipped") in result.stdout
