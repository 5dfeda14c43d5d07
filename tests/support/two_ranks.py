"""Run by torchrun: DistributedDataParallel against one process on the joined batch."""

import copy
import os

import torch
from torch import distributed

import k2grad

k2 = k2grad.get_backend()


class MaskedLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mmi = k2grad.nn.LFMMILoss(k2.ctc_topo(3), learn_den=True, reduction="none")

    def forward(self, values, targets, lengths, _):
        losses = self.mmi(values, k2.ctc_graph(targets), lengths)
        return losses[losses.isfinite()], losses.isfinite()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.loss = torch.nn.Linear(5, 4), MaskedLoss()

    def forward(self, features, targets, lengths):
        return self.loss(self.encoder(features).log_softmax(-1), targets, lengths, None)[0].sum()


distributed.init_process_group("gloo")
own = slice(2 * distributed.get_rank(), 2 * distributed.get_rank() + 2)
torch.manual_seed(0)
features, targets = torch.randn(4, 6, 5), [[1, 2], [3], [1, 1], [2, 3]]
for partial in (False, True):
    alone = Model()
    model = copy.deepcopy(alone)
    if partial:
        model.loss = k2grad.PartialGrad(model.loss, chunk_size=1)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    for lengths in ([6, 5, 2, 1], [6, 5, 6, 4]):  # at first, no row of rank 1 has a path
        shared.zero_grad()
        alone.zero_grad()
        (2 * shared(features[own], targets[own], lengths[own])).backward()
        alone(features, targets, lengths).backward()
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        print("agree", flush=True)
distributed.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
