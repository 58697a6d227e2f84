"""The row kernels of `csrc/`, behind the signatures of rows.py."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from importlib.util import find_spec

import torch

DTYPES = (torch.float32, torch.bfloat16)
_INTERFACE_VERSION = 2


class _Logits(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("rows", c_int64),
        ("columns", c_int64),
        ("row_stride", c_int64),
        ("targets", c_void_p),
        ("scale", c_float),
        ("cap", c_float),
        ("bfloat16", c_bool),
    )


class CppRows:
    """The compiled library. Building one raises OSError where it cannot be used."""

    def __init__(self) -> None:
        spec = find_spec("megatron_grpo.kernels._rows")
        if spec is None:
            raise OSError("they were not built")
        self._library = library = ctypes.CDLL(spec.origin)
        if library.interface_version() != _INTERFACE_VERSION:
            raise OSError("they were built from another version")
        library.has_avx2.restype = c_bool
        for function, pointers in ((library.row_statistics, 1), (library.row_gradients, 4)):
            function.argtypes = (ctypes.POINTER(_Logits), *[c_void_p] * pointers, c_int, c_bool)
            function.restype = None
        self.avx2 = library.has_avx2()

    def row_statistics(
        self, logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None = None
    ) -> torch.Tensor:
        targets, statistics = _per_row(targets, logits, torch.int64), logits.new_empty(4, len(logits), dtype=DTYPES[0])
        described = _describe(logits, targets, scale, cap)
        self._library.row_statistics(described, statistics.data_ptr(), torch.get_num_threads(), self.avx2)
        return statistics

    def row_gradients_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        scale: float,
        logsumexp: torch.Tensor,
        entropy: torch.Tensor,
        grad_logprobs: torch.Tensor,
        grad_entropy: torch.Tensor | None,
        cap: float | None = None,
    ) -> None:
        targets = _per_row(targets, logits, torch.int64)
        inputs = (logsumexp, entropy, grad_logprobs, grad_entropy)
        vectors = [None if values is None else _per_row(values, logits, torch.float32) for values in inputs]
        pointers = [None if values is None else values.data_ptr() for values in vectors]
        described = _describe(logits, targets, scale, cap)
        self._library.row_gradients(described, *pointers, torch.get_num_threads(), self.avx2)


def _per_row(values: torch.Tensor, logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    assert values.shape == logits.shape[:1]
    return values.to("cpu", dtype).contiguous()


def _describe(logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None) -> _Logits:
    rows, columns = logits.shape
    assert logits.is_cpu
    assert logits.dtype in DTYPES
    assert logits.stride(1) == 1 or rows * columns == 0 or columns == 1
    bfloat16 = logits.dtype == torch.bfloat16
    return _Logits(logits.data_ptr(), rows, columns, logits.stride(0), targets.data_ptr(), scale, cap or 0.0, bfloat16)
