"""All the kernels in Triton. Importing this imports triton."""

from typing import Any

import torch
import triton

from megatron_grpo.kernels.attention.triton_backward import attend
from megatron_grpo.kernels.attention.triton_forward import attend_rows, sharing
from megatron_grpo.kernels.delta.triton_delta import convolve, delta_step_
from megatron_grpo.kernels.head.triton_loss import token_loss
from megatron_grpo.kernels.head.triton_rows import row_gradients_, row_statistics
from megatron_grpo.kernels.head.triton_sampling import sample
from megatron_grpo.kernels.layers.triton_elementwise import swiglu, swiglu_gradients
from megatron_grpo.kernels.layers.triton_grouped import add_grouped_product_, grouped_product, sum_rows
from megatron_grpo.kernels.layers.triton_heads import rotate_heads
from megatron_grpo.kernels.layers.triton_linear import linear
from megatron_grpo.kernels.layers.triton_norms import add_norm
from megatron_grpo.kernels.layers.triton_packed import packed_grouped_product, packed_linear, unpack
from megatron_grpo.kernels.triton_tiles import INTERPRETED

_HEAD = row_statistics, row_gradients_, token_loss, sample
_LAYERS = linear, add_norm, rotate_heads, attend, attend_rows, sharing, convolve, delta_step_, swiglu, swiglu_gradients
_EXPERTS = sum_rows, grouped_product, add_grouped_product_
_PACKED = unpack, packed_linear, packed_grouped_product
FUNCTIONS: dict[str, Any] = {function.__name__: function for function in (*_HEAD, *_LAYERS, *_EXPERTS, *_PACKED)}

DESCRIPTION = f"triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")


def try_launch(device_type: str, dtype: torch.dtype) -> None:
    """Triton imports where it cannot run: its first launch needs a C compiler and Python's headers."""
    logits = torch.zeros(1, 16, dtype=dtype, device=device_type)
    row_statistics(logits, logits.new_zeros(1, dtype=torch.int64), 1.0)
