"""lhotse manifests, entry by entry, so that a bad one does not lose the rest."""

import argparse
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from k2grad.cli.speech.command import Problems
from k2grad.text import read_text

if TYPE_CHECKING:
    from lhotse import Recording, SupervisionSegment
    from lhotse.cut import Cut

SUFFIXES = (".jsonl", ".json", ".yaml")
# lhotse's other kinds hold pickles, or Kaldi's paths, which can be commands.
_PLAIN_STORAGE = re.compile(r"\w*(lilcom|numpy|npy)\w*|pillow_files|shar")
# lhotse gives a shell the path of a .sph file bare, and that of an .opus file in single quotes.
_REACHES_A_SHELL = re.compile(r"pipe:|^(?=.*[^\w@%+=:,./-]).*\.sph|^(?=.*').*\.opus", re.I | re.S)


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def _entries(path: Path) -> list[tuple[str, object]]:
    text = read_text(path)
    if format_of(path) == ".jsonl":
        lines = enumerate(text.split("\n"), 1)
        return [(f"line {number}", line) for number, line in lines if line.strip()]
    import yaml

    entries = json.loads(text) if format_of(path) == ".json" else yaml.safe_load(text)
    if not isinstance(entries, list):
        raise ValueError("this is not a lhotse manifest, which is a list")
    return [(f"entry {number}", entry) for number, entry in enumerate(entries, 1)]


def add_commands_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--allow-commands",
        action="store_true",
        help="let a manifest name shell commands, pickles or Kaldi's archives as its sources",
    )


def _can_run_code(value: object) -> bool:
    """At any depth, since a cut's tracks and a transform's impulse response have sources too."""
    if not isinstance(value, dict):
        return isinstance(value, list | tuple) and any(map(_can_run_code, value))
    places = (str(value.get(key)) for key in ("source", "storage_path", "storage_key"))
    return (
        value.get("type") == "command"
        or any(map(_REACHES_A_SHELL.search, places))
        or not _PLAIN_STORAGE.fullmatch(str(value.get("storage_type", "shar")))
        or any(map(_can_run_code, value.values()))
    )


def _parse(entry: object, allow_commands: bool) -> "Cut | Recording | SupervisionSegment":
    from lhotse import Recording, SupervisionSegment
    from lhotse.cut import Cut
    from lhotse.serialization import deserialize_item

    try:
        entry = json.loads(entry) if isinstance(entry, str) else entry
        if not allow_commands and _can_run_code(entry):
            raise ValueError("reading it could run code; if you trust it, give --allow-commands")
        item = deserialize_item(entry)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON: {error.msg} at column {error.colno}") from None
    except (TypeError, KeyError, AttributeError, AssertionError) as error:
        raise ValueError(f"this is not a lhotse cut, recording or supervision: {error}") from None
    if not isinstance(item, Cut | Recording | SupervisionSegment):
        raise ValueError(f"this is a {type(item).__name__}, not a cut, recording or supervision")
    return item


def read_cuts(paths: list[Path], problems: Problems, allow_commands: bool = False) -> list["Cut"]:
    """The cuts, and one more for each recording, with its supervisions from any of the files."""
    from lhotse import Recording, SupervisionSegment

    items = []
    for path in paths:
        with problems.of(path):
            entries = _entries(path)
            if not entries:
                raise ValueError("the manifest is empty")
            for place, entry in entries:
                with problems.of(f"{path}, {place}"):
                    items.append(_parse(entry, allow_commands))

    cuts = [x for x in items if not isinstance(x, Recording | SupervisionSegment)]
    whole = {x.id: x.to_cut() for x in items if isinstance(x, Recording)}
    supervisions = [x for x in items if isinstance(x, SupervisionSegment)]
    if supervisions and not whole:
        problems.add("supervisions", "they hold no audio; give the recordings' manifest too")
        return cuts
    for supervision in supervisions:
        if supervision.recording_id in whole:
            whole[supervision.recording_id].supervisions.append(supervision)
        else:
            problems.add(supervision.id, f"no manifest has recording {supervision.recording_id!r}")
    return cuts + [cut for cut in whole.values() if cut.supervisions or not supervisions]
