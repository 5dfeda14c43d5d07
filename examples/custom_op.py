"""Adds an FSA operation that k2 lacks, and makes it differentiable with an arc map.

The operation makes a word optional. The script checks its gradient against finite differences,
and then learns a grammar's weights through it.
"""

import argparse
from typing import Any

import torch

import k2grad
from common import command

k2 = k2grad.get_backend()
WORDS = ["<eps>", "please", "kindly", "open", "close"]
GRAMMAR = """
    0 1 1 0
    0 1 2 0
    1 2 3 0
    1 2 4 0
    2 3 -1 0
    3
"""  # (please | kindly) (open | close)
HEARD = ["open"] * 3 + ["please open"] * 3 + ["please close"] * 2 + ["kindly open"] * 2


def make_optional(fsa: Any, label: int) -> Any:
    """A copy of one Fsa, in which each arc with `label` has an epsilon twin of the same score."""
    if len(fsa.shape) != 2 or label <= 0:
        raise ValueError("make_optional takes a single Fsa and a label above 0")
    # 1. The arc map says which old arc each new one comes from. Here some come twice.
    arc_map = torch.repeat_interleave(1 + (fsa.labels == label))
    is_twin = torch.cat([torch.tensor([False]), arc_map.diff() == 0])

    # 2. Build the result with no thought of gradients. A row is (source, dest, label, score).
    arcs = fsa.arcs.values()[arc_map]
    arcs[is_twin, 2] = 0
    result = k2.Fsa(arcs)

    # 3. Its scores are right already. The phantom Function only gives them a backward pass,
    # which adds each new arc's gradient to its source's. `verify` checks the claim.
    k2grad.phantom_index_select_scores(result, fsa.scores, arc_map, verify=True)
    return result


def log_likelihoods(weights: torch.Tensor, sentences: list[str]) -> torch.Tensor:
    grammar = k2.Fsa.from_str(GRAMMAR)
    grammar.scores = weights
    polite = k2.arc_sort(make_optional(grammar, WORDS.index("please")))
    chains = k2.linear_fsa([[WORDS.index(word) for word in line.split()] for line in sentences])
    own = k2grad.get_tot_scores(k2.intersect(polite, chains), True, log_semiring=True)
    return own - k2grad.get_tot_scores(polite, True, log_semiring=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=command.count, default=60, help="of SGD (default: 60)")
    steps = parser.parse_args(argv).steps
    weights = torch.tensor([0.3, -0.2, 0.1, 0.5, 0.0], requires_grad=True)

    def loss(weights: torch.Tensor) -> torch.Tensor:
        return -log_likelihoods(weights, HEARD).mean()

    with k2grad.patch():
        (gradient,) = torch.autograd.grad(loss(weights), weights)
        nudges = 0.01 * torch.eye(len(weights))
        numeric = torch.stack([(loss(weights + x) - loss(weights - x)) / 0.02 for x in nudges])
        for name, values in (("the arc map", gradient), ("finite differences", numeric)):
            print(
                f"gradient by {name + ':':<19}",
                *(f"{round(x, 3) + 0:6.3f}" for x in values.tolist()),
            )
        if not torch.allclose(gradient.double(), numeric, atol=1e-3):
            raise ValueError("the two gradients differ")

        optimizer = torch.optim.SGD([weights], lr=2.0)
        for _ in command.progress(range(steps), "learning"):
            optimizer.zero_grad()
            loss(weights).backward()
            optimizer.step()
        sentences = [f"{start}{verb}" for start in ("", "please ", "kindly ") for verb in WORDS[3:]]
        learned = log_likelihoods(weights, sentences).exp().tolist()
    for sentence, probability in zip(sentences, learned, strict=True):
        print(f"P({sentence}) = {probability:.3f}")
    return 0


if __name__ == "__main__":
    command.run(main)
