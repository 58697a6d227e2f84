"""All the kernels in Triton. Importing this imports triton."""

from typing import Any

import torch
import triton

from megatron_grpo.kernels.triton_elementwise import rotate, swiglu, swiglu_gradients
from megatron_grpo.kernels.triton_grouped import add_grouped_product_, grouped_product, sum_rows
from megatron_grpo.kernels.triton_loss import token_loss
from megatron_grpo.kernels.triton_rows import row_gradients_, row_statistics, statistics_kernel

_HEAD = row_statistics, row_gradients_, token_loss
_LAYERS = rotate, swiglu, swiglu_gradients, sum_rows, grouped_product, add_grouped_product_
FUNCTIONS: dict[str, Any] = {function.__name__: function for function in (*_HEAD, *_LAYERS)}

# Triton reads TRITON_INTERPRET when it defines a kernel, so the variable may no longer tell.
INTERPRETED = not isinstance(statistics_kernel, triton.JITFunction)
DESCRIPTION = f"triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")


def try_launch(device_type: str, dtype: torch.dtype) -> None:
    """Triton imports where it cannot run: its first launch needs a C compiler and Python's headers."""
    logits = torch.zeros(1, 16, dtype=dtype, device=device_type)
    row_statistics(logits, logits.new_zeros(1, dtype=torch.int64), 1.0)
