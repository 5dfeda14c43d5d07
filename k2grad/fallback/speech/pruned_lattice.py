"""A pruned transducer's band as a lattice."""

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import arcs_from_sizes
from k2grad.fallback.graphs.fsa import adopt
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.ops.transducer import checks
from k2grad.runtime.checks import check_floats


def pruned_ranges_to_lattice(
    ranges: Tensor, frames: Tensor, symbols: Tensor, logits: Tensor
) -> tuple[RaggedArc, Tensor]:
    """(B, T, R, C) scores of a pruned band -> its arcs, with a state for each frame and position.

    The lattice is "regular", and its blank is 0. Each row ends at the last position of its last
    frame. A row with no frames has no states.

    Args:
        ranges: (B, T, R), from `get_rnnt_prune_ranges`.
        frames: (B,): the frames of each row.
        symbols: (B, S): the targets.
        logits: (B, T, R, C): the arcs' scores, which are taken as they are.

    Returns:
        The arcs, for `Fsa(arcs)`, and the int32 index of each one's score in the flat `logits`,
            which is -1 for a final arc.

    Raises:
        ValueError: A shape, a length, a range or a symbol does not fit.
    """
    check_floats("logits", logits, 4, "(B, T, R, C)")
    rows, length, width, classes = logits.shape
    if logits.numel() >= 2**31:
        raise ValueError(f"logits has {logits.numel()} entries, and an arc map holds under 2^31")
    kept, counts, targets = checks.fetched(
        checks.shaped_integers("ranges", ranges, "(B, T, R)", rows, length, width),
        checks.shaped_integers("frames", frames, "(B,)", rows),
        checks.shaped_integers("symbols", symbols, "(B, S)", rows, None),
    )
    count, boundary = targets.shape[1], np.pad(counts[:, None], ((0, 0), (3, 0)))
    checks.host_boundary(boundary, rows, count, length, checks.Names(frame_counts="frames"))
    checks.check_ranges(kept, boundary, count - width + 1)
    boundary[:, 2] = np.where(np.arange(length) < counts[:, None], kept[:, :, -1], 0).max(
        1, initial=0
    )
    labels = checks.host_labels(targets, boundary, classes, 0, "symbols")

    # Each state can have three arcs, in this order: its symbol, the blank and the final arc.
    frame, offset = np.arange(length)[:, None], np.arange(width)
    remaining = counts[:, None, None] - 1 - frame
    onward = kept - np.roll(kept[:, :, :1], -1, 1)
    exists = np.broadcast_arrays(
        (remaining >= 0) & (offset < width - 1),
        (remaining > 0) & (onward >= 0) & (onward < width),
        (remaining == 0) & (offset == width - 1),
    )
    row, time, index, kind = np.nonzero(np.stack(exists, 3))
    source = time * width + index
    dest = np.where(kind == 1, (time + 1) * width + onward[row, time, index], source + 1)
    label = np.choose(kind, [labels[row, kept[row, time, index]], 0, -1])
    indices = np.where(label < 0, -1, (row * length * width + source) * classes + label)
    at = (torch.from_numpy(x).to(logits.device) for x in (row, time, index, label))
    scores = np.where(label < 0, np.float32(0), logits.detach()[tuple(at)].float().cpu().numpy())
    values = np.stack([source, dest, label, scores.view(np.int32)], 1).astype(np.int32)
    states = counts * width + (counts > 0)
    arcs = arcs_from_sizes(values, states, np.bincount(row, minlength=rows))
    lattice = adopt(arcs, single=False).to(logits.device)
    return lattice.arcs, torch.from_numpy(indices.astype(np.int32)).to(logits.device)
