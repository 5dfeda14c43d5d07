import doctest
import gzip
import re

import pytest

from k2grad import fallback
from k2grad.decoding import Tokens
from k2grad.fallback.graphs import symbol_table
from k2grad.text import read_fields, read_symbols
from support import k2

TEXT, TABLE = "<blk> 0\né 1\n猫 2\n", {0: "<blk>", 1: "é", 2: "猫"}


def read_table(path, backend=fallback):
    table = backend.SymbolTable.from_file(path)
    return {i: table[i] for i in table.ids}


both_readers = pytest.mark.parametrize("read", [read_table, read_symbols])


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


SAVED = {
    "clean": TEXT,
    "mark": "\ufeff" + TEXT,
    "utf-16-le": ("\ufeff" + TEXT).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode()),
    "gzipped utf-16": gzip.compress(TEXT.encode("utf-16")),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "crcrlf": TEXT.replace("\n", "\r\r\n"),
    "blanks": TEXT.replace("\n", " \t\n\n\u3000\n "),
    "tabs": TEXT.replace(" ", "\t"),
    "no last newline": TEXT.rstrip(),
    "dos end": TEXT + "\x1a",
}


@both_readers
@pytest.mark.parametrize("form", SAVED)
def test_a_table_however_it_was_saved(saved, read, form):
    assert read(saved(SAVED[form])) == TABLE


@both_readers
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a 1\ré 2\r".encode("latin-1"), "line 2 is not UTF-8"),
        (b"\xef\xbb\xbfa 1\n\xe9 2\n", "line 2 is not UTF-8"),
        ("上 1\nb 2".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        ("a 1\nb 2\n".encode("utf-16-le"), "UTF-8"),
        (gzip.compress(b"a 1\n", mtime=0)[:-4], "compression is damaged"),
        ("a 1\r\r\nb\r\r\n", "line 2 ('b') must be a symbol and an id"),
        ("a 1\r\r 2\r", "line 3 (' 2') must be a symbol and an id"),
        ("a 1\nb -2", "line 2 ('b -2') must be a symbol and an id"),
        ("a 1\nb c 2", "line 2 ('b c 2') must be a symbol and an id"),
        ("a 1\nb 1", "line 2"),
    ],
)
def test_a_bad_table_is_named_once_with_its_fault(saved, read, content, cause):
    path = saved(content)
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        read(path)
    assert str(caught.value).count(str(path)) == 1


@both_readers
@pytest.mark.parametrize("symbol", ["\xa0", "\u3000", "\x85", "\u2028", "a\xa0b", "a\u3000", "7"])
def test_only_spaces_and_tabs_end_a_symbol(saved, read, symbol):
    assert read(saved(f"<eps> 0\n{symbol} 1\n")) == {0: "<eps>", 1: symbol}


@both_readers
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_first_symbol_can_look_like_the_mark(saved, read, encoding):
    assert read(saved("\ufeff 0\na 1".encode(encoding))) == {0: "\ufeff", 1: "a"}


@pytest.mark.parametrize(
    ("line", "symbol"),
    [
        *((line, "a") for line in ("a\u30001", "a 1\xa0", "\x0c a 1", "a +1", "a \uff11")),
        *((f"{symbol} 1", symbol) for symbol in ("\0", "a\0", "\x1a", "e\u0301", "#0")),
    ],
)
def test_symbol_table_reads_what_k2_reads(saved, line, symbol):
    path, expected = saved(f"{line}\n\ufeff 2\n"), {0: "<eps>", 1: symbol, 2: "\ufeff"}
    assert read_table(path) == read_table(path, k2) == expected


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("a\n\n\u3000\n 7 \n", {0: "a", 1: "\u3000", 2: "7"}),
        ("a 1\na 1\n", {1: "a"}),
        ("a 1\na 2\n", {1: "a", 2: "a"}),
    ],
)
def test_only_decoding_takes_bare_lists_and_repeats(saved, text, table):
    assert read_symbols(saved(text)) == table
    with pytest.raises(ValueError, match="line"):
        read_table(saved(text))


def test_decoding_composes_accents_and_reads_joined_files(saved):
    path = saved("\ufeff<blk> 0\r\n\ufeffe\u0301 1\r\n")
    assert Tokens.read(path).symbols == ["<blk>", "é"]
    assert read_fields(path) == [(1, ["<blk>", "0"]), (2, ["é", "1"])]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_graph_counts_its_lines_however_they_end(end):
    assert fallback.Fsa.from_str(f"\ufeff0 1 -1 0.5{end}1").scores.tolist() == [0.5]
    with pytest.raises(ValueError, match="line 3"):
        fallback.Fsa.from_str(end.join(["0 1 -1 0.5", "", "x"]))


def test_the_docstring_example():
    result = doctest.testmod(symbol_table)
    assert result.attempted and not result.failed


def test_a_vocabulary_with_an_infinite_id_is_named(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": Infinity}')
    with pytest.raises(ValueError, match=r"vocab\.json: this is not a JSON object of tokens"):
        Tokens.read(tmp_path / "vocab.json")


def test_a_binary_file_is_named_so_though_its_first_bytes_are_not_zero(tmp_path):
    (path := tmp_path / "G.fst").write_bytes(b"\xd6\xfd\xb2\x7e\x06\0\0\0vector")
    with pytest.raises(ValueError, match="not a text file"):
        read_fields(path)
