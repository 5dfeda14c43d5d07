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


class Joiner(torch.nn.Linear):
    def forward(self, x, y):
        return super().forward((x + y).tanh())


def joint_loss(joiner, rows, lengths):
    labels, counts = torch.tensor([[1, 2]] * 4)[rows], [min(n, 2) for n in lengths[rows]]
    arguments = features[rows], features[rows, :3], joiner, labels, lengths[rows], counts
    return k2grad.nn.functional.joint_rnnt_loss(*arguments, blank=0, reduction="sum", piece_cells=6)


class Transducer(torch.nn.Module):
    def __init__(self, joiner):
        super().__init__()
        self.joiner = joiner

    def forward(self, rows, lengths):
        return joint_loss(self.joiner, rows, lengths)


alone = Joiner(5, 4)
wrap = torch.nn.parallel.DistributedDataParallel
for shared in (wrap(Transducer(copy.deepcopy(alone))), Transducer(wrap(copy.deepcopy(alone)))):
    for lengths in ([6, 5, 0, 0], [6, 5, 1, 4]):  # the ranks have different numbers of pieces
        shared.zero_grad()
        alone.zero_grad()
        (2 * shared(own, lengths)).backward()
        joint_loss(alone, slice(4), lengths).backward()
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        print("agree", flush=True)
distributed.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
