"""Matrix products of bfloat16 factors whose result is never rounded to bfloat16."""

import torch


def product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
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
