"""The functions of k2.ragged that build a shape."""

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback.tensors import shape as shapes
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.checks import as_integers, check_tensor
from k2grad.runtime.devices import upload


def random_ragged_shape(
    set_row_ids: bool = False,
    min_num_axes: int = 2,
    max_num_axes: int = 4,
    min_num_elements: int = 0,
    max_num_elements: int = 2000,
) -> RaggedShape:
    """Draw a random shape, for tests. `torch.manual_seed` fixes it.

    Args:
        set_row_ids: Accepted for k2's sake. It has no effect.
        min_num_axes: The fewest axes, at least 2.
        max_num_axes: The most axes.
        min_num_elements: The fewest elements.
        max_num_elements: The most elements.

    Returns:
        The shape, on the CPU.

    Raises:
        ValueError: If a minimum is too low, or above its maximum.
    """
    if not (2 <= min_num_axes <= max_num_axes and 0 <= min_num_elements <= max_num_elements):
        raise ValueError("the bounds must be in order, with at least 2 axes and 0 elements")
    size, layers = int(torch.randint(min_num_elements, max_num_elements + 1, ())), []
    for _ in range(int(torch.randint(min_num_axes, max_num_axes + 1, ())) - 1):
        rows = int(torch.randint(1, size // 2 + 2, ()))
        layers.append(flat.splits_from_sizes(torch.randint(rows, (size,)).bincount(minlength=rows)))
        size = rows
    return shapes.shape_from_splits(layers[::-1])


def create_ragged_shape2(
    row_splits: Tensor | None = None, row_ids: Tensor | None = None, cached_tot_size: int = -1
) -> RaggedShape:
    """Build a shape of two axes from its row splits or its row ids.

    Args:
        row_splits: An integer tensor (rows + 1,) that starts with 0 and never decreases. It holds
            where each row starts, and then the number of elements.
        row_ids: An integer tensor (elements,) that never decreases, with the row of each element.
            It is ignored if `row_splits` is given.
        cached_tot_size: The number of elements, or -1. It is only checked.

    Returns:
        The shape, on the device of the tensor.

    Raises:
        ValueError: If neither tensor is given, the tensor breaks its rules, or `cached_tot_size` is
            wrong.
    """
    name, given = ("row_ids", row_ids) if row_splits is None else ("row_splits", row_splits)
    if given is None:
        raise ValueError("give row_splits or row_ids")
    check_tensor(name, given, 1)
    given = as_integers(name, given)
    array = given.cpu().numpy()
    if (len(array) and array[0] < 0) or np.count_nonzero(array[1:] < array[:-1]):
        raise ValueError(f"{name} must not be negative or decrease")
    if row_splits is None:
        array = splits_of(np.bincount(array))
    elif not len(array) or array[0]:
        raise ValueError("row_splits must start with 0")
    flat.check_total(total := array.item(-1))
    if cached_tot_size not in (-1, total):
        raise ValueError(f"cached_tot_size is {cached_tot_size}, but there are {total} elements")
    return shapes.shape_from_splits([upload(array.astype(np.int32), given.device)])
