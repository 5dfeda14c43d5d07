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
    tensors.ragged tensors.ragged_arc tensors.shape tensors.sparse
"""


def add_short_names() -> None:
    for path in _MODULES.split():
        module, name = importlib.import_module(f"{_PACKAGE}.{path}"), path.partition(".")[2]
        sys.modules[f"{_PACKAGE}.{name}"] = module
        vars(sys.modules[_PACKAGE]).setdefault(name, module)  # as in k2, rnnt_loss is the function
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                value.__module__ = f"{_PACKAGE}.{name}"
