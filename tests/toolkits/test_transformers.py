"""`apply_to` on transformers' Parakeet models, beside their own losses."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

import k2grad
from k2grad.nn import functional
from support import INF, close, same_with_gradients
from support.toolkits import outcome, plain_rnnt_losses, run_sample, same_outcome

transformers = pytest.importorskip("transformers")
KINDS = ["TDT", "RNNT", "CTC"]
REDUCTIONS = ["mean", "mean_batch", "mean_volume", "sum", "none"]
BLANK = 8


@pytest.fixture(autouse=True)
def torchaudio(monkeypatch):
    """transformers' RNN-T loss calls torchaudio, which has no build for every torch."""
    from transformers.loss import loss_rnnt

    plain = SimpleNamespace(functional=SimpleNamespace(rnnt_loss=plain_rnnt_losses))
    theirs = loss_rnnt.rnnt_loss.__wrapped__

    def rnnt_loss(**arguments):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torchaudio", plain)
            return theirs(**arguments)

    monkeypatch.setattr(loss_rnnt, "rnnt_loss", rnnt_loss)


def build(kind, **options):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "num_mel_bins"], 16)
    encoder = {**sizes, "num_hidden_layers": 1, "subsampling_conv_channels": 4, "layerdrop": 0.0}
    options["pad_token_id"] = 0 if kind == "TDT" else BLANK
    if kind != "CTC":
        options |= {"blank_token_id": BLANK, "decoder_hidden_size": 8}
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config=encoder, vocab_size=BLANK + 1, **options
    )
    model = getattr(transformers, f"ParakeetFor{kind}")(config).eval()
    for weight in model.parameters():  # transformers' are so small that all rows would be alike
        torch.nn.init.normal_(weight, std=0.3)
    pad = config.pad_token_id
    labels = torch.tensor([[3, 3, 5, 1], [2, 7, pad, pad], [4, pad, pad, pad]])
    batch = {
        "input_features": torch.randn(3, 80, 16),
        "attention_mask": (torch.arange(80) < torch.tensor([[64], [50], [20]])).long(),
        "labels": labels,
    }
    if kind != "CTC":
        batch["decoder_input_ids"] = torch.nn.functional.pad(labels, (1, 0), value=BLANK)
    return model, batch


def is_ours(model):
    return model.loss_function.__module__.startswith("k2grad.")


def compare(model, batch, tol=1e-4, **options):
    other = copy.deepcopy(model)
    assert k2grad.apply_to(other) is other and is_ours(other) and not is_ours(model)
    same_outcome(*(outcome(m, m(**batch, **options).loss) for m in (other, model)), tol)


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
@pytest.mark.parametrize("reduction", [None, *REDUCTIONS])
def test_a_transducer_s_reductions(kind, reduction):
    compare(*build(kind), **({"reduction": reduction} if reduction else {}))


@pytest.mark.parametrize("durations", [[0, 1], [0, 1, 2, 4, 8]])
def test_durations_and_sigma(durations):
    compare(*build("TDT", durations=durations), sigma=0.05)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc(reduction, zero_infinity):
    model, batch = build("CTC", ctc_loss_reduction=reduction, ctc_zero_infinity=zero_infinity)
    batch["labels"][1] = torch.tensor([-100, 2, BLANK, 7])
    batch["labels"][2] = 4 if zero_infinity else -100  # too many tokens for the frames, or none
    compare(model, batch)
    batch["labels"][batch["labels"] == -100] = -1
    compare(model, batch, ignore_index=-1)


@pytest.mark.parametrize(
    ("kind", "options"), [("TDT", {"durations": [1, 2]}), ("CTC", {"ctc_zero_infinity": False})]
)
def test_a_row_with_no_path_leaves_the_gradient_finite(kind, options):
    model, batch = build(kind, **options)
    batch["labels"][2] = 4
    theirs = outcome(model, model(**batch).loss)
    ours = outcome(model, k2grad.apply_to(model)(**batch).loss)
    assert ours[0] == theirs[0] == INF
    assert ours[1].isfinite().all() and theirs[1].isnan().any()


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16(kind):
    model, batch = build(kind)
    batch["input_features"] = batch["input_features"].bfloat16()
    other = k2grad.apply_to(copy.deepcopy(model.bfloat16()))
    ours, theirs = (outcome(m, m(**batch).loss) for m in (other, model))
    assert ours[0].dtype == theirs[0].dtype == torch.float32
    close(ours[0], theirs[0], 1e-4)
    assert (ours[1] - theirs[1]).norm() < 0.02 * theirs[1].norm()


