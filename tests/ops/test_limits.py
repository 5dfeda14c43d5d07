"""Input past a limit is refused before anything is made of its size."""

import pytest
import torch

import k2grad
from support import k2

functional = k2grad.nn.functional
LONG = torch.ones(1, 10**5, dtype=torch.int64), [10**6], [10**5]
CALLS = {
    "lfmmi_loss": lambda x: functional.lfmmi_loss(x, k2.ctc_graph([[1]]), k2.ctc_topo(1)),
    "LFMMILoss": lambda x: k2grad.nn.LFMMILoss(k2.ctc_topo(1))(x, k2.ctc_graph([[1]])),
    "intersect_tot_scores": lambda x: k2grad.intersect_tot_scores(k2.ctc_topo(1), x),
    "ctc_loss": lambda x: functional.ctc_loss(x.transpose(0, 1), *LONG),
    "forced_align": lambda x: k2grad.forced_align(x, *LONG),
}


def vast(frames, classes):
    """In float32 it would fill any machine's memory."""
    return torch.zeros((), dtype=torch.bfloat16).expand(1, frames, classes)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shape", [(2**24 + 1, 2**24), (2**24, 2**24 + 1)])
def test_too_many_frames_or_classes(name, shape):
    with pytest.raises(ValueError, match="limit"):
        CALLS[name](vast(*shape))


@pytest.mark.parametrize("name", ["ctc_loss", "forced_align"])
def test_too_many_frames_for_the_tokens(name):
    with pytest.raises(ValueError, match="limit on their product"):
        CALLS[name](vast(10**6, 2**24))
