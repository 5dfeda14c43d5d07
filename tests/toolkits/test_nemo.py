"""`apply_to` on NeMo's models, beside their own losses. `tox -e toolkits` runs them."""

import copy
import os
import pickle
import random

import numpy as np
import pytest
import torch

import k2grad
from k2grad.toolkits.nemo import CTCLoss, TransducerLoss
from support import close, grads
from support.toolkits import run_sample, same_outcome

asr = pytest.importorskip("nemo.collections.asr")
LABELS, DURATIONS = list("abcde "), [0, 1, 2, 4]
REDUCTIONS = ["mean", "mean_batch", "mean_volume", "sum"]


def part(name, **options):
    return {"_target_": f"nemo.collections.asr.modules.{name}", **options}


def build(kind="RNNT", loss="default", joint=(), config=(), **options):
    from omegaconf import DictConfig

    block = {"filters": 8, "repeat": 1, "kernel": [3], "stride": [2], "dilation": [1]}
    block |= {"dropout": 0.0, "residual": False}
    ctc = part("ConvASRDecoder", feat_in=8, num_classes=len(LABELS), vocabulary=LABELS)
    joint = part("RNNTJoint", jointnet={"joint_hidden": 8, "activation": "tanh"}) | dict(joint)
    if loss == "tdt":
        joint["num_extra_outputs"], options["durations"] = len(DURATIONS), DURATIONS
    name = "warprnnt_numba" if loss == "default" else loss
    whole = {
        "labels": LABELS,
        "preprocessor": part("AudioToMelSpectrogramPreprocessor", features=8, dither=0.0),
        "encoder": part("ConvASREncoder", feat_in=8, activation="relu", jasper=[block]),
        "model_defaults": {"enc_hidden": 8, "pred_hidden": 8},
        "decoder": part("RNNTDecoder", prednet={"pred_hidden": 8, "pred_rnn_layers": 1}),
        "joint": joint,
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 2}},
        "loss": {"loss_name": loss, f"{name}_kwargs": options},
        "aux_ctc": {"decoder": ctc},
        "optim": {"name": "sgd", "lr": 0.05},
    }
    whole |= {"decoder": ctc, "decoding": {"strategy": "greedy_batch"}} if kind == "CTC" else {}
    whole["decoding"] |= {"durations": DURATIONS, "model_type": "tdt"} if loss == "tdt" else {}
    whole["aux_ctc"] |= dict(config)
    return getattr(asr.models, f"EncDec{kind}Model")(DictConfig(whole | dict(config)))


def make_batch():
    targets = torch.tensor([[0, 0, 5], [2, 4, 0], [3, 0, 0]])
    return torch.randn(3, 2400), torch.tensor([2400, 1900, 1300]), targets, torch.tensor([3, 2, 1])


@pytest.fixture(autouse=True)
def tdt_on_the_cpu(monkeypatch):
    """NeMo's TDT needs CUDA, so its own reference in torch stands in, with `.cuda()` left out."""
    from nemo.collections.asr.losses import rnnt

    def forward(self, **inputs):
        return rnnt.TDTLossPytorch(self.blank, self.durations, None, self.sigma).forward(**inputs)

    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    monkeypatch.setattr(rnnt.TDTLossNumba, "forward", forward)


def fit(model, batch):
    """Validate, and take two steps under Lightning -> the losses, and how the weights moved."""
    import lightning.pytorch as lightning

    losses, start = [], torch.nn.utils.parameters_to_vector(model.parameters())

    class Losses(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["loss"])

        def on_validation_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["val_loss"])

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[Losses()], **quiet)
    model.set_trainer(trainer)
    model._train_dl, model._validation_dl = (
        torch.utils.data.DataLoader([batch] * count, batch_size=None) for count in (2, 1)
    )
    lightning.seed_everything(0)
    trainer.fit(model)
    assert len(losses) == 4
    return torch.stack(losses), torch.nn.utils.parameters_to_vector(model.parameters()) - start


