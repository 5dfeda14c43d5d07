"""`k2grad run`, beside plain Python on the same scripts."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import k2grad
from support import backend_free, k2, needs_linux, needs_posix

COMMAND = [sys.executable, "-m", "k2grad"]
# Where k2 plays no part, this spares the trial of its import.
NO_TRIAL = {"K2GRAD_BACKEND": "fallback"}


@pytest.fixture
def call(tmp_path):
    def call(*command, stdin="", **variables):
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env={**os.environ, **variables},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return result.returncode, result.stdout, result.stderr

    return call


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return write


SURROUNDINGS = """
import sys, __main__, neighbour
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(__main__.__dict__ is globals(), {"torch", "k2", "k2grad"} & set(sys.modules))
print(sys.stdin.read(), sys.flags.optimize, sys.warnoptions, sys.stdout.write_through)
"""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["recipe é/__main__.py", "--fuse", "--help", "-h", "", "a b", "run", "--version"]),
        ([], ["recipe é/__main__.py", "--", "--fuse", "--"]),
        ([], ["recipe é", "-x"]),
        ([], ["--", "-odd.py", "--fuse"]),
        ([], ["-m", "module", "--fuse", "-m", "x"]),
        (["-u"], ["-mmodule", "x"]),
        ([], ["no_suffix", "x"]),
        (["-u", "-O", "-W", "error::BytesWarning"], ["recipe é/__main__.py"]),
    ],
)
def test_the_script_sees_what_python_shows_it(call, write, flags, words):
    for name in ("recipe é/__main__.py", "-odd.py", "module.py", "no_suffix"):
        write(name, "#!/missing/python3" + SURROUNDINGS)
        write(Path(name).with_name("neighbour.py"), "")
    expected = call(sys.executable, *flags, *words, stdin="typed")
    assert expected[0] == 0 and "typed" in expected[1]
    command = [sys.executable, *flags, "-m", "k2grad", "run", *words]
    assert call(*command, stdin="typed", **NO_TRIAL) == expected


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import sys; sys.exit(7)", 7),
        ("import sys; sys.exit('no data')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def f(:", 1),
        ("import os; os._exit(3)", 3),
        ("import atexit; atexit.register(print, 'last')", 0),
        pytest.param("raise KeyboardInterrupt", -signal.SIGINT, marks=needs_posix),
        pytest.param("import os; os.kill(os.getpid(), 9)", -9, marks=needs_posix),
    ],
)
def test_it_ends_as_python_does(call, write, code, status):
    write("script.py", code)
    expected = call(sys.executable, "script.py")
    assert expected[0] == status
    assert call(*COMMAND, "run", "script.py", **NO_TRIAL) == expected


@needs_posix
def test_a_signal_reaches_the_script(tmp_path, write):
    write(
        "script.py",
        "import signal, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))\n"
        "print('ready', flush=True)\n"
        "sys.stdin.read()",
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [shutil.which("k2grad", path=Path(sys.executable).parent), "run", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **NO_TRIAL}, **pipes) as child:
        assert child.stdout.readline() == b"ready\n"
        child.terminate()
        assert child.wait(60) == 42


WORKERS = """
import sys
import torch
import k2
from k2 import index_select, intersect_dense

def describe():
    try:  # unpatched k2 reads other memory here
        index_select(torch.ones(2), torch.tensor([2], dtype=torch.int32))
    except IndexError:
        segments = torch.tensor([[0, 0, 2]], dtype=torch.int32)
        dense = k2.DenseFsaVec(torch.zeros(1, 2, 2), segments)
        lattice = intersect_dense(k2.ctc_graph([[1]]), dense, 1.0)
        return f"{k2.__name__} fused={type(lattice) is not k2.Fsa}"

class Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, i):
        graph = k2.linear_fsa([3, 4])
        graph.aux_labels = k2.RaggedTensor([[5, 6], [], []])
        return describe(), graph

if __name__ == "__main__":
    print(describe())
    for method in sys.argv[1:]:
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
        ((said, graph),) = torch.utils.data.DataLoader(Graphs(), **options)
        assert isinstance(graph, k2.Fsa) and graph.aux_labels.tolist() == [[5, 6], [], []]
        print(said)
