"""G, the acceptor of word sequences: from a word list, or from an ARPA model."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import k2grad
from common.command import say
from common.files import read_fields, read_text
from common.tokens import read_symbols
from k2grad.text import table_fields

k2 = k2grad.get_backend()
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-inf"


class Grammar(NamedTuple):
    fsa: Any
    words: dict[int, str]
    backoff: int  # the label of the backoff arcs, which is no word


def read_word_list(path: Path) -> list[str]:
    """A word a line, or a table of `word id` such as k2's words.txt."""
    lines = [(n, fields) for n, fields in read_fields(path) if not fields[0].startswith("#")]
    for number, fields in lines:
        if len(fields) > 2 or not all(map(str.isdecimal, fields[1:])):
            raise ValueError(f"{path}: line {number} must be one word, not {' '.join(fields)!r}")
    if not lines:
        raise ValueError(f"{path}: it holds no words")
    return list(dict.fromkeys(fields[0] for _, fields in lines))


def word_loop(words: list[str]) -> Grammar:
    """Any sequence of the words, at no cost: log(1 / words) would make a long list drop some."""
    loops = [f"0 0 {i} 0" for i in range(1, len(words) + 1)]
    fsa = k2.Fsa.from_str("\n".join([*loops, "0 1 -1 0", "1"]))
    return Grammar(fsa, dict(enumerate(words, 1)), len(words) + 1)


def _checked_arpa(path: Path) -> str:
    """The text, with the faults named that kaldilm would read as zeros."""
    lines, order = read_text(path).split("\n"), 0
    is_number = re.compile(_NUMBER, re.ASCII | re.IGNORECASE).fullmatch
    for number, line in enumerate(lines, 1):
        fields = table_fields(line)
        if fields and fields[0].startswith("\\"):
            section = re.fullmatch(r"\\(\d+)-grams:", fields[0])
            order = int(section[1]) if section else 0
        elif order and fields and not all(map(is_number, [fields[0], *fields[order + 1 :]])):
            raise ValueError(f"{path}: line {number} is not a {order}-gram with scores: {line!r}")
        # kaldilm refuses -inf, for which ARPA's custom is -99.
        lines[number - 1] = " ".join(
            "-99" if field.lower() == "-inf" and not 0 < i <= order else field
            for i, field in enumerate(fields)
        )
    if "\\data\\" not in lines:
        raise ValueError(f"{path}: this is not an ARPA model, which has a line \\data\\")
    return "\n".join(lines) + "\n"


def read_arpa(path: Path) -> Grammar:
    import kaldilm

    with tempfile.TemporaryDirectory() as folder:
        arpa, table = Path(folder, "lm.arpa"), Path(folder, "words.txt")
        arpa.write_bytes(_checked_arpa(path).encode())
        # In a process of its own, which kaldilm aborts on a bad file.
        options = ["--disambig-symbol=#0", f"--write-symbol-table={table}", os.fspath(arpa)]
        done = subprocess.run(
            [sys.executable, "-m", kaldilm.__name__, *options],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            cause = done.stderr.rpartition("[E]")[2].strip()
            raise ValueError(f"{path}: kaldilm cannot read it as an ARPA model: {cause}")
        words = read_symbols(table)
    for warning in re.findall(r"\[W\] *(.*)", done.stderr):
        say(f"warning: {path}: {warning}")
    if not re.search(r"^\d+(\t\S+)?$", done.stdout, re.MULTILINE):
        raise ValueError(f"{path}: no sentence can end, since the model has no </s>")
    fsa = k2.Fsa.from_openfst(done.stdout.strip(), acceptor=False)
    del fsa.aux_labels
    backoff = next(i for i, word in words.items() if word == "#0")
    return Grammar(k2.arc_sort(fsa), words, backoff)


class Rescorer:
    """Scores whole sentences with an ARPA model. As in k2's recipes, backoff is an epsilon."""

    def __init__(self, path: Path) -> None:
        fsa, words, backoff = read_arpa(path)
        fsa.labels = fsa.labels.masked_fill(fsa.labels == backoff, 0)
        self._fsa = k2.create_fsa_vec([k2.arc_sort(fsa)])
        self._ids = {word.casefold(): i for i, word in words.items()}
        self._ids.update({word: i for i, word in words.items()})
        self._unknown = self._ids.get("<unk>", len(words))

    def log_probs(self, sentences: list[list[str]]) -> Tensor:
        """-inf for a sentence with a word that the model lacks, unless it has <unk>."""
        ids = [
            [self._ids.get(word) or self._ids.get(word.casefold(), self._unknown) for word in words]
            for words in sentences
        ]
        chains = k2.add_epsilon_self_loops(k2.linear_fsa(ids))
        pairing = torch.zeros(len(ids), dtype=torch.int32)
        matched = k2.intersect_device(self._fsa, chains, pairing, sorted_match_a=True)
        return k2grad.get_tot_scores(matched, True, log_semiring=False)
