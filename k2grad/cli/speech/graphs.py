"""HLG, the graph from a model's frames to words: building, saving and loading it."""

import argparse
import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import k2grad
from k2grad.cli.speech.command import cause_of, say
from k2grad.cli.speech.files import default_table, own_table, replacing
from k2grad.cli.speech.saved import load_saved
from k2grad.decoding.decoder import language_model
from k2grad.decoding.hlg import compile_hlg
from k2grad.decoding.lexicon import speller_of
from k2grad.decoding.tokens import Tokens
from k2grad.text import read_symbols

k2 = k2grad.get_backend()
_DIGEST = "words_sha256"  # in a saved dict. k2 loads it as one more attribute of the graph.

# By k2's names, and by the fallback's, which a file has if it was saved without `install()`.
_CLASSES = {
    "_k2.ragged.RaggedTensor": k2.RaggedTensor,
    "k2.symbol_table.SymbolTable": k2.SymbolTable,
    "k2grad.fallback.ragged.RaggedTensor": k2.RaggedTensor,
    "k2grad.fallback.symbol_table.SymbolTable": k2.SymbolTable,
}


class Graph(NamedTuple):
    fsa: Any  # its lm_scores are the language model's part of its scores
    words: dict[int, str]


def build_graph(args: argparse.Namespace, tokens: Tokens) -> Graph:
    speller = speller_of(tokens, args.lexicon)
    model = language_model(speller, args.arpa, args.words)
    if args.arpa and model.unknown >= 0 and not (args.closed_vocabulary or args.lexicon):
        say("warning: a saved graph cannot spell out other words, so the vocabulary is closed")
    arcs = compile_hlg(model, speller, tokens.blank)
    fsa = k2.Fsa(torch.from_numpy(np.column_stack([*arcs[:3], arcs.scores.view(np.int32)])))
    fsa.aux_labels = torch.from_numpy(arcs.words)
    del arcs
    fsa = k2.arc_sort(fsa)
    fsa.aux_labels = k2.RaggedTensor(fsa.aux_labels[:, None]).remove_values_eq(0)
    fsa.lm_scores = fsa.scores.clone()
    return Graph(fsa, dict(enumerate(model.words, 1)))


def _digest_of(words: dict[int, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(words.items())).encode()).hexdigest()


def save_graph(graph: Graph, path: Path) -> None:
    lines = (f"{word} {i}\n" for i, word in sorted({0: "<eps>", **graph.words}.items()))
    # The graph is renamed first: it can tell old words from its own, and an old graph may not.
    with replacing(own_table(path)) as table, replacing(path) as scratch, _k2_names():
        table.write_bytes("".join(lines).encode())
        torch.save({**graph.fsa.as_dict(), _DIGEST: _digest_of(read_symbols(table))}, scratch)


def _k2_names() -> contextlib.AbstractContextManager[Any]:
    """Files name k2's classes, so the fallback stands in for k2 while it writes one."""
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
    try:
        saved = load_saved(path, _CLASSES)
        fsa = k2.Fsa.from_dict(saved)
        fsa = fsa[0] if fsa.shape == (1, None, None) else fsa
        outputs = fsa.aux_labels
    except Exception as error:  # a damaged pickle fails in many ways
        if isinstance(error, OSError) and error.filename:
            raise
        raise ValueError(
            f"{path}: this is not a graph with aux_labels, from torch.save(HLG.as_dict()): "
            + cause_of(error).partition("\n")[0]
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
