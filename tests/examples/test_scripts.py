import re
import runpy

import pytest
import torch

import k2grad
from support import ROOT, close, k2, reference_total


@pytest.mark.parametrize(
    ("line", "expected"),
    [("custom_op --help", 0), ("train --help", 0), ("train --valid-cuts x", 2)],
)
def test_usage(run, line, expected):
    status, out, err = run(*line.split())
    assert status == expected and (err if status else out).startswith("usage:")


def test_custom_op_learns_the_most_likely_weights(run):
    status, out, _ = run("custom_op")
    learned = {words: float(p) for words, p in re.findall(r"P\((.*)\) = (.*)", out)}
    # Of ten sentences, two start with "kindly" and two end with "close"; twins share the rest.
    starts, verbs = {"": 0.4, "please ": 0.4, "kindly ": 0.2}, {"open": 0.8, "close": 0.2}
    expected = {start + verb: p * q for start, p in starts.items() for verb, q in verbs.items()}
    assert status == 0 and learned == pytest.approx(expected, abs=1e-3)


def test_custom_op_has_plain_autograd_s_gradient():
    from custom_op import GRAMMAR, make_optional

    grammar = k2.Fsa.from_str(GRAMMAR)
    grammar.scores = weights = torch.randn(5, requires_grad=True)
    result = make_optional(grammar, 3)
    assert result.labels.tolist() == [1, 2, 3, 0, 4, -1]
    total = k2grad.get_tot_scores(result, True, True)
    expected = reference_total(result, torch.zeros(2, 5), scores=weights[[0, 1, 2, 2, 3, 4]])
    close(*(torch.autograd.grad(x.sum(), weights)[0] for x in (total, expected)))


def printed(script, capsys):
    with k2grad.patch():  # which takes the script's own patch back
        runpy.run_path(str(ROOT / "examples" / script))
    return capsys.readouterr().out.splitlines()


def test_rescoring_mends_what_the_first_pass_got_wrong(capsys):
    lines = printed("hlg_rescoring.py", capsys)
    first = lines.index("  unigram: FOUR QUEEN OF CLOVES")
    assert lines[first + 1] == "  bigram: FOUR QUEEN OF CLUBS" and len(lines) == 30


def test_streams_grow_to_their_transcripts(capsys):
    lines = printed("streaming.py", capsys)
    assert lines[0].startswith("librivox-0880: HE WAS") and "MAN" not in lines[0]
    assert lines[-2:] == [
        "librivox-0880: HE WAS NOT AN ILL DISPOSED YOUNG MAN",
        "cards-005: EIGHT OF SPADES FOUR OF CLUBS SEVEN OF HEARTS",
    ]


def test_learned_weights_mend_a_word(capsys):
    first, *_, last = printed("learn_weights.py", capsys)
    assert re.fullmatch(r"step 0: loss 6.53\d: FOUR QUEEN OF CLOVES", first)
    assert re.fullmatch(r"step 5: loss 0.49\d: FOUR QUEEN OF CLUBS", last)
