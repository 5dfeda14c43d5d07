"""A graph's total and gradients in decimals of 90 digits, which no size of score rounds."""

import math
from decimal import Context, Decimal, localcontext

import torch


def _log_sum(terms, log_semiring):
    top = max(terms)
    rest = math.log(sum(math.exp(term - top) for term in terms)) if log_semiring else 0
    return top + Decimal(rest)


def _sweep(steps, start, log_semiring):
    """Each step is a list of (source, destination, score). Returns the states before each one."""
    rows = [{start: Decimal(0)}]
    for arcs in steps:
        terms = {}
        for source, dest, score in arcs:
            if source in rows[-1]:
                terms.setdefault(dest, []).append(rows[-1][source] + score)
        rows.append({dest: _log_sum(each, log_semiring) for dest, each in terms.items()})
    return rows


def exact_total(graph, values, nudge=None, log_semiring=True):
    """One graph over (T, C) frames plus `nudge` -> a Decimal, and its gradients for both inputs."""
    with localcontext(Context(prec=90)):
        frames = [list(map(Decimal, frame)) for frame in values.tolist()]
        if nudge is not None:
            frames = [
                [x + Decimal(y) for x, y in zip(*both, strict=True)]
                for both in zip(frames, nudge.tolist(), strict=True)
            ]
        arcs = list(zip(graph.arcs.values()[:, :3].tolist(), graph.scores.tolist(), strict=True))
        tables = [*(dict(enumerate(frame)) for frame in frames), {-1: 0}]
        steps = [
            {
                i: (source, dest, Decimal(score) + table[label])
                for i, ((source, dest, label), score) in enumerate(arcs)
                if label in table and table[label] > -math.inf
            }
            for table in tables
        ]
        final = graph.shape[0] - 1
        forward = _sweep([step.values() for step in steps], 0, log_semiring)
        turned = [[(b, a, score) for a, b, score in step.values()] for step in steps[::-1]]
        backward, total = _sweep(turned, final, log_semiring)[::-1], forward[-1][final]
        to_values, to_scores = [[0.0] * values.shape[1] for _ in tables], [0.0] * len(arcs)
        for time, step in enumerate(steps):
            for i, (source, dest, score) in step.items():
                if source in forward[time] and dest in backward[time + 1]:
                    lead = forward[time][source] + score + backward[time + 1][dest] - total
                    share = math.exp(lead) if log_semiring else float(lead > -1e-9)
                    to_values[time][arcs[i][0][2]] += share
                    to_scores[i] += share
    return total, *(torch.tensor(x, dtype=torch.float64) for x in (to_values[:-1], to_scores))
