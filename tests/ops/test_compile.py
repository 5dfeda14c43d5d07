"""Each public function within torch.compile, on any torch that has it."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import k2grad
from k2grad.runtime.versions import HAS_OPERATORS
from support import close, ints, k2, log_probs, run_python, segments_of

pytestmark = pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch 2")
# The others take long, so they are for the `compile` environments of tox.
BACKENDS = os.environ.get("K2GRAD_TEST_COMPILERS", "eager").split()
TOKENS, TARGETS = [[1, 2, 2], [3, 1]], torch.tensor([[1, 2, 2], [3, 1, 0]])
LENGTHS, SIZES, SEGMENTS = torch.tensor([6, 4]), torch.tensor([3, 2]), segments_of([6, 4])
INDEX, RAGGED = ints([2, -1, 2, 0]), k2.RaggedTensor([[0, 1], [], [3], [2, 2]])
GRAPHS, TOPOLOGY, CHAIN = k2.ctc_graph(TOKENS), k2.ctc_topo(3), k2.linear_fsa([1, 2, 3])
PREPARED, MMI = k2grad.prepare_graphs(GRAPHS), k2grad.nn.LFMMILoss(TOPOLOGY)
CTC, RNNT, functional = k2grad.nn.CTCLoss(), k2grad.nn.RNNTLoss(0), k2grad.nn.functional


def by_numpy(x):
    return torch.from_numpy(2 * x.detach().numpy())


@k2grad.library.supports_tensorlist
class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensors):
        return [by_numpy(x) for x in tensors]

    @staticmethod
    def backward(ctx, grads):
        return [by_numpy(grad) for grad in grads]


doubled = k2grad.library.make_function("doubled", by_numpy, lambda ctx, grad: by_numpy(grad))
partial = k2grad.PartialGrad(lambda x, *_: (x.square().sum((1, 2)), torch.ones(len(x)) > 0), 1)


def index_add(x):
    out = 2 * x[0]
    k2grad.index_add(INDEX, x[1, :4], out)
    return out


def phantom(declare, *arc_map):
    def call(x):
        fsa = CHAIN.clone()
        declare(fsa, x[0, 0], *arc_map)
        return fsa.scores

    return call


def lattice(x):
    return k2grad.intersect_dense(GRAPHS, k2.DenseFsaVec(x, SEGMENTS), 10.0)


def pruned(x):
    dense = k2.DenseFsaVec(x, SEGMENTS)
    return k2grad.intersect_dense_pruned(TOPOLOGY, dense, 10.0, 5.0, 1, 100).scores


def rescored(x):
    graph = k2grad.prepare_graphs(TOPOLOGY).with_scores(x.flatten()[: TOPOLOGY.num_arcs]).to("cpu")
    return k2grad.intersect_tot_scores(graph, x, segments=SEGMENTS)


def pipeline(x):
    lattices = k2.intersect_dense(k2.ctc_graph(TOKENS), k2.DenseFsaVec(x, SEGMENTS), 10.0)
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)


def k2_ctc_loss(x):
    return k2.ctc_loss(GRAPHS, k2.DenseFsaVec(x, SEGMENTS))


def built(x):
    graph = k2.Fsa.from_str(k2.to_str_simple(CHAIN))
    graph.scores = x[0, 0] * (graph.properties > 0)
    graphs = k2.create_fsa_vec([graph, k2.Fsa.from_dict(graph.as_dict())])
    return graphs.scores * RAGGED.remove_values_eq(0).numel()


def transducer(x):
    simple, shares = k2grad.rnnt_loss_smoothed(x[:, :4], x, TARGETS, 0, return_grad=True)
    ranges = k2grad.get_rnnt_prune_ranges(*shares, None, 2)
    am, lm = k2grad.do_rnnt_pruning(x, x[:, :4], ranges)
    return simple + k2grad.rnnt_loss_pruned(am + lm, TARGETS, ranges, 0)


CALLS = {
    "graphs built within": built,
    "functional.ctc_loss": lambda x: functional.ctc_loss(x.transpose(0, 1), TARGETS, [6, 4], SIZES),
    "CTCLoss": lambda x: CTC(x.transpose(0, 1), TARGETS, LENGTHS, SIZES),
    "lfmmi_loss": lambda x: functional.lfmmi_loss(x, GRAPHS, TOPOLOGY, LENGTHS),
    "LFMMILoss": lambda x: MMI(x, PREPARED, LENGTHS),
    "intersect_tot_scores": lambda x: k2grad.intersect_tot_scores(GRAPHS, x, LENGTHS),
    "prepare_graphs": rescored,
    "ctc_loss": lambda x: k2grad.ctc_loss(GRAPHS, k2.DenseFsaVec(x, SEGMENTS)),
    "forced_align": lambda x: k2grad.forced_align(x, TARGETS, LENGTHS, SIZES)[1],
    "ctc_min_frames": lambda x: x[:, 0, 0] * k2grad.ctc_min_frames(TARGETS, SIZES),
    "intersect_dense": lambda x: lattice(x).scores,
    "intersect_dense_pruned": pruned,
    "union": lambda x: k2grad.union(lattice(x)).scores,
    "get_tot_scores": lambda x: k2grad.get_tot_scores(lattice(x), True, True),
    "get_forward_scores": lambda x: k2grad.get_forward_scores(lattice(x), True, True),
    "get_backward_scores": lambda x: k2grad.get_backward_scores(lattice(x), True, False),
    "get_arc_post": lambda x: k2grad.get_arc_post(lattice(x), True, True),
    "phantom_set_scores_to": phantom(k2grad.phantom_set_scores_to),
    "phantom_index_select_scores": phantom(k2grad.phantom_index_select_scores, INDEX),
    "phantom_index_and_sum_scores": phantom(k2grad.phantom_index_and_sum_scores, RAGGED),
    "index_add": index_add,
    "index_select": lambda x: k2grad.index_select(x[0], INDEX),
    "index_and_sum": lambda x: k2grad.index_and_sum(x[0, 0], RAGGED),
    "make_non_pad_mask": lambda x: x[:, :, 0] * k2grad.make_non_pad_mask(LENGTHS, 6),
    "GradExpNormalize": lambda x: k2grad.GradExpNormalize.apply(x, LENGTHS),
    "GradInsert": lambda x: k2grad.GradInsert.apply(x, torch.ones(2), x.detach(), SIZES),
    "PartialGrad": lambda x: partial(x, TARGETS, LENGTHS, SIZES)[0],
    "make_function": doubled,
    "supports_tensorlist": lambda x: Doubled.apply([x, x + 1])[1],
    "transducer": transducer,
    "RNNTLoss": lambda x: RNNT(x[:, :, None] * x[:, None, :4], TARGETS, LENGTHS, SIZES),
    "tdt_loss": lambda x: functional.tdt_loss(
        torch.cat([x, x[..., :1]], 2)[:, :, None] * x[:, None, :4, :1],
        TARGETS,
        LENGTHS,
        SIZES,
        [1],
        blank=0,
    ),
    "joint_rnnt_loss": lambda x: functional.joint_rnnt_loss(
        x, x[:, :4], torch.add, TARGETS, LENGTHS, SIZES, blank=0
    ),
    "pipeline": pipeline,
    "k2.ctc_loss": k2_ctc_loss,
}


def check(call, backend):
    """The backward pass is called from outside the compiled function, and then from within."""
    traced = []

    def compiler(graph, inputs):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return torch._dynamo.backends.registry.lookup_backend(backend)(graph, inputs)

    def loss(x):
        return (call(x.log_softmax(-1)) + 1).sin().sum()

    def slope(x):
        return torch.autograd.grad(loss(x), x)[0]

    torch._dynamo.reset()
    compiled_loss, compiled_slope = (torch.compile(f, backend=compiler) for f in (loss, slope))
    for seed in range(2):
        x = log_probs(2, 6, 4, seed=seed)
        found, expected = compiled_loss(x), slope(x)
        close(found, loss(x), 1e-4)
        close(torch.autograd.grad(found, x)[0], expected, 1e-4)
        close(compiled_slope(x), expected, 1e-4)
    with torch.no_grad():
        close(compiled_loss(x), loss(x), 1e-4)
    assert any("log_softmax" in trace for trace in traced)
    if not HAS_OPERATORS:
        assert [trace for trace in traced if str(Path(k2grad.__file__).parent) in trace] == []


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_eagers_result(name, backend):
    check(CALLS[name], backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("call", [pipeline, k2_ctc_loss])
def test_a_fused_call_gives_eagers_result(call, backend):
    with k2grad.patch(fuse=True):
        check(call, backend)


def check_checkpointed(call):
    def loss(x):
        return (call(x.log_softmax(-1)) + 1).sin().sum()

    torch._dynamo.reset()
    x = log_probs(2, 6, 4)
    slope = torch.compile(lambda total: torch.autograd.grad(total, x)[0], backend="eager")
    close(slope(checkpoint(loss, x, use_reentrant=False)), torch.autograd.grad(loss(x), x)[0])


@pytest.fixture(scope="module")
def torch_alone_can():
    try:
        check_checkpointed(torch.exp)
    except RuntimeError:
        pytest.skip("this torch fails at it without k2grad, as 2.1 and 2.3 do")


@pytest.mark.parametrize("name", CALLS)
def test_a_checkpointed_backward_pass_within_a_compiled_function(name, torch_alone_can):
    check_checkpointed(CALLS[name])


@pytest.mark.parametrize("imports", ["k2grad, torch", "torch._dynamo, k2grad"])
def test_a_name_may_first_be_used_within_a_compiled_function(imports):
    code = f"""if True:
        import {imports}
        def call(x):
            x = k2grad.index_select(x, torch.tensor([1, -1]))
            return x * k2grad.make_non_pad_mask(torch.tensor([2]), 2)
        print(torch.compile(call, backend="eager")(torch.tensor([1.0, 2.0])).tolist())
    """
    assert run_python("-c", code) == "[[2.0, 0.0]]\n"
