"""Rotary embeddings and SwiGLU in Triton, each in one pass. `elementwise.py` defines what they compute."""

import torch
import triton
import triton.language as tl

_HEADS = 16  # for each program
_COLUMNS = 1024  # 8 for each thread, which is one 128-bit load of bfloat16


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    rows, count, dim = heads.shape
    turned = heads.new_empty(heads.shape)
    with torch.cuda.device_of(heads):
        rotate_kernel[(rows, triton.cdiv(count, _HEADS))](
            *(heads, cos, sin, turned, float(direction), *heads.stride(), count, dim // 2),
            HEADS=_HEADS,
            PAIRS=triton.next_power_of_2(dim // 2),
        )
    return turned


def swiglu(projected: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    rows, width = len(projected), projected.shape[1] // 2
    activated = projected.new_empty(rows, width)
    if rows:
        with torch.cuda.device_of(projected):
            swiglu_kernel[(rows, triton.cdiv(width, _COLUMNS))](
                projected.contiguous(), scales, activated, width, BLOCK=_COLUMNS
            )
    return activated


def swiglu_gradients(
    grad: torch.Tensor, projected: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    grad_projected = projected.new_empty(projected.shape)
    grad_scales = None if scales is None else torch.empty_like(scales)
    if len(grad):
        with torch.cuda.device_of(projected):
            swiglu_gradients_kernel[(len(grad),)](
                *(grad.contiguous(), projected.contiguous(), scales, grad_projected, grad_scales, grad.shape[1]),
                BLOCK=_COLUMNS,
            )
    return grad_projected, grad_scales


@triton.jit
def rotate_kernel(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    turned: tl.tensor,
    direction: float,
    row_stride: int,
    head_stride: int,
    column_stride: tl.constexpr,
    count: tl.constexpr,
    half: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One program turns some heads of one row."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < count) & (pair < half)
    cosine = tl.load(cos + row * half + pair, pair < half)
    sine = tl.load(sin + row * half + pair, pair < half) * direction
    source = heads + row * row_stride + head * head_stride + pair * column_stride
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + half * column_stride, inside).to(tl.float32)
    target = turned + (row * count + head) * (2 * half) + pair
    tl.store(target, (first * cosine - second * sine).to(turned.dtype.element_ty), inside)
    tl.store(target + half, (second * cosine + first * sine).to(turned.dtype.element_ty), inside)


@triton.jit
def swiglu_kernel(
    projected: tl.tensor, scales: tl.tensor, activated: tl.tensor, width: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program takes one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    source = projected + row * (2 * width) + columns
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * tl.load(source + width, inside, 0.0).to(tl.float32)
    if scales is not None:
        result *= tl.load(scales + row)
    tl.store(activated + row * width + columns, result.to(activated.dtype.element_ty), inside)


@triton.jit
def swiglu_gradients_kernel(
    grad: tl.tensor,
    projected: tl.tensor,
    scales: tl.tensor,
    grad_projected: tl.tensor,
    grad_scales: tl.tensor,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes a whole row, because its scale's gradient is a sum over that."""
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        at = row * (2 * width) + columns
        gate = tl.load(projected + at, inside, 0.0).to(tl.float32)
        up = tl.load(projected + at + width, inside, 0.0).to(tl.float32)
        pull = tl.load(grad + row * width + columns, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if scales is not None:
            sums += pull * gate * sigmoid * up
            pull *= tl.load(scales + row)
        grad_gate = pull * up * sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(grad_projected + at, grad_gate.to(grad_projected.dtype.element_ty), inside)
        tl.store(grad_projected + at + width, (pull * gate * sigmoid).to(grad_projected.dtype.element_ty), inside)
    if scales is not None:
        tl.store(grad_scales + row, tl.sum(sums, 0))
