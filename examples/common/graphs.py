"""HLG, the graph from a model's frames to words: building, saving and loading it."""

import contextlib
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import k2grad
from common.command import cause_of, say
from common.files import replacing
from common.grammars import Grammar
from common.tokens import Tokens, read_symbols

k2 = k2grad.get_backend()
_MARKER = re.compile(r"<.*>|\[.*\]|#\d+|!SIL")  # what a word table holds besides words
_MOST_TOKENS_OF_FULL_TOPOLOGY = 500  # which has an arc for every pair of tokens
_DIGEST = "words_sha256"  # in a saved dict. k2 loads it as one more attribute of the graph.


class Graph(NamedTuple):
    fsa: Any  # its lm_scores are the language model's part of its scores
    words: dict[int, str]


def spellings_of(words: Iterable[str], tokens: Tokens) -> dict[str, list[int]]:
    """Leaves out, with a warning, the words that the model cannot write."""
    spellings, faults = {}, []
    for word in (word for word in words if not _MARKER.fullmatch(word)):
        try:
            spellings[word] = tokens.spell(word)
        except ValueError as error:
            faults.append(str(error))
    if not spellings:
        raise ValueError("; ".join(["the graph would have no words", *faults[:1]]))
    if faults:
        say(f"warning: the graph leaves out {len(faults)} of the words; first, {faults[0]}")
    return spellings


def _lexicon(grammar: Grammar, tokens: Tokens) -> Any:
    """L, from tokens to words. Its labels beyond the tokens let L and G be determinized."""
    spellings, repeats = spellings_of(grammar.words.values(), tokens), Counter[tuple[int, ...]]()
    backoff = (len(tokens), grammar.backoff)
    arcs, after, num_ends = [(0, 0, *backoff)], 0, 1
    if tokens.separator is not None:
        # A word ends in state 1. The last needs no separator, so it can back off by state 2.
        arcs += [(state, 0, tokens.separator, 0) for state in (0, 1)]
        arcs += [(state, 2, *backoff) for state in (1, 2)]
        after, num_ends = 1, 3
    size = num_ends
    for label, word in grammar.words.items():
        if spelling := spellings.get(word):
            repeats[tuple(spelling)] += 1
            marked = [*spelling, len(tokens) + repeats[tuple(spelling)]]
            states = [0, *range(size, size + len(spelling)), after]
            size += len(spelling)
            outputs = [label] + [0] * len(spelling)
            arcs += zip(states[:-1], states[1:], marked, outputs, strict=True)
    arcs += [(state, size, -1, -1) for state in range(num_ends)]
    lines = [f"{source} {dest} {token} {word} 0" for source, dest, token, word in sorted(arcs)]
    return k2.Fsa.from_str("\n".join([*lines, str(size)]), acceptor=False)


def build_graph(grammar: Grammar, tokens: Tokens) -> Graph:
    spelled = k2.connect(k2.compose(_lexicon(grammar, tokens), k2.arc_sort(grammar.fsa)))
    spelled.aux_labels = spelled.aux_labels.masked_fill(spelled.aux_labels == grammar.backoff, 0)
    # This makes words share their first letters, so that the search has few states to keep.
    spelled = k2.connect(k2.determinize(k2.arc_sort(spelled)))
    spelled.labels = spelled.labels.masked_fill(spelled.labels >= len(tokens), 0)
    spelled = k2.arc_sort(k2.connect(k2.remove_epsilon(spelled)))
    topology = k2.ctc_topo(len(tokens) - 1, modified=len(tokens) > _MOST_TOKENS_OF_FULL_TOPOLOGY)
    fsa = k2.arc_sort(k2.connect(k2.compose(topology, spelled)))
    fsa.lm_scores = fsa.scores.clone()
    return Graph(fsa, grammar.words)


def own_table(path: Path) -> Path:
    """Where a saved graph's words go. A plain words.txt may be other graphs' table."""
    return path.with_suffix(".words.txt")


def default_table(path: Path) -> Path:
    return own_table(path) if own_table(path).exists() else path.with_name("words.txt")


def _digest_of(words: dict[int, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(words.items())).encode()).hexdigest()


def save_graph(graph: Graph, path: Path) -> None:
    lines = (f"{word} {i}\n" for i, word in sorted({0: "<eps>", **graph.words}.items()))
    # The graph is renamed first: it can tell old words from its own, and an old graph may not.
    with replacing(own_table(path)) as table, replacing(path) as scratch, _k2_names():
        table.write_bytes("".join(lines).encode())
        torch.save({**graph.fsa.as_dict(), _DIGEST: _digest_of(read_symbols(table))}, scratch)


def _k2_names() -> contextlib.AbstractContextManager[Any]:
    """Files name k2's classes, so the fallback stands in for k2 while it reads or writes one."""
    return contextlib.nullcontext() if k2.__name__ == "k2" else k2grad.fallback.install()


def _check_pair(path: Path, digest: str | None, table: Path, words: dict[int, str]) -> None:
    if digest is None or digest == _digest_of(words):
        return
    mismatch = f"{table}: these are not the words that {path} was saved with"
    if table.resolve() == default_table(path).resolve():
        raise ValueError(
            f"{mismatch}; was --save-hlg interrupted, or the table replaced? Save the graph "
            "again, or give --words a copy of the table to use it anyway"
        )
    say(f"warning: {mismatch}")


def load_graph(path: Path, table: Path, tokens: Tokens) -> Graph:
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([k2.RaggedTensor, k2.SymbolTable])
    with path.open("rb") as file, _k2_names():
        try:
            saved = torch.load(file, map_location="cpu")
            fsa = k2.Fsa.from_dict(saved)
            fsa = fsa[0] if fsa.shape == (1, None, None) else fsa
            outputs = fsa.aux_labels
        except Exception as error:  # a damaged pickle fails in many ways
            cause = cause_of(error).partition("\n")[0]
            raise ValueError(
                f"{path}: this is not a graph with aux_labels, from torch.save(HLG.as_dict()): "
                f"{cause}"
            ) from None
    if int(fsa.labels.max()) >= len(tokens):
        raise ValueError(
            f"{path}: the graph has label {int(fsa.labels.max())}, but there are {len(tokens)} "
            "tokens; was it built for another model?"
        )
    words = read_symbols(table)
    _check_pair(path, saved.get(_DIGEST), table, words)
    used = (outputs if isinstance(outputs, torch.Tensor) else outputs.values).unique().tolist()
    for missing in sorted(set(used) - {-1, 0} - set(words)):
        raise ValueError(f"{table}: no word has id {missing}, which {path} outputs")
    # An impossible arc stays so by its score. Scaling a -inf here too would make NaN.
    fsa.lm_scores = getattr(fsa, "lm_scores", fsa.scores).nan_to_num(neginf=0.0)
    return Graph(k2.arc_sort(fsa), words)
