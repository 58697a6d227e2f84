"""A short depthwise convolution and its SiLU, over rows that need not be neighbours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


def convolve(inputs: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Map [rows, ...] to [tokens, ...]. `taps` is [..., width], and `sources` [width, tokens] has each tap's row.

    Row `rows` stands for zeros. Sums are in float32, and backward keeps only the arguments.
    """
    return _Convolve.apply(inputs, taps, sources)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, taps, sources)
        return F.silu(_sums(_with_zeros(inputs), _by_tap(taps), sources), inplace=True).to(inputs.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        inputs, taps, sources = ctx.saved_tensors
        table, weights = _with_zeros(inputs), _by_tap(taps)
        pull = _sums(table, weights, sources)
        torch.ops.aten.silu_backward(grad.to(pull.dtype), pull, grad_input=pull)
        grad_table, grad_weights = torch.zeros_like(table, dtype=pull.dtype), torch.empty_like(weights)
        product = torch.empty_like(pull)
        for rows, weight, grad_weight in zip(sources, weights, grad_weights, strict=True):
            grad_table.index_add_(0, rows, torch.mul(pull, weight, out=product))
            if ctx.needs_input_grad[1]:
                torch.sum(torch.mul(pull, table.index_select(0, rows), out=product), 0, out=grad_weight)
        grad_taps = grad_weights.movedim(0, -1).to(taps.dtype) if ctx.needs_input_grad[1] else None
        return grad_table[:-1].to(inputs.dtype), grad_taps, None


def _sums(table: torch.Tensor, weights: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    taken = table.index_select(0, sources[0])
    sums = taken * weights[0]
    for rows, weight in zip(sources[1:], weights[1:], strict=True):
        sums.addcmul_(torch.index_select(table, 0, rows, out=taken), weight)
    return sums


def _with_zeros(inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([inputs, inputs.new_zeros(1, *inputs.shape[1:])])


def _by_tap(taps: torch.Tensor) -> torch.Tensor:
    return taps.movedim(-1, 0).to(torch.promote_types(taps.dtype, torch.float32)).contiguous()
