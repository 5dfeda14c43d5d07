"""Reads a model's tokens: from a table, from JSON, or from a tokenizer's own file."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from k2grad.text import FilePath, read_text, symbol_table

Tokenizer: TypeAlias = Callable[[str], Sequence[str]]
"""A function from a word to the symbols of its tokens."""

# Stand-ins that a table's reader takes for symbols. No text file holds a NUL.
_SPACE, _NOTHING = "\0space", "\0nothing"


def read_tokens(path: FilePath) -> tuple[list[str], Tokenizer | None]:
    suffix = Path(path).suffix.lower()
    if suffix == ".model":
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor(model_proto=Path(path).read_bytes() or b"?")
        except (RuntimeError, ValueError):
            raise ValueError(f"{path}: this is not a sentencepiece model") from None
        return model.id_to_piece(list(range(len(model)))), model.encode_as_pieces
    text = read_text(path)
    table, tokenizer = _from_json(path, text) if suffix == ".json" else (_table(path, text), None)
    # k2's tables end with #0, #1 and so on, which only graphs use.
    ids = [i for i, symbol in table.items() if not re.fullmatch(r"#\d+", symbol)]
    for missing in sorted(set(range(max(len(ids), 2))) - set(ids)):
        raise ValueError(f"{path}: no token has id {missing}")
    return [table[i] for i in range(len(ids))], tokenizer


def _has_mark(names: Iterable[str]) -> bool:
    return any(name.strip() in (_SPACE, "|", "<space>") or "▁" in name for name in names)


def _table(path: FilePath, text: str) -> dict[int, str]:
    """An id alone on its line is a space's or the empty token's, which editors make look alike."""
    if not re.search(r"^[ \t]*[^ \t\n]+[ \t]+\d+[ \t]*$", text, re.MULTILINE):
        # In a bare list, one line of one space is a token, unless words have another mark.
        lines = text.split("\n")
        if lines.count(" ") == 1 and not _has_mark(lines):
            lines[lines.index(" ")] = _SPACE
        text = "\n".join(lines)
    else:
        text = re.sub(r"^ [ \t]+(?=\d+[ \t]*$)", f"{_SPACE} ", text, flags=re.MULTILINE)
        text = re.sub(r"^[ \t]*(?=\d+[ \t]*$)", f"{_NOTHING} ", text, flags=re.MULTILINE)
    table = symbol_table(path, text)
    names = {symbol.lower() for symbol in table.values()}
    has_blank = bool(names & {"<blk>", "<blank>", "<pad>", "[pad]", "<eps>"})
    meant = {_SPACE: " ", _NOTHING: " " if has_blank and not _has_mark(names) else ""}
    return {i: meant.get(symbol, symbol) for i, symbol in table.items()}


def _from_json(path: FilePath, text: str) -> tuple[dict[int, str], Tokenizer | None]:
    try:
        content: Any = json.loads(text)
        if isinstance(content, dict) and isinstance(content.get("model"), dict):
            import tokenizers

            model = tokenizers.Tokenizer.from_str(text)
            model.no_padding()
            table = {i: symbol for symbol, i in model.get_vocab().items()}
            return table, lambda word: model.encode(word, add_special_tokens=False).tokens
        if isinstance(content, dict) and isinstance(content.get("labels"), list):
            content = content["labels"]  # pyctcdecode's alphabet.json
        if isinstance(content, list):
            return {i: symbol + "" for i, symbol in enumerate(content)}, None
        return {int(i): symbol for symbol, i in content.items()}, None
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(
            f"{path}: this is not a JSON object of tokens and their ids, a list of tokens, "
            f"or a tokenizer.json: {error}"
        ) from None
