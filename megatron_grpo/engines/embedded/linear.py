"""Matrix products for a few rows at a time.

On CPU, a GEMM rearranges its weight in every call, which for a few rows takes as long as the arithmetic. So oneDNN
packs each weight once, as it is loaded.
"""

import torch
import torch.nn.functional as F

_TYPICAL_ROWS = 32
_CAN_PACK = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def packed(weight: torch.Tensor) -> torch.Tensor:
    """Repack a weight for faster products. Only `linear` can read the result."""
    if _CAN_PACK and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return weight


def linear(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
    return F.linear(hidden, weight, bias)
