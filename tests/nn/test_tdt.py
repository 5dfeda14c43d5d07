"""The token-and-duration loss, and FastEmit, beside a float64 recursion."""

import pickle

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad.nn.functional import joint_rnnt_loss, rnnt_loss, tdt_loss
from support import (
    INF,
    NAN,
    backend_free,
    close,
    grads,
    needs_torch_2,
    on_all_kernels,
    rngs,
    route,
    same_with_gradients,
)
from support import rnnt as plain
from support.rnnt import RNNT_TYPES, batch, noise, on_device, spoil_padding

PARAKEET = [0, 1, 2, 3, 4]
ENDS = [(4, 9), (2, 0), (0, 3), (0, 0), (5, 2)]


def tdt_batch(ends, durations, classes=5, blank=0, **options):
    case = batch(ends, classes, blank=blank, **options)
    case.logits = noise(*case.logits.shape[:3], classes + len(durations), **options)
    case.rest = case.symbols, case.boundary[:, 3], case.boundary[:, 2]
    return spoil_padding(case)


def both(case, durations, blank=0, sigma=0.0, fastemit=0.0):
    options = {"blank": blank, "sigma": sigma, "fastemit_lambda": fastemit, "reduction": "none"}
    ours = on_device(tdt_loss)(case.logits, *case.rest, durations, **options)
    arguments = case.logits, case.symbols, case.boundary, durations, blank, sigma
    return ours, plain.tdt_losses(*arguments, fastemit=fastemit), [case.logits]


@on_all_kernels
@given(rngs)
def test_random_batches(rng):
    # Each list is compiled apart on a GPU, and each number of arcs by Numba.
    durations = rng.choice([PARAKEET, [3, 1], [2, 0, 1, 5, 3]])
    if route.device == "cpu":
        durations = rng.choice([durations, rng.sample(range(1, 9), 2), rng.sample(PARAKEET, 5)])
    ends = [(rng.randint(0, 6), rng.randint(0, 11)) for _ in range(rng.randint(1, 3))]
    classes = rng.choice([2, 5, 37])
    blank, scale = rng.randrange(classes), rng.choice([2.0, 200.0])
    case = tdt_batch(ends, durations, classes, blank, scale=scale, seed=rng.randrange(99))
    same_with_gradients(*both(case, durations, blank, rng.choice([0, 0.05]), rng.choice([0, 0.3])))


@on_all_kernels
@pytest.mark.parametrize("durations", [[0], [2], [1, 2**40]], ids=str)
def test_durations_that_leave_rows_with_no_path(durations):
    ours, theirs, inputs = both(tdt_batch([*ENDS, (1, 4)], durations), durations)
    same_with_gradients(ours, theirs, inputs)
    assert ours[1] == INF and ours[3] == 0 and not grads(ours, inputs)[0][ours == INF].any()


@pytest.mark.cuda
def test_more_durations_than_triton_takes(monkeypatch):
    monkeypatch.setenv("K2GRAD_KERNELS", "triton")
    monkeypatch.setattr(route, "device", "cuda")
    durations = list(range(17))
    same_with_gradients(*both(tdt_batch([(1, 5)], durations), durations))


@on_all_kernels
def test_parakeets_logits_in_bfloat16_and_as_a_view():
    case = tdt_batch([(34, 4), (2, 3)], PARAKEET, 1025, 1024, dtype=torch.bfloat16)
    ours, theirs, inputs = both(case, PARAKEET, -1, 0.02)
    assert ours.dtype == torch.float32
    close(ours, theirs)
    close(grads(ours, inputs)[0], grads(theirs, inputs)[0], 1e-2)
    case.logits = case.logits.transpose(1, 2).contiguous().transpose(1, 2)
    same_with_gradients(both(case, PARAKEET, -1, 0.02)[0], ours, inputs, 1e-3)


@on_all_kernels
@pytest.mark.parametrize("column", [1, -2])
def test_masks_and_nan(column):
    clean, case = (tdt_batch([(2, 6), (2, 5)], PARAKEET) for _ in range(2))
    for each in (clean, case):
        each.logits.data[1, 0, 0, -4:-1] = each.logits.data[1, 4, 0, 0] = -INF
    case.logits.data[0, 1, 1, column] = NAN
    ours, _, inputs = both(case, PARAKEET)
    assert ours[0].isnan() and grads(ours, inputs)[0][0].isnan().any()
    expected = both(clean, PARAKEET)[1][1]
    close(ours[1], expected)
    close(grads(ours[1], inputs)[0], grads(expected, [clean.logits])[0])


