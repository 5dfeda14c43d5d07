"""Finds when each word of a transcript is said, and how sure a CTC model is of it.

It prints a CTM: lines of `recording channel start duration word confidence`.
"""

import argparse
import itertools
import textwrap
from pathlib import Path

from torch import Tensor

from k2grad.cli.speech import command, inputs
from k2grad.cli.speech.command import say
from k2grad.cli.speech.outputs import Outputs
from k2grad.cli.speech.subtitles import is_unread
from k2grad.cli.speech.utterances import Utterance
from k2grad.decoding import Aligner
from k2grad.decoding.results import Alignment


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser, add = inputs.parser_of("align", __doc__)
    parser.add_argument("--no-skip", action="store_true", help="pass over no speech and no text")
    add("--ctm", type=Path, default="-", help="write the CTM here and not to stdout")
    add("--manifest", type=Path, help="write lhotse supervisions with word alignments (.jsonl.gz)")
    add("--textgrid", type=Path, metavar="FOLDER", help="write a Praat file for each utterance")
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


def report(name: str, found: Alignment) -> None:
    if times := ", ".join(f"{start:.2f}-{end:.2f} s" for start, end in found.untranscribed):
        say(f"warning: {name}: passed over untranscribed speech at {times}")
    for has_no_time, group in itertools.groupby(found.words, lambda word: word.end == word.start):
        if has_no_time and any(map(is_unread, run := list(group))):
            text, time = textwrap.shorten(" ".join(word.text for word in run), 400), run[0].start
            say(f"warning: {name}: passed over text that was not said, at {time:.2f} s: {text}")
    if odd := [word.text for word in found.words if not word.confidence and word.end > word.start]:
        say(
            f"warning: {name}: the tokens cannot spell {len(odd)} of its {len(found.words)} words, "
            f"such as {odd[0]!r}, so those match any speech"
        )


def main(argv: list[str]) -> int:
    args = parse_arguments(argv)
    command.require(
        lhotse=args.manifest, praatio=args.textgrid, matplotlib=args.plot, pysubs2=args.srt
    )
    source = inputs.Inputs(args, [args.ctm], aligns=True)
    outputs = Outputs(args, source)
    options = {"lexicon": args.lexicon, "language": args.language}
    options["skip_untranscribed"] = not args.no_skip
    shifts = set(map(source.frame_shift, source.utterances))
    aligners = {shift: Aligner(source.tokens, frame_shift=shift, **options) for shift in shifts}

    def align(utterance: Utterance, log_probs: Tensor) -> Alignment:
        aligner = aligners[source.frame_shift(utterance)]
        return aligner.align([log_probs], [utterance.text or ""])[0]

    for utterance in source.utterances:
        if utterance.cues is None:
            source.problems.add(utterance.id, "it has no transcript; give one with --text")
    transcribed = [utterance for utterance in source.utterances if utterance.cues is not None]
    for utterance, log_probs, found in source.results(align, transcribed, "aligning"):
        cues = utterance.cues if utterance.has_cues else None
        report(utterance.id, outputs.add(utterance, log_probs, found, cues))
    outputs.finish()
    return source.problems.exit_status()
