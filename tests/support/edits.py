"""Edits a graph's indexes in place, and prints whether each call then refuses it."""

import torch

import k2grad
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


def search(graph):
    frames = k2.DenseFsaVec(torch.zeros(1, 2, 131), segments_of([2]))
    return lambda: k2grad.intersect_dense_pruned(graph, frames, 9.0, 9.0, 1, 99)


def decode_online(graph):
    frames = k2.DenseFsaVec(torch.zeros(1, 2, 131), segments_of([2]))
    decoder = k2.OnlineDenseIntersecter(graph, 1, 9.0, 9.0, 1, 99)
    state = k2.DecodeStateInfo() if hasattr(decoder, "num_streams") else None
    return lambda: decoder.decode(frames, [state])


def decode_transducer(graph):
    config = k2.RnntDecodingConfig(131, 1, 8.0, 1000, 1000)
    streams = k2.RnntDecodingStreams([k2.RnntDecodingStream(graph)], config)
    return lambda: streams.advance(torch.zeros(len(streams.get_contexts()[1]), 131))


def last_splits(arcs):
    return arcs.row_splits(arcs.num_axes() - 1)


def edit_large_graphs(*starts):
    """Through views that were fetched before the first call."""
    for start in starts:
        for shared in (lambda arcs: arcs.values()[:9, 1], lambda arcs: last_splits(arcs)[1:2]):
            graph = k2.ctc_topo(130)
            graph = graph if start is decode_transducer else k2.create_fsa_vec([graph])
            early, call = shared(graph.arcs), start(graph)
            call()
            early.fill_(10**8)
            print(f"a large graph: {outcome(call)}", flush=True)


if __name__ == "__main__":
    edit_large_graphs(search)
    k2grad.patch()
    edit_large_graphs(search, decode_online, decode_transducer, lambda x: lambda: k2.connect(x))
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
