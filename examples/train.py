"""Trains a small character model on lhotse cuts, with CTC, LF-MMI or a transducer loss.

With no arguments it makes a corpus of its own. It saves a checkpoint after each epoch, and goes
on from one that it finds. For several processes: torchrun --nproc-per-node 2 train.py
"""

import argparse
import random
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import k2grad
from common import checkpoints, command, ranks
from common.batches import Loader, read_transcribed
from common.command import ErrorRate, Problems, count, positive, say, torch_device, whole
from common.criteria import Ctc, Mmi
from common.network import SUBSAMPLING, Network
from common.toy_corpus import make_corpus
from common.transducer import Transducer
from k2grad.decoding import Tokens


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cuts", type=Path, nargs="+", help="a CutSet, or recordings and supervisions")
    add("--valid-cuts", type=Path, nargs="+", help="cuts to test on (default: a tenth of --cuts)")
    command.add_commands_flag(parser)
    add("--loss", choices=["ctc", "mmi", "rnnt"], default="ctc", help="(default: ctc)")
    add("--exp-dir", type=Path, help="the folder for checkpoint.pt (default: exp/LOSS)")
    add("--epochs", type=count, default=4, help="in all, with earlier runs' (default: 4)")
    add("--max-duration", type=positive, default=20.0, help="seconds in a batch (default: 20)")
    add("--lr", type=positive, default=2e-3, help="Adam's first step size (default: %(default)s)")
    add("--workers", type=whole, default=0, help="processes that load data (default: 0)")
    add("--device", type=torch_device, default="cpu", help="where to train (default: cpu)")
    args = parser.parse_args(argv)
    if args.valid_cuts and not args.cuts:
        parser.error("--valid-cuts needs --cuts")
    args.exp_dir = args.exp_dir or Path("exp", args.loss)
    return args


