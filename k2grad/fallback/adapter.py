"""The fallback as a backend of the gradient layer."""

from collections.abc import Sequence
from typing import cast

from k2grad.backend import search
from k2grad.backend.interface import Arcs, Backend, Dense
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.tensors import ragged
from k2grad.runtime import k2_types


class Fallback(Backend):
    name = "k2grad's fallback"
    fsa_type, dense_type = Fsa, DenseFsaVec

    make_fsa = staticmethod(adopt)
    intersect_dense = staticmethod(search.search_exactly)
    intersect_dense_pruned = staticmethod(search.search_with_beam)

    def _read_arcs(self, fsa: k2_types.Fsa) -> Arcs:
        return cast(Fsa, fsa)._arcs._flat

    def read_dense(self, dense: k2_types.DenseFsaVec) -> Dense:
        return cast(DenseFsaVec, dense)._read()

    def join_ragged(self, parts: Sequence[k2_types.RaggedTensor]) -> ragged.RaggedTensor:
        return ragged.cat(cast(Sequence[ragged.RaggedTensor], parts), axis=0)
