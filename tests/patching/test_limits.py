"""What would pass int32 is refused before it is allocated. Each would take 8 GB or more."""

import pytest
import torch

import k2grad.fallback
from support import ints, k2

pytestmark = pytest.mark.usefixtures("both_routes", "patched")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "segments"),
    [((1, 2**22, 2**10), [[0, 0, 2**22]]), ((1, 2**11, 2**10), [[0, 0, 2**11]] * 2**11)],
    ids=["one long segment", "many that overlap"],
)
def test_a_dense_fsa_vec(shape, segments, dtype):
    with pytest.raises(ValueError, match="limit is 2147483647"):
        k2.DenseFsaVec(torch.zeros(1, dtype=dtype).expand(shape), ints(segments))


COPIES = 2**16
CALLS = {
    "index_fsa": lambda x: k2.index_fsa(k2.create_fsa_vec([x]), ints([0] * COPIES)),
    "create_fsa_vec": lambda x: k2.create_fsa_vec([x] * (COPIES // 8)),
    "intersect_dense": lambda x: k2.intersect_dense(
        x, k2.DenseFsaVec(torch.zeros(1, 1, 2), ints([[0, 0, 1]] * COPIES)), 9.0
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_copies_of_a_graph(name):
    with pytest.raises(ValueError, match="limit is 2147483647"):
        CALLS[name](k2.linear_fsa([1] * 2**18))


def test_the_fallbacks_other_large_results():
    library = k2grad.fallback
    long, one = library.linear_fsa([[1] * 2**16]), library.linear_fsa([[1]])
    for call in (
        lambda: library.replace_fsa(long, long[0]),
        lambda: library.random_paths(one, True, 2**32),
        lambda: library.RaggedShape.regular_ragged_shape(2**32, 1),
    ):
        with pytest.raises(ValueError, match="limit is 2147483647"):
            call()
