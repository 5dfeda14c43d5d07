"""The differences that a chain may show, each under the words of its row in docs/patch.md."""

import re
from typing import NamedTuple

ALLOWANCES = {}


class Difference(NamedTuple):
    """One value that differs. Its path starts with the part of the step, such as "result"."""

    side: str
    steps: list
    before: dict  # plain k2's graph before the last step
    path: tuple
    plain: object
    patched: object

    def is_in(self, *names):
        return self.steps[-1].name in names

    def has(self, pattern):
        return re.search(pattern, self.steps[-1].line)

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
