"""What the tests of other toolkits' models share."""

import re

import torch

from support import ROOT, close, grads


def sample(heading):
    """The Python under a heading of the manual's page."""
    page = (ROOT / "docs" / "toolkits.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n".join(blocks)


def run_sample(heading):
    names = {}
    exec(sample(heading), names)
    return names


def plain_rnnt_losses(logits, targets, logit_lengths, target_lengths, blank, **_):
    """torchaudio's losses with the reduction "none", cell by cell in float64."""
    losses = []
    for row, tokens, frames, size in zip(
        logits.double().log_softmax(-1), targets, logit_lengths, target_lengths, strict=True
    ):
        alpha = {(0, 0): 0.0}
        for t, u in [(t, u) for t in range(frames) for u in range(size + 1)][1:]:
            arcs = [alpha[t - 1, u] + row[t - 1, u, blank]] if t else []
            arcs += [alpha[t, u - 1] + row[t, u - 1, tokens[u - 1]]] if u else []
            alpha[t, u] = torch.stack(arcs).logsumexp(0)
        losses.append(-alpha[int(frames) - 1, int(size)] - row[frames - 1, size, blank])
    return torch.stack(losses).float()


def outcome(model, loss):
    """A loss and its gradients for all weights, with another weight on each row."""
    weights = torch.linspace(0.5, -1.5, loss.numel()).view(loss.shape)
    found = grads(loss, [x for x in model.parameters() if x.requires_grad], weights)
    return loss.detach(), torch.cat([x.flatten() for x in found])


def same_outcome(actual, expected, tol=1e-4):
    assert expected[0].isfinite().all() and expected[1].abs().max() > 100 * tol
    close(actual[0], expected[0], tol)
    close(actual[1], expected[1], tol)
