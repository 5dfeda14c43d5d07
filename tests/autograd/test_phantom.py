import weakref

import pytest
import torch
from hypothesis import given
from torch.autograd import gradgradcheck

import k2grad
from support import close, graph_text, ints, k2, rngs, same_with_gradients, transducer

pytestmark = pytest.mark.usefixtures("both_routes")


def chain(scores, vector=False):
    fsa = k2.linear_fsa([[1] * (len(scores) - 1)] if vector else [1] * (len(scores) - 1))
    fsa = fsa.to(scores.device)
    fsa.scores = scores.detach().float().clone()
    return fsa


@given(rngs)
def test_gradients_follow_the_map(device, rng):
    source = torch.randn(
        5, dtype=rng.choice([torch.float32, torch.float64]), device=device, requires_grad=True
    )
    rows = [
        [rng.randint(-1, 4) for _ in range(rng.randint(0, 3))] for _ in range(rng.randint(1, 7))
    ]
    padded = torch.cat([source, source.new_zeros(1)])
    picks = torch.tensor([(row or [-1])[0] for row in rows], device=device)
    arc_map = torch.stack([picks, picks], 1).to(rng.choice([torch.int32, torch.int64]))[:, 0]
    cases = [
        (k2grad.phantom_set_scores_to, (), source),
        (k2grad.phantom_index_select_scores, (arc_map,), padded[picks]),
        (
            k2grad.phantom_index_and_sum_scores,
            (k2.RaggedTensor(rows, dtype=torch.int32).to(torch.device(device)),),
            torch.stack([padded[row].sum() for row in rows]),
        ),
    ]
    for phantom, maps, expected in cases:
        fsa = chain(expected, vector=rng.random() < 0.5)
        address = fsa.scores.data_ptr()
        assert phantom(fsa, source, *maps, verify=True) is None
        assert fsa.scores.data_ptr() == address
        same_with_gradients(fsa.scores**2, expected**2, [source])


@pytest.mark.real_k2
@pytest.mark.parametrize("algorithm", ["arc_sort", "remove_epsilon", "determinize"])
@given(rngs)
def test_maps_from_k2s_algorithms(device, algorithm, rng):
    import _k2
    import k2

    lowest = int(algorithm == "determinize")
    src = transducer(graph_text(rng, acyclic=True, connected=True, lowest=lowest), k2)
    src = k2.arc_sort(src) if algorithm == "determinize" else src
    extra = {
        "arc_sort": True,
        "remove_epsilon": src.properties,
        "determinize": k2.DeterminizeWeightPushingType.kNoWeightPushing,
    }
    arcs, arc_map = getattr(_k2, algorithm)(src.arcs, extra[algorithm])
    scores = src.scores.clone().to(device).requires_grad_()
    dest = k2.Fsa(arcs).to(device)
    phantom = (
        k2grad.phantom_index_select_scores
        if algorithm == "arc_sort"
        else k2grad.phantom_index_and_sum_scores
    )
    phantom(dest, scores, arc_map.to(torch.device(device)), verify=True)
    k2grad.get_tot_scores(dest, True, False).backward()
    k2.create_fsa_vec([src.requires_grad_(True)]).get_tot_scores(True, False).backward()
    close(scores.grad, src.scores.grad)


@pytest.mark.parametrize("recording", [True, False])
def test_the_callers_parameter_is_untouched(device, recording):
    parameter = torch.nn.Parameter(torch.zeros(2, device=device))
    fsa = chain(parameter)
    fsa.scores = parameter
    with torch.set_grad_enabled(recording):
        k2grad.phantom_set_scores_to(fsa, torch.zeros(2, device=device, requires_grad=True))
    assert parameter.is_leaf and parameter.requires_grad
    assert fsa.scores.requires_grad == recording


def test_the_source_and_the_fsa_are_not_kept(device):
    leaf = torch.zeros(2, device=device, requires_grad=True)
    source, fsa = leaf + 1, chain(leaf + 1)
    k2grad.phantom_index_select_scores(fsa, source, ints([1, 1], device))
    references, total = [weakref.ref(source), weakref.ref(fsa)], fsa.scores.sum()
    source.zero_()
    del source, fsa
    assert [reference() for reference in references] == [None, None]
    total.backward()
    close(leaf.grad, [0, 2])


def test_second_derivatives(device):
    def cubed(x):
        fsa = chain(torch.stack([2 * x[0], x[1] + x[0]]))
        k2grad.phantom_index_and_sum_scores(fsa, x, k2.RaggedTensor([[0, 0], [1, 0]]).to(x.device))
        return fsa.scores.double() ** 3

    x = torch.tensor([0.5, -0.25], dtype=torch.float64, device=device, requires_grad=True)
    assert gradgradcheck(cubed, x, eps=2**-10, atol=1e-4, nondet_tol=1e-9)


@pytest.mark.parametrize(
    ("size", "arc_map", "error", "message"),
    [
        (3, [0], ValueError, "1 entries, but fsa has 2"),
        (3, [0, 3], IndexError, r"\[1\] is 3"),
        (3, [-2, 0], IndexError, "is -2"),
        (1, None, ValueError, "1 entries"),
    ],
)
def test_a_bad_map_fails_in_forward(device, size, arc_map, error, message):
    fsa, source = (
        chain(torch.zeros(2, device=device)),
        torch.zeros(size, device=device, requires_grad=True),
    )
    before = fsa.scores
    with pytest.raises(error, match=message):
        if arc_map is None:
            k2grad.phantom_set_scores_to(fsa, source)
        else:
            k2grad.phantom_index_select_scores(fsa, source, ints(arc_map, device))
    assert fsa.scores is before


def test_verify(monkeypatch):
    fsa, wrong = chain(torch.tensor([1.0, 2.0])), torch.tensor([1.0, 2.5], requires_grad=True)
    k2grad.phantom_set_scores_to(fsa, wrong)
    with pytest.raises(ValueError, match="arc 1 has score 2,"):
        k2grad.phantom_set_scores_to(fsa, wrong, verify=True)
    monkeypatch.setenv("K2GRAD_VERIFY", "1")
    with pytest.raises(ValueError, match="arc 0"):
        k2grad.phantom_index_select_scores(fsa, wrong, ints([1, 0]))
