"""A stand-in for CUDA graphs. A replay repeats the operators and launches, on the same tensors, and nothing else."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.support.gpu.host_reads import no_host_reads


class RecordedGraphs(TorchDispatchMode):
    """In place of `CudaCapture`."""

    def __init__(self):
        super().__init__()
        self.captures = self.replays = 0

    def __call__(self, work):
        calls = self._calls = []
        run = InterpretedFunction.run

        def record_launch(*args, **kwargs):
            calls.append((lambda: run(*args, **kwargs), None))

        def replay():
            self.replays += 1
            for call, results in calls:
                for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        self.captures += 1
        with mock.patch.object(InterpretedFunction, "run", record_launch), self, no_host_reads():
            return replay, work()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        """A capture computes nothing. So what would write is left out, and the rest only make their results."""
        kwargs = kwargs or {}
        if function.is_view or "empty" in function.__name__:
            result = function(*args, **kwargs)
            if not function.is_view or tree_leaves(result)[0].untyped_storage() is args[0].untyped_storage():
                return result
        elif function._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            result = _blank_results(function, args, kwargs)
        self._calls.append((lambda: function(*args, **kwargs), result))
        return result


def _blank_results(function, args, kwargs):
    """From zeros, as its real inputs have not been computed, and may be indices."""
    args, kwargs = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
    return function(*args, **kwargs)