def compare(*args, **options):
    (other, model), batch = (build(*args, **options) for _ in range(2)), make_batch()
    other.load_state_dict(model.state_dict())
    assert k2grad.apply_to(other) is other
    for each, is_ours in ((other, True), (model, False)):
        losses = getattr(each.loss, "_loss", each.loss), getattr(each, "ctc_loss", None)
        assert {isinstance(x, TransducerLoss | CTCLoss) for x in losses if x} == {is_ours}
    same_outcome(fit(other, batch), fit(model, batch), 5e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("kind", "loss"),
    [("RNNT", "default"), ("RNNT", "tdt"), ("HybridRNNTCTC", "tdt"), ("CTC", "default")],
)
def test_training_under_each_reduction(kind, loss, reduction):
    config = {"rnnt_reduction": reduction, "ctc_reduction": reduction}
    compare(kind, loss, config=config, **({"sigma": 0.05} if loss == "tdt" else {}))


FUSED = {"fuse_loss_wer": True, "fused_batch_size": 2}


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "pytorch"},
        {"fastemit_lambda": 0.3},
        {"clamp": 0.05},
        {"clamp": 0.05, "fastemit_lambda": 0.3, "joint": FUSED},
        {"loss": "tdt", "joint": FUSED},
        {"kind": "HybridRNNTCTC", "joint": FUSED},
        {"joint": {"log_softmax": False}},
    ],
    ids=str,
)
def test_training_with_each_option(options):
    compare(**options)


def cuda_kernels(logits, labels, frames, sizes, is_plain, sigma, fastemit_lambda, clamp):
    """NeMo's CUDA kernels, on Numba's simulator -> the losses, and each row's gradient."""
    from nemo.collections.asr.parts.numba.rnnt_loss.utils import rnnt_helper
    from nemo.collections.asr.parts.numba.rnnt_loss.utils.cuda_utils import gpu_rnnt_kernel as k

    (rows, times, positions), classes = logits.shape[:3], len(LABELS) + 1
    tokens, durations = logits[..., :classes], logits[..., classes:].log_softmax(-1)
    acts, skips, denom = (
        x.detach().flatten().numpy() for x in (tokens, durations, -tokens.logsumexp(-1))
    )
    alphas, betas, to_acts, to_skips = map(np.zeros_like, (denom, denom, acts, skips))
    total, unused, costs = np.zeros((3, rows))
    rest = [*(x.numpy() for x in (frames, sizes, labels)), rows, times, positions]
    rest += [classes, classes - 1, *([] if is_plain else [np.array(DURATIONS), len(DURATIONS)])]
    name, inputs = ("", [acts, denom]) if is_plain else ("tdt_", [acts, skips, denom, sigma])
    getattr(k, f"compute_{name}alphas_kernel")[rows, positions](*inputs, alphas, total, *rest)
    getattr(k, f"compute_{name}betas_kernel")[rows, positions](*inputs, betas, unused, *rest)
    results = [to_acts] if is_plain else [to_acts, to_skips]
    getattr(k, f"compute_{name}grad_kernel")[len(denom), classes](
        *results, *inputs, alphas, betas, total, *rest, fastemit_lambda, clamp
    )
    rnnt_helper.compute_costs_data[1, rows](total, costs, fastemit_lambda)
    parts = [(tokens, to_acts), (durations, to_skips)]
    return costs, sum(grads(x, [logits], torch.from_numpy(g).view_as(x))[0] for x, g in parts)


