"""A layer's two elementwise steps, in plain torch. Each computes in float32, and rounds once."""

import torch
import torch.nn.functional as F


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    """Turn the pairs (i, i + dim/2) of [rows, heads, dim] by angles [rows, dim/2]. Direction −1 turns them back."""
    first, second = heads.chunk(2, 2)
    cos, sin = cos[:, None], sin[:, None]
    turned = heads.new_empty(heads.shape, dtype=cos.dtype)
    low, high = turned.chunk(2, 2)
    torch.mul(first, cos, out=low).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=high).addcmul_(first, sin, value=direction)
    return turned.to(heads.dtype)


def swiglu(projected: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """[rows, gate then up] to silu(gate)·up, times each row's scale."""
    gate, up = projected.float().chunk(2, 1)
    activated = F.silu(gate).mul_(up)
    return (activated if scales is None else activated.mul_(scales[:, None])).to(projected.dtype)


def swiglu_gradients(
    grad: torch.Tensor, projected: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    gate, up = projected.float().chunk(2, 1)
    grad_projected = torch.empty_like(projected, dtype=torch.float32)
    grad_gate, grad_up = grad_projected.chunk(2, 1)
    torch.mul(F.silu(gate), grad, out=grad_up)
    torch.ops.aten.silu_backward(up * grad, gate, grad_input=grad_gate)
    if scales is None:
        return grad_projected.to(projected.dtype), None
    grad_scales = (grad_up * up).sum(1)
    return grad_projected.mul_(scales[:, None]).to(projected.dtype), grad_scales
