"""Numbers each row's own classes from 0, so that a loss needs only their log-probabilities."""

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc.targets import fetch_ctc
from k2grad.runtime.devices import upload
from k2grad.runtime.operators import integer_operator


def _compact(
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    shape: list[int],
    is_static: bool,
    device: torch.device,
) -> tuple[Tensor, ...]:
    tokens, lengths, sizes, _, _ = fetch_ctc(shape, (targets, input_lengths, target_lengths, blank))
    (rows, frames, classes), room = shape, tokens.shape[-1]
    sizes, owners = sizes.astype(np.int64), np.arange(rows)
    is_token = np.arange(room) < (sizes[:, None] if tokens.ndim == 2 else room)
    # Counted from the blank, which so comes first in each row.
    shifted = (tokens[is_token].astype(np.int64) - blank) % classes
    keys = np.concatenate([owners * classes, owners.repeat(sizes) * classes + shifted])
    distinct, inverse = np.unique(keys, return_inverse=True)
    row_of = distinct // classes
    slots = np.arange(len(distinct)) - inverse[row_of]
    width = min(classes, room + 1) if is_static else slots.max(initial=0) + 1
    columns, renamed = np.full((rows, width), blank, np.int64), np.zeros(tokens.shape, np.int64)
    columns[row_of, slots], renamed[is_token] = (distinct + blank) % classes, slots[inverse[rows:]]
    labels = np.where(np.arange(frames) < lengths[:, None], np.int64(blank), np.int64(-1))
    on_host = map(torch.from_numpy, (renamed, lengths.astype(np.int64), sizes))
    return upload(columns, device), upload(labels, device), *on_host


def _fake(
    targets: Tensor, _: Tensor, __: Tensor, ___: int, shape: list[int], *rest: torch.device
) -> tuple[Tensor, ...]:
    (rows, frames, classes), device = shape, rest[-1]
    widths = torch.sym_min(classes, targets.shape[-1] + 1), frames
    return (
        *(torch.empty((rows, x), dtype=torch.int64, device=device) for x in widths),
        *(torch.empty(x, dtype=torch.int64, device="cpu") for x in (targets.shape, rows, rows)),
    )


# What `ctc_arguments` returns, for (N, T, C) -> each row's classes (N, K), padded with the blank;
# the blank in each real frame (N, T), and else -1; and the three tensors anew, with the blank as 0.
compact_targets = integer_operator(
    "_ctc_compact(Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "SymInt[] shape, bool is_static, Device device) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _compact,
    _fake,
)
