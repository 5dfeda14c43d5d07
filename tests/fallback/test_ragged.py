"""Ragged tensors against plain lists, by Numba's kernels and by the route of a device."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from k2grad import fallback as k2
from k2grad.runtime import devices
from support import ints


@pytest.mark.parametrize("is_device", [False, True])
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.lists(st.lists(st.integers(-1, 3), max_size=4), min_size=1, max_size=5))
def test_ragged_tensors_act_as_lists(monkeypatch, is_device, rows):
    monkeypatch.setattr(devices, "_as_device", is_device)
    ragged, width = k2.RaggedTensor(rows), max(map(len, rows))
    assert ragged.tolist() == [ragged[i].tolist() for i in range(len(rows))] == rows
    assert ragged.shape.row_ids(1).tolist() == [i for i, row in enumerate(rows) for _ in row]
    assert ragged.remove_values_leq(0).tolist() == [[x for x in row if x > 0] for row in rows]
    assert ragged[ints([len(rows) - 1, -1, 0])].tolist() == [rows[-1], [], rows[0]]
    assert k2.ragged.cat([ragged, ragged], 1).tolist() == [row + row for row in rows]
    assert ragged.sum(1).tolist() == [1 + sum(row) for row in rows]
    assert ragged.max(1).tolist() == [max([1, *row]) for row in rows]
    assert ragged.min(1).tolist() == [min([1, *row]) for row in rows]
    assert ragged.pad("constant", 9).tolist() == [(row + [9] * width)[:width] for row in rows]
    assert ragged.pad("replicate", 9, True).tolist() == [
        (row[:1] or [9]) * (width - len(row)) + row for row in rows
    ]
    positive = [[x + 2 for x in row] for row in rows]
    distinct, repeats, firsts = k2.RaggedTensor(positive).unique(True, True)
    assert sorted(map(tuple, distinct.tolist())) == sorted(set(map(tuple, positive)))
    assert repeats.tolist() == [[*map(positive.count, distinct.tolist())]]
    assert firsts.tolist() == [*map(positive.index, distinct.tolist())]


@pytest.mark.parametrize("rows", [[[1, [2]]], [[[1], 2]], [[1], 2], [[1.5], [[2]]], "[[1 [2]]]"])
def test_uneven_lists_are_refused(rows):
    with pytest.raises(ValueError, match="nested equally deep"):
        k2.RaggedTensor(rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("descending", [False, True])
def test_rows_of_any_length_sort_as_in_torch(descending, dtype):
    sizes = [0, 3, 900, 0, 40, 900, 1]
    values = torch.randint(30, (sum(sizes),), generator=torch.manual_seed(0)).to(dtype)
    values[::37] = torch.nan
    rows = values.split(sizes)
    ragged = k2.RaggedTensor([row.tolist() for row in rows], dtype)
    assert ragged.max(0).isnan().tolist() == [bool(row.isnan().any()) for row in rows]
    orders = [row.sort(stable=True, descending=descending).indices for row in rows]
    expected = torch.cat([order + sum(sizes[:i]) for i, order in enumerate(orders)])
    assert ragged.sort_(descending, need_new2old_indexes=True).tolist() == expected.tolist()


@pytest.mark.skipif(not hasattr(torch, "func"), reason="needs torch.func")
def test_sums_sorts_and_padding_work_under_torch_func():
    ragged = k2.RaggedTensor([[2.0, 1.0], [3.0]])

    def loss(values):
        lists = k2.RaggedTensor(ragged.shape, values)
        lists.sort_()
        return lists.sum()[1] + lists.pad("constant", 0)[0, 0]

    assert torch.func.grad(loss)(ragged.values).tolist() == [0, 1, 1]


def test_lists_choose_their_dtype_by_every_value():
    assert k2.RaggedTensor([[1], [2.5]]).values.tolist() == [1, 2.5]
    assert k2.RaggedTensor([[2**31]], torch.int64).tolist() == [[2**31]]
    with pytest.raises(ValueError, match="do not fit"):
        k2.RaggedTensor([[1], [2**31]])


@pytest.mark.parametrize("split", [-5, 10**6])
@pytest.mark.parametrize(
    "call",
    [
        k2.ctc_graph,
        k2.linear_fsa,
        lambda x: x.max(),
        lambda x: x.sum(),
        lambda x: x.sort_(),
        lambda x: x.unique(),
        lambda x: x.remove_values_eq(1),
        lambda x: x.pad("constant", 0),
        lambda x: x[ints([0, 1])],
    ],
)
def test_edited_splits_never_reach_a_kernel(call, split):
    ragged = k2.RaggedTensor([[1, 2], [3]])
    ragged.shape.row_splits(1)[1] = split
    with pytest.raises(ValueError, match="edited in place"):
        call(ragged)
