"""Transcribes speech with a CTC model, through a word list, an ARPA model or a saved graph.

With none of those, it takes each frame's best token. It prints lines of `id words`, and the word
error rate where there are transcripts.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from k2grad.cli.speech import command, files, inputs, outputs, subtitles
from k2grad.cli.speech.command import count, positive, say, weight
from k2grad.cli.speech.scoring import ErrorRate
from k2grad.cli.speech.utterances import Utterance
from k2grad.decoding import Aligner, Decoder, Tokens
from k2grad.decoding.arpa import LanguageModel, read_arpa
from k2grad.decoding.decoder import MOST_HYPOTHESES, refund_of, spelling_score
from k2grad.decoding.results import Hypothesis, Word
from k2grad.decoding.saved import default_table, own_table

RESCORED = 50


class Search(NamedTuple):
    nbest: Callable[[Tensor, int], list[Hypothesis]]  # timed in frames
    spelling_score: Callable[[str], float]  # what a word paid for being spelled out
    refund: float = 0.0  # the part of that which goes with its model's <unk>


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("k2grad decode", description=__doc__)
    inputs.add_arguments(parser)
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
    group = parser.add_argument_group("output")
    subtitles.add_flag(group)
    add = group.add_argument
    add("-o", "--output", type=Path, help="write here and not to stdout")
    add("--ctm", type=Path, help="write the words' times and confidences here too")
    args = parser.parse_args(argv)
    has_graph = args.words or args.arpa or args.hlg or args.lexicon
    if args.arpa and (args.words or args.hlg):
        parser.error("--arpa makes the whole graph, so it cannot go with --words or --hlg")
    if args.hotwords and (args.hlg or args.save_hlg):
        parser.error("a saved graph has no hotwords, so --hotwords cannot go with one")
    if (args.nbest or args.rescore or args.save_hlg) and not (has_graph or args.hotwords):
        parser.error("--nbest, --rescore and --save-hlg need a graph: --words, --arpa or --hlg")
    return args


def direct_search(args: argparse.Namespace, tokens: Tokens) -> Search:
    decoder = Decoder(
        tokens,
        arpa=args.arpa,
        words=args.words,
        lexicon=args.lexicon,
        hotwords=args.hotwords or (),
        hotword_weight=args.hotword_weight,
        open_vocabulary=not args.closed_vocabulary,
        lm_scale=args.lm_scale,
        beam=args.beam,
        frame_shift=1.0,
    )
    if (args.nbest or 0) > MOST_HYPOTHESES:
        say(f"warning: --nbest gives at most {MOST_HYPOTHESES} lines for an utterance")
    return Search(
        lambda log_probs, n: decoder.nbest([log_probs], min(n, MOST_HYPOTHESES))[0],
        functools.partial(spelling_score, decoder),
        refund_of(decoder),
    )


def graph_search(args: argparse.Namespace, tokens: Tokens) -> Search:
    from k2grad.decoding.graph import Graph  # which loads the backend

    if args.hlg:
        graph = Graph.load(tokens, args.hlg, args.words)
    else:
        graph = Graph.build(tokens, args.arpa, args.words, args.lexicon, not args.closed_vocabulary)
    if args.save_hlg:
        graph.save(args.save_hlg)
    return Search(
        functools.partial(graph.nbest, lm_scale=args.lm_scale, beam=args.beam), lambda _: 0.0
    )


def rescore(
    first: list[Hypothesis], search: Search, model: LanguageModel, lm_scale: float
) -> list[Hypothesis]:
    """Puts the second language model's scores in the place of the first's, where it has any.

    A word that the second knows no longer pays for its letters.
    """
    sentences, second = [[word.text for word in old.words] for old in first], []
    for old, words, new in zip(first, sentences, model.log_probs(sentences).tolist(), strict=True):
        if new > -math.inf:
            is_known = model.ids_of(words, model.unknown) != model.unknown
            paid = np.array([*map(search.spelling_score, words)])
            refunds = (lm_scale * model.refund - search.refund) * np.count_nonzero(paid[~is_known])
            score = old.score - float(paid[is_known].sum()) + refunds
            second.append(Hypothesis(old.words, score + lm_scale * (new - old.lm_score), new))
    return sorted(second, key=lambda hypothesis: -hypothesis.score)


def format_lines(
    name: str, found: list[Hypothesis], nbest: int | None, is_unspaced: bool
) -> list[str]:
    texts = [outputs.joined(hypothesis.words, is_unspaced) for hypothesis in found]
    if nbest is None:
        return [f"{name} {texts[0]}".rstrip(" ") + "\n"]
    return [f"{name}\t{i + 1}\t{x.score:.3f}\t{texts[i]}\n" for i, x in enumerate(found)]


def report_errors(
    heard: list[tuple[str, list[Hypothesis]]], args: argparse.Namespace, tokens: Tokens
) -> None:
    errors, oracle = (ErrorRate(tokens, bool(args.lexicon), args.language) for _ in range(2))
    for said, found in heard:
        errors.add(said, found[0].text)
        if args.nbest:
            oracle.add(said, *(hypothesis.text for hypothesis in found))
    if heard:
        say(f"{errors.unit} error rate: {errors}")
    if heard and args.nbest:
        say(f"oracle error rate of the {args.nbest} best: {oracle}")


def in_seconds(words: list[Word], shift: float) -> list[Word]:
    return [word._replace(start=word.start * shift, end=word.end * shift) for word in words]


def main(argv: list[str]) -> int:
    args, problems = parse_arguments(argv), command.Problems()
    has_graph = bool(args.hlg or args.save_hlg)
    if args.hlg and not args.words:
        args.words = default_table(args.hlg)
    command.require(pysubs2=args.srt)
    written = [args.output, args.srt, *(args.srt.glob("*.srt") if args.srt else ())]
    source = inputs.Inputs(args, written, False, problems)
    srts = subtitles.paths_of(args.srt, [utterance.id for utterance in source.utterances])
    is_unspaced = source.tokens.is_unspaced and not args.lexicon
    read = [*source.files, args.words, args.arpa, args.hlg, args.rescore, args.hotwords]
    saved_words = args.save_hlg and own_table(args.save_hlg)
    files.check_outputs(
        [args.output, args.ctm, args.save_hlg, saved_words, *source.outputs, *srts.values()], read
    )
    wanted = max(args.nbest or 1, RESCORED if args.rescore else 1)
    lines, heard, times = [], [], []

    reranker = read_arpa(args.rescore) if args.rescore else None
    search = (graph_search if has_graph else direct_search)(args, source.tokens)
    aligner = None
    if has_graph and (args.ctm or srts):
        aligner = Aligner(
            source.tokens, lexicon=args.lexicon, skip_untranscribed=False, frame_shift=1.0
        )

    def decode(utterance: Utterance, log_probs: Tensor) -> list[Hypothesis]:
        found = search.nbest(log_probs, wanted)
        reranked = rescore(found, search, reranker, args.lm_scale) if reranker else found
        if not reranked:
            say(f"warning: {utterance.id}: not rescored; {args.rescore} lacks its words")
        return (reranked or found)[: args.nbest or 1]

    results = source.results(decode, source.utterances, "decoding", threaded=not has_graph)
    for utterance, log_probs, found in results:
        lines += format_lines(utterance.id, found, args.nbest, is_unspaced)
        if utterance.text is not None:
            heard.append((utterance.text, found))
        if args.ctm or srts:
            with problems.of(utterance.id):
                best = aligner.align([log_probs], [found[0].text])[0] if aligner else found[0]
                shift = source.frame_shift(utterance)
                words = in_seconds(best.words, shift)
                times.append(outputs.Timed(utterance, len(log_probs) * shift, words, []))
                if srts:
                    files.write_text(
                        srts[utterance.id], subtitles.as_srt(times[-1], None, is_unspaced)
                    )

    if lines:
        files.write_text(args.output, "".join(lines))
    if times and args.ctm:
        with problems.of(args.ctm):
            files.write_text(args.ctm, outputs.as_ctm(times))
    report_errors(heard, args, source.tokens)
    return problems.exit_status()
