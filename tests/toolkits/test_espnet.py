"""ESPnet's own models, as the manual runs them. `tox -e toolkits` runs these."""

import sys

import pytest
import torch

from k2grad import fallback
from support import close, grads, k2, log_probs
from support.toolkits import outcome, plain_rnnt_losses, same_outcome, sample

pytest.importorskip("espnet2")
TOKENS = ["<blank>", "a", "b", "c", "<sos/eos>"]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """The manual's warprnnt_pytorch.py, and k2 as `k2grad run` gives it."""
    (tmp_path / "warprnnt_pytorch.py").write_text(sample("ESPnet"), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    if k2 is fallback:
        fallback.install()
    yield
    fallback.uninstall()
    sys.modules.pop("warprnnt_pytorch", None)


def asr_model():
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
    from espnet2.asr.encoder.rnn_encoder import RNNEncoder
    from espnet2.asr.espnet_model import ESPnetASRModel
    from espnet2.asr_transducer.joint_network import JointNetwork

    return ESPnetASRModel(
        5,
        TOKENS,
        **dict.fromkeys(["frontend", "specaug", "normalize", "preencoder", "postencoder"]),
        encoder=RNNEncoder(8, num_layers=1, hidden_size=8, output_size=8, subsample=None),
        decoder=TransducerDecoder(5, hidden_size=8),
        ctc=CTC(5, 8),
        joint_network=JointNetwork(5, 8, 8, 8),
        ctc_weight=0.0,
    )


def transducer_model(**options):
    from espnet2.asr_transducer.decoder.rnn_decoder import RNNDecoder
    from espnet2.asr_transducer.encoder.encoder import Encoder
    from espnet2.asr_transducer.espnet_transducer_model import ESPnetASRTransducerModel
    from espnet2.asr_transducer.joint_network import JointNetwork

    encoder = Encoder(8, [{"block_type": "conv1d", "output_size": 8, "kernel_size": 1}])
    parts = encoder, RNNDecoder(5, 8, 8), JointNetwork(5, 8, 8, 8)
    return ESPnetASRTransducerModel(5, TOKENS, None, None, None, *parts, **options)


def loss_of(model):
    torch.manual_seed(1)
    text = torch.tensor([[1, 3, 3], [2, -1, -1]])
    return model(torch.randn(2, 40, 8), torch.tensor([40, 31]), text, torch.tensor([3, 1]))[0]


@pytest.mark.parametrize("build", [asr_model, transducer_model])
def test_a_transducer(recipe, build):
    model = build()
    ours = outcome(model, loss_of(model))
    del model.criterion_transducer
    model.criterion_transducer = lambda *inputs: plain_rnnt_losses(*inputs, blank=0).mean()
    same_outcome(ours, outcome(model, loss_of(model)))


def test_fastemit_reaches_the_loss(recipe):
    model = transducer_model(fastemit_lambda=0.5)
    fast = outcome(model, loss_of(model))
    model.criterion_transducer, model.fastemit_lambda = None, 0.0
    plain = outcome(model, loss_of(model))
    close(fast[0], plain[0])
    assert (fast[1] - plain[1]).norm() > 0.01 * plain[1].norm()


def test_the_pruned_transducer(recipe):
    """With no pruning and no simple loss, it is the exact loss."""
    options = {"prune_range": 4, "simple_loss_scaling": 0.0}
    model = transducer_model(use_k2_pruned_loss=True, k2_pruned_loss_args=options, warmup_steps=0)
    pruned = outcome(model, loss_of(model))
    model.use_k2_pruned_loss = False
    same_outcome(pruned, outcome(model, loss_of(model)))


def bayes_risk(*options):
    from espnet2.asr.bayes_risk_ctc import BayesRiskCTC

    values, targets = log_probs(3, 12, 4), torch.tensor([[1, 1, 2], [3, 2, 0], [2, 0, 0]])
    inputs = values.log_softmax(-1), targets, torch.tensor([9, 12, 5]), torch.tensor([3, 2, 1])
    return values, inputs, BayesRiskCTC(*options)(*inputs)


@pytest.mark.parametrize("group", ["end", "end_mean"])
def test_bayes_risk_ctc_with_no_risk_is_ctc(recipe, group):
    values, (normalized, *rest), losses = bayes_risk("exp", group, 0.0)
    expected = torch.nn.functional.ctc_loss(normalized.transpose(0, 1), *rest, reduction="none")
    close(losses, expected)
    close(*grads(losses, [values]), *grads(expected, [values]), 1e-4)


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        (("exp", "end"), [15.89003, 23.05039, 10.85881, 3.54554]),
        (("exp_rel", "end_mean"), [11.47701, 18.78908, 5.71158, 3.75156]),
    ],
)
def test_bayes_risk_ctc_as_on_real_k2(recipe, options, recorded):
    """The losses and the gradient's norm, from k2 1.23.4."""
    values, _, losses = bayes_risk(*options, 5.0)
    close([*losses.tolist(), grads(losses, [values])[0].norm()], recorded, 1e-4)
