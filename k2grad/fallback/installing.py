"""Makes `import k2` and `import _k2` give the fallback."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from k2grad.fallback import version
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.graphs.symbol_table import SymbolTable
from k2grad.fallback.missing import refuse
from k2grad.fallback.native import intersect_dense
from k2grad.fallback.short_names import INNER_MODULES
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged_arc import RaggedArc

_PACKAGE = "k2grad.fallback"
_SAME_NAME = """
    autograd_utils decode dense_fsa_vec fsa fsa_properties mutual_information nbest ops ragged
    online_dense_intersecter rnnt_decode rnnt_loss sparse symbol_table torch_version utils version
"""
# The public names that `_k2` has too, with the same arguments.
_NATIVE = """
    DecodeStateInfo DeterminizeWeightPushingType RaggedShape RnntDecodingConfig
    get_best_matching_stats index_add index_select pruned_ranges_to_lattice
    simple_ragged_index_select
"""
# Where k2's pickles look for each class.
_HOMES: dict[type, str] = {
    ragged.RaggedTensor: "_k2.ragged",
    RaggedArc: "_k2",
    Fsa: "k2.fsa",
    SymbolTable: "k2.symbol_table",
}
_STORED = (ragged.RaggedTensor, SymbolTable)
_installed: dict[str, ModuleType] = {}
_own_homes: dict[type, str] = {}


def _native_module() -> ModuleType:
    native = importlib.util.module_from_spec(ModuleSpec("_k2", None, is_package=True))
    package = sys.modules[_PACKAGE]
    names = [*_NATIVE.split(), *(name for name in package.__all__ if name.startswith("swoosh_"))]
    vars(native).update({name: getattr(package, name) for name in names}, RaggedArc=RaggedArc)
    vars(native).update(intersect_dense=intersect_dense)
    vars(native).update(
        ragged=ragged, version=version, __getattr__=lambda name: refuse("_k2", name)
    )
    return native


def allow_loading() -> None:
    """Let torch.load take k2's ragged tensors and symbol tables with weights_only=True."""
    if torch.__version__ >= (2, 6):  # type: ignore[operator]
        by_name = [(kind, f"{_HOMES[kind]}.{kind.__name__}") for kind in _STORED]
        torch.serialization.add_safe_globals([*by_name, *_STORED])


def allow_loading_without_k2() -> None:
    if "_k2" not in sys.modules and importlib.util.find_spec("_k2") is None:
        allow_loading()


class Uninstaller:
    def __init__(self, was_installed: bool) -> None:
        self._was_installed = was_installed

    def __enter__(self) -> ModuleType:
        return sys.modules[_PACKAGE]

    def __exit__(self, *_: object) -> None:
        if not self._was_installed:
            uninstall()


def _forget_failed_import() -> None:
    """A broken k2 leaves behind the submodules that loaded before it failed, and perhaps `_k2`."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in ("k2", "_k2")]
    if "k2" not in names and any(name.startswith("k2.") for name in names):
        for name in names:
            del sys.modules[name]


def install() -> Uninstaller:
    """Make `import k2` and `import _k2` give the fallback, until `uninstall`.

    While it is installed, graphs, ragged tensors and symbol tables are pickled under k2's names. A
    second call does nothing.

    Returns:
        A context manager, which you can ignore. In a `with`, it gives the fallback's module and
            uninstalls at the end, unless the fallback was installed already.

    Raises:
        RuntimeError: If real k2 is already imported.
    """
    undo = Uninstaller(bool(_installed))
    if _installed:
        return undo
    _forget_failed_import()
    if sys.modules.get("k2") is not None or sys.modules.get("_k2") is not None:
        raise RuntimeError(
            "real k2 is already imported, and its objects do not mix with the fallback's; "
            "call k2grad.fallback.install() before the first `import k2`"
        )
    package, losses = sys.modules[_PACKAGE], sys.modules[f"{_PACKAGE}.losses"]
    _installed.update(
        {f"k2.{name}": sys.modules[f"{_PACKAGE}.{name}"] for name in _SAME_NAME.split()}
    )
    _installed.update(
        {f"k2.{x}.{inner}": _installed[f"k2.{x}"] for x, inner in INNER_MODULES.items()}
    )
    _installed.update(dict.fromkeys(("k2", "k2.autograd", "k2.fsa_algo"), package))
    _installed.update(dict.fromkeys(("k2.ctc_loss", "k2.mwer_loss"), losses))
    _installed.update({"_k2": _native_module(), "_k2.ragged": ragged, "_k2.version": version})
    sys.modules.update(_installed)
    for kind, home in _HOMES.items():
        _own_homes[kind], kind.__module__ = kind.__module__, home
    allow_loading()
    return undo


def uninstall() -> None:
    """Undo `install`, if it is in effect. Modules that have imported k2 keep the fallback."""
    while _installed:
        name, module = _installed.popitem()
        if sys.modules.get(name) is module:
            del sys.modules[name]
    while _own_homes:
        kind, home = _own_homes.popitem()
        kind.__module__ = home
