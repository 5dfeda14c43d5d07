"""k2's transducer names in the fallback, and beside real k2, plain and patched."""

import pytest
import torch
from hypothesis import given

import k2grad
from k2grad import fallback
from support import INF, backend_free, close, grads, rngs, same_with_gradients
from support import rnnt as plain
from support.rnnt import RNNT_TYPES, batch, noise, spoil_padding


def everything(k2, case, rnnt_type, penalty, ranges=None):
    """Each function's results, on a batch that k2 can take."""
    lm, am, logits, symbols, boundary = case.lm, case.am, case.logits, case.symbols, case.boundary
    options = {"boundary": boundary, "rnnt_type": rnnt_type}
    losses = {**options, "delay_penalty": penalty, "reduction": "none"}
    loss, shares = k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0.25, 0.0, return_grad=True, **losses)
    ranges = k2.get_rnnt_prune_ranges(*shares, boundary, 3) if ranges is None else ranges
    kept = sum(k2.do_rnnt_pruning(am, lm, ranges)).tanh()
    px, py = k2.get_rnnt_logprobs(lm, am, symbols, 0, **options)
    return ranges, [
        *(loss, *shares, kept, px, py),
        k2.rnnt_loss_simple(lm, am, symbols, -1, **losses),
        k2.rnnt_loss_smoothed(lm, am, symbols, 0, rnnt_type=rnnt_type),
        k2.rnnt_loss(logits, symbols, 0, **losses),
        k2.rnnt_loss_pruned(kept, symbols, ranges, 0, **losses),
        k2.mutual_information_recursion(px, py, boundary),
        k2.joint_mutual_information_recursion([px, 0 * py[:, 1:, :1] + px], [py, 0.5 * py]).sum(0),
        *k2.get_rnnt_logprobs_smoothed(lm, am, symbols, 0, 0.2, 0.3, rnnt_type=rnnt_type),
        *k2.get_rnnt_logprobs_joint(logits, symbols, 0, **options),
        *k2.get_rnnt_logprobs_pruned(kept, symbols, ranges, 0, **options),
    ]


def batch_for_k2(rng):
    ends = [(count := rng.randint(1, 6), rng.randint(count, 9)) for _ in range(rng.randint(1, 3))]
    return batch(ends, 7, seed=rng.randrange(99), dtype=torch.float64)


@pytest.mark.real_k2
@given(rngs)
def test_the_fallback_and_the_patch_give_k2s_results(rng):
    import k2

    arguments = case, *_ = batch_for_k2(rng), rng.choice(RNNT_TYPES), rng.choice([0.0, 0.25])
    ranges, expected = everything(k2, *arguments)
    with k2grad.patch():
        patched = everything(k2, *arguments, ranges)[1]
    for found in (patched, everything(fallback, *arguments, ranges)[1]):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours.isinf(), theirs.isinf())
            finite = theirs.isfinite()
            same_with_gradients(ours[finite], theirs[finite], [case.am, case.lm, case.logits], 1e-6)


@pytest.mark.real_k2
@pytest.mark.parametrize("name", ["get_rnnt_prune_ranges", "get_rnnt_prune_ranges_deprecated"])
@given(rngs)
def test_the_ranges_are_k2s(name, rng):
    import k2

    case, s_range = batch_for_k2(rng), rng.randint(2, 7)
    arguments = case.lm, case.am, case.symbols, 0, case.boundary, rng.choice(RNNT_TYPES)
    # Coarse, so that no tie between windows depends on the order of a sum.
    shares = [(x * 64).round() for x in k2.rnnt_loss_simple(*arguments, return_grad=True)[1]]
    ours, theirs = (getattr(each, name)(*shares, case.boundary, s_range) for each in (fallback, k2))
    assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.real_k2
def test_swoosh_has_k2s_values():
    import k2

    x = noise(999, scale=10.0).detach()
    for name in ("swoosh_l_forward_and_deriv", "swoosh_r_forward_and_deriv"):
        close(*(torch.stack(getattr(each, name)(x)) for each in (fallback, k2)), 1e-6)


@pytest.mark.real_k2
def test_the_patch_leaves_swoosh_alone_and_keeps_k2_where_that_is_faster(monkeypatch):
    import k2
    from k2.rnnt_loss import rnnt_loss as original

    swoosh, case = k2.swoosh_l, spoil_padding(batch([(2, 3), (1, 2)]))
    arguments = {"termination_symbol": 0, "boundary": case.boundary, "symbols": case.symbols}
    with k2grad.patch():
        assert k2.swoosh_l is swoosh
        assert k2.rnnt_loss(logits=case.logits, **arguments).isfinite()
        monkeypatch.setenv("K2GRAD_KERNELS", "torch")
        with pytest.raises(RuntimeError, match="out of bounds"):  # k2's, at the padding of -1
            k2.rnnt_loss(logits=case.logits, **arguments)
    assert k2.rnnt_loss is original


@backend_free
def test_the_names_import_from_k2s_modules():
    with fallback.install():
        import _k2
        import k2
        from k2.mutual_information import joint_mutual_information_recursion
        from k2.rnnt_loss import get_hat_logprobs_pruned, rnnt_loss_pruned

        assert k2.rnnt_loss is k2grad.rnnt_loss and rnnt_loss_pruned is k2grad.rnnt_loss_pruned
        assert joint_mutual_information_recursion is k2.joint_mutual_information_recursion
        assert _k2.swoosh_r is k2.swoosh_r and callable(get_hat_logprobs_pruned)


@pytest.mark.parametrize("rnnt_type", RNNT_TYPES)
def test_the_logprobs_give_the_losses_whatever_the_padding(rnnt_type):
    case = spoil_padding(batch([(4, 6), (0, 3), (1, 2, 3, 5)]))
    arguments, inputs = (case.lm, case.am, case.symbols, 0), [case.lm, case.am]
    px, py = fallback.get_rnnt_logprobs_smoothed(*arguments, 0.2, 0.1, case.boundary, rnnt_type)
    log_probs = plain.smoothed(*inputs, case.boundary, 0.2, 0.1)
    expected = plain.losses(log_probs, case.symbols, case.boundary, 0, rnnt_type)
    same_with_gradients(-plain.recursion(px, py, case.boundary), expected, inputs)


def test_each_part_of_the_joint_recursion_has_its_true_gradient():
    terms = [noise(2, 2 + i // 2, 4 - i // 2, seed=i, dtype=torch.float64) for i in range(4)]
    terms[2].data[0, 1, 1] = terms[1].data[1, 0, 0] = -INF

    def parts(*terms):
        return fallback.joint_mutual_information_recursion(terms[:2], terms[2:])

    total = k2grad.mutual_information_recursion(sum(terms[:2]), sum(terms[2:]))
    same_with_gradients(parts(*terms).sum(0), total, terms)
    assert torch.autograd.gradcheck(parts, terms, fast_mode=True)
    assert all(grad.isfinite().all() for grad in grads(parts(*terms)[1], terms))


def test_a_lattice_of_ranges_with_an_empty_row():
    ranges, logits = torch.arange(2).repeat(2, 2, 1), noise(2, 2, 2, 3)
    arcs, arc_map = fallback.pruned_ranges_to_lattice(ranges, [0, 2], [[-1], [2]], logits)
    assert arcs.shape().row_splits(1).tolist() == [0, 0, 5]
    assert arc_map.tolist() == [14, 12, 15, 20, -1]