@pytest.mark.skipif(not os.environ.get("NUMBA_ENABLE_CUDASIM"), reason="needs Numba's simulator")
@pytest.mark.parametrize("omega", [0.0, 1.0])
@pytest.mark.parametrize(("fastemit_lambda", "clamp"), [(0.0, 0.0), (0.3, 0.0), (0.3, 0.1)])
def test_tdt_s_options_beside_the_cuda_kernels(omega, fastemit_lambda, clamp):
    options = {"sigma": 0.05, "fastemit_lambda": fastemit_lambda, "clamp": clamp}
    model = k2grad.apply_to(build(loss="tdt", omega=omega, **options))
    logits = torch.randn(3, 6, 4, len(LABELS) + 1 + len(DURATIONS), requires_grad=True)
    (*_, labels, sizes), frames = make_batch(), torch.tensor([6, 5, 2])
    model.loss.reduction = None
    losses = model.loss(
        log_probs=logits, targets=labels, input_lengths=frames, target_lengths=sizes
    )
    costs, gradient = cuda_kernels(logits, labels, frames, sizes, omega == 1, **options)
    weights = torch.tensor([0.5, -2.0, 1.0])
    close(losses, costs)
    close(*grads(losses, [logits], weights), gradient * weights.view(3, 1, 1, 1))


def loss_of(model, logits):
    *_, labels, sizes = make_batch()
    frames = torch.tensor([6, 5, 2])
    return model.loss(log_probs=logits, targets=labels, input_lengths=frames, target_lengths=sizes)


def test_omega_draws_once_a_call():
    model, logits = k2grad.apply_to(build(loss="tdt", omega=0.4)), torch.randn(3, 6, 4, 11)
    plain = loss_of(k2grad.apply_to(build()), logits[..., :7])
    random.seed(1)
    expected = [random.uniform(0, 1) < 0.4 for _ in range(12)]
    random.seed(1)
    assert [bool(loss_of(model, logits).isclose(plain)) for _ in expected] == expected


def test_half_logits_are_not_widened():
    model, seen = build(loss="tdt"), []
    logits = torch.randn(3, 6, 4, 11).bfloat16().requires_grad_()
    expected = loss_of(model, logits)
    k2grad.apply_to(model).loss._loss.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["acts"].dtype), with_kwargs=True
    )
    loss = loss_of(model, logits)
    assert seen == [torch.bfloat16]
    close(loss, expected)
    close(*grads(loss, [logits]), *grads(expected, [logits]), 2e-3)


def test_it_copies_saves_and_loads_as_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, logits = build("HybridRNNTCTC", "tdt", FUSED, sigma=0.02), torch.randn(3, 6, 4, 11)
    expected, names = loss_of(model, logits), list(model.state_dict())
    k2grad.apply_to(k2grad.apply_to(model)).save_to("parakeet.nemo")
    assert b"k2grad" not in (tmp_path / "parakeet.nemo").read_bytes()
    loaded = run_sample("NeMo")["model"]
    del model.training_step  # NeMo's wrapper of it cannot be copied
    copied = copy.deepcopy(model)
    # No model of NeMo's pickles whole.
    loaded.loss, loaded.ctc_loss = pickle.loads(pickle.dumps((loaded.loss, loaded.ctc_loss)))
    for each in (model, loaded, copied):
        assert isinstance(each.joint.loss._loss, TransducerLoss)
        assert isinstance(each.ctc_loss, CTCLoss) and list(each.state_dict()) == names
        close(loss_of(each, logits), expected)


def test_what_is_unknown_is_refused_and_nothing_changes():
    with pytest.raises(ValueError, match="does not know the loss MultiblankRNNTLossPytorch"):
        k2grad.apply_to(build(loss="multiblank_rnnt_pytorch", big_blank_durations=[2]))
    with pytest.raises(ValueError, match="SampledRNNTJoint"):
        k2grad.apply_to(build(joint=FUSED | part("SampledRNNTJoint", n_samples=3)))
    model = build("HybridRNNTCTC")
    with pytest.raises(TypeError, match="does not know ConvASREncoder"):
        k2grad.apply_to(model.encoder)
    theirs, model.ctc_loss = model.loss._loss, torch.nn.MSELoss()
    with pytest.raises(ValueError, match="ctc_loss, MSELoss"):
        k2grad.apply_to(model)
    assert model.loss._loss is theirs
    theirs.new_option = 1
    with pytest.raises(ValueError, match="option new_option of RNNTLossNumba"):
        k2grad.apply_to(model)
