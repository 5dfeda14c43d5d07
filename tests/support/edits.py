"""Edits a graph's indexes in place, and prints whether each call then refuses it."""

import torch

import k2grad
from k2grad.runtime.devices import on_host
from support import ints, k2, segments_of

TEXT = "0 1 1 1 0\n0 1 1 2 0\n0 2 0 0 0\n1 2 2 2 0\n2 3 -1 -1 0\n3"
EDITS = {
    "far destination": lambda arcs: arcs.values()[0, 1].fill_(10**8),
    "negative destination": lambda arcs: arcs.values()[0, 1].fill_(-(10**8)),
    "next graph's state": lambda arcs: arcs.values()[0, 1].fill_(4),
    "far source": lambda arcs: arcs.values()[3, 0].fill_(10**8),
    "far arc split": lambda arcs: arcs.row_splits(2)[1].fill_(10**8),
    "negative arc split": lambda arcs: arcs.row_splits(2)[2].fill_(-(10**8)),
    "far state split": lambda arcs: arcs.row_splits(1)[1].fill_(10**8),
}


def graphs():
    return k2.arc_sort(k2.create_fsa_vec([k2.Fsa.from_str(TEXT, acceptor=False)] * 2))


def dense():
    return k2.DenseFsaVec(torch.zeros(2, 2, 3), segments_of([2, 2]))


def unary(name):
    return lambda fsas: getattr(k2, name)(fsas)


UNARY = """add_epsilon_self_loops connect determinize invert linear_fsa_with_self_loops
    linear_fst_with_self_loops remove_epsilon remove_epsilon_self_loops reverse top_sort union"""
ON_FRAMES = {
    "intersect_dense": lambda fsas, frames=dense: k2.intersect_dense(fsas, frames(), 9.0),
    "intersect_dense_pruned": lambda fsas, frames=dense: k2.intersect_dense_pruned(
        fsas, frames(), 9.0, 9.0, 1, 99
    ),
    "ctc_loss": lambda fsas, frames=dense: k2grad.ctc_loss(fsas, frames()),
}
CALLS = {
    **{name: unary(name) for name in UNARY.split()},
    **ON_FRAMES,
    "get_tot_scores": lambda fsas: fsas.get_tot_scores(True, True),
    "get_arc_post": lambda fsas: fsas.get_arc_post(True, False),
    "shortest_path": lambda fsas: k2.shortest_path(fsas, True),
    "random_paths": lambda fsas: k2.random_paths(fsas, True, 2),
    "prune_on_arc_post": lambda fsas: k2.prune_on_arc_post(fsas, 0.1, True),
    "compose": lambda fsas: k2.compose(fsas, graphs()),
    "intersect_device": lambda fsas: k2.intersect_device(fsas, k2.linear_fsa([[1]]), ints([0])),
    "index_fsa": lambda fsas: k2.index_fsa(fsas, ints([1, 0])),
    "intersect_tot_scores": lambda fsas: k2grad.intersect_tot_scores(fsas, torch.zeros(2, 2, 3)),
}


def outcome(call, *arguments):
    try:
        call(*arguments)
    except ValueError as error:
        return "refused" if "edited in place" in str(error) else error
    return "returned"


def large_graph():
    """One that is not checked anew at each search."""
    return k2.create_fsa_vec([k2.ctc_topo(130)])


def search(fsas):
    frames = k2.DenseFsaVec(torch.zeros(1, 2, 131), segments_of([2]))
    return k2grad.intersect_dense_pruned(fsas, frames, 9.0, 9.0, 1, 99)


def edit_large_graphs():
    if not on_host(torch.ones(1)):  # there, docs/patch.md says that these edits are missed
        return
    for shared in (lambda arcs: arcs.values()[:9, 1], lambda arcs: arcs.row_splits(2)[1:2]):
        early = shared((fsas := large_graph()).arcs)
        search(fsas)
        early.fill_(10**8)
        print(f"a large graph: {outcome(search, fsas)}", flush=True)


if __name__ == "__main__":
    edit_large_graphs()
    k2grad.patch()
    edit_large_graphs()
    for edit_name, edit in EDITS.items():
        for name, call in CALLS.items():
            call(fsas := graphs())  # whatever this leaves behind must not vouch for the edit
            edit(fsas.arcs)
            print(f"{edit_name}, {name}: {outcome(call, fsas)}", flush=True)
    for place, value in ((1, 10**8), (1, 0), (2, 10**8)):
        for call in ON_FRAMES.values():
            edited = dense()
            edited.dense_fsa_vec.shape().row_splits(1)[place] = value
            print(f"dense row splits: {outcome(call, graphs(), lambda d=edited: d)}", flush=True)
