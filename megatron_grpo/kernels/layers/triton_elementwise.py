"""SwiGLU in Triton, in one pass forward and one back. `elementwise.py` defines what it computes."""

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.layers.elementwise import SWIGLU, Gating

_COLUMNS = 1024  # 8 for each thread, which is one 128-bit load of bfloat16


def swiglu(projected: torch.Tensor, scales: torch.Tensor | None, gating: Gating = SWIGLU) -> torch.Tensor:
    rows, width = len(projected), projected.shape[1] // 2
    activated = projected.new_empty(rows, width)
    if rows:
        with torch.cuda.device_of(projected):
            swiglu_kernel[(rows, triton.cdiv(width, _COLUMNS))](
                projected.contiguous(), scales, activated, width, *gating, BLOCK=_COLUMNS
            )
    return activated


def swiglu_gradients(
    grad: torch.Tensor, projected: torch.Tensor, scales: torch.Tensor | None, gating: Gating = SWIGLU
) -> tuple[torch.Tensor, torch.Tensor | None]:
    grad_projected = projected.new_empty(projected.shape)
    grad_scales = None if scales is None else torch.empty_like(scales)
    if len(grad):
        with torch.cuda.device_of(projected):
            swiglu_gradients_kernel[(len(grad),)](
                *(grad.contiguous(), projected.contiguous(), scales, grad_projected, grad_scales, grad.shape[1]),
                *gating,
                BLOCK=_COLUMNS,
            )
    return grad_projected, grad_scales


@triton.jit
def swiglu_kernel(
    projected: tl.tensor,
    scales: tl.tensor,
    activated: tl.tensor,
    width: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    shift: tl.constexpr,
    interleaved: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    gate, up = _load_gate_and_up(projected + row * (2 * width), start, width, interleaved, BLOCK)
    gate, up = _bounded(gate, up, limit, shift)
    result = gate * _sigmoid(gate, slope, cubic) * up
    if scales is not None:
        result *= tl.load(scales + row)
    columns = start + tl.arange(0, BLOCK)
    tl.store(activated + row * width + columns, result.to(activated.dtype.element_ty), columns < width)


@triton.jit
def swiglu_gradients_kernel(
    grad: tl.tensor,
    projected: tl.tensor,
    scales: tl.tensor,
    grad_projected: tl.tensor,
    grad_scales: tl.tensor,
    width: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    shift: tl.constexpr,
    interleaved: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes a whole row, because its scale's gradient is a sum over that."""
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        free_gate, free_up = _load_gate_and_up(projected + row * (2 * width), start, width, interleaved, BLOCK)
        gate, up = _bounded(free_gate, free_up, limit, shift)
        pull = tl.load(grad + row * width + columns, columns < width, 0.0).to(tl.float32)
        sigmoid = _sigmoid(gate, slope, cubic)
        if scales is not None:
            sums += pull * gate * sigmoid * up
            pull *= tl.load(scales + row)
        rise = gate * (1 - sigmoid)
        rise *= slope if cubic == 0 else slope + 3 * cubic * gate * gate
        grad_gate = pull * up * sigmoid * (1 + rise)
        grad_up = pull * gate * sigmoid
        if limit is not None:
            grad_gate = tl.where(free_gate > limit, 0.0, grad_gate)
            grad_up = tl.where(tl.abs(free_up) > limit, 0.0, grad_up)
        _store_gate_and_up(grad_projected + row * (2 * width), grad_gate, grad_up, start, width, interleaved, BLOCK)
    if scales is not None:
        tl.store(grad_scales + row, tl.sum(sums, 0))


@triton.jit
def _load_gate_and_up(
    row: tl.tensor, start: tl.tensor, width: tl.constexpr, interleaved: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if interleaved:  # two loads with a stride would each be 16 bits wide
        columns = 2 * start + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(tl.load(row + columns, columns < 2 * width, 0.0), (BLOCK, 2)))
    else:
        columns = start + tl.arange(0, BLOCK)
        gate = tl.load(row + columns, columns < width, 0.0)
        up = tl.load(row + width + columns, columns < width, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_gate_and_up(
    row: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    interleaved: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if interleaved:
        columns = 2 * start + tl.arange(0, 2 * BLOCK)
        both = tl.reshape(tl.join(gate, up), (2 * BLOCK,))
        tl.store(row + columns, both.to(row.dtype.element_ty), columns < 2 * width)
    else:
        columns = start + tl.arange(0, BLOCK)
        tl.store(row + columns, gate.to(row.dtype.element_ty), columns < width)
        tl.store(row + width + columns, up.to(row.dtype.element_ty), columns < width)


@triton.jit
def _bounded(gate: tl.tensor, up: tl.tensor, limit: tl.constexpr, shift: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if limit is not None:  # `tl.minimum` would turn a NaN into the limit
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if shift != 0:
        up += shift
    return gate, up


@triton.jit
def _sigmoid(gate: tl.tensor, slope: tl.constexpr, cubic: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(gate * (slope if cubic == 0 else slope + cubic * gate * gate))
