"""Measure the memory that tensors take on the device."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_grpo.kernels.head import chunks
from megatron_grpo.kernels.layers import linear
from tests.support.gpu import DEVICE

_WIDENING = (torch.ops.aten.mm.dtype_out, torch.ops.aten.addmm.dtype_out)  # only CUDA has these


def peak_bytes(function):
    """The most that the tensors which `function` makes take at once, without those that are offloaded."""
    if DEVICE == "cuda":
        function()  # the first call tries kernels, and makes workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with _Storages() as storages:
        function()
    return storages.peak


@contextmanager
def allocating_as_a_gpu():
    """On CPU, the Triton kernels' wrappers allocate what they do on a GPU. Nothing is launched, so values are junk."""
    with ExitStack() as stack:
        if DEVICE != "cuda":
            from triton.runtime.interpreter import InterpretedFunction

            stack.enter_context(mock.patch.object(InterpretedFunction, "run", _launch_nothing))
            stack.enter_context(mock.patch.object(linear, "_widens", lambda factor, result: factor.dtype != result))
            stack.enter_context(mock.patch.dict(chunks.CHUNK_TOKENS, cpu=chunks.CHUNK_TOKENS["cuda"]))
            stack.enter_context(_SkippingProducts())
        yield


def _launch_nothing(*args, **options):
    """A mock would keep its arguments alive."""


class _Storages(TorchDispatchMode):
    """Follows each storage that an operator returns and was not given."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            given = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
            made = {each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
            self.live |= made - given
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


class _SkippingProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _WIDENING:
            return kwargs["out"]
        if function is torch.ops.aten.mm.default:
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        return function(*args, **(kwargs or {}))
