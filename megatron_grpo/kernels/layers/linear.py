"""Matrix products in plain torch: a linear layer's forward pass, and results that are wider than their factors."""

import torch
import torch.nn.functional as F

# A decoding step is padded to one of these, and products are tried on a GPU at each.
PADDED_ROW_COUNTS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_TILE_ROWS = 64
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_FROM = 1 << 17  # numbers in the weight; a smaller product does not repay the code that it compiles for it


def linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """rows @ weight.T + bias. `dtype` may be float32 where the factors are narrower, and there is no bias.

    In bfloat16 on a CPU, a row's bits do not depend on the other rows.
    """
    dtype = dtype or rows.dtype
    if rows.is_cpu and rows.dtype == torch.bfloat16:
        # The library orders its sums by the shape, so it only ever sees one.
        tiles = F.pad(rows, (0, 0, 0, -len(rows) % _TILE_ROWS)).to(dtype).split(_TILE_ROWS)
        weight = weight.to(dtype)
        return torch.cat([F.linear(tile, weight, bias) for tile in tiles])[: len(rows)]
    if dtype != rows.dtype:
        return _product(rows, weight.T, rows.new_empty(len(rows), len(weight), dtype=dtype))
    if _HAS_ONEDNN and rows.is_cpu and dtype == torch.float32 and len(rows) and weight.numel() >= _ONEDNN_FROM:
        # Torch's default took twice as long on a Zen 5, at any number of rows.
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def _product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Write left @ right to `out`, which may be float32 where the factors are narrower."""
    if _widens(left, out.dtype) and out.numel():
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    return torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)


def add_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add left @ right to `total`, which may be float32 where the factors are narrower."""
    if _widens(left, total.dtype) and total.numel():
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _widens(factor: torch.Tensor, result: torch.dtype) -> bool:
    """Whether the device's GEMM gives the wider result itself. Elsewhere the factors are widened first."""
    if factor.dtype == result or not factor.is_cuda or not factor.numel():
        return False
    return torch.cuda.get_device_capability(factor.device) >= (8, 0)
