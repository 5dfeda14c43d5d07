"""What the checks ask of graphs and scores that stay on their device."""

import math

import torch
from torch import Tensor

from k2grad.backend.arcs import shares_scores
from k2grad.backend.interface import Arcs, Magnitude, Survey
from k2grad.runtime.waits import Question

_MASK = -999.0  # a score below this is taken to be a mask


def _row_ids(splits: Tensor, total: int) -> Tensor:
    """They are in range whatever the splits hold."""
    starts = splits[1:-1].clamp(0, total)
    marks = splits.new_zeros(total + 1).index_add_(0, starts, torch.ones_like(starts))
    return marks[:total].cumsum_(0, dtype=torch.int32)


def _split_facts(splits: Tensor) -> list[Tensor]:
    """The first, the last, the least, and the least and greatest sizes of a row."""
    sizes = splits.diff() if len(splits) > 1 else splits
    return [splits[0], splits[-1], splits.min(), *sizes.aminmax()]


def _arc_facts(arcs: Arcs, with_labels: bool) -> list[Tensor]:
    values, state_splits, arc_splits = arcs
    sources, dests, labels, _ = values.unbind(1)
    states = torch.arange(len(arc_splits) - 1, dtype=torch.int32, device=values.device)
    graphs, rows = _row_ids(state_splits, len(states)), _row_ids(arc_splits, len(values))
    numbers = states - state_splits.index_select(0, graphs)  # within the graph
    onward = state_splits[1:].index_select(0, graphs).sub_(states).sub_(1)  # states to the final
    # One tensor serves each fact in turn, as there may be millions of arcs.
    work = numbers.index_select(0, rows).sub_(sources)
    facts = [*work.aminmax(), work.copy_(dests).min(), work.sub_(sources).min()]
    to_final = onward.index_select(0, rows)
    left = torch.sub(to_final, work, out=work)
    facts.append(left.min())
    if with_labels:
        is_mislabelled = ((labels == -1) != (left == 0)).any().int()
        facts += [*labels.aminmax(), is_mislabelled, to_final.min()]
    return facts


def survey(arcs: Arcs, with_labels: bool) -> Question[Survey]:
    """The checks of `checked_arrays`, which can then explain a fault."""
    values, state_splits, arc_splits = arcs
    num_arcs, num_states = len(values), arc_splits.numel() - 1
    has_room = arcs.num_graphs >= (num_states > 0) and num_states >= (num_arcs > 0)
    if not (has_room and arcs.has_right_types):
        return Question(lambda: Survey(False, False, 0, 0))

    def read(facts: Tensor) -> Survey:
        found = facts.tolist()
        by_graph, by_state = found[:5], found[5:10]
        is_valid = all(
            (first, last) == (0, total) and min(least) >= 0
            for (first, last, *least), total in ((by_graph, num_states), (by_state, num_arcs))
        )
        if not num_arcs:
            return Survey(is_valid, True, by_graph[-1], 0, top_label=-1)
        below, above, lowest_dest, least_step, least_left, *of_labels = found[10:]
        is_valid &= below == above == 0 and lowest_dest >= 0 and least_left >= 0
        result = Survey(is_valid, least_step > 0, by_graph[-1], by_state[-1])
        if not with_labels:
            return result
        lowest, highest, is_mislabelled, least_to_final = of_labels
        top_label = math.inf if is_mislabelled or lowest < -1 else highest
        return result._replace(top_label=top_label, leaves_a_final=least_to_final == 0)

    facts = _split_facts(state_splits) + _split_facts(arc_splits)
    return Question(read, torch.stack(facts + (_arc_facts(arcs, with_labels) if num_arcs else [])))


def _first_arcs(arcs: Arcs, states: Tensor) -> Tensor:
    """Safe on graphs that are not yet known to be valid."""
    return arcs.arc_splits.index_select(0, states.clamp(0, len(arcs.arc_splits) - 1))


def all_have_arcs(arcs: Arcs) -> Question[bool]:
    return Question(bool, _first_arcs(arcs, arcs.state_splits).diff().all())


def starts_have_arcs(arcs: Arcs) -> Question[bool]:
    """Whether an arc leaves the start of each graph that has states."""
    starts, ends = arcs.state_splits[:-1], arcs.state_splits[1:]
    has_arcs = _first_arcs(arcs, starts + 1) > _first_arcs(arcs, starts)
    return Question(bool, (has_arcs | (starts == ends)).all())


def same_scores(values: Tensor, scores: Tensor) -> Question[bool]:
    """`holds_scores`."""
    if shares_scores(values, scores):
        return Question(lambda: True)
    return Question(bool, (scores.detach().view(torch.int32) == values[:, 3]).all())


def magnitude(scores: Tensor) -> Question[Magnitude]:
    def read(top: Tensor, *extremes: Tensor) -> Magnitude:
        return Magnitude(float(top), max(abs(float(each)) for each in extremes))

    if not scores.numel():
        return Question(lambda: Magnitude(-math.inf, 0.0))
    scores = scores.detach()
    return Question(read, scores.max(), *scores.nan_to_num(0.0, 0.0, 0.0).aminmax())


def split_masks(scores: Tensor) -> tuple[Tensor, Question[Magnitude], Question[Magnitude]]:
    """The scores with -inf for each mask, their magnitude, and that of the masks."""
    is_mask = scores < _MASK
    rest = scores.masked_fill(is_mask, -math.inf)
    return rest, magnitude(rest), magnitude(scores.masked_fill(~is_mask, -math.inf))
