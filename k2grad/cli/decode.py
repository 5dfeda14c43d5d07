"""Transcribes speech with a CTC model, through a word list, an ARPA model or a saved graph.

With none of those, it takes each frame's best token. It prints lines of `id words`, and the word
error rate where there are transcripts.
"""

import argparse
from pathlib import Path

from torch import Tensor

from k2grad.cli.speech import command, files, inputs
from k2grad.cli.speech.command import count, positive, say, weight
from k2grad.cli.speech.outputs import Outputs, rescaled
from k2grad.cli.speech.scoring import ErrorRate
from k2grad.cli.speech.utterances import Utterance
from k2grad.decoding import Aligner, Decoder
from k2grad.decoding.arpa import read_arpa
from k2grad.decoding.decoder import MOST_HYPOTHESES, rescore
from k2grad.decoding.results import Alignment, Hypothesis
from k2grad.decoding.saved import default_table, own_table

RESCORED = 50


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser, add = inputs.parser_of("decode", __doc__)
    add("-o", "--output", type=Path, default="-", help="write here and not to stdout")
    add("--ctm", type=Path, help="write the words' times and confidences here too")
    parser.set_defaults(manifest=None, plot=None, textgrid=None)
    add = parser.add_argument_group("vocabulary").add_argument
    add("--words", type=Path, help="a list of words, one a line; with --hlg, its words.txt")
    add("--arpa", type=Path, help="an n-gram model, compressed or not")
    add("--closed-vocabulary", action="store_true", help="spell out no word that --arpa lacks")
    add("--hotwords", type=Path, metavar="FILE", help="words or phrases to favour, one a line")
    add(
        "--hotword-weight",
        type=weight,
        default=2.0,
        help="a hotword's bonus a letter, unless its line ends as in `WORD :4.0` (default: 2)",
    )
    add("--hlg", type=Path, help="a saved HLG.pt, with HLG.words.txt or words.txt beside it")
    add("--save-hlg", type=Path, metavar="HLG.pt", help="save the graph, and HLG.words.txt")
    add = parser.add_argument_group("search").add_argument
    add("--beam", type=positive, default=20.0, help="the search beam (default: %(default)s)")
    add("--lm-scale", type=weight, default=0.5, help="the language models' weight (default: 0.5)")
    add("--nbest", type=count, metavar="N", help="print up to N lines of `id rank score words`")
    add("--rescore", type=Path, metavar="ARPA", help=f"rerank the best {RESCORED}, or N if more")
    args = parser.parse_args(argv)
    has_graph = args.words or args.arpa or args.hlg or args.lexicon
    if args.arpa and (args.words or args.hlg):
        parser.error("--arpa makes the whole graph, so it cannot go with --words or --hlg")
    if args.hotwords and (args.hlg or args.save_hlg):
        parser.error("a saved graph has no hotwords, so --hotwords cannot go with one")
    if (args.nbest or args.rescore or args.save_hlg) and not (has_graph or args.hotwords):
        parser.error("--nbest, --rescore and --save-hlg need a graph: --words, --arpa or --hlg")
    if args.hlg and not args.words:
        args.words = default_table(args.hlg)
    return args


def main(argv: list[str]) -> int:
    args = parse_arguments(argv)
    command.require(pysubs2=args.srt)
    written = [args.output, args.srt, *(args.srt.glob("*.srt") if args.srt else ())]
    source = inputs.Inputs(args, written, aligns=False)
    source.files += [args.words, args.arpa, args.hlg, args.rescore, args.hotwords]
    saved_words = args.save_hlg and own_table(args.save_hlg)
    outputs = Outputs(args, source, args.output, args.save_hlg, saved_words)
    tokens, wanted = source.tokens, max(args.nbest or 1, RESCORED if args.rescore else 1)
    reranker = read_arpa(args.rescore) if args.rescore else None

    # Times are in frames until the end, since the inputs' frames may differ in length.
    graph = decoder = aligner = None
    vocabulary = {"arpa": args.arpa, "words": args.words, "lexicon": args.lexicon}
    vocabulary["open_vocabulary"] = not args.closed_vocabulary
    search = {"lm_scale": args.lm_scale, "beam": args.beam}
    if args.hlg or args.save_hlg:
        from k2grad.decoding.graph import Graph  # which loads the backend

        graph = (
            Graph.load(tokens, args.hlg, args.words)
            if args.hlg
            else Graph.build(tokens, **vocabulary)
        )
        if args.save_hlg:
            graph.save(args.save_hlg)
        if args.ctm or args.srt:
            aligner = Aligner(tokens, lexicon=args.lexicon, skip_untranscribed=False, frame_shift=1)
    else:
        hot = {"hotwords": args.hotwords or (), "hotword_weight": args.hotword_weight}
        decoder = Decoder(tokens, frame_shift=1, **vocabulary, **hot, **search)
        if wanted > MOST_HYPOTHESES:
            say(f"warning: --nbest gives at most {MOST_HYPOTHESES} lines for an utterance")

    def decode(utterance: Utterance, log_probs: Tensor) -> list[Hypothesis]:
        if graph:
            found = graph.nbest(log_probs, wanted, **search)
        elif decoder:
            (found,) = decoder.nbest([log_probs], min(wanted, MOST_HYPOTHESES))
        reranked = rescore(found, reranker, args.lm_scale, decoder) if reranker else found
        if not reranked:
            say(f"warning: {utterance.id}: not rescored; {args.rescore} lacks its words")
        return (reranked or found)[: args.nbest or 1]

    lines, heard = [], []
    for utterance, log_probs, found in source.results(
        decode, source.utterances, "decoding", not graph
    ):
        for rank, each in enumerate(found, 1):
            name, text = utterance.id, source.space.join(word.text for word in each.words)
            ranked = f"{name}\t{rank}\t{each.score:.3f}\t{text}"
            lines.append((ranked if args.nbest else f"{name} {text}".rstrip(" ")) + "\n")
        if utterance.text is not None:
            heard.append([utterance.text, *(each.text for each in found)])
        if args.ctm or args.srt:
            with source.problems.of(utterance.id):
                best = aligner.align([log_probs], [found[0].text])[0] if aligner else found[0]
                timed = rescaled(Alignment(best.words, []), source.frame_shift(utterance))
                outputs.add(utterance, log_probs, timed, None)
    if lines:
        files.write_text(args.output, "".join(lines))
    outputs.finish()

    errors, oracle = (ErrorRate(tokens, bool(args.lexicon), args.language) for _ in range(2))
    for texts in heard:
        errors.add(*texts[:2])
        if args.nbest:
            oracle.add(*texts)
    if heard:
        say(f"{errors.unit} error rate: {errors}")
    if heard and args.nbest:
        say(f"oracle error rate of the {args.nbest} best: {oracle}")
    return source.problems.exit_status()
