import dataclasses
import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support import ROOT, backend_free, close, ints, log_probs, needs_torch_2
from support.release import FORMAT_1, FORMAT_2

pytest.importorskip("lhotse")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def error_counts(output):
    return tuple(map(int, re.search(r"held-out .* \((\d+) of (\d+) words", output).groups()))


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    lhotse = pytest.importorskip("lhotse", reason="needs the examples extra")
    from common.toy_corpus import make_corpus

    return [list(lhotse.load_manifest(x)) for x in make_corpus(tmp_path_factory.mktemp("corpus"))]


def saved(cuts, name="cuts.jsonl"):
    from lhotse import CutSet

    CutSet.from_cuts(cuts).to_file(name)
    return name


def moved(cut, path):
    source = dataclasses.replace(cut.recording.sources[0], source=str(path))
    return dataclasses.replace(cut, recording=dataclasses.replace(cut.recording, sources=[source]))


def test_with_no_arguments(run):
    from lhotse import load_manifest

    status, out, _ = run("train")
    errors, words = error_counts(out)
    assert status == 0 and words > 200 and errors / words < 0.05
    assert losses(out)[0] == pytest.approx(0.289, abs=0.01)  # on either backend
    train, valid = (
        {cut.supervisions[0].text for cut in load_manifest(f"exp/ctc/corpus/{part}.jsonl.gz")}
        for part in ("train", "valid")
    )
    assert not train & valid and sum(len(text.split()) for text in valid) == words


def test_lf_mmi_on_concatenated_cuts(run, corpus):
    train, valid = corpus
    joined = [a.append(b) for a, b in zip(train[:40], train[40:80], strict=True)]
    arguments = ("--cuts", saved(joined), "--valid-cuts", saved(valid[:20], "valid.jsonl"))
    status, out, _ = run("train", *arguments, "--loss", "mmi", "--epochs", 3, "--max-duration", 10)
    errors, words = error_counts(out)
    assert status == 0 and errors / words < 0.05 and min(losses(out)) >= 0


@backend_free
def test_the_transducer_with_no_other_flag(run):
    status, out, _ = run("train", "--loss", "rnnt")
    errors, words = error_counts(out)
    assert status == 0 and words > 200 and errors / words < 0.05
    assert Path("exp/rnnt/checkpoint.pt").exists()


def test_the_transducer_takes_each_segment_alone():
    from common.network import WIDTH
    from common.transducer import Transducer

    model, states = Transducer(5, 4), torch.randn(2, 12, WIDTH)
    segments = ints([[1, 8, 4], [0, 0, 12], [1, 2, 5], [0, 3, 0], [0, 3, 0], [1, 0, 2]])
    targets = [[1, 1], [3, 2, 1], [], [], [2], [1, 2, 3]]  # the last two do not fit
    together, labels = model.losses(states, segments, targets), model.best_labels(states, segments)
    assert together.isfinite().tolist() == [True] * 4 + [False] * 2
    for i, (row, start, size) in enumerate(segments.tolist()):
        alone = states[row : row + 1, start : start + max(size, 1)], ints([[0, 0, size]])
        close(together[i], model.losses(*alone, [targets[i]])[0], 1e-4)
        assert labels[i].tolist() == model.best_labels(*alone)[0].tolist()
    together[:4].sum().backward()
    assert model.embedding.weight.grad.isfinite().all()


def test_the_transducer_s_search_keeps_double_letters():
    from common.network import WIDTH
    from common.transducer import Transducer
    from k2grad.decoding import Tokens

    model = Transducer(5, 3)
    model.joiner[-1].bias.data[2] = 100
    (labels,) = model.best_labels(torch.zeros(1, 3, WIDTH), ints([[0, 0, 2]]))
    assert Tokens(["<blk>", " ", "E"], boundary=" ").words_of(labels) == ["EE"]


