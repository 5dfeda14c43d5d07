"""Spares Triton's interpreter work that changes no result. Another Triton just stays slower."""

import contextlib
import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It computes a check on each int32 operation, and then drops it, since `debug` is off.
    with contextlib.suppress(AttributeError, TypeError):
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It searches the language for builtins to replace at each call of a helper. The first search
    # in a launch finds them all.
    with contextlib.suppress(AttributeError):
        replace, launch = interpreter._patch_builtin, interpreter.GridExecutor.__call__
        searched = set()

        def replace_once(module, *rest):
            if module not in searched:
                searched.add(module)
                replace(module, *rest)

        def launch_anew(*arguments, **options):
            searched.clear()
            return launch(*arguments, **options)

        interpreter._patch_builtin, interpreter.GridExecutor.__call__ = replace_once, launch_anew
