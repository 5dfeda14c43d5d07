"""HLG, the graph from a model's frames to words: building, saving, loading and searching it."""

import contextlib
import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import torch

from k2grad import fallback
from k2grad.autograd.intersect import intersect_dense_pruned
from k2grad.autograd.scores import get_tot_scores
from k2grad.decoding.batches import Scores, normalized
from k2grad.decoding.decoder import language_model
from k2grad.decoding.hlg import compile_hlg
from k2grad.decoding.lexicon import speller_of
from k2grad.decoding.nbest import word_sequences
from k2grad.decoding.results import Hypothesis, Word, notify
from k2grad.decoding.saved import default_table, load_saved, own_table, replacing
from k2grad.decoding.tokens import Tokens
from k2grad.patching.switch import patch
from k2grad.runtime.k2_types import Fsa
from k2grad.selection import get_backend
from k2grad.text import FilePath, read_symbols

k2 = get_backend()
LATTICE_BEAMS, ACTIVE_STATES = (3.0, 8.0, 16.0), (30, 10000)
_DIGEST = "words_sha256"  # in a saved dict. k2 loads it as one more attribute of the graph.

# By k2's names, and by the fallback's, which a file has if it was saved without `install()`.
_CLASSES = {
    "_k2.ragged.RaggedTensor": k2.RaggedTensor,
    "k2.symbol_table.SymbolTable": k2.SymbolTable,
    "k2grad.fallback.ragged.RaggedTensor": k2.RaggedTensor,
    "k2grad.fallback.symbol_table.SymbolTable": k2.SymbolTable,
}


def _digest_of(words: dict[int, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(words.items())).encode()).hexdigest()


