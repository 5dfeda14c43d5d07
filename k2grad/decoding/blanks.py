"""Which of a model's columns is the blank."""

import re
from collections.abc import Sequence

import numpy as np

from k2grad.decoding.results import notify
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import as_int

_SURE = re.compile(r"|[<\[](blk|blank|ctc_blank)[>\]]", re.IGNORECASE)
_LIKELY = ("<pad>", "[pad]", "<eps>", "<epsilon>")
_POSSIBLE = re.compile(r"(?!.unk.$|<space>)(<.+>|\[.+\])|[-_ε∅]|blank", re.IGNORECASE)
_WRITING = re.compile(r"[^\W_]|[| ']|▁.*|<space>|.unk.", re.IGNORECASE)  # no blank, even at an end
_MAJORITY = 3  # the winner has this many times the frames of the next
_ADVICE = "name it with blank= or --blank"


def given_blank(symbols: Sequence[str], blank: int | str) -> int:
    """By name or by id. The id after the last token's is a column that has no name."""
    if isinstance(blank, str):
        if blank not in symbols:
            raise ValueError(f"the blank {blank!r} is not one of the tokens")
        return symbols.index(blank)
    index = as_int("blank", blank)
    if not -len(symbols) <= index <= len(symbols):
        raise ValueError(f"the blank is {index}, but there are {len(symbols)} tokens")
    return index + len(symbols) * (index < 0)


def is_fairseq(symbols: Sequence[str]) -> bool:
    """fairseq's blank is <s>, but a model tuned elsewhere keeps those tokens and uses <pad>."""
    return symbols[0] == "<s>"


def find_blank(symbols: Sequence[str], frames: Array | None) -> int:
    """By the names, and where they leave a doubt, by which token most often leads in the frames."""
    sure = [i for i, symbol in enumerate(symbols) if _SURE.fullmatch(symbol)]
    if len(sure) == 1:
        return sure[0]
    named = sure or [i for i, symbol in enumerate(symbols) if symbol.lower() in _LIKELY]
    named = sorted({*named, 0}) if is_fairseq(symbols) and not sure else named
    is_plain = len(named) == 1 and symbols[named[0]] != "<s>"
    choice, reason = named[0] if named else 0, "by its name and place"

    if frames is not None:
        possible = [i for i, symbol in enumerate(symbols) if _POSSIBLE.fullmatch(symbol)]
        if not named and not _WRITING.fullmatch(symbols[0]):
            possible.append(0)
        leads = np.bincount(frames.argmax(1), minlength=len(symbols))
        # A last token such as `ing` is more likely a piece of a word, unless it alone leads.
        leads_alone = leads[-1] > len(frames) / 2 and not leads[possible].any()
        is_piece = symbols[-1].isalnum() and not leads_alone
        if not named and not is_piece and not _WRITING.fullmatch(symbols[-1]):
            possible.append(len(symbols) - 1)
        rivals = np.unique([*named, *([] if sure else possible)] or [choice])
        votes = leads[rivals]
        second, first = np.sort(np.append(0, votes))[-2:]
        winner = int(rivals[votes.argmax()])
        if is_plain:  # other marks, such as [noise], may lead often too
            is_plain = leads[choice] > 0 or first <= len(frames) / 4
        elif first < _MAJORITY * second:
            tied = " or ".join(repr(symbols[i]) for i in rivals[np.argsort(-votes)[:2]])
            raise ValueError(f"the blank may be {tied}, and the frames do not tell; {_ADVICE}")
        if first and not is_plain:
            choice, reason = winner, f"as it leads in {first} of {len(frames)} frames"
    elif not is_plain and (sure or not is_fairseq(symbols)):
        raise ValueError("the tokens' names do not tell the blank; give blank= or log_probs=")
    if not is_plain:
        notify(f"took {symbols[choice]!r}, id {choice}, as the blank {reason}; if not, {_ADVICE}")
    return choice
