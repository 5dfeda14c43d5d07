"""The input side of decode.py and align.py: arguments in, log-probabilities out."""

import argparse
from pathlib import Path

from torch import Tensor

from common.acoustic import AcousticModel
from common.command import Problems, device
from common.tokens import Tokens
from common.transcripts import add_transcripts, add_transcripts_beside
from common.utterances import Utterance, find_utterances

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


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
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face CTC model (default: %(default)s)")
    add("--device", type=device, default="cpu", help="where the model runs (default: cpu)")
    add(
        "--tokens",
        type=Path,
        help="the `token id` lines of saved log-probs (default: the tokens.txt beside them, "
        "else the model's tokens)",
    )


class Inputs:
    """The utterances, their transcripts and the files read. The model loads only if needed."""

    def __init__(self, args: argparse.Namespace, output: Path | None, problems: Problems) -> None:
        self.utterances = find_utterances(args.inputs, problems)
        if args.text:
            add_transcripts(self.utterances, args.text)
        else:
            add_transcripts_beside(self.utterances, output, problems)
        self.files = [*args.inputs, args.text, *(utterance.file for utterance in self.utterances)]
        self.model: AcousticModel | None = None
        if not self.utterances:
            raise ValueError("none of the inputs could be read")
        if all(utterance.is_saved for utterance in self.utterances):
            table = args.tokens or args.inputs[0].parent / "tokens.txt"
            if args.tokens or table.is_file():
                self.tokens = Tokens.read(table)
                self.files.append(table)
                return
        elif args.tokens:
            raise ValueError("--tokens is for saved log-probs; audio takes the model's tokens")
        self.model = AcousticModel(args.model, args.device)
        self.tokens = self.model.tokens

    def log_probs(self, utterance: Utterance) -> Tensor:
        """(frames, tokens)"""
        loaded = utterance.load()
        if isinstance(loaded, Tensor):
            return self.tokens.arrange(loaded)
        assert self.model is not None
        return self.tokens.arrange(self.model.logits(loaded))
