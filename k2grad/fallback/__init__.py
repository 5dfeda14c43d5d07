"""A look-alike of k2's core that needs no k2, on the same gradient layer as real k2."""

from typing import TYPE_CHECKING

from k2grad.autograd.ctc import ctc_loss
from k2grad.autograd.intersect import intersect_dense, intersect_dense_pruned
from k2grad.autograd.shortest_path import shortest_path
from k2grad.autograd.union import union
from k2grad.backend.lookup import register as _register
from k2grad.fallback import fsa_properties, ragged
from k2grad.fallback.adapter import Fallback as _Fallback
from k2grad.fallback.algorithms import arc_sort, connect
from k2grad.fallback.builders import ctc_graph, ctc_topo, linear_fsa
from k2grad.fallback.composition import compose, intersect
from k2grad.fallback.dense import DenseFsaVec
from k2grad.fallback.fsa import Fsa, create_fsa_vec
from k2grad.fallback.missing import refuse as _refuse
from k2grad.fallback.ragged import RaggedShape, RaggedTensor
from k2grad.fallback.symbol_table import SymbolTable
from k2grad.fallback.write_text import to_str, to_str_simple
from k2grad.ops.index import index_add, index_select

__all__ = [
    "DenseFsaVec",
    "Fsa",
    "RaggedShape",
    "RaggedTensor",
    "SymbolTable",
    "arc_sort",
    "compose",
    "connect",
    "create_fsa_vec",
    "ctc_graph",
    "ctc_loss",
    "ctc_topo",
    "fsa_properties",
    "index_add",
    "index_select",
    "intersect",
    "intersect_dense",
    "intersect_dense_pruned",
    "linear_fsa",
    "ragged",
    "shortest_path",
    "to_str",
    "to_str_simple",
    "union",
]

_register(_Fallback())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _refuse("k2", name)
