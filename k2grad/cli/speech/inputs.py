"""The input side of decode and align: arguments in, log-probabilities out."""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from k2grad.cli.speech.acoustic import AcousticModel
from k2grad.cli.speech.command import Problems, cause_of, positive, progress, torch_device
from k2grad.cli.speech.manifests import add_commands_flag
from k2grad.cli.speech.transcripts import add_transcripts, add_transcripts_beside
from k2grad.cli.speech.utterances import Utterance, find_utterances
from k2grad.decoding.batches import in_threads, normalized
from k2grad.decoding.token_files import read_tokens
from k2grad.decoding.tokens import Tokens

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_SAMPLE_FRAMES, _SAMPLE_UTTERANCES = 500, 20  # to tell the blank by
_BATCH_SCORES, _BATCH_UTTERANCES = 1 << 24, 8  # the second for each thread
_Result = TypeVar("_Result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    add = group.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="an audio file, a folder of them, a lhotse manifest, or saved log-probs "
        "(.npz, .npy or .pt, each array frames by tokens)",
    )
    add("--text", type=Path, help="transcripts, as lines of `id words`")
    add_commands_flag(group)
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face CTC model (default: %(default)s)")
    add("--device", type=torch_device, default="cpu", help="where the model runs (default: cpu)")
    add(
        "--tokens",
        type=Path,
        help="for saved log-probs: `token id` lines, a .json, or a sentencepiece .model (default: "
        "the tokens.txt beside them, else the model's tokens)",
    )
    add(
        "--blank",
        type=lambda text: int(text) if re.fullmatch(r"-?[0-9]+", text) else text,
        metavar="TOKEN",
        help="the blank's name or id (default: by the names, then by the frames)",
    )
    add("--lexicon", type=Path, help="lines of `word phone phone ...`, for a model of phones")
    add(
        "--frame-shift",
        type=positive,
        metavar="SECONDS",
        help="the frame of saved log-probs (default: 0.02, or the model's if that is loaded)",
    )


class Inputs:
    """The utterances, their transcripts and the files read. The model loads only if needed."""

    def __init__(self, args: argparse.Namespace, output: Path | None, problems: Problems) -> None:
        self.utterances = find_utterances(args.inputs, problems, args.allow_commands)
        if args.text:
            add_transcripts(self.utterances, args.text)
        else:
            add_transcripts_beside(self.utterances, output, problems)
        own = (utterance.file for utterance in self.utterances)
        self.files = [*args.inputs, args.text, args.lexicon, *own]
        self._problems, self._saved_shift = problems, args.frame_shift
        if not self.utterances:
            raise ValueError("none of the inputs could be read")
        are_saved = all(utterance.is_saved for utterance in self.utterances)
        if args.tokens and not are_saved:
            raise ValueError("--tokens is for saved log-probs; audio takes the model's tokens")
        table = args.tokens or args.inputs[0].parent / "tokens.txt"
        self._model: AcousticModel | None = None
        if are_saved and (args.tokens or table.is_file()):
            (symbols, tokenizer), blank, boundary = read_tokens(table), None, None
            self.files.append(table)
        else:
            self._model = model = AcousticModel(args.model, args.device)
            symbols, tokenizer = model.symbols, model.tokenizer
            blank, boundary = model.blank, model.boundary
        blank = blank if args.blank is None else args.blank
        sample = self._sample(len(symbols)) if blank is None else None
        self.tokens = Tokens(
            symbols, blank, boundary=boundary, tokenizer=tokenizer, log_probs=sample
        )

    def frame_shift(self, utterance: Utterance) -> float:
        usual = self._model.frame_shift if self._model else 0.02
        return (utterance.is_saved and self._saved_shift) or usual

    def _log_probs(self, utterance: Utterance, num_tokens: int) -> Tensor:
        scores = utterance.load()
        if not isinstance(scores, Tensor):
            assert self._model is not None
            scores = self._model.logits(scores)
        return torch.from_numpy(normalized(scores, num_tokens))

    def _sample(self, num_tokens: int) -> Tensor:
        parts = [torch.empty(0, num_tokens)]
        for utterance in self.utterances[:_SAMPLE_UTTERANCES]:
            with contextlib.suppress(Exception):  # which is reported in its turn
                parts.append(self._log_probs(utterance, num_tokens))
            if sum(map(len, parts)) >= _SAMPLE_FRAMES:
                break
        return torch.cat(parts)

    def _batches(
        self, utterances: list[Utterance], title: str
    ) -> Iterator[list[tuple[Utterance, Tensor]]]:
        batch: list[tuple[Utterance, Tensor]] = []
        for utterance in progress(utterances, title):
            with self._problems.of(utterance.id):
                batch.append((utterance, self._log_probs(utterance, len(self.tokens))))
            is_full = len(batch) >= _BATCH_UTTERANCES * torch.get_num_threads()
            if is_full or sum(scores.numel() for _, scores in batch) >= _BATCH_SCORES:
                yield batch
                batch = []
        yield batch

    def results(
        self,
        work: Callable[[Utterance, Tensor], _Result],
        utterances: list[Utterance],
        title: str,
        threaded: bool = True,
    ) -> Iterator[tuple[Utterance, Tensor, _Result]]:
        """Each utterance with its log-probs and what `work` makes of them, unless it fails."""
        batch: list[tuple[Utterance, Tensor]]

        def attempt(i: int) -> _Result | Exception:
            try:
                return work(*batch[i])
            except Exception as error:
                return error

        for batch in self._batches(utterances, title):
            sizes = [len(scores) for _, scores in batch]
            outcomes = in_threads(attempt, sizes) if threaded else map(attempt, range(len(batch)))
            for (utterance, scores), outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    self._problems.add(utterance.id, cause_of(outcome))
                else:
                    yield utterance, scores, outcome
