"""Writes graphs in k2's and OpenFst's text formats."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.fallback.tensors.shape import bracketed
from k2grad.runtime.arrays import Array
from k2grad.runtime.k2_types import Fsa


def _digits(scores: Array, exact: bool) -> Iterator[str]:
    """Many scores repeat, so each is written out once. Their bits tell -0 from 0."""
    distinct = [*dict.fromkeys(bits := scores.view(np.int32).tolist())]
    values = np.array(distinct, np.int32).view(np.float32)
    texts = [str(x).removesuffix(".0") if exact else f"{x:g}" for x in values]
    return map(dict(zip(distinct, texts, strict=True)).__getitem__, bits)


def _lines(fsa: Fsa, openfst: bool, extras: Sequence[Any], exact: bool) -> str:
    if len(fsa.shape) != 2:
        raise ValueError("only a single Fsa has a text form; index the FsaVec")
    if not fsa.num_arcs:
        return ""
    scores, columns = fsa.scores.numpy(force=True), fsa.arcs.values().cpu().numpy().T[:3].tolist()
    for extra in extras:
        is_plain = isinstance(extra, Tensor) and extra.dim() == 1
        columns.append(extra.tolist() if is_plain else map(bracketed, extra.tolist()))
    columns.append(_digits(-scores if openfst else scores, exact))
    fields, width = [None] * (len(columns) * len(scores)), len(columns)
    for i, column in enumerate(columns):
        fields[i::width] = column
    line = "%s " * (width - 1) + "%s\n"
    if openfst:
        final = "%s " + "%.0s" * (width - 2) + "%s\n"  # shows only the source and the cost
        return "".join([final if label == -1 else line for label in columns[2]]) % tuple(fields)
    return line * len(scores) % tuple(fields) + f"{fsa.arcs.dim0() - 1}\n"


def _label_attributes(fsa: Fsa) -> list[Any]:
    values = [value for _, value in sorted(fsa.named_tensor_attr(include_scores=False))]
    tensors = [v for v in values if isinstance(v, Tensor) and v.dtype == torch.int32]
    return tensors + [v for v in values if not isinstance(v, Tensor)]


def to_str(fsa: Fsa, openfst: bool = False) -> str:
    """Write a single Fsa as text that `Fsa.from_str` can read.

    Each arc's label is followed by its int32 attributes and then its ragged ones, each group in the
    order of their names. The score comes last, in the shortest digits that read back to the same
    bits.

    Args:
        fsa: A single Fsa.
        openfst: Whether to use OpenFst's format, in which scores are negated into costs, and a
            final arc becomes a line `state cost` without its attributes.

    Returns:
        The text, which is empty if there are no arcs.

    Raises:
        ValueError: If `fsa` is an FsaVec.
    """
    return _lines(fsa, openfst, _label_attributes(fsa), exact=True)


def to_str_simple(fsa: Fsa, openfst: bool = False) -> str:
    """Write a single Fsa as short text, with scores to six digits.

    Of the attributes, only `aux_labels` is written, and only if it is not ragged.

    Args:
        fsa: A single Fsa.
        openfst: Whether to use OpenFst's format, as in `to_str`.

    Returns:
        The text, which is empty if there are no arcs.

    Raises:
        ValueError: If `fsa` is an FsaVec.
    """
    outputs = getattr(fsa, "aux_labels", None)
    return _lines(fsa, openfst, [outputs] if isinstance(outputs, Tensor) else [], exact=False)


def describe(fsa: Fsa, openfst: bool) -> str:
    def body(graph: Fsa) -> str:
        return _lines(graph, openfst, _label_attributes(graph), exact=False)

    if len(fsa.shape) == 2:
        text = "k2.Fsa: " + body(fsa)
    else:
        text = "k2.FsaVec: \n" + "".join(
            f"FsaVec[{i}]: {body(fsa[i])}" for i in range(fsa._arcs.dim0())
        )
    attributes = [*fsa.named_tensor_attr(include_scores=False)]
    attributes += [item for item in fsa.named_non_tensor_attr() if item[0] != "labels_sym"]
    listed = "".join(f"\n{name}: {value}" for name, value in attributes)
    return f"{text}properties_str = {fsa.properties_str}.{listed}"
