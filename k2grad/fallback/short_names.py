"""Gives some modules a second name, directly under `k2grad.fallback`.

Users import those that k2 has too. Pickles name the others, and so do not depend on the folders.
"""

import importlib
import sys

_PACKAGE = "k2grad.fallback"
_MODULES = """
    algorithms.autograd_utils algorithms.determinization algorithms.ops algorithms.utils
    graphs.dense_fsa_vec graphs.fsa graphs.fsa_properties graphs.symbol_table
    speech.decode speech.losses speech.mutual_information speech.nbest speech.rnnt_loss
    speech.online_dense_intersecter speech.rnnt_decode
    tensors.ragged tensors.ragged_arc tensors.shape tensors.sparse
"""
# Public names that k2 has in these modules too, beside those that they define.
_ALSO_IN = {
    "autograd_utils": "Fsa",
    "dense_fsa_vec": "Fsa convert_dense_to_fsa_vec",
    "fsa": "fsa_properties",
    "losses": "intersect_dense",
    "rnnt_decode": "RaggedTensor index_select",
    "rnnt_loss": "mutual_information_recursion",
    "utils": "SymbolTable get_best_matching_stats index_select",
}
# In k2 these are packages, which take their names from a module within.
INNER_MODULES = {"sparse": "autograd", "version": "version"}


def add_short_names() -> None:
    for path in _MODULES.split():
        module, name = importlib.import_module(f"{_PACKAGE}.{path}"), path.partition(".")[2]
        sys.modules[f"{_PACKAGE}.{name}"] = module
        vars(sys.modules[_PACKAGE]).setdefault(name, module)  # as in k2, rnnt_loss is the function
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                value.__module__ = f"{_PACKAGE}.{name}"
    for name, members in _ALSO_IN.items():
        others = {each: getattr(sys.modules[_PACKAGE], each) for each in members.split()}
        vars(sys.modules[f"{_PACKAGE}.{name}"]).update(others)
    for name, inner in INNER_MODULES.items():
        module = sys.modules[f"{_PACKAGE}.{name}"]
        setattr(module, inner, module)
