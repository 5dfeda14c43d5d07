"""Finds when each word of a transcript is said, and how sure a CTC model is of it.

It prints a CTM: lines of `recording channel start duration word confidence`.
"""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

import k2grad
from common import command, files, inputs, plots
from common.tokens import Tokens
from common.utterances import Utterance, one_field


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs.add_arguments(parser)
    parser.add_argument(
        "--frame-shift",
        type=command.positive,
        metavar="SECONDS",
        help="the frame of saved log-probs (default: 0.02, or the model's if that is loaded)",
    )
    add = parser.add_argument_group("output").add_argument
    add("--ctm", type=Path, help="write the CTM here and not to stdout")
    add("--manifest", type=Path, help="write lhotse supervisions with word alignments (.jsonl.gz)")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("plots"),
        metavar="FOLDER",
        help="draw each utterance's posteriors (default: plots); for one, this can name a .png",
    )
    args = parser.parse_args(argv)
    if args.manifest and not args.manifest.name.endswith((".jsonl", ".jsonl.gz")):
        parser.error("--manifest must end in .jsonl or .jsonl.gz")
    return args


def align(words: list[str], log_probs: torch.Tensor, tokens: Tokens, shift: float) -> list[Any]:
    """AlignmentItems, timed from the first frame."""
    spelled = tokens.spell_all(words)
    # Some models end the last word with the separator and some do not, so try both.
    sizes = [len(spelled), len(spelled) - bool(spelled and tokens.separator)]
    targets = torch.tensor([spelled] * 2, dtype=torch.int64)
    needed = int(k2grad.ctc_min_frames(targets, sizes).min())
    if needed > len(log_probs):
        raise ValueError(
            f"the transcript is too long for its audio: it needs {needed} frames "
            f"({needed * shift:.2f} s), but there are {len(log_probs)} "
            f"({len(log_probs) * shift:.2f} s)"
        )
    both = log_probs.expand(2, -1, -1)
    labels, scores = k2grad.forced_align(both, targets, [len(log_probs)] * 2, sizes)
    total, row = scores.sum(1).max(0)
    if total == -math.inf:
        raise ValueError("the log-probs give every alignment of the transcript a probability of 0")
    items = k2grad.lhotse.aligned_items(
        labels, tokens.symbols, shift, log_probs=scores, word_boundary=tokens.boundary
    )[int(row)]
    if tokens.boundary is None:  # as in Chinese, where each token gets its own times
        return items
    return [item._replace(symbol=word) for item, word in zip(items, words, strict=True)]


def as_supervision(utterance: Utterance, items: list[Any], duration: float) -> Any:
    """The utterance as lhotse describes it, with the items timed from its recording."""
    from lhotse import SupervisionSegment

    known = utterance.supervision or SupervisionSegment(utterance.id, utterance.id, 0.0, duration)
    placed = [item.with_offset(max(known.start, 0.0)) for item in items]
    alignment = {**(known.alignment or {}), "word": placed}
    return dataclasses.replace(known, text=" ".join(utterance.words or ()), alignment=alignment)


def as_ctm(supervisions: list[Any]) -> str:
    """Sorted, as scoring tools expect. lhotse's own writer would depend on the locale."""
    rows = sorted(
        (one_field(x.recording_id), np.ravel(x.channel)[0], word.start, word)
        for x in supervisions
        for word in x.alignment["word"]
    )
    return "".join(
        f"{recording} {channel} {start:.2f} {word.duration:.2f} {word.symbol} {word.score:.2f}\n"
        for recording, channel, start, word in rows
    )


def main(argv: list[str] | None = None) -> int:
    args, problems = parse_arguments(argv), command.Problems()
    source = inputs.Inputs(args, args.ctm, problems)
    names = [utterance.id for utterance in source.utterances]
    pictures = plots.file_names(args.plot, names) if args.plot else {}
    files.check_outputs([args.ctm, args.manifest, *pictures.values()], source.files)
    model_shift = source.model.frame_shift if source.model else 0.02

    supervisions = []
    for utterance in command.progress(source.utterances, "aligning"):
        shift = (utterance.is_saved and args.frame_shift) or model_shift
        with problems.of(utterance.id):
            if utterance.words is None:
                raise ValueError("it has no transcript; give one with --text")
            log_probs = source.log_probs(utterance)
            items = align(utterance.words, log_probs, source.tokens, shift)
            supervisions.append(as_supervision(utterance, items, round(len(log_probs) * shift, 8)))
            if pictures:
                figure = plots.draw(utterance.id, log_probs, source.tokens, items, shift)
                plots.save(figure, pictures[utterance.id])

    if supervisions:
        with problems.of(args.ctm or "the CTM"):
            files.write_text(args.ctm, as_ctm(supervisions))
    if supervisions and args.manifest:
        with problems.of(args.manifest):
            lines = (json.dumps(x.to_dict(), ensure_ascii=False) + "\n" for x in supervisions)
            files.write_text(args.manifest, "".join(lines))
    return problems.exit_status()


if __name__ == "__main__":
    command.run(main)
