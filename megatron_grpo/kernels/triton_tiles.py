"""What the Triton kernels that multiply tiles share."""

from functools import cache

import torch
import triton
import triton.language as tl

# Triton reads TRITON_INTERPRET when it defines a kernel, so the variable may not tell later.
INTERPRETED = triton.knobs.runtime.interpret


def widens(dtype: torch.dtype) -> bool:
    """Whether to multiply in float32. Triton's interpreter multiplies bfloat16 wrongly."""
    return dtype == torch.float32 or INTERPRETED


@cache
def is_large(device: torch.device) -> bool:
    """Whether a program has Hopper's 227 KiB of shared memory. The smaller tiles fit in the 99 KiB of any card."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """total + left @ right, where `total` may be None."""
    if WIDEN:  # Triton's default for float32 is TF32, which keeps 10 bits
        result = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        result = tl.dot(left, right, total)
    return result
