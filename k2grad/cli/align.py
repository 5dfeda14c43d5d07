"""Finds when each word of a transcript is said, and how sure a CTC model is of it.

It prints a CTM: lines of `recording channel start duration word confidence`.
"""

import argparse
import itertools
import textwrap
from pathlib import Path

from torch import Tensor

from k2grad.cli.speech import command, files, inputs, outputs, plots, subtitles
from k2grad.cli.speech.command import say
from k2grad.cli.speech.utterances import Utterance
from k2grad.decoding import Aligner
from k2grad.decoding.results import DIGITS, Alignment


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("k2grad align", description=__doc__)
    inputs.add_arguments(parser)
    parser.add_argument("--no-skip", action="store_true", help="pass over no speech and no text")
    group = parser.add_argument_group("output")
    subtitles.add_flag(group)
    add = group.add_argument
    add("--ctm", type=Path, help="write the CTM here and not to stdout")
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


def report(timed: outputs.Timed) -> None:
    name = timed.utterance.id
    if spans := [map(timed.in_recording, span) for span in timed.untranscribed]:
        times = ", ".join(f"{start:.2f}-{end:.2f} s" for start, end in spans)
        say(f"warning: {name}: passed over untranscribed speech at {times}")
    for is_unread, group in itertools.groupby(timed.words, lambda word: word.end == word.start):
        if is_unread and any(map(outputs.is_unread, run := list(group))):
            text = textwrap.shorten(" ".join(word.text for word in run), 400)
            time = timed.in_recording(run[0].start)
            say(f"warning: {name}: passed over text that was not said, at {time:.2f} s: {text}")
    if odd := [word.text for word in timed.words if not word.confidence and word.end > word.start]:
        say(
            f"warning: {name}: the tokens cannot spell {len(odd)} of its {len(timed.words)} words, "
            f"such as {odd[0]!r}, so those match any speech"
        )


def main(argv: list[str]) -> int:
    args, problems = parse_arguments(argv), command.Problems()
    command.require(
        lhotse=args.manifest, praatio=args.textgrid, matplotlib=args.plot, pysubs2=args.srt
    )
    source = inputs.Inputs(args, [args.ctm], True, problems)
    names = [utterance.id for utterance in source.utterances]
    pictures = outputs.file_names(args.plot, names, ".png", 50, plots.FORMATS) if args.plot else {}
    grids = outputs.file_names(args.textgrid, names, ".TextGrid") if args.textgrid else {}
    srts = subtitles.paths_of(args.srt, names)
    each = [*pictures.values(), *grids.values(), *srts.values()]
    files.check_outputs([args.ctm, args.manifest, *source.outputs, *each], source.files)
    options = {"lexicon": args.lexicon, "language": args.language}
    aligners = {
        shift: Aligner(
            source.tokens, frame_shift=shift, skip_untranscribed=not args.no_skip, **options
        )
        for shift in set(map(source.frame_shift, source.utterances))
    }

    def align(utterance: Utterance, log_probs: Tensor) -> Alignment:
        aligner = aligners[source.frame_shift(utterance)]
        return aligner.align([log_probs], [utterance.text or ""])[0]

    for utterance in source.utterances:
        if utterance.cues is None:
            problems.add(utterance.id, "it has no transcript; give one with --text")
    transcribed = [utterance for utterance in source.utterances if utterance.cues is not None]
    results = []
    for utterance, log_probs, alignment in source.results(align, transcribed, "aligning"):
        shift = source.frame_shift(utterance)
        results.append(outputs.Timed(utterance, round(len(log_probs) * shift, DIGITS), *alignment))
        report(results[-1])
        if grids:
            with problems.of(utterance.id):
                outputs.save_textgrid(results[-1], grids[utterance.id])
        if srts:
            with problems.of(utterance.id):
                cues = utterance.cues if utterance.has_cues else None
                is_unspaced = source.tokens.is_unspaced and not args.lexicon
                files.write_text(
                    srts[utterance.id], subtitles.as_srt(results[-1], cues, is_unspaced)
                )
        if pictures:
            with problems.of(utterance.id):
                figure = plots.draw(utterance.id, log_probs, source.tokens, alignment, shift)
                plots.save(figure, pictures[utterance.id])

    if results:
        with problems.of(args.ctm or "the CTM"):
            files.write_text(args.ctm, outputs.as_ctm(results))
    if results and args.manifest:
        with problems.of(args.manifest):
            files.write_text(args.manifest, "".join(map(outputs.as_supervision, results)))
    return problems.exit_status()
