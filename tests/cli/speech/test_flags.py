import sys

import pytest

from k2grad.cli import main


@pytest.mark.parametrize("name", ["align", "decode"])
def test_help(run, name):
    status, out, _ = run(name, "--help")
    assert status == 0 and out.startswith("usage:")


@pytest.mark.parametrize(
    "line",
    [
        "decode x --nbest 2",
        "decode x --words w --nbest 0",
        "decode x --beam nan",
        "decode x --arpa a --hlg h",
        "decode x --hlg h --hotwords w",
        "decode x --device abacus",
        "align x --manifest out.txt",
    ],
)
def test_bad_flags(run, line):
    status, _, err = run(*line.split())
    assert status == 2 and "usage:" in err


@pytest.mark.parametrize(
    ("line", "module"),
    [("decode", "kaldialign"), ("align --textgrid x", "praatio"), ("align --plot x", "matplotlib")],
)
def test_a_missing_package_gets_a_line_that_installs_it(run, clips, monkeypatch, line, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, err = run(*line.split(), *clips)
    assert status == 2 and f"run: pip install {module}, or" in err.splitlines()[-1]


def test_the_commands_need_no_extra_for_saved_log_probs(clips, monkeypatch, capsys):
    for module in ("lhotse", "tqdm", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["decode", str(clips[0])]) == main(["align", *map(str, clips)]) == 0
    out, err = capsys.readouterr()
    assert "cards-004 FIVE FIVE\n" in out and "cards-001 0 0.18 0.14 TEN 0.93\n" in out and not err
