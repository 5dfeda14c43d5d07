"""Transcribes speech with a CTC model, through a word list, an ARPA model or a saved graph.

With none of those, it takes each frame's best token. It prints lines of `id words`, and the word
error rate where there are transcripts.
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

import k2grad
from common import command, files, graphs, inputs
from common.command import count, positive, say, weight
from common.grammars import Rescorer, read_arpa, read_word_list, word_loop
from common.nbest import word_sequences
from common.scoring import ErrorRate
from common.tokens import Tokens

k2 = k2grad.get_backend()
LATTICE_BEAMS, ACTIVE_STATES, RESCORED = (3.0, 8.0, 16.0), (30, 10000), 50


class Hypothesis(NamedTuple):
    words: list[str]
    score: float
    lm_score: float  # before --lm-scale


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs.add_arguments(parser)
    add = parser.add_argument_group("graph").add_argument
    add("--words", type=Path, help="a list of words, one a line; with --hlg, its words.txt")
    add("--arpa", type=Path, help="an n-gram model, gzipped or not")
    add("--hlg", type=Path, help="a saved HLG.pt, with HLG.words.txt or words.txt beside it")
    add("--save-hlg", type=Path, metavar="HLG.pt", help="save the graph, and HLG.words.txt")
    add = parser.add_argument_group("search").add_argument
    add("--beam", type=positive, default=20.0, help="the search beam (default: %(default)s)")
    add("--lm-scale", type=weight, default=0.5, help="the language models' weight (default: 0.5)")
    add("--nbest", type=count, metavar="N", help="print up to N lines of `id rank score words`")
    add("--rescore", type=Path, metavar="ARPA", help=f"rerank the best {RESCORED}, or N if more")
    parser.add_argument("-o", "--output", type=Path, help="write here and not to stdout")
    args = parser.parse_args(argv)
    if args.arpa and (args.words or args.hlg):
        parser.error("--arpa makes the whole graph, so it cannot go with --words or --hlg")
    if (args.nbest or args.rescore or args.save_hlg) and not (args.words or args.arpa or args.hlg):
        parser.error("--nbest, --rescore and --save-hlg need a graph: --words, --arpa or --hlg")
    if args.hlg and not args.words:
        args.words = graphs.default_table(args.hlg)
    return args


def make_graph(args: argparse.Namespace, tokens: Tokens) -> graphs.Graph | None:
    if args.hlg:
        graph = graphs.load_graph(args.hlg, args.words, tokens)
    elif args.arpa:
        graph = graphs.build_graph(read_arpa(args.arpa), tokens)
    elif args.words:
        spellings = graphs.spellings_of(read_word_list(args.words), tokens)
        distinct = {tuple(spelling): word for word, spelling in reversed(spellings.items())}
        graph = graphs.build_graph(word_loop(sorted(distinct.values())), tokens)
    else:
        return None
    if args.save_hlg:
        graphs.save_graph(graph, args.save_hlg)
    graph.fsa.scores = graph.fsa.scores + (args.lm_scale - 1) * graph.fsa.lm_scores
    return graph


def make_lattice(fsa: Any, log_probs: torch.Tensor, beam: float, lattice_beam: float) -> Any:
    dense = k2.DenseFsaVec(log_probs[None], torch.tensor([[0, 0, len(log_probs)]]))
    # Where the audio stops within a word, a narrow beam can lose every path that may end.
    for width in (beam, 4 * beam, 16 * beam):
        lattice = k2grad.intersect_dense_pruned(fsa, dense, width, lattice_beam, *ACTIVE_STATES)
        if k2grad.get_tot_scores(lattice, True, log_semiring=False).isfinite().all():
            return k2.connect(lattice)
    raise ValueError(f"the search found no path through the graph in its {len(log_probs)} frames")


def search(graph: graphs.Graph, log_probs: torch.Tensor, beam: float, n: int) -> list[Hypothesis]:
    """The n best word sequences, of those within the beam."""
    # Lattices grow fast with their beam, so take the narrowest that holds enough.
    for lattice_beam in [*(width for width in LATTICE_BEAMS if width < beam), beam]:
        lattice = make_lattice(graph.fsa, log_probs, beam, lattice_beam)
        if n == 1:
            lattice = k2.shortest_path(lattice, use_double_scores=True)
        best = list(itertools.islice(word_sequences(lattice), n))
        best = [found for found in best if found.score >= best[0].score - lattice_beam]
        if len(best) == n:
            break
    return [Hypothesis([graph.words[i] for i in labels], *scores) for labels, *scores in best]


def rescore(first: list[Hypothesis], rescorer: Rescorer, lm_scale: float) -> list[Hypothesis]:
    """Puts the second language model's scores in the place of the first's, where it has any."""
    lm_scores = rescorer.log_probs([hypothesis.words for hypothesis in first]).tolist()
    second = [
        Hypothesis(old.words, old.score + lm_scale * (new - old.lm_score), new)
        for old, new in zip(first, lm_scores, strict=True)
        if new > -math.inf
    ]
    return sorted(second, key=lambda hypothesis: -hypothesis.score)


def format_lines(name: str, found: list[Hypothesis], nbest: int | None) -> list[str]:
    if nbest is None:
        return [" ".join([name, *found[0].words]) + "\n"]
    ranked = enumerate(found, 1)
    return [f"{name}\t{rank}\t{x.score:.3f}\t{' '.join(x.words)}\n" for rank, x in ranked]


def main(argv: list[str] | None = None) -> int:
    args, problems = parse_arguments(argv), command.Problems()
    source = inputs.Inputs(args, args.output, problems)
    read = [*source.files, args.words, args.arpa, args.hlg, args.rescore]
    saved_words = args.save_hlg and graphs.own_table(args.save_hlg)
    files.check_outputs([args.output, args.save_hlg, saved_words], read)
    wanted = max(args.nbest or 1, RESCORED if args.rescore else 1)
    lines, errors, oracle = [], ErrorRate(), ErrorRate()

    with k2grad.patch():
        graph = make_graph(args, source.tokens)
        rescorer = Rescorer(args.rescore) if args.rescore else None
        for utterance in command.progress(source.utterances, "decoding"):
            with problems.of(utterance.id):
                log_probs = source.log_probs(utterance)
                if graph is None:
                    found = [Hypothesis(source.tokens.words_of(log_probs.argmax(1)), 0.0, 0.0)]
                else:
                    found = search(graph, log_probs, args.beam, wanted)
                reranked = rescore(found, rescorer, args.lm_scale) if rescorer else found
                if not reranked:
                    say(f"warning: {utterance.id}: not rescored; {args.rescore} lacks its words")
                found = (reranked or found)[: args.nbest or 1]
                lines += format_lines(utterance.id, found, args.nbest)
                if utterance.words is not None:
                    errors.add(utterance.words, found[0].words)
                    oracle.add(utterance.words, *(hypothesis.words for hypothesis in found))

    if lines:
        files.write_text(args.output, "".join(lines))
    if errors.counts:
        say(f"word error rate: {errors}")
    if errors.counts and args.nbest:
        say(f"oracle error rate of the {args.nbest} best: {oracle}")
    return problems.exit_status()


if __name__ == "__main__":
    command.run(main)