@backend_free
def test_the_transducer_resumes_on_joined_empty_and_overlong_transcripts(run, corpus):
    cuts = corpus[0][:12]
    for i, text in enumerate(["", "ONE " * 99]):
        cuts[i] = cuts[i].map_supervisions(lambda x, text=text: dataclasses.replace(x, text=text))
    joined = saved([a.append(b) for a, b in zip(cuts[:6], cuts[6:], strict=True)])
    arguments = ("train", "--loss", "rnnt", "--cuts", joined, "--valid-cuts", joined)
    run(*arguments, "--epochs", 2, "--exp-dir", "whole")
    run(*arguments, "--epochs", 1, "--exp-dir", "parts")
    status, out, err = run(*arguments, "--epochs", 2, "--exp-dir", "parts")
    assert status == 1 and err.count("error:") == err.count("a transcript is too long") == 1
    assert "after epoch 1" in err and len(losses(out)) == 1 and "utterances: 12" in out
    whole, parts = (torch.load(f"{name}/checkpoint.pt")["model"] for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, atol=1e-4, rtol=0)


def test_the_criteria_against_torch():
    from common.criteria import Ctc, Mmi

    values, segments = log_probs(1, 4, 3), ints([[0, 1, 2]])
    sentences = [[], [1], [2], [1, 2], [2, 1]]  # all that fit in two frames
    ctc = torch.stack(
        [
            torch.nn.functional.ctc_loss(values[0, 1:3], ints(x), [2], [len(x)], reduction="sum")
            for x in sentences
        ]
    )
    close(Ctc().losses(values, segments.expand(5, 3), sentences), ctc)
    # After the transcript [1, 2], each token seen in a place has 2/4 there, and the others 1/4.
    joint = torch.tensor([1 / 4, 1 / 8, 1 / 8, 1 / 8, 1 / 64]).log() - ctc
    close(Mmi([[1, 2]], 3).losses(values, segments.expand(5, 3), sentences), -joint.log_softmax(0))


def test_padding_has_no_effect_on_the_network():
    from common.network import Network

    network, features = Network(5, 4), torch.randn(2, 30, 5)
    together, lengths = network(features, torch.tensor([30, 13]))
    alone, _ = network(features[1:, :13], torch.tensor([13]))
    close(together[1, : lengths[1]], alone[0], 1e-4)


def test_a_resumed_run_is_the_same_run(run, corpus):
    arguments = ("train", "--cuts", saved(corpus[0][:20]))
    run(*arguments, "--epochs", 2, "--exp-dir", "whole", "--workers", 0)
    run(*arguments, "--epochs", 1, "--exp-dir", "parts")
    _, out, err = run(*arguments, "--epochs", 2, "--exp-dir", "parts", "--workers", 1)
    assert "after epoch 1" in err and len(losses(out)) == 1
    whole, parts = (torch.load(f"{name}/checkpoint.pt")["model"] for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, atol=1e-3, rtol=0)

    before = Path("parts/checkpoint.pt").read_bytes()
    status, _, err = run(*arguments, "--loss", "mmi", "--exp-dir", "parts")
    assert status == 2 and "differs in its loss" in err
    assert Path("parts/checkpoint.pt").read_bytes() == before
    Path("parts/checkpoint.pt").write_bytes(before[:999])
    assert "not a checkpoint" in run(*arguments, "--exp-dir", "parts").err


@pytest.mark.parametrize(
    ("path", "loss"),
    [
        (FORMAT_1 / "checkpoint.pt.gz", "ctc"),
        (FORMAT_2 / "checkpoint.pt.gz", "ctc"),
        (FORMAT_2 / "checkpoint-rnnt.pt.gz", "rnnt"),
    ],
)
def test_a_checkpoint_of_a_release_is_taken_up(run, write, corpus, path, loss):
    write("checkpoint.pt", gzip.decompress(path.read_bytes()))
    before = torch.load("checkpoint.pt")
    options = "--epochs", 2, "--exp-dir", ".", "--lr", 1e-9, "--loss", loss
    status, out, err = run("train", "--cuts", saved(corpus[0][:20]), *options)
    assert status == 0 and "after epoch 1" in err and len(losses(out)) == 1
    after = torch.load("checkpoint.pt")
    torch.testing.assert_close(after["model"], before["model"])
    steps = [each["optimizer"]["state"][0]["step"] for each in (before, after)]
    assert steps[1] > steps[0] > 10  # which is more than this run took