def read_data(args: argparse.Namespace, problems: Problems) -> tuple[list[Any], list[Any]]:
    if not args.cuts:
        torch.set_num_threads(1)  # on so little work, threads mostly wait for each other
        made = make_corpus(args.exp_dir / "corpus") if ranks.is_first() else None
        args.cuts, args.valid_cuts = ([path] for path in ranks.gather(made)[0] or ())
    options = args.max_duration, problems, args.allow_commands
    cuts = read_transcribed(args.cuts, *options)
    if args.valid_cuts:
        return cuts, read_transcribed(args.valid_cuts, *options)
    if len(cuts) < 2:
        raise ValueError("there is one cut, so none can be held out; give --valid-cuts")
    random.Random(0).shuffle(cuts)
    held_out = max(len(cuts) // 10, 1)
    return cuts[held_out:], cuts[:held_out]


def run_model(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's output, and each supervision's segment of it."""
    device = next(model.parameters()).device
    output, lengths = model(batch["inputs"].to(device), batch["lengths"].to(device))
    return output, k2grad.lhotse.supervision_segments(batch, SUBSAMPLING, lengths)


class Objective(torch.nn.Module):
    """DistributedDataParallel wants all weights used in one forward, a transducer's joiner too."""

    def __init__(self, model: torch.nn.Module, criterion: Ctc | Mmi | Transducer) -> None:
        super().__init__()
        self.model, self.losses = model, criterion.losses

    def forward(
        self, batch: dict[str, Any], targets: list[list[int]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output, segments = run_model(self.model, batch)
        return self.losses(output, segments, targets), segments


class Trainer:
    model: Network | Transducer
    criterion: Ctc | Mmi | Transducer

    def __init__(self, args: argparse.Namespace, device: torch.device, problems: Problems) -> None:
        self.cuts, self.valid_cuts = read_data(args, problems)
        self.loader = Loader(self.cuts + self.valid_cuts, args.max_duration, args.workers)
        texts = [supervision.text for cut in self.cuts for supervision in cut.supervisions]
        letters = set("".join(unicodedata.normalize("NFC", " ".join(texts)).split()))
        self.tokens = Tokens(["<blk>", " ", *sorted(letters)], boundary=" ")
        sizes = self.loader.num_features, len(self.tokens)
        torch.manual_seed(0)
        if args.loss == "rnnt":
            self.model = self.criterion = Transducer(*sizes).to(device)
        else:
            self.model = Network(*sizes).to(device)
            is_mmi = args.loss == "mmi"
            self.criterion = Mmi(self.spell(texts), len(self.tokens)) if is_mmi else Ctc()
        self.objective = ranks.synchronized(Objective(self.model, self.criterion))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.problems = problems

    def spell(self, texts: list[str]) -> list[list[int]]:
        return [self.tokens.spell(text.split()) for text in texts]

    def loss(self, batch: dict[str, Any] | None) -> tuple[torch.Tensor, int]:
        """The sum over the batch, and the frames that it covers."""
        if batch is None:  # the other ranks still wait for this one's gradient
            size = torch.tensor([SUBSAMPLING])
            spans = {"sequence_idx": [0], "start_frame": [0], "num_frames": size}
            inputs = torch.zeros(1, SUBSAMPLING, self.loader.num_features)
            silence = {"inputs": inputs, "lengths": size, "supervisions": spans}
            return 0 * self.objective(silence, [[]])[0].sum(), 0
        losses, segments = self.objective(batch, self.spell(batch["supervisions"]["text"]))
        fits = ~losses.isinf().cpu()
        for i in (~fits).nonzero().flatten().tolist():
            cut = batch["supervisions"]["cut"][i]
            self.problems.add(cut.id, "a transcript is too long for its audio")
        return losses[fits].sum(), int(segments[fits, 2].sum())

    def train_epoch(self, epoch: int, lr: float) -> float:
        """Returns the loss for a frame."""
        self.optimizer.param_groups[0]["lr"] = lr / max(epoch / 4, 1)
        title, sums = f"epoch {epoch}", torch.zeros(2)
        for batch in self.loader.batches(self.cuts, title, self.problems, shuffle=True, seed=epoch):
            loss, frames = self.loss(batch)
            self.optimizer.zero_grad()
            (loss / max(frames, 1)).backward()
            if not torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
                raise ValueError(f"training diverged in epoch {epoch}; try a lower --lr")
            self.optimizer.step()
            sums += torch.tensor([loss.item(), frames])
        total, all_frames = torch.stack(ranks.gather(sums)).sum(0).tolist()
        if not all_frames:
            raise ValueError("none of the training cuts could be used")
        return float(total / all_frames)

    @torch.no_grad()
    def evaluate(self) -> ErrorRate:
        errors, own = ErrorRate(self.tokens), ranks.share(self.valid_cuts)
        batches = self.loader.batches(own, "testing", self.problems, world_size=1, rank=0)
        for batch in filter(None, batches):
            best = self.criterion.best_labels(*run_model(self.model, batch))
            for text, labels in zip(batch["supervisions"]["text"], best, strict=True):
                errors.add(text, " ".join(self.tokens.words_of(labels)))
        errors.counts = sum(ranks.gather(errors.counts), Counter[str]())
        return errors


def main(argv: list[str] | None = None) -> int:
    args, problems = parse_arguments(argv), Problems()
    path = args.exp_dir / "checkpoint.pt"
    command.check_outputs([path], [])
    with ranks.joined(args.device) as device, k2grad.patch():
        trainer = Trainer(args, device, problems)
        parts = {"model": trainer.model, "optimizer": trainer.optimizer}
        settings = {
            "loss": args.loss,
            "tokens": trainer.tokens.symbols,
            "features": trainer.loader.num_features,
        }
        done = checkpoints.resume(path, settings, **parts)
        if done and ranks.is_first():
            say(f"going on from {path}, after epoch {done}")
        for epoch in range(done + 1, args.epochs + 1):
            loss = trainer.train_epoch(epoch, args.lr)
            if ranks.is_first():
                checkpoints.save(path, epoch, settings, **parts)
                print(f"epoch {epoch}: loss {loss:.4f} a frame", flush=True)
        errors = trainer.evaluate()
        for causes in ranks.gather(problems.causes):
            problems.causes.update(causes)
        if not ranks.is_first():
            return 0
        print(f"held-out {errors.unit} error rate: {errors}", flush=True)
        return problems.exit_status()


if __name__ == "__main__":
    command.run(main)
