"""The residual add with RMSNorm in Triton, in one pass forward and one back. `norms.py` defines it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from megatron_grpo.kernels.layers.norms import Norm

_TILE = 2048  # the least numbers in a tile, so that a program takes several narrow rows
_PROGRAMS = 512  # in backward. Each sums the weight's gradient over its rows


def add_norm(
    stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor]:
    if update is None:
        return stream, _AddNorm.apply(stream.contiguous(), None, weight, norm)[0]
    normed, stream = _AddNorm.apply(stream.contiguous(), update.contiguous(), weight, norm)
    return stream, normed


def _options(width: int, norm: Norm) -> dict[str, Any]:
    """Return the launch settings. They depend on the width alone, and so does the order of a row's sum."""
    block = triton.next_power_of_2(width)
    height = max(1, _TILE // block)
    sizes = {"WIDTH": width, "BLOCK": block, "ROWS": height, "num_warps": min(height * block // 512, 16)}
    return sizes | {"eps": norm.eps, "CENTERED": norm.centered}


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, norm: Norm) -> Any:
        ctx.options = options = _options(len(weight), norm)
        rows, adds = stream.numel() // len(weight), update is not None
        summed, normed = torch.empty_like(stream) if adds else stream, torch.empty_like(stream)
        with torch.cuda.device_of(stream):
            add_norm_kernel[(triton.cdiv(rows, options["ROWS"]),)](
                stream,
                update if adds else stream,
                weight.detach(),
                summed,
                normed,
                rows,
                rows if adds else 0,
                **options,
            )
        ctx.save_for_backward(summed, weight)
        ctx.set_materialize_grads(False)
        return normed, summed if adds else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: torch.Tensor, grad_summed: torch.Tensor | None) -> Any:
        (summed, weight), options = ctx.saved_tensors, ctx.options
        rows = summed.numel() // len(weight)
        programs, grad = min(triton.cdiv(rows, options["ROWS"]), _PROGRAMS), torch.empty_like(summed)
        partial = summed.new_empty(programs, len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        grad_summed = None if grad_summed is None else grad_summed.contiguous()
        with torch.cuda.device_of(summed):
            add_norm_gradients_kernel[(programs,)](
                summed, weight.detach(), grad_normed.contiguous(), grad_summed, grad, partial, rows, **options
            )
        grad_weight = None if partial is None else partial.sum(0).to(weight.dtype)
        return grad, grad if ctx.needs_input_grad[1] else None, grad_weight, None


@triton.jit
def load_scales(weight: tl.tensor, inside: tl.tensor, CENTERED: tl.constexpr) -> tl.tensor:
    scales = tl.load(weight, inside, 0.0).to(tl.float32)
    return scales + 1 if CENTERED else scales


# Whether it adds is no constant, so that one binary serves both cases, and a row's sum has one order.
@triton.jit(do_not_specialize=["rows", "added_rows"])
def add_norm_kernel(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    rows: int,
    added_rows: int,
    eps: float,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    adds = inside & (row < added_rows)
    x = tl.load(stream + at, inside, 0.0).to(tl.float32) + tl.load(update + at, adds, 0.0).to(tl.float32)
    rounded = x.to(summed.dtype.element_ty)
    tl.store(summed + at, rounded, adds)
    x = rounded.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    tl.store(normed + at, (x * load_scales(weight + column, column < WIDTH, CENTERED)).to(rounded.dtype), inside)


@triton.jit(do_not_specialize=["rows"])
def add_norm_gradients_kernel(
    summed: tl.tensor,
    weight: tl.tensor,
    grad_normed: tl.tensor,
    grad_summed: tl.tensor,
    grads: tl.tensor,
    partial: tl.tensor,
    rows: int,
    eps: float,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    scales, grad_scales = load_scales(weight + column, column < WIDTH, CENTERED), tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        x, pull = (
            tl.load(summed + at, inside, 0.0).to(tl.float32),
            tl.load(grad_normed + at, inside, 0.0).to(tl.float32),
        )
        inverse = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        x *= inverse
        grad_scales += pull * x
        pull *= scales
        grad = (pull - x * (tl.sum(pull * x, 1) / WIDTH)[:, None]) * inverse
        if grad_summed is not None:
            grad += tl.load(grad_summed + at, inside, 0.0).to(tl.float32)
        tl.store(grads + at, grad.to(grads.dtype.element_ty), inside)
    if partial is not None:
        tl.store(partial + tl.program_id(0) * WIDTH + column, tl.sum(grad_scales, 0)[None, :], column < WIDTH)
