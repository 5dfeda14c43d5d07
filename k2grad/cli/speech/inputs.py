"""The input side of decode and align: arguments in, log-probabilities out."""

import argparse
import contextlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from k2grad.cli.speech.acoustic import AcousticModel
from k2grad.cli.speech.command import Problems, cause_of, positive, progress, say, torch_device
from k2grad.cli.speech.files import write_text
from k2grad.cli.speech.manifests import add_commands_flag
from k2grad.cli.speech.transcripts import add_transcript_beside, add_transcripts
from k2grad.cli.speech.utterances import Utterance, find_utterances
from k2grad.decoding.batches import in_threads, normalized
from k2grad.decoding.saved import replacing
from k2grad.decoding.token_files import read_tokens
from k2grad.decoding.tokens import Tokens
from k2grad.decoding.writing import check_language
from k2grad.text import read_text

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_SAMPLE_FRAMES, _SAMPLE_UTTERANCES = 500, 20  # to tell the blank by
_BATCH_SCORES, _BATCH_UTTERANCES = 1 << 24, 8  # the second for each thread
_BESIDE = ".tokens.json"  # what --save-log-probs must keep of the model
_Result = TypeVar("_Result")
_Batch = list[tuple[Utterance, Tensor]]


def _channel(text: str) -> int | str:
    if text != "mix" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0, or mix")
    return text if text == "mix" else int(text)


def parser_of(name: str, purpose: str) -> tuple[argparse.ArgumentParser, Callable[..., object]]:
    """With the flags that both commands have, and a function that adds one for output."""
    parser = argparse.ArgumentParser(f"k2grad {name}", description=purpose)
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
    add(
        "--text",
        type=Path,
        help="transcripts, as lines of `id words`; for one input, also prose or subtitles",
    )
    add("--language", default="en", help="that of the transcripts' numbers (default: en)")
    add(
        "--channel",
        type=_channel,
        metavar="N|mix",
        help="one channel, from 0, or their mix (default: each that is a different recording)",
    )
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
    add(
        "--save-log-probs",
        type=Path,
        metavar="FILE.npz",
        help="save them, as an input for later runs",
    )
    add = parser.add_argument_group("output").add_argument
    add("--srt", type=Path, help="write subtitles: a .srt file for one utterance, or else a folder")
    return parser, add


