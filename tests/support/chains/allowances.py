"""The differences that a chain may show, each under the words of its row in docs/patch.md."""

import math
import re
from typing import NamedTuple

ALLOWANCES = {}
ATTRIBUTES = "aux_labels frame inner lm_scores phones seqframe tokens words".split()


class Difference(NamedTuple):
    """One value that differs. Its path starts with the part of the step, such as "result"."""

    side: str
    steps: list
    before: dict  # plain k2's graph before the last step
    path: tuple
    plain: object
    patched: object

    def _recent(self):
        """The steps since the last look at the graph."""
        seen = [i for i, step in enumerate(self.steps[:-1]) if not step.line.endswith("# unseen")]
        return self.steps[max(seen, default=-1) + 1 :]

    def is_in(self, *names):
        return any(step.name in names for step in self._recent())

    def has(self, pattern):
        return any(re.search(pattern, step.line) for step in self._recent())

    def had_minus_infinity(self):
        return -math.inf in self.before["scores"]["values"]

    def is_number(self):
        return isinstance(self.plain, float) and isinstance(self.patched, float)

    def is_error(self, pattern):
        return self.path[1] == "error" and re.search(pattern, self.patched)


def allows(row):
    return lambda condition: ALLOWANCES.setdefault(row, condition)


def allowed_by(difference):
    return next((row for row, holds in ALLOWANCES.items() if holds(difference)), None)


@allows("one graph for several segments, in `intersect_dense`")
def _shared_graph(d):
    is_one_graph = len(d.before["shape"]) == 2 or d.before["shape"][0] == 1
    return d.is_in("intersect_dense", "ctc_loss") and is_one_graph and d.has(r"dense\([23],")


@allows("float attributes, through a dense intersection or a ragged map")
def _attribute_gradient(d):
    steps = "intersect_dense intersect_mapped intersect_pruned get_lattice remove_epsilon"
    is_mapped = d.is_in(*steps.split(), "epsilons_to_loops", "determinize")
    return is_mapped and d.path[:3] == ("gradient", 0, "lm_scores") and d.plain == 0


@allows("**These totals are unpruned**")
def _unpruned(d):
    beams = [step.line for step in d.steps if step.name.startswith(("intersect_", "ctc_loss"))]
    is_narrow = any(re.search(r"[ =]0\.5\b", line) for line in beams)
    return d.side == "fused" and d.is_in("ctc_loss", "tot_scores") and is_narrow and d.is_number()


@allows("`to_str` prints the shortest digits")
def _digits(d):
    return d.side == "fallback" and d.is_in("to_text") and d.path == ("result", 1)


@allows("`closure` makes `aux_labels` -1 on exactly the final arcs")
def _closure(d):
    return d.side == "fallback" and d.is_in("closure") and d.path[2:4] == ("aux_labels", "values")


@allows("gives the added arc each attribute's filler")
def _closure_filler(d):
    has_filler = len(d.path) > 2 and f"{d.path[2]}_filler" in d.before
    return d.side == "fallback" and d.is_in("closure") and has_filler


@allows("`convert_dense_to_fsa_vec` keeps the gradient")
def _converted(d):
    return d.side == "fallback" and d.is_in("convert_dense") and d.path[2] == "requires_grad"


@allows("Of two epsilon paths with one score")
def _tied_epsilons(d):
    is_removal = d.is_in("remove_epsilon", "epsilons_to_loops")
    scored = zip(d.before["arcs"], d.before["scores"]["values"], strict=True)
    scores = [score for arc, score in scored if arc[2] == 0]
    may_tie = 0 in scores or len(set(scores)) < len(scores)
    shows_path = d.path[0] == "gradient" or d.path[2:3] in [(name,) for name in ATTRIBUTES]
    return d.side == "fallback" and is_removal and may_tie and shows_path


@allows("`index_select` or `compose_arc_maps` from an empty tensor")
def _empty_source(d):
    is_selection = d.is_in("index_select", "compose_arc_maps") and d.path[:2] == ("result", 1)
    return is_selection and d.plain in ([], (0,), (0, 2))


@allows("`shortest_path` where every path scores -inf")
def _no_best_path(d):
    return d.is_in("shortest_path", "one_best_decoding") and d.had_minus_infinity()


@allows("a total or a gradient over arcs that score -inf")
def _nan_from_minus_infinity(d):
    return d.is_number() and math.isnan(d.plain) and d.had_minus_infinity()


@allows("wrong graph count")
def _graph_count(d):
    return d.is_error("give one graph for all( rows)?, or one for each")


@allows("new scores before `backward`")
def _edited_before_backward(d):
    is_normalized = any(step.name == "stochastic_scores" for step in d.steps)
    return is_normalized and d.is_in("update_scores") and d.path[0] == "gradient"


@allows("`index_fsa` takes a single Fsa as a vector of one")
def _indexed_single(d):
    return d.side == "fallback" and d.is_in("index_fsa") and len(d.before["shape"]) == 2


@allows('`reduction="mean"` with an empty target')
def _empty_target(d):
    return d.is_in("ctc_loss") and d.has("'mean'") and d.is_number() and math.isinf(d.plain)


@allows("it can keep two states where k2 keeps none")
def _no_arcs(d):
    if d.side != "fallback" or not d.is_in("remove_epsilon") or len(d.before["shape"]) == 2:
        return False
    state_splits, arc_splits = d.before["rows"]
    return len({arc_splits[state] for state in state_splits}) < len(state_splits)