def test_bad_cuts_are_reported_and_the_rest_train(run, corpus, write):
    import soundfile
    from lhotse import Recording

    cuts = corpus[0][:8]
    cuts[0], cuts[1] = moved(cuts[0], "absent.wav"), moved(cuts[1], write("junk.wav", "junk"))
    cuts[2] = cuts[2].map_supervisions(lambda x: dataclasses.replace(x, text="ONE " * 99))
    cuts[3] = cuts[3].drop_supervisions()
    soundfile.write("stereo.wav", np.repeat(cuts[4].load_audio().T, 2, 0).repeat(2, 1), 32000)
    stereo = Recording.from_file("stereo.wav", cuts[4].recording_id).to_cut()
    cuts[4] = dataclasses.replace(stereo, supervisions=cuts[4].supervisions)
    manifest = write("bad.jsonl", Path(saved(cuts)).read_text() + "\n{half")

    status, out, err = run(
        "train", "--cuts", manifest, "--valid-cuts", saved(cuts[4:]), "--epochs", 2
    )
    assert status == 1 and len(losses(out)) == 2 and "utterances: 4" in out
    for cause in (
        "000: absent.wav: No such",
        "001: ",
        "002: a transcript is too long",
        "003: the cut",
    ):
        assert err.count(f"error: train-{cause}") == 1
    assert "line 10: this is not JSON" in err and "5 of the inputs failed" in err


def test_precomputed_features(run, corpus):
    from lhotse import CutSet, Mfcc, NumpyFilesWriter

    cuts = CutSet.from_cuts(corpus[0][:6]).compute_and_store_features(
        Mfcc(), "features", storage_type=NumpyFilesWriter
    )
    without_audio = saved([moved(cut, "absent.wav") for cut in cuts])
    assert run("train", "--cuts", without_audio, "--epochs", 1).status == 0
    assert torch.load("exp/ctc/checkpoint.pt")["settings"]["features"] == 13


@pytest.mark.parametrize("loss", ["ctc", "mmi", "rnnt"])
def test_no_batch_gives_every_weight_a_gradient_of_zero(corpus, loss):
    from common.command import Problems
    from train import Trainer, parse_arguments

    args = parse_arguments(["--cuts", saved(corpus[0][:3]), "--loss", loss])
    trainer = Trainer(args, args.device, Problems())
    trainer.loss(None)[0].backward()
    assert not any(weight.grad.any() for weight in trainer.model.parameters())


@needs_torch_2
def test_under_torchrun(corpus):
    """One rank meets a batch with nothing readable, and the other must not wait for ever."""
    train, valid = corpus
    cuts = saved([moved(train[0], "absent.wav"), *train[1:60]])
    options = ["--valid-cuts", saved(valid[:15], "valid.jsonl"), "--max-duration", "4"]
    script = [ROOT / "examples" / "train.py", "--cuts", cuts, *options]
    done = subprocess.run([*TORCHRUN, *script], capture_output=True, text=True, timeout=600)
    assert done.returncode and "1 of the inputs failed" in done.stderr, done.stderr
    errors, words = error_counts(done.stdout)
    assert words == sum(len(cut.supervisions[0].text.split()) for cut in valid[:15])
    assert errors / words < 0.05 and len(losses(done.stdout)) == 4
    assert torch.load("exp/ctc/checkpoint.pt")["epoch"] == 4


EACH_RANK_SAVES = """
import os, sys, torch
sys.path.insert(0, sys.argv[1])
import train

def evaluate(self, original=train.Trainer.evaluate):
    torch.save(self.model.state_dict(), os.environ["RANK"] + ".pt")
    return original(self)

train.Trainer.evaluate = evaluate
train.main(sys.argv[2:])
"""


@needs_torch_2
def test_the_ranks_keep_the_same_transducer(corpus, write):
    """Each batch is one cut, so one rank meets a batch with nothing readable."""
    train, valid = corpus
    cuts = [cut for cut in train if 1.5 < cut.duration < 2][:6]
    options = ["--cuts", saved([moved(cuts[0], "absent.wav"), *cuts[1:]]), "--max-duration", "2"]
    options += ["--valid-cuts", saved(valid[:2], "valid.jsonl"), "--loss", "rnnt", "--epochs", "2"]
    script = [write("each.py", EACH_RANK_SAVES), ROOT / "examples", *options]
    done = subprocess.run([*TORCHRUN, *script], capture_output=True, text=True, timeout=600)
    assert not done.returncode and "1 of the inputs failed" in done.stderr, done.stderr
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), atol=0, rtol=0)
