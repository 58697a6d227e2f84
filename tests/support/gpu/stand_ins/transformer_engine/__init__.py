"""Enough of Transformer Engine for Megatron's real spec and wrappers to build and train on CPU.

The layers and optimizers are imitations, in `imitations.py`. The cross-entropy is the real one, read from the
folder TE_SOURCE. Any other name is an empty class, for Megatron to import and subclass.
"""

import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

from megatron_grpo.kernels import nvidia

from . import imitations

__version__ = "2.11.0"
nvidia.has_gpu = lambda: True

_REAL = ("pytorch.cross_entropy", "pytorch.triton.cross_entropy", "common.triton.cross_entropy")
_ABSENT = ("pytorch.cpp_extensions", "pytorch.cpu_offload", "pytorch.cpu_offload_v1")  # Megatron would call these


class _Empty(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Empty(name, (), {})


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or f"{self.__name__}.{name}".partition(".")[2] in (*_REAL, *_ABSENT):
            raise AttributeError(name)
        setattr(self, name, getattr(imitations, name, None) or _Empty(name, (), {}))
        return getattr(self, name)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        package, _, inner = name.partition(".")
        if package != __name__ or inner in _ABSENT:
            return None
        if inner not in _REAL:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        source = Path(os.environ["TE_SOURCE"], *name.split(".")).with_suffix(".py")
        return importlib.util.spec_from_file_location(name, source.absolute())

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
sys.modules["transformer_engine_torch"] = _Module("transformer_engine_torch")  # its compiled extension
importlib.import_module(f"{__name__}.common")
_cross_entropy = importlib.import_module(f"{__name__}.pytorch.cross_entropy")
_cross_entropy._validate_inputs = lambda *args: None  # newer versions insist on CUDA tensors