"""


@needs_linux
def test_workers_are_patched_and_fused(call, write):
    write("script.py", WORKERS)
    status, out, err = call(*COMMAND, "run", "--fuse", "script.py", "fork", "spawn", "forkserver")
    assert (status, out.splitlines()) == (0, [f"{k2.__name__} fused=True"] * 4), err


@needs_posix
def test_a_recipe_s_pythons_are_patched_and_not_fused_unasked(call, write, tmp_path):
    write("recipe/train.py", WORKERS)
    write("recipe/start.py", "import subprocess, sys; subprocess.run([sys.executable, '-mtrain'])")
    write("run.sh", '#!/bin/sh\ncd recipe && PYTHONPATH=.:$PYTHONPATH "$1" start.py; exit 5')
    (tmp_path / "run.sh").chmod(0o755)
    status, out, err = call(sys.executable, "-I", "-m", "k2grad", "run", "./run.sh", sys.executable)
    assert (status, out) == (5, f"{k2.__name__} fused=False\n"), err


@needs_posix
@pytest.mark.parametrize(
    "start", [["./recipe"], ["recipe"], ["sh", "recipe"], ["/bin/sh", "recipe"]]
)
def test_a_command_runs_as_from_a_shell(call, write, tmp_path, start):
    # `yes` complains if it inherits Python's way with a closed pipe.
    write("recipe", '#!/bin/sh\nprintf "[%s]" "$@"; cat; yes | head -n 1; exit 9')
    (tmp_path / "recipe").chmod(0o755)
    (tmp_path / "sh").mkdir()
    found = call(*COMMAND, "run", *start, "--fuse", "", "a b", "-m", stdin="typed ", **NO_TRIAL)
    assert found == (9, "[--fuse][][a b][-m]typed y\n", "")


@needs_posix
@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_a_script_from_a_pipe(call, name):
    assert call(*COMMAND, "run", name, stdin="print(7)", **NO_TRIAL) == (0, "7\n", "")


@needs_posix
@pytest.mark.parametrize(
    ("text", "mode", "named"),
    [("#!/bin/sh", 0o644, "chmod +x"), ("true", 0o755, "#!"), ("#!/missing/sh", 0o755, "#!")],
)
def test_a_recipe_that_cannot_start(call, write, tmp_path, text, mode, named):
    write("run.sh", text)
    (tmp_path / "run.sh").chmod(mode)
    status, _, err = call(*COMMAND, "run", "./run.sh", **NO_TRIAL)
    assert status == 2 and named in err and len(err.splitlines()) == 1


@backend_free
@needs_posix
def test_a_crashing_k2_gives_the_fallback_and_one_warning(call, write):
    write("script.py", WORKERS)
    write("k2/__init__.py", "import os; os.abort()")
    status, out, err = call(*COMMAND, "run", "script.py", "spawn", K2GRAD_BACKEND="auto")
    assert (status, out.splitlines()) == (0, ["k2grad.fallback fused=False"] * 2), err
    assert err.count("k2grad uses its fallback") == err.count("SIGABRT") == 1
    status, out, err = call(*COMMAND, "run", "script.py", K2GRAD_BACKEND="k2")
    assert (status, out) == (1, "") and "SIGABRT" in err and "Traceback" not in err


@backend_free
def test_a_script_that_asks_first_and_uses_get_backend(call, write):
    write("site/sitecustomize.py", "import builtins; builtins.customized = True")
    write(
        "script.py",
        "import importlib.util, sys\n"
        "assert customized and importlib.util.find_spec('k2') and 'torch' not in sys.modules\n"
        "import k2grad\n"
        "k2 = k2grad.get_backend()\n"
        "assert k2.intersect_dense is not k2grad.intersect_dense  # it is the fused one\n"
        "print(k2.__spec__.name, k2grad.__spec__.origin, type(k2grad.__spec__.loader).__name__)",
    )
    path = os.pathsep.join(["site", str(Path(k2grad.__file__).parents[1])])
    status, out, err = call(*COMMAND, "run", "--fuse", "script.py", PYTHONPATH=path, **NO_TRIAL)
    assert (status, out) == (0, f"k2grad.fallback {k2grad.__file__} SourceFileLoader\n"), err


@needs_posix
def test_another_installation_s_python_is_left_alone(call, write):
    assert call(sys.executable, "-m", "venv", "--without-pip", "other")[0] == 0
    command = [*COMMAND, "run", "other/bin/python", "-c"]
    assert call(*command, "import json", **NO_TRIAL) == (0, "", "")
    status, _, err = call(*command, "import k2", **NO_TRIAL)
    assert status == 1 and err.endswith("No module named 'k2'\n")
    assert err.count("has no effect on") == 1


@pytest.mark.parametrize(
    ("words", "backend", "named"),
    [
        ([], "auto", "command"),
        (["run"], "auto", "script"),
        (["run", "-m"], "auto", "-m"),
        (["run", ""], "auto", "''"),
        (["run", "missing.py"], "auto", "missing.py"),
        (["run", "--fus", "script.py"], "auto", "--fus"),
        (["doctor", "script.py"], "auto", "script.py"),
        (["run", "script.py"], "k3", "'k3'"),
    ],
)
def test_bad_usage(call, write, words, backend, named):
    write("script.py", "print('ran')")
    status, out, err = call(*COMMAND, *words, K2GRAD_BACKEND=backend)
    assert (status, out) == (2, "") and named in err.splitlines()[-1] and "Traceback" not in err
