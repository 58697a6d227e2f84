"""Which implementation of the kernels runs. The torch functions define what each must compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from megatron_grpo.config.sections.training import KernelName
from megatron_grpo.errors import InputError
from megatron_grpo.kernels.attention import decoding, forest
from megatron_grpo.kernels.attention.shared_reads import SharingLimits
from megatron_grpo.kernels.delta import convolution, rule
from megatron_grpo.kernels.head import cpp_rows, rows, sampling
from megatron_grpo.kernels.head.token_loss import TokenLosses, token_loss
from megatron_grpo.kernels.layers import elementwise, grouped, norms, packed
from megatron_grpo.kernels.layers.linear import linear
from megatron_grpo.kernels.nvidia import require_transformer_engine


@dataclass(frozen=True)
class Kernels:
    """One implementation of each kernel. The defaults are those in plain torch."""

    description: str  # for the run's log
    row_statistics: Callable[..., torch.Tensor] = rows.row_statistics
    row_gradients_: Callable[..., None] = rows.row_gradients_
    token_loss: Callable[..., TokenLosses] = token_loss
    # Given (group, rows of a padded shard), it builds a collective replacement for the log-probs and `row_gradients_`.
    cross_entropy: Callable[..., Any] | None = None
    sample: Callable[..., torch.Tensor] = sampling.sample
    linear: Callable[..., torch.Tensor] = linear
    # These four have gradients of their own.
    add_norm: Callable[..., tuple[torch.Tensor, torch.Tensor]] = norms.add_norm
    rotate_heads: Callable[..., tuple[torch.Tensor, torch.Tensor]] = norms.rotate_heads
    attend: Callable[..., torch.Tensor] = forest.attend
    convolve: Callable[..., torch.Tensor] = convolution.convolve
    attend_rows: Callable[..., torch.Tensor] = decoding.attend_rows
    sharing: Callable[..., SharingLimits] = decoding.sharing
    delta_step_: Callable[..., torch.Tensor] = rule.step_
    swiglu: Callable[..., torch.Tensor] = elementwise.swiglu
    swiglu_gradients: Callable[..., tuple[torch.Tensor, torch.Tensor | None]] = elementwise.swiglu_gradients
    sum_rows: Callable[..., torch.Tensor] = grouped.sum_rows
    grouped_product: Callable[..., torch.Tensor] = grouped.grouped_product
    add_grouped_product_: Callable[..., None] = grouped.add_grouped_product_
    unpack: Callable[..., torch.Tensor] = packed.unpack
    packed_linear: Callable[..., torch.Tensor] = packed.packed_linear
    packed_grouped_product: Callable[..., torch.Tensor] = packed.packed_grouped_product
    is_triton: bool = False  # then none of them reads a tensor on the host, and a CUDA graph can hold them


class KernelsUnavailable(InputError):
    """The chosen kernels do not work here. Its message says why, and what to do."""


@cache
def choose_kernels(name: KernelName, device_type: str, dtype: torch.dtype) -> Kernels:
    """`auto` takes the fastest that work here. Any other name works or raises."""
    if name == "auto":
        try:
            return choose_kernels("triton" if device_type == "cuda" else "cpp", device_type, dtype)
        except KernelsUnavailable as error:
            return Kernels(f"torch ({error})")
    if name not in _LOADERS:
        raise ValueError(f"unknown kernels {name!r}; choose from auto, {', '.join(_LOADERS)}")
    return _LOADERS[name](device_type, dtype)


def _torch(device_type: str, dtype: torch.dtype) -> Kernels:
    return Kernels("torch")


def _cpp(device_type: str, dtype: torch.dtype) -> Kernels:
    if device_type != "cpu" or dtype not in cpp_rows.DTYPES:
        raise KernelsUnavailable(f"the C++ kernels take float32 and bfloat16 on CPU, not {dtype} on {device_type}")
    try:
        ours = cpp_rows.CppRows()
    except OSError as error:
        advice = "install megatron-grpo again with a C++ compiler on the PATH"
        raise KernelsUnavailable(f"the C++ kernels do not load: {error}; {advice}") from error
    return Kernels(f"C++ ({'AVX2' if ours.avx2 else 'portable'})", ours.row_statistics, ours.row_gradients_)


def _triton(device_type: str, dtype: torch.dtype) -> Kernels:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise KernelsUnavailable(f"the Triton kernels compute in float32, and so do not take {dtype}")
    needs_gpu = "the Triton kernels need a CUDA device, or TRITON_INTERPRET=1 before triton is imported"
    try:
        from megatron_grpo.kernels import triton_kernels as ours
    except ImportError as error:
        advice = "pip install triton" if device_type == "cuda" else needs_gpu
        raise KernelsUnavailable(f"triton does not import: {error}; {advice}") from error
    if device_type != "cuda" and not ours.INTERPRETED:
        raise KernelsUnavailable(needs_gpu)
    try:
        ours.try_launch(device_type, dtype)
    except Exception as error:
        raise KernelsUnavailable(f"{ours.DESCRIPTION} cannot launch a kernel here: {error}") from error
    return Kernels(ours.DESCRIPTION, **ours.FUNCTIONS, is_triton=True)


def _transformer_engine(device_type: str, dtype: torch.dtype) -> Kernels:
    require_transformer_engine("train.kernels", KernelsUnavailable)
    from megatron_grpo.kernels.head.te_cross_entropy import CrossEntropy

    others = choose_kernels("triton", device_type, dtype)  # its cross-entropy is Triton too, with the same needs
    description = f"Transformer Engine's cross-entropy, and {others.description}"
    return replace(others, description=description, cross_entropy=partial(CrossEntropy, others.row_gradients_))


_LOADERS = {"torch": _torch, "cpp": _cpp, "triton": _triton, "transformer_engine": _transformer_engine}
