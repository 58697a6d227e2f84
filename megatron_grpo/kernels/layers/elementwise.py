"""A layer's two elementwise steps, in plain torch. Each computes in at least float32, and rounds once."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Gating(NamedTuple):
    """g·sigmoid(slope·g + cubic·g³)·(u + shift), where g = min(gate, limit) and u = clamp(up, ±limit)."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False  # gate and up take turns by column, and do not lie in halves


SWIGLU = Gating()
GEGLU = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # tanh's GELU: 1 + tanh(x) = 2·sigmoid(2x)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    """Rotate the pairs (i, i + n) of [rows, heads, dim] by angles [rows, n]. Direction −1 rotates them back.

    Columns from 2n on stay as they are.
    """
    pairs = cos.shape[1]
    widths = [pairs, pairs, heads.shape[2] - 2 * pairs]
    first, second, rest = heads.split_with_sizes(widths, 2)
    cos, sin = cos[:, None], sin[:, None]
    turned = heads.new_empty(heads.shape, dtype=cos.dtype)
    low, high, kept = turned.split_with_sizes(widths, 2)
    torch.mul(first, cos, out=low).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=high).addcmul_(first, sin, value=direction)
    if widths[2]:
        kept.copy_(rest)
    return turned.to(heads.dtype)


def swiglu(projected: torch.Tensor, scales: torch.Tensor | None, gating: Gating = SWIGLU) -> torch.Tensor:
    """Apply `gating` to [rows, gate and up], and multiply by each row's scale."""
    # A CPU's exp has other last bits in the remainder of a vector. From float64, those do not reach bfloat16.
    wide = projected.double() if projected.is_cpu and projected.dtype == torch.bfloat16 else projected.float()
    gate, up = _bounded(*_gate_and_up(wide, gating), gating)
    activated = _activation(gate, gating).mul_(up)
    return (activated if scales is None else activated.mul_(scales[:, None])).to(projected.dtype)


def swiglu_gradients(
    grad: torch.Tensor, projected: torch.Tensor, scales: torch.Tensor | None, gating: Gating = SWIGLU
) -> tuple[torch.Tensor, torch.Tensor | None]:
    free_gate, free_up = _gate_and_up(projected.float(), gating)
    gate, up = _bounded(free_gate, free_up, gating)
    grad_projected = torch.empty_like(projected, dtype=torch.float32)
    grad_gate, grad_up = _gate_and_up(grad_projected, gating)
    torch.mul(_activation(gate, gating), grad, out=grad_up)
    _activation_gradient(up * grad, gate, gating, out=grad_gate)
    grad_scales = None if scales is None else (grad_up * up).sum(1)
    if gating.limit is not None:
        grad_gate.masked_fill_(free_gate > gating.limit, 0)
        grad_up.masked_fill_(free_up.abs() > gating.limit, 0)
    if scales is not None:
        grad_projected.mul_(scales[:, None])
    return grad_projected.to(projected.dtype), grad_scales


def _gate_and_up(projected: torch.Tensor, gating: Gating) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = (projected[:, 0::2], projected[:, 1::2]) if gating.interleaved else projected.chunk(2, 1)
    return gate, up


def _bounded(gate: torch.Tensor, up: torch.Tensor, gating: Gating) -> tuple[torch.Tensor, torch.Tensor]:
    if gating.limit is not None:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    return gate, up + gating.shift if gating.shift else up


def _activation(gate: torch.Tensor, gating: Gating) -> torch.Tensor:
    if (gating.slope, gating.cubic) == (1, 0):
        return F.silu(gate)
    return _sigmoid(gate, gating).mul_(gate)


def _activation_gradient(grad: torch.Tensor, gate: torch.Tensor, gating: Gating, out: torch.Tensor) -> None:
    if (gating.slope, gating.cubic) == (1, 0):
        torch.ops.aten.silu_backward(grad, gate, grad_input=out)
    else:
        sigmoid = _sigmoid(gate, gating)
        steepness = gate.square().mul_(3 * gating.cubic).add_(gating.slope)
        torch.mul(torch.ops.aten.sigmoid_backward(steepness, sigmoid).mul_(gate).add_(sigmoid), grad, out=out)


def _sigmoid(gate: torch.Tensor, gating: Gating) -> torch.Tensor:
    slope = gate.square().mul_(gating.cubic).add_(gating.slope) if gating.cubic else gating.slope
    return (gate * slope).sigmoid_()
