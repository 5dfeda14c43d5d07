"""Counts the waits and the bytes that code would ask of a GPU, while it runs on CPU tensors.

Under `_K2GRAD_AS_DEVICE`, every tensor counts as the GPU's unless it is seen to be made for the
host: by NumPy, by a factory that names no device, by a move to "cpu", or of host tensors alone.
A move to a `torch.device` object is one to the GPU. What `_k2` does inside its calls is not seen.
"""

import traceback
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

# These give Python the values, or a shape that depends on them.
READS = "numpy tolist __array__"
LOOKS = """item __bool__ __int__ __float__ __index__ __format__ __contains__ equal allclose isin
    masked_select masked_scatter unique unique_consecutive bincount repeat_interleave"""
FACTORIES = "arange empty full ones tensor zeros"


class HostTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def on_host(tensor):
    """Marks a tensor, such as the segments, that would not be on the GPU."""
    tensor.__class__ = HostTensor
    return tensor


def is_away(value):
    return isinstance(value, Tensor) and not isinstance(value, HostTensor)


def tensors_in(*values):
    return [x for x in tree_flatten(values)[0] if isinstance(x, Tensor)]


class Traffic(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self.bytes, self._is_queued = [], 0, False

    def __enter__(self):
        real, self._stack = torch.from_numpy, ExitStack()
        self._stack.enter_context(mock.patch("torch.from_numpy", lambda x: on_host(real(x))))
        self._profile = self._stack.enter_context(torch.autograd.profiler.profile())
        super().__enter__()
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()
        # Indexing by a mask calls this, out of the mode's sight.
        self.waits += [e.name for e in self._profile.function_events if e.name == "aten::nonzero"]
        assert not self._is_queued, "nothing waited for a copy to the host"

    def _wait(self):
        frames = [f for f in traceback.extract_stack() if f.name != "__torch_function__"]
        self.waits.append(
            next(f"{f.name}:{f.lineno}" for f in frames[::-1] if f.filename != __file__)
        )
        self._is_queued = False

    def _fetch(self, tensor, is_queued=False):
        if is_away(tensor) and tensor.numel():
            self.bytes += tensor.numel() * tensor.element_size()
            self._is_queued = True
        if self._is_queued and not is_queued:
            self._wait()

    def _move(self, name, result, args, kwargs):
        tensor, is_queued = args[0], kwargs.get("non_blocking", False)
        targets = [x for x in (*args[1:], *kwargs.values()) if isinstance(x, str | torch.device)]
        if name == "cpu" or any(isinstance(target, str) for target in targets):
            self._fetch(tensor, is_queued)
            return on_host(result.clone())
        if is_away(tensor):
            return result
        if not (targets or any(map(is_away, args))):
            return on_host(result)
        if tensor.numel() and not is_queued:
            self._wait()
        return result.clone()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._move(name, result, args, kwargs)
        tensors = tensors_in(args, kwargs)
        if not any(map(is_away, tensors)):
            if tensors or (name in FACTORIES.split() and kwargs.get("device") is None):
                for each in result if isinstance(result, tuple) else [result]:
                    if isinstance(each, Tensor):
                        on_host(each)
        elif name in READS.split():
            self._fetch(args[0])
        elif name in LOOKS.split() and tensors[0].numel() and kwargs.get("output_size") is None:
            self._wait()
        return result

    def backward(self, loss):
        """`loss.backward()`, within which torch would leave the mode."""
        weights = (torch.ones_like(loss),)
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), weights, False, False, (), True, True
        )
