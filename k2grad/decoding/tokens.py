"""A CTC model's token set."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from k2grad.decoding.batches import Scores, normalized
from k2grad.decoding.blanks import find_blank, given_blank
from k2grad.decoding.spelling import WORD_PIECE, WORD_START, Letters
from k2grad.decoding.token_files import Tokenizer, read_tokens
from k2grad.runtime.checks import Integers, as_integers
from k2grad.text import FilePath

_SEPARATORS = ("|", "<space>", " ")


def _boundary_of(symbols: Sequence[str]) -> str | None:
    if any(symbol.startswith(WORD_START) for symbol in symbols):
        return WORD_START
    if any(symbol.startswith(WORD_PIECE) and symbol[2:].isalpha() for symbol in symbols):
        return WORD_PIECE
    return next((mark for mark in _SEPARATORS if mark in symbols), None)


class Tokens:
    """The C columns of a CTC model's output: their symbols, the blank, and where words end.

    Args:
        symbols: One for each column, in order.
        blank: Its symbol or its id. The id after the last symbol's adds a column with no name. By
            default it goes by the names, and then by `log_probs`; if there was a doubt, a warning
            says which was taken.
        boundary: The token between words, or the mark that starts their first tokens. By default
            it is `▁`, WordPiece's `##`, `|`, `<space>` or a space. With none, as in Chinese, each
            token is a word unless a vocabulary joins them.
        tokenizer: The model's own, such as sentencepiece's `encode_as_pieces` or Hugging Face's
            `tokenize`. An `Aligner` spells by it. With none, it allows every spelling.
        log_probs: (T, C): some of the model's output, to tell the blank by.

    Attributes:
        symbols: A list, in the columns' order.
        blank: The blank's id.
        boundary: The token or mark, or None.
        is_unspaced: Whether its text is written with no spaces, as Chinese is.

    Raises:
        ValueError: The blank or the boundary is not among the symbols, or nothing tells the blank.
        TypeError: A symbol is no string.

    Examples:
        >>> from k2grad.decoding import Tokens
        >>> tokens = Tokens([" ", "a", "b", ""])
        >>> tokens.blank, tokens.spell(["ab", "A"]), tokens.words_of([1, 1, 3, 1, 0, 2])
        (3, [1, 2, 0, 1, 0], ['aa', 'b'])
    """

    def __init__(
        self,
        symbols: Sequence[str],
        blank: int | str | None = None,
        *,
        boundary: str | None = None,
        tokenizer: Tokenizer | None = None,
        log_probs: Scores | None = None,
    ) -> None:
        if isinstance(symbols, str | dict) or not all(isinstance(x, str) for x in symbols):
            raise TypeError("symbols must be a list of strings; for a file, use Tokens.read")
        self.symbols = list(symbols)
        if not self.symbols:
            raise ValueError("there are no symbols")
        if blank is None:
            frames = None if log_probs is None else normalized(log_probs, len(symbols))
            blank = find_blank(self.symbols, frames)
        self.blank = given_blank(self.symbols, blank)
        self.symbols += ["<blk>"] * (self.blank == len(symbols))
        others = [symbol for i, symbol in enumerate(self.symbols) if i != self.blank]
        if boundary and not any(symbol.startswith(boundary) for symbol in others):
            raise ValueError(f"no token is, or starts with, the boundary {boundary!r}")
        self.boundary = boundary or _boundary_of(others)
        self.letters = Letters(self.symbols, self.blank, self.boundary, tokenizer)
        # Phones such as AH, and whole words, also have no boundary, but are written with spaces.
        has_names = any(re.fullmatch(r"[A-Za-z]\w+", x, re.ASCII) for x in others)
        has_ideographs = any(unicodedata.east_asian_width(x[0]) == "W" for x in others if x)
        self.is_unspaced = not self.boundary and (has_ideographs or not has_names)

    @classmethod
    def read(
        cls, path: FilePath, blank: int | str | None = None, *, log_probs: Scores | None = None
    ) -> "Tokens":
        """Reads the tokens from a file.

        Args:
            path: Lines of `token id`, or of one token each; a `.json` object of tokens and ids, or
                list of tokens; or, with its tokenizer, a `tokenizer.json` or a sentencepiece
                `.model`.
            blank: As for `Tokens`.
            log_probs: As for `Tokens`.

        Returns:
            The tokens.

        Raises:
            ValueError: The file is none of those, or an id is missing or repeated.
        """
        symbols, tokenizer = read_tokens(path)
        return cls(symbols, blank, tokenizer=tokenizer, log_probs=log_probs)

    def __len__(self) -> int:
        return len(self.symbols)

    def spell(self, words: Sequence[str]) -> list[int]:
        """Words -> a CTC target, in whichever case the tokens have.

        Args:
            words: A list of them.

        Returns:
            The ids, with the separator after every word if the model has one.

        Raises:
            ValueError: The tokens cannot spell a word.
        """
        words = words.split() if isinstance(words, str) else words
        ids = []
        for word in words:
            if not (spellings := self.letters.spellings(word)):
                raise ValueError(self.letters.fault(word))
            ids += spellings[0] + self.letters.pauses
        return ids

    def words_of(self, labels: Integers) -> list[str]:
        """(T,) labels, one for each frame -> the words that they say.

        Args:
            labels: A CTC path, in which repeats merge. Negative labels are padding.

        Returns:
            The words, in the tokens' own letters.

        Raises:
            IndexError: A label is past the last token.
        """
        path = as_integers("labels", labels).cpu().numpy().reshape(-1).astype(np.int64)
        said = path[(np.diff(path, prepend=-1) != 0) & (path >= 0)].tolist()
        gap = b"" if self.boundary else b" "
        return gap.join(self.letters.texts[i] for i in said).decode(errors="replace").split()
