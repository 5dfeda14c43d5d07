"""Transcribes speech with a CTC model, through a word list, an ARPA model or a saved graph.

With none of those, it takes each frame's best token. It prints lines of `id words`, and the word
error rate where there are transcripts.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from k2grad.cli.speech import command, files, inputs, outputs
from k2grad.cli.speech.command import count, positive, say, weight
from k2grad.cli.speech.scoring import ErrorRate
from k2grad.cli.speech.utterances import Utterance
from k2grad.decoding import Aligner, Decoder, Tokens
from k2grad.decoding.arpa import LanguageModel, read_arpa
from k2grad.decoding.decoder import MOST_HYPOTHESES, spelling_score
from k2grad.decoding.results import Hypothesis, Word
from k2grad.decoding.saved import default_table, own_table

RESCORED = 50


class Search(NamedTuple):
    nbest: Callable[[Tensor, int], list[Hypothesis]]  # timed in frames
    spelling_score: Callable[[str], float]  # what a word paid for being spelled out


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("k2grad decode", description=__doc__)
    inputs.add_arguments(parser)
    add = parser.add_argument_group("vocabulary").add_argument
    add("--words", type=Path, help="a list of words, one a line; with --hlg, its words.txt")
    add("--arpa", type=Path, help="an n-gram model, compressed or not")
    add("--closed-vocabulary", action="store_true", help="spell out no word that --arpa lacks")
    add("--hotwords", type=Path, metavar="FILE", help="words or phrases to favour, one a line")
    add("--hlg", type=Path, help="a saved HLG.pt, with HLG.words.txt or words.txt beside it")
    add("--save-hlg", type=Path, metavar="HLG.pt", help="save the graph, and HLG.words.txt")
    add = parser.add_argument_group("search").add_argument
    add("--beam", type=positive, default=20.0, help="the search beam (default: %(default)s)")
    add("--lm-scale", type=weight, default=0.5, help="the language models' weight (default: 0.5)")
    add("--nbest", type=count, metavar="N", help="print up to N lines of `id rank score words`")
    add("--rescore", type=Path, metavar="ARPA", help=f"rerank the best {RESCORED}, or N if more")
    add = parser.add_argument_group("output").add_argument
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
            known = itertools.compress(words, model.ids_of(words, model.unknown) != model.unknown)
            score = old.score - sum(map(search.spelling_score, known))
            second.append(Hypothesis(old.words, score + lm_scale * (new - old.lm_score), new))
    return sorted(second, key=lambda hypothesis: -hypothesis.score)


def format_lines(name: str, found: list[Hypothesis], nbest: int | None) -> list[str]:
    if nbest is None:
        return [" ".join([name, *(word.text for word in found[0].words)]) + "\n"]
    return [f"{name}\t{rank}\t{x.score:.3f}\t{x.text}\n" for rank, x in enumerate(found, 1)]


def report_errors(heard: list[tuple[list[str], list[Hypothesis]]], nbest: int | None) -> None:
    errors, oracle = ErrorRate(), ErrorRate()
    for said, found in heard:
        sentences = [[word.text for word in hypothesis.words] for hypothesis in found]
        errors.add(said, sentences[0])
        oracle.add(said, *sentences)
    if heard:
        say(f"word error rate: {errors}")
    if heard and nbest:
        say(f"oracle error rate of the {nbest} best: {oracle}")


def in_seconds(words: list[Word], shift: float) -> list[Word]:
    return [word._replace(start=word.start * shift, end=word.end * shift) for word in words]


def main(argv: list[str]) -> int:
    args, problems = parse_arguments(argv), command.Problems()
    has_graph = bool(args.hlg or args.save_hlg)
    if args.hlg and not args.words:
        args.words = default_table(args.hlg)
    source = inputs.Inputs(args, args.output, problems)
    read = [*source.files, args.words, args.arpa, args.hlg, args.rescore, args.hotwords]
    saved_words = args.save_hlg and own_table(args.save_hlg)
    files.check_outputs([args.output, args.ctm, args.save_hlg, saved_words], read)
    wanted = max(args.nbest or 1, RESCORED if args.rescore else 1)
    lines, heard, times = [], [], []

    reranker = read_arpa(args.rescore) if args.rescore else None
    search = (graph_search if has_graph else direct_search)(args, source.tokens)
    aligner = None
    if has_graph and args.ctm:
        aligner = Aligner(source.tokens, lexicon=args.lexicon, frame_shift=1.0)

    def decode(utterance: Utterance, log_probs: Tensor) -> list[Hypothesis]:
        found = search.nbest(log_probs, wanted)
        reranked = rescore(found, search, reranker, args.lm_scale) if reranker else found
        if not reranked:
            say(f"warning: {utterance.id}: not rescored; {args.rescore} lacks its words")
        return (reranked or found)[: args.nbest or 1]

    results = source.results(decode, source.utterances, "decoding", threaded=not has_graph)
    for utterance, log_probs, found in results:
        lines += format_lines(utterance.id, found, args.nbest)
        if utterance.words is not None:
            heard.append((utterance.words, found))
        if args.ctm:
            with problems.of(utterance.id):
                best = aligner.align([log_probs], [found[0].text])[0] if aligner else found[0]
                shift = source.frame_shift(utterance)
                words = in_seconds(best.words, shift)
                times.append(outputs.Timed(utterance, len(log_probs) * shift, words, []))

    if lines:
        files.write_text(args.output, "".join(lines))
    if times:
        with problems.of(args.ctm):
            files.write_text(args.ctm, outputs.as_ctm(times))
    report_errors(heard, args.nbest)
    return problems.exit_status()
