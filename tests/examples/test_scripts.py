import re
import sys

import pytest
import torch

import k2grad
from k2grad.cli import main
from support import close, k2, reference_total


@pytest.mark.parametrize("name", ["align", "custom_op", "decode", "train"])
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
        "train --valid-cuts x",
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


def test_custom_op_learns_the_most_likely_weights(run):
    status, out, err = run("custom_op")
    learned = {words: float(p) for words, p in re.findall(r"P\((.*)\) = (.*)", out)}
    # Of ten sentences, two start with "kindly" and two end with "close"; twins share the rest.
    starts, verbs = {"": 0.4, "please ": 0.4, "kindly ": 0.2}, {"open": 0.8, "close": 0.2}
    expected = {start + verb: p * q for start, p in starts.items() for verb, q in verbs.items()}
    assert status == 0 and learned == pytest.approx(expected, abs=1e-3) and "60/60" in err


def test_custom_op_has_plain_autograd_s_gradient():
    from custom_op import GRAMMAR, make_optional

    grammar = k2.Fsa.from_str(GRAMMAR)
    grammar.scores = weights = torch.randn(5, requires_grad=True)
    result = make_optional(grammar, 3)
    assert result.labels.tolist() == [1, 2, 3, 0, 4, -1]
    total = k2grad.get_tot_scores(result, True, True)
    expected = reference_total(result, torch.zeros(2, 5), scores=weights[[0, 1, 2, 2, 3, 4]])
    close(*(torch.autograd.grad(x.sum(), weights)[0] for x in (total, expected)))