@on_all_kernels
@backend_free
def test_second_derivatives():
    case = tdt_batch([(3, 7), (2, 0), (1, 4)], PARAKEET, dtype=torch.float64)
    *results, (logits,) = both(case, PARAKEET, 0, 0.05)
    products = []
    for losses in results:
        (first,) = torch.autograd.grad(losses[[0, 2]].square().sum(), logits, create_graph=True)
        products += [first, *grads((first * noise(*first.shape, seed=5)).sum(), [logits])]
    close(products[0], products[2], 1e-10)
    close(products[1], products[3], 1e-8)
    (first,) = torch.autograd.grad(
        both(case, PARAKEET, fastemit=0.1)[0][0], logits, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="FastEmit"):
        first.square().sum().backward()


@needs_torch_2
def test_it_compiles_whole_and_the_module_is_the_function():
    torch._dynamo.reset()
    module = pickle.loads(
        pickle.dumps(k2grad.nn.TDTLoss(PARAKEET, blank=0, sigma=0.05, fastemit_lambda=0.2))
    )
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for ends in ([(3, 7), (1, 4)], [(2, 5), (0, 4), (2, 3)]):
        case = tdt_batch(ends, PARAKEET)
        loss, expected = (
            compiled(case.logits, *case.rest),
            both(case, PARAKEET, 0, 0.05, 0.2)[1].mean(),
        )
        close(loss, expected)
        close(*(torch.autograd.grad(x, case.logits)[0] for x in (loss, expected)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"durations": []}, ValueError, "distinct numbers"),
        ({"durations": [1, 1]}, ValueError, "distinct numbers"),
        ({"durations": [-1, 1]}, ValueError, "from 0 up"),
        ({"durations": [0.5, 1]}, TypeError, "list of integers"),
        ({"durations": 2}, TypeError, "list of integers"),
        ({"durations": range(7)}, ValueError, "each of the 7 durations"),
        ({"blank": 5}, ValueError, "there are 5 classes"),
        ({"targets": [[5]]}, ValueError, "there are 5 classes"),
        ({"targets": [[4]]}, ValueError, "which is the blank"),
        ({"sigma": NAN}, ValueError, "sigma must be"),
        ({"fastemit_lambda": -0.1}, ValueError, "fastemit_lambda must be"),
    ],
)
def test_bad_input(options, error, message):
    given = {"targets": [[1]], "logit_lengths": [3], "target_lengths": [1], "durations": [0, 1]}
    with pytest.raises(error, match=message):
        tdt_loss(torch.zeros(1, 3, 2, 7), **given | options)


def with_fastemit(logits, weight):
    def log_probs(b, t, s):
        scores = logits[b, t, s].double().log_softmax(0)
        return torch.cat([scores[:1], scores[1:] + weight * (scores - scores.detach())[1:]])

    return log_probs


@on_all_kernels
def test_fastemit_scales_the_tokens_gradient_and_not_the_loss():
    case = tdt_batch(ENDS, [])
    found = on_device(k2grad.nn.RNNTLoss(0, reduction="none", fastemit_lambda=0.5))(
        case.logits, *case.rest
    )
    expected = plain.losses(with_fastemit(case.logits, 0.5), case.symbols, case.boundary)
    same_with_gradients(found, expected, [case.logits])
    assert torch.equal(found, on_device(rnnt_loss)(case.logits, *case.rest, 0, reduction="none"))


@on_all_kernels
@pytest.mark.parametrize("kind", [*RNNT_TYPES, "tdt"])
def test_the_joint_loss_has_the_options(kind):
    case, weight = tdt_batch(ENDS, []), noise(5, 10)
    options = {"blank": 0, "fastemit_lambda": 0.3, "delay_penalty": 0.1, "reduction": "none"}

    def joiner(x, y):
        return (x + y).tanh() @ weight.to(x.device)

    logits = joiner(case.am.nan_to_num()[:, :, None], case.lm.nan_to_num()[:, None])
    if kind == "tdt":
        options |= {"durations": PARAKEET, "sigma": 0.05}
        expected = plain.tdt_losses(
            logits, case.symbols, case.boundary, PARAKEET, 0, 0.05, 0.1, 0.3
        )
    else:
        options["rnnt_type"] = kind
        expected = plain.losses(
            with_fastemit(logits, 0.3), case.symbols, case.boundary, 0, kind, 0.1
        )
    found = on_device(joint_rnnt_loss)(
        case.am, case.lm, joiner, *case.rest, piece_cells=20, **options
    )
    same_with_gradients(found, expected, [case.am, case.lm, weight])


def test_options_of_the_joint_loss_that_do_not_go_together():
    case = tdt_batch([(1, 2)], [])
    with pytest.raises(ValueError, match="needs durations"):
        joint_rnnt_loss(case.am, case.lm, torch.add, *case.rest, blank=0, sigma=0.1)
    with pytest.raises(ValueError, match="must be 'regular'"):
        joint_rnnt_loss(
            case.am, case.lm, torch.add, *case.rest, blank=0, durations=[1], rnnt_type="modified"
        )
