"""Find the operations that make the host wait for the device."""

import traceback
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu import DEVICE

_CPU_ONLY = {"_check_inputs", "scaled"}  # functions of the fused head that read a value only where it is on CPU


@contextmanager
def no_host_reads():
    """On CPU nothing waits, so there the operations that would are recognised by name."""
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        with _Operators(), _Methods():
            yield


def _refuse(name):
    assert _CPU_ONLY & {frame.name for frame in traceback.extract_stack()}, f"{name} would synchronize"


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            fills = name != "index" and args[2].numel() == 1  # torch turns that into masked_fill
            if not fills and any(index is not None and index.dtype == torch.bool for index in args[1]):
                _refuse("a boolean index")
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            _refuse(name)
        return function(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "cpu") or (name in ("tensor", "as_tensor") and "device" in (kwargs or {})):
            _refuse(name)
        return function(*args, **(kwargs or {}))