class Graph:
    """An HLG of the backend, `fsa`, with its `words` by id. Use it from one thread at a time."""

    def __init__(self, tokens: Tokens, fsa: Fsa, words: dict[int, str]) -> None:
        self.fsa, self.words, self._tokens = fsa, words, tokens
        self._scores, self._lm_scale = fsa.scores.clone(), 1.0

    @classmethod
    def build(
        cls,
        tokens: Tokens,
        arpa: FilePath | None = None,
        words: FilePath | list[str] | None = None,
        lexicon: FilePath | None = None,
        open_vocabulary: bool = False,
    ) -> "Graph":
        """From the arguments of a `Decoder`."""
        speller = speller_of(tokens, lexicon)
        model = language_model(speller, arpa, words)
        if arpa and model.unknown >= 0 and open_vocabulary and not lexicon:
            notify("a saved graph cannot spell out other words, so the vocabulary is closed")
        arcs = compile_hlg(model, speller, tokens.blank)
        with patch():
            fsa = k2.Fsa(torch.from_numpy(np.column_stack([*arcs[:3], arcs.scores.view(np.int32)])))
            fsa.aux_labels = torch.from_numpy(arcs.words)
            del arcs
            fsa = k2.arc_sort(fsa)
            fsa.aux_labels = k2.RaggedTensor(fsa.aux_labels[:, None]).remove_values_eq(0)
        fsa.lm_scores = fsa.scores.clone()
        return cls(tokens, fsa, dict(enumerate(model.words, 1)))

    @classmethod
    def load(cls, tokens: Tokens, path: FilePath, words: FilePath | None = None) -> "Graph":
        """From `torch.save(HLG.as_dict())`, and a table of words: by default, the one beside it."""
        usual = default_table(Path(path))
        table = Path(words or usual)
        try:
            with patch():
                saved = load_saved(Path(path), _CLASSES)
                fsa = k2.Fsa.from_dict(saved)
                fsa = k2.arc_sort(fsa[0] if fsa.shape == (1, None, None) else fsa)
            outputs = fsa.aux_labels
        except Exception as error:  # a damaged pickle fails in many ways
            if isinstance(error, OSError) and error.filename:
                raise
            raise ValueError(
                f"{path}: this is not a graph with aux_labels, from torch.save(HLG.as_dict()): "
                + str(error).strip().partition("\n")[0]
            ) from None
        if int(fsa.labels.max()) >= len(tokens):
            raise ValueError(
                f"{path}: the graph has label {int(fsa.labels.max())}, but there are "
                f"{len(tokens)} tokens; was it built for another model?"
            )
        symbols = read_symbols(table)
        if saved.get(_DIGEST) not in (None, _digest_of(symbols)):
            mismatch = f"{table}: these are not the words that {path} was saved with"
            if table.resolve() == usual.resolve():
                raise ValueError(
                    f"{mismatch}; was --save-hlg interrupted, or the table replaced? Save the "
                    "graph again, or give --words a copy of the table to use it anyway"
                )
            notify(mismatch)
        used = (outputs if isinstance(outputs, torch.Tensor) else outputs.values).unique().tolist()
        for missing in sorted(set(used) - {-1, 0} - set(symbols)):
            raise ValueError(f"{table}: no word has id {missing}, which {path} outputs")
        # An impossible arc stays so by its score. Scaling a -inf here too would make NaN.
        fsa.lm_scores = getattr(fsa, "lm_scores", fsa.scores).nan_to_num(neginf=0.0)
        return cls(tokens, fsa, symbols)

    def save(self, path: FilePath) -> None:
        """With its words beside it: HLG.words.txt for HLG.pt."""
        self._scale(1.0)
        lines = (f"{word} {i}\n" for i, word in sorted({0: "<eps>", **self.words}.items()))
        # Files name k2's classes, so the fallback stands in for k2 while it writes one.
        as_k2 = contextlib.nullcontext if k2.__name__ == "k2" else fallback.install
        # The graph is renamed first: it can tell old words from its own, and an old graph may not.
        with replacing(own_table(Path(path))) as table, replacing(Path(path)) as scratch, as_k2():
            table.write_bytes("".join(lines).encode())
            torch.save({**self.fsa.as_dict(), _DIGEST: _digest_of(read_symbols(table))}, scratch)

    def nbest(
        self, log_probs: Scores, n: int = 1, lm_scale: float = 0.5, beam: float = 20.0
    ) -> list[Hypothesis]:
        """(T, C) -> the n best word sequences within the beam. Their words have no times."""
        self._scale(lm_scale)
        frames = torch.from_numpy(normalized(log_probs, len(self._tokens)))
        blank = self._tokens.blank
        frames[:, [0, blank]] = frames[:, [blank, 0]]
        with patch():
            # Lattices grow fast with their beam, so take the narrowest that holds enough.
            for lattice_beam in [*(width for width in LATTICE_BEAMS if width < beam), beam]:
                lattice = self._lattice(frames, beam, lattice_beam)
                if n == 1:
                    lattice = k2.shortest_path(lattice, use_double_scores=True)
                best = [
                    Hypothesis([Word(self.words[i], 0.0, 0.0, 0.0) for i in labels], *scores)
                    for labels, *scores in itertools.islice(word_sequences(lattice), n)
                ]
                best = [found for found in best if found.score >= best[0].score - lattice_beam]
                if len(best) == n:
                    break
        return best

    def _scale(self, lm_scale: float) -> None:
        if lm_scale != self._lm_scale:
            self.fsa.scores = self._scores + (lm_scale - 1) * self.fsa.lm_scores
            self._lm_scale = lm_scale

    def _lattice(self, frames: torch.Tensor, beam: float, lattice_beam: float) -> Fsa:
        dense = k2.DenseFsaVec(frames[None], torch.tensor([[0, 0, len(frames)]]))
        # Where the audio stops within a word, a narrow beam can lose every path that may end.
        for width in (beam, 4 * beam, 16 * beam):
            lattice = intersect_dense_pruned(self.fsa, dense, width, lattice_beam, *ACTIVE_STATES)
            if get_tot_scores(lattice, True, log_semiring=False).isfinite().all():
                connected: Fsa = k2.connect(lattice)
                return connected
        raise ValueError(f"the search found no path through the graph in its {len(frames)} frames")