@pytest.mark.parametrize("durations", [[0, 1, 2, 3, 4], [0, 2, 3], [1, 2], [3, 0, 1]])
@pytest.mark.parametrize("blank", [0, 5])
def test_tdt_loss_is_transformers(durations, blank):
    from transformers.loss.loss_tdt import tdt_loss

    logits = (2 * torch.randn(3, 14, 5, 6 + len(durations))).requires_grad_()
    rest = torch.randint(1, 5, (3, 4)), torch.tensor([14, 9, 5]), torch.tensor([4, 0, 2])
    ours = functional.tdt_loss(logits, *rest, durations, blank=blank, sigma=0.02, reduction="none")
    theirs = tdt_loss(logits[..., :6], logits[..., 6:], *rest, blank, durations, 0.02, "none")
    assert ours.isfinite().all()
    if {0, 1} <= set(durations):
        same_with_gradients(ours, theirs, [logits])
    else:  # some cells are out of reach, and they make transformers' gradient NaN
        close(ours, theirs)


@pytest.mark.parametrize("grad", [True, False])
def test_the_tdt_logits_are_not_copied(monkeypatch, grad):
    model, batch = build("TDT")
    seen, loss = [], functional.tdt_loss
    monkeypatch.setattr(
        functional, "tdt_loss", lambda x, *args, **kw: seen.append(x) or loss(x, *args, **kw)
    )
    with torch.set_grad_enabled(grad):
        logits = k2grad.apply_to(model)(**batch).logits
    assert seen[0].is_set_to(logits) and logits.is_contiguous()


@pytest.mark.parametrize("kind", KINDS)
def test_it_validates_copies_saves_and_loads(kind, tmp_path):
    model, batch = build(kind)
    expected = model(**batch).loss
    k2grad.apply_to(k2grad.apply_to(model)).save_pretrained(tmp_path)
    assert not any(b"k2grad" in path.read_bytes() for path in tmp_path.iterdir())
    loaded = type(model).from_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(map(is_ours, copies)) and not is_ours(loaded)
    for each in (model, loaded, *copies):
        with torch.inference_mode():
            close(each(**batch).loss, expected)
    assert outcome(model, model(**batch).loss)[1].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_trainer(kind, tmp_path):
    pytest.importorskip("accelerate")
    model, batch = build(kind)
    rows = [{name: value[i] for name, value in batch.items()} for i in (0, 1, 2, 0)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        prediction_loss_only=True,
        use_cpu=True,
        report_to=[],
    )
    found, start = [], torch.nn.utils.parameters_to_vector(model.parameters())
    for each in (k2grad.apply_to(copy.deepcopy(model)), model):
        trainer = transformers.Trainer(each, arguments, train_dataset=rows)
        losses = [trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]]
        moved = torch.nn.utils.parameters_to_vector(each.parameters()) - start
        found.append((torch.tensor(losses), moved))
    same_outcome(*found, tol=2e-5)


def test_a_wrapped_model_and_a_subclass():
    class Mine(transformers.ParakeetForTDT):
        def forward(self, **inputs):
            return super().forward(**inputs)

    model, batch = build("TDT")
    expected, model.__class__ = model(**batch).loss, Mine
    wrapper = torch.compile(model, backend="eager")
    assert k2grad.apply_to(wrapper) is wrapper and is_ours(model)
    close(model(**batch).loss, expected)


def test_what_is_unknown_is_refused(monkeypatch):
    model, batch = build("TDT")
    with pytest.raises(TypeError, match="does not know ParakeetEncoder"):
        k2grad.apply_to(torch.nn.ModuleList([model, model.encoder]))

    class OwnLoss(transformers.ParakeetForTDT):
        def forward(self, x):
            return x.sum()

    with pytest.raises(ValueError, match=r"OwnLoss\.forward does not call"):
        k2grad.apply_to(OwnLoss(model.config))
    with monkeypatch.context() as patch:
        patch.setattr(model.loss_function, "__defaults__", (0.05, "mean"))
        with pytest.raises(ValueError, match=r"option `sigma=0\.05`"):
            k2grad.apply_to(model)
    assert not is_ours(model)
    with pytest.raises(ValueError, match="not 'max'"):
        k2grad.apply_to(model)(**batch, reduction="max")
    model.loss_function = lambda **_: 0
    with pytest.raises(ValueError, match="loss_function is <function"):
        k2grad.apply_to(model)


def test_the_manual_s_samples():
    names = run_sample("transformers")
    model = names["model"]
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    close(0.5 * found, outcome(model, names["before"])[1])
