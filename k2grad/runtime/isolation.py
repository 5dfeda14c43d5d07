"""Runs a self-check apart from the state of the call that set it off.

Most of torch's state belongs to a thread, so a new one has none of it: grad and inference mode,
autocast, saved-tensor hooks, dispatch and function modes with the default device, torch.func, the
compiler's hook and the current stream. The rest is shared with the program's other threads, and
so is touched only if the check fails with it.
"""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch


class _Setting(NamedTuple):
    write: Callable[[Any], object]
    value: object
    default: object


def _changed_settings() -> list[_Setting]:
    """The settings of the whole process that can fail a sound check, and are not as torch began."""
    is_strict = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    be_strict = partial(torch.use_deterministic_algorithms, warn_only=only_warns)
    find_anomalies = partial(
        torch.set_anomaly_enabled, check_nan=torch.is_anomaly_check_nan_enabled()
    )
    settings = [
        _Setting(torch.set_default_dtype, torch.get_default_dtype(), torch.float32),
        _Setting(be_strict, is_strict, False),
        _Setting(find_anomalies, torch.is_anomaly_enabled(), False),
    ]
    # From torch 2.9 each library has its own precision, which the older setting overwrites.
    for matmul in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)):
        with suppress(AssertionError):  # which some torches raise for a name that they lack
            if (now := getattr(matmul, "fp32_precision", "none")) != "none":
                settings.append(_Setting(partial(setattr, matmul, "fp32_precision"), now, "ieee"))
    with suppress(RuntimeError):  # which says that the program has used the newer settings
        precision = torch.get_float32_matmul_precision()
        settings.append(_Setting(torch.set_float32_matmul_precision, precision, "highest"))
    if torch.cuda.is_initialized():
        mode = torch.cuda.get_sync_debug_mode()
        settings.append(_Setting(torch.cuda.set_sync_debug_mode, mode, 0))
    return [setting for setting in settings if setting.value != setting.default]


def _in_new_thread(check: Callable[[], None], device: torch.device) -> None:
    """A pool would refuse a caller that has outlived the main thread."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            # The caller may be the GPU's one thread for backward passes, which is now waiting.
            with (
                torch.autograd.set_multithreading_enabled(False),
                torch.cuda.device(device if device.type == "cuda" else -1),
            ):
                check()
            outcome.set_result(None)
        except BaseException as failure:
            outcome.set_exception(failure)

    threading.Thread(target=run, name="k2grad-check").start()
    outcome.result()  # a Ctrl-C ends the wait, and the check runs out unread


def run_isolated(check: Callable[[], None], device: torch.device) -> None:
    """Raises what `check` would raise in a program that had changed none of torch's state."""
    try:
        return _in_new_thread(check, device)
    except Exception as failure:
        changed = _changed_settings()
        if not (changed or isinstance(failure, Warning)):
            raise
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for write, value, default in changed:
            undo.callback(write, value)
            write(default)
        return _in_new_thread(check, device)
