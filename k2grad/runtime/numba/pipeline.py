"""Makes Numba compile each kernel once, as a whole.

By itself it optimizes a helper three times and makes machine code of it, and then does most of that
again in each caller. The names that change this are private. Without them compiling takes longer.
"""

import contextlib
from typing import Any

from llvmlite import binding as llvm
from numba.core import codegen, compiler


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    _finalized: bool

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.module, self.machine = self._final_module, generator._tm
        self.for_callers, self._finalized = self._get_module_for_linking, bool(self._finalized)
        self.enable_object_caching()

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self.module.data_layout


class _Helper(_Library):
    """Stays as LLVM IR, for kernels to link."""

    def _optimize_final_module(self) -> None:
        self._finalized = True
        if self.for_callers() is not self.for_callers():  # it must keep the copy that it makes
            return
        for function in self.module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class _Borrowing(_Library):
    """Has no reference counts to prune, so one pass is enough."""

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        builder = llvm.create_pass_builder(self.machine, options)
        builder.getModulePassManager().run(self.module, builder)


class Pipeline(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        with contextlib.suppress(AttributeError, TypeError):
            state, flags = self.state, self.state.flags
            kind = _Helper if flags.no_cpython_wrapper else _Library if flags.nrt else _Borrowing
            state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()
