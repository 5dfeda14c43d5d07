"""Transducer inputs, and a float64 recursion, cell by cell, to check the losses against."""

from types import SimpleNamespace

import numpy as np
import torch

from support import INF, NAN, route

RNNT_TYPES = ("regular", "modified", "constrained")


def noise(*shape, seed=0, scale=2.0, dtype=torch.float32):
    values = scale * np.random.default_rng(seed).standard_normal(shape)
    return torch.from_numpy(values).to(dtype).requires_grad_()


def batch(boundary, classes=5, scale=2.0, seed=0, dtype=torch.float32, blank=0):
    """Random am, lm, logits and symbols that fit these boundaries."""
    boundary = torch.tensor([[0, 0, *row][-4:] for row in boundary])
    rows, (count, frames) = len(boundary), boundary[:, 2:].amax(0).tolist()
    symbols = np.random.default_rng(seed).integers(1, classes, (rows, count))
    options = {"scale": scale, "dtype": dtype}
    return SimpleNamespace(
        am=noise(rows, frames, classes, seed=seed, **options),
        lm=noise(rows, count + 1, classes, seed=seed + 1, **options),
        logits=noise(rows, frames, count + 1, classes, seed=seed + 2, **options),
        symbols=torch.from_numpy((symbols + blank) % classes),
        boundary=boundary,
    )


def random_boundaries(rng, most=7):
    ends = [(rng.randint(0, most), rng.randint(0, most)) for _ in range(rng.randint(1, 3))]
    return [(*(rng.choice([0, rng.randint(0, n)]) for n in row), *row) for row in ends]


def spoil_padding(case, value=NAN):
    """Fill all that lies outside the boundaries, in place."""
    first, begin, last, end = case.boundary.T[:, :, None]
    frames, positions = torch.arange(case.am.shape[1]), torch.arange(case.lm.shape[1])
    no_frame, no_position = (
        (frames < begin) | (frames >= end),
        (positions < first) | (positions > last),
    )
    case.am.data[no_frame] = case.lm.data[no_position] = value
    case.logits.data[no_frame[:, :, None] | no_position[:, None]] = value
    case.symbols[(no_position | (positions == last))[:, :-1]] = -1
    return case


def on_device(function):
    """`function` with its tensors on the route's device, and its results back."""

    def to(value, device):
        if isinstance(value, tuple | list):
            return type(value)(to(x, device) for x in value)
        return value.to(device) if torch.is_tensor(value) else value

    def call(*args, **kwargs):
        moved = {name: to(value, route.device) for name, value in kwargs.items()}
        return to(function(*to(args, route.device), **moved), "cpu")

    return call


def total(emit, blank, boundary, is_regular):
    """`emit(s, t)` and `blank(s, t)` give an arc's score, or None if there is no such arc."""
    first, begin, last, end = boundary
    alpha = {(first, begin): torch.zeros((), dtype=torch.float64)}
    for t in range(begin, end + 1):
        for s in range(first, last + 1):
            sources = [((s, t - 1), blank), ((s - 1, t if is_regular else t - 1), emit)]
            arcs = [(alpha[cell], score(*cell)) for cell, score in sources if cell in alpha]
            terms = [before + arc for before, arc in arcs if arc is not None and arc != -INF]
            if terms:
                alpha[s, t] = torch.stack(terms).logsumexp(0)
    return alpha.get((last, end), torch.tensor(-INF, dtype=torch.float64))


def recursion(px, py, boundary):
    is_regular = px.shape[2] > py.shape[2]
    return torch.stack(
        [
            total(lambda s, t, x=x: x[s, t], lambda s, t, y=y: y[s, t], row, is_regular)
            for x, y, row in zip(px.double(), py.double(), boundary.tolist(), strict=True)
        ]
    )


def losses(log_probs, symbols, boundary, blank=0, rnnt_type="regular", delay_penalty=0.0):
    """`log_probs(b, t, s)` gives a cell's (C,) scores, or None if it was pruned."""

    def row_loss(b, row):
        def stay(s, t):
            scores = log_probs(b, t, s)
            return None if scores is None else scores[blank]

        def emit(s, t):
            scores = None if t == row[3] else log_probs(b, t, s)
            extra = stay(s + 1, t) if rnnt_type == "constrained" else 0.0
            if scores is None or extra is None:
                return None
            return scores[symbols[b][s]] + extra + delay_penalty * ((row[3] - 1) / 2 - t)

        return -total(emit, stay, row, rnnt_type == "regular")

    return torch.stack([row_loss(b, row) for b, row in enumerate(boundary.tolist())])


def full(logits):
    return lambda b, t, s: logits[b, t, s].double().log_softmax(0)


def pruned(logits, ranges, use_hat=False):
    def log_probs(b, t, s):
        if not 0 <= (r := s - int(ranges[b, t, 0])) < ranges.shape[2]:
            return None
        cell = logits[b, t, r].double()
        if not use_hat:
            return cell.log_softmax(0)
        stay, go = (torch.nn.functional.logsigmoid(x) for x in (cell[:1], -cell[:1]))
        return torch.cat([stay, go + cell[1:].log_softmax(0)])

    return log_probs


def smoothed(lm, am, boundary, lm_only=0.0, am_only=0.0):
    lm, am = lm.double(), am.double()
    rows = enumerate(boundary.tolist()) if am_only else []
    real = [lm[b, first : last + 1] for b, (first, _, last, _) in rows]
    unigram = torch.cat(real).log_softmax(1).logsumexp(0) if am_only else 0.0

    def log_probs(b, t, s):
        terms = [
            (1 - lm_only - am_only, am[b, t] + lm[b, s]),
            (lm_only, lm[b, s]),
            (am_only, am[b, t] + unigram),
        ]
        return sum(scale * logits.log_softmax(0) for scale, logits in terms if scale)

    return log_probs


def tdt_losses(logits, symbols, boundary, durations, blank=0, sigma=0.0, delay=0.0, fastemit=0.0):
    """Cell by cell, from the paper's definition."""

    def row_loss(b, count, frames):
        entering = {(0, 0): [torch.zeros((), dtype=torch.float64)]}
        for t, u in ((t, u) for t in range(frames) for u in range(count + 1)):
            terms = [x for x in entering.get((t, u), []) if x != -INF]
            if not terms:
                continue
            alpha, cell = torch.stack(terms).logsumexp(0), logits[b, t, u].double()
            tokens = cell[: -len(durations)].log_softmax(0) - sigma
            for d, score in zip(durations, cell[-len(durations) :].log_softmax(0), strict=True):
                if d:
                    entering.setdefault((t + d, u), []).append(alpha + tokens[blank] + score)
                if u < count and t + d < frames:
                    token = tokens[symbols[b][u]]
                    token = token + fastemit * (token - token.detach())
                    token = token + delay * ((frames - 1) / 2 - t)
                    entering.setdefault((t + d, u + 1), []).append(alpha + token + score)
        terms = [x for x in entering.get((frames, count), []) if x != -INF]
        return -torch.stack(terms).logsumexp(0) if terms else torch.tensor(INF).double()

    return torch.stack([row_loss(b, *row[2:]) for b, row in enumerate(boundary.tolist())])