class Inputs:
    """The utterances, their transcripts and the files read. The model loads only if needed."""

    def __init__(self, args: argparse.Namespace, outputs: list[Path | None], aligns: bool) -> None:
        """`outputs` are not taken as transcripts."""
        self.problems = Problems()
        self._saved_shift, self._save_to = args.frame_shift, args.save_log_probs
        if self._save_to and self._save_to.suffix != ".npz":
            raise ValueError("--save-log-probs must end in .npz")
        self.outputs = [self._save_to, self._save_to.with_suffix(_BESIDE)] if self._save_to else []
        check_language(args.language)
        self.files = [*args.inputs, args.text, args.lexicon]
        self.utterances = self._find(args, {x.resolve() for x in outputs if x}, aligns)
        are_saved = all(utterance.is_saved for utterance in self.utterances)
        if args.tokens and not are_saved:
            raise ValueError("--tokens is for saved log-probs; audio takes the model's tokens")
        table = args.tokens or args.inputs[0].parent / "tokens.txt"
        self._model: AcousticModel | None = None
        if are_saved and not args.tokens and (own := args.inputs[0].with_suffix(_BESIDE)).is_file():
            try:
                saved = json.loads(read_text(own))
                symbols, blank, boundary = saved["symbols"], saved["blank"], saved["boundary"]
                self._saved_shift, tokenizer = args.frame_shift or saved["frame_shift"], None
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"{own}: this is not as --save-log-probs wrote it") from None
            self.files.append(own)
        elif are_saved and (args.tokens or table.is_file()):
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
        self.space = "" if self.tokens.is_unspaced and not args.lexicon else " "  # between words

    def _find(self, args: argparse.Namespace, outputs: set[Path], aligns: bool) -> list[Utterance]:
        wholes = find_utterances(args.inputs, self.problems, args.allow_commands)
        if not wholes:
            raise ValueError("none of the inputs could be read")
        self.files += [whole.file for whole in wholes]
        groups = [(whole, whole.by_channel(args.channel)) for whole in wholes]
        # A file of several recordings can have a transcript for each, or for the whole.
        named = [
            (x, whole.file, whole.id)
            for whole, parts in groups
            for x in [whole] * (len(parts) > 1) + parts
        ]
        if args.text:
            add_transcripts([x for x, _, _ in named], args.text, len(wholes) == 1)
        for each, file, name in () if args.text else named:
            if file:
                stem = file.with_name(file.stem + each.id.removeprefix(name))
                wants_cues = aligns and bool(args.srt)
                self.files += add_transcript_beside(each, stem, outputs, wants_cues, self.problems)

        found = []
        for whole, parts in groups:
            if len(parts) > 1 and whole.cues is not None and all(x.cues is None for x in parts):
                outcome = "so their mix is aligned" if aligns else "so it is not scored"
                say(
                    f"warning: {whole.id}: its channels are different recordings, but it has one "
                    f"transcript, {outcome}; give --channel, or one for each, as for {parts[0].id}"
                )
                parts = [whole] if aligns else parts
            found += parts
        if args.text and (missing := [x.id for x in found if x.cues is None]):
            say(
                f"warning: {args.text} lacks {len(missing)} of the utterances, "
                f"such as {missing[0]!r}"
            )
        return found

    def frame_shift(self, utterance: Utterance) -> float:
        usual = self._model.frame_shift if self._model else 0.02
        return (utterance.is_saved and self._saved_shift) or usual

    def _log_probs(self, utterance: Utterance, num_tokens: int) -> Tensor:
        scores = utterance.load()
        if not isinstance(scores, Tensor):
            assert self._model is not None
            if scores.fault:
                self.problems.add(utterance.id, scores.fault)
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

    def _batches(self, utterances: list[Utterance], title: str) -> Iterator[_Batch]:
        batch: _Batch = []
        for utterance in progress(utterances, title):
            with self.problems.of(utterance.id):
                batch.append((utterance, self._log_probs(utterance, len(self.tokens))))
            is_full = len(batch) >= _BATCH_UTTERANCES * torch.get_num_threads()
            if is_full or sum(scores.numel() for _, scores in batch) >= _BATCH_SCORES:
                yield batch
                batch = []
        yield batch

    def _saving(self, batches: Iterator[_Batch]) -> Iterator[_Batch]:
        """Writes each as it passes, since together they may not fit in memory."""
        shifts, model = set(), {x: vars(self.tokens)[x] for x in ("symbols", "blank", "boundary")}
        with tempfile.TemporaryFile() as file:
            with zipfile.ZipFile(file, "w") as archive:
                for batch in batches:
                    for utterance, scores in batch:
                        shifts.add(self.frame_shift(utterance))
                        with archive.open(f"{utterance.id}.npy", "w", force_zip64=True) as member:
                            np.save(member, scores.numpy())
                    yield batch
            if len(shifts) > 1:
                self.problems.add(str(self._save_to), "the inputs have frames of different lengths")
            elif shifts:
                with (
                    self.problems.of(self._save_to),
                    replacing(self._save_to) as scratch,
                    scratch.open("wb") as copy,
                ):
                    file.seek(0)
                    shutil.copyfileobj(file, copy)
                    write_text(self.outputs[1], json.dumps({**model, "frame_shift": shifts.pop()}))

    def results(
        self,
        work: Callable[[Utterance, Tensor], _Result],
        utterances: list[Utterance],
        title: str,
        threaded: bool = True,
    ) -> Iterator[tuple[Utterance, Tensor, _Result]]:
        """Each utterance with its log-probs and what `work` makes of them, unless it fails."""
        batch: _Batch

        def attempt(i: int) -> _Result | Exception:
            try:
                return work(*batch[i])
            except Exception as error:
                return error

        batches = self._batches(utterances, title)
        for batch in self._saving(batches) if self._save_to else batches:
            sizes = [len(scores) for _, scores in batch]
            outcomes = in_threads(attempt, sizes) if threaded else map(attempt, range(len(batch)))
            for (utterance, scores), outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    self.problems.add(utterance.id, cause_of(outcome))
                else:
                    yield utterance, scores, outcome
