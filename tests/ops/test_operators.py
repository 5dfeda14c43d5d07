"""torch.ops.k2grad, torch.compile and torch.func."""

import pytest
import torch

import k2grad
from support import close, grads, ints, k2, log_probs, needs_torch_2, same_with_gradients

pytestmark = needs_torch_2
ctc_loss = k2grad.nn.functional.ctc_loss
TARGETS = torch.tensor([[1, 2, 2], [3, 1, 0]])


def operator_cases():
    x, lengths, sizes = log_probs(2, 6, 4), torch.tensor([6, 4]), torch.tensor([3, 2])
    by_time = log_probs(6, 2, 4)
    cases = {
        "index_select": (torch.randn(3, 2, requires_grad=True), ints([2, -1, 2])),
        "index_add": (ints([1, -1]), *(torch.randn(2, requires_grad=True) for _ in "ab")),
        "ctc_totals": (by_time, TARGETS, lengths, sizes, 0),
        "_ctc_pass": ([True], by_time.detach(), TARGETS, lengths, sizes, 0),
    }
    graph = k2grad.prepare_graphs(k2.ctc_topo(3))
    rest = (graph._arcs.values, graph._sizes, graph._slots, lengths, True)
    cases["graph_totals"] = (x, graph.scores.clone().requires_grad_(), *rest)
    cases["_graph_pass"] = ([True, True], x.detach(), graph.scores.double(), *rest)
    graph = k2grad.prepare_graphs(k2.ctc_graph([[1, 2]]))
    rest = (graph._arcs.values, graph._sizes, graph._slots, lengths, True)
    cases["ctc_graph_totals"] = (x, graph.scores, *rest)
    cases["_ctc_graph_pass"] = ([True, False], x.detach(), graph.scores.double(), *rest)
    return cases


OPERATORS = "index_select index_add ctc_totals graph_totals ctc_graph_totals"


@pytest.mark.parametrize("name", f"{OPERATORS} _ctc_pass _graph_pass _ctc_graph_pass".split())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.k2grad, name).default, operator_cases()[name])
    assert set(results.values()) == {"SUCCESS"}


def make_step(kind):
    model = torch.nn.Linear(5, 4)
    mmi = k2grad.nn.LFMMILoss(k2.ctc_topo(3), learn_den=True, reduction="mean")
    numerators = k2.ctc_graph([[1, 2, 2], [3, 1]])
    prepared = k2grad.prepare_graphs(numerators)

    def step(features, lengths):
        values = model(features).log_softmax(-1)
        if kind == "ctc":
            return ctc_loss(
                values.transpose(0, 1), TARGETS, lengths, torch.tensor([3, 2]), zero_infinity=True
            )
        if kind == "tuples":
            return ctc_loss(values.transpose(0, 1), TARGETS, (values.shape[1],) * 2, (3, 2))
        if kind == "index":
            out = values[0] * 2
            k2grad.index_add(lengths - 1, values[:, 0], out)
            return k2grad.index_select(out, lengths - 1).square().sum()
        return mmi(values, prepared if kind == "mmi" else numerators, lengths)

    return step, [*model.parameters(), mmi.den_scores]


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("ctc", "inductor"), ("tuples", "aot_eager"), ("mmi", "aot_eager"), ("index", "aot_eager")],
)
def test_compiles_whole_and_once(kind, backend):
    torch.compiler.reset()
    step, parameters = make_step(kind)
    # Vector headers only make inductor's own kernels slower to compile.
    options = {"cpp.simdlen": 1} if backend == "inductor" else None
    compiled = torch.compile(step, fullgraph=True, backend=backend, options=options)
    for i, frames in enumerate([7, 9, 12, 20]):
        inputs = torch.randn(2, frames, 5), torch.tensor([frames, frames - 2])
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            loss = compiled(*inputs)
        expected = step(*inputs)
        close(loss, expected)
        for got, wanted in zip(
            torch.autograd.grad(loss, parameters, allow_unused=True),
            grads(expected, parameters),
            strict=True,
        ):
            close(0 * wanted if got is None else got, wanted)


def test_a_plain_fsa_breaks_the_graph_but_is_right():
    torch.compiler.reset()
    step, parameters = make_step("fsa")
    inputs = torch.randn(2, 7, 5), torch.tensor([7, 5])
    loss = torch.compile(step, backend="aot_eager")(*inputs)
    close(torch.autograd.grad(loss, parameters[0])[0], grads(step(*inputs), parameters[:1])[0])


def test_an_eager_function_is_never_traced():
    torch.compiler.reset()
    traced = []

    def backend(graph, _):
        traced.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def score(x):
        return k2grad.forced_align(x.sin(), TARGETS, [6, 4], [3, 2])[1].sum()

    values = log_probs(2, 6, 4)
    same_with_gradients(torch.compile(score, backend=backend)(values), score(values), [values])
    assert "sin" in traced and "gather" not in traced


def test_per_utterance_gradients():
    values, lengths, sizes = log_probs(2, 6, 4), torch.tensor([6, 4]), torch.tensor([3, 2])
    whole = ctc_loss(values.transpose(0, 1), TARGETS, lengths, sizes, reduction="none")

    def one(x, *rest):
        return ctc_loss(x, *rest, reduction="sum")

    each = torch.func.vmap(torch.func.grad(one))(values, TARGETS, lengths, sizes)
    close(each, grads(whole, [values])[0])
    same_with_gradients(torch.func.vmap(one)(values, TARGETS, lengths, sizes), whole, [values])

    graph = k2.ctc_graph([[1, 2]])
    for given in (graph, k2grad.prepare_graphs(graph)):
        total = torch.func.grad(lambda x, g=given: k2grad.intersect_tot_scores(g, x[None])[0])
        close(
            torch.func.vmap(total)(values),
            grads(k2grad.intersect_tot_scores(graph, values), [values])[0],
        )

    picked = torch.func.vmap(torch.func.grad(lambda x, i: k2grad.index_select(x, i).sum()))
    close(picked(torch.ones(2, 3), ints([[0, 0], [2, -1]])), [[2, 0, 0], [0, 0, 1]])


def test_hessian_by_torch_func():
    def loss(x):
        return ctc_loss(x, TARGETS[0], [5], [3])

    values = log_probs(5, 4, dtype=torch.float64)
    close(
        torch.func.jacrev(torch.func.jacrev(loss))(values),
        torch.autograd.functional.hessian(loss, values),
    )


@pytest.mark.parametrize("name", ["index_select", "ctc_totals", "graph_totals"])
def test_jvp_raises(name):
    first, *rest = operator_cases()[name]
    with pytest.raises((RuntimeError, NotImplementedError)):
        torch.func.jvp(lambda x: getattr(torch.ops.k2grad, name)(x, *rest), (first,), (first,))
    with pytest.raises((RuntimeError, NotImplementedError), match="jvp"):
        torch.func.jvp(
            lambda x: ctc_loss(x, TARGETS[0], [5], [3]), (log_probs(5, 4),), (log_probs(5, 4),)
        )


def test_mixed_second_derivatives_by_torch_func():
    graph, values = k2grad.prepare_graphs(k2.ctc_topo(2)), log_probs(1, 4, 3)
    scores = torch.randn(12, requires_grad=True)

    def total(x, weights):
        return k2grad.intersect_tot_scores(graph.with_scores(weights), x).sum()

    (slope,) = torch.autograd.grad(total(values, scores), values, create_graph=True)
    nested = torch.func.grad(lambda s: torch.func.grad(total)(values.detach(), s).square().sum())
    close(nested(scores), grads(slope.square(), [scores])[0])
