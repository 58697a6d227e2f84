"""Products with quantized matrices in Triton. `packed.py` defines them.

A few rows are bound by reading the weight, so their product dequantizes each tile as it goes. Many rows repay one pass
that dequantizes the matrix, and then take the plain kernels.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.layers.packed import UNPACKED_EXPERT_BYTES, WIDEST_GROUP, Packed
from megatron_grpo.kernels.layers.triton_grouped import find_row_tile, grouped_product
from megatron_grpo.kernels.layers.triton_linear import linear, unsplit_linear
from megatron_grpo.kernels.triton_tiles import INTERPRETED, dot, widens

_FEW_ROWS = 128  # for each matrix
_UNPACKED_LINES = 32
_has_plain_bits: dict[tuple[Any, ...], bool] = {}


def unpack(packed: Packed, dtype: torch.dtype) -> torch.Tensor:
    values = packed.codes.new_empty(packed.shape, dtype=dtype)
    matrices, height, width = packed.shape
    with torch.cuda.device_of(values):
        unpack_kernel[(triton.cdiv(height, _UNPACKED_LINES) * triton.cdiv(width, WIDEST_GROUP), matrices)](
            values, *_described(packed), _UNPACKED_LINES, WIDEST_GROUP
        )
    return values


def packed_linear(rows: torch.Tensor, weight: Packed, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if rows.dtype == torch.bfloat16 and 0 < len(rows) <= _FEW_ROWS and _fusing_keeps_bits(weight, len(rows)):
        return fused_product(rows, weight, None, True, bias, dtype)
    return linear(rows, unpack(weight, rows.dtype)[0], bias, dtype)


def packed_grouped_product(rows: torch.Tensor, stack: Packed, ends: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Many rows take all matrices at once, a band of the result's columns at a time. So the host needs no sizes."""
    groups, dim = stack.shape[0], 1 if transposed else 2
    if len(rows) <= _FEW_ROWS * groups:
        return fused_product(rows, stack, ends, transposed, None, rows.dtype)
    width, fitting = stack.shape[dim], UNPACKED_EXPERT_BYTES // (groups * rows.shape[1] * rows.itemsize)

    def band(first: int, length: int) -> torch.Tensor:
        matrices = unpack(stack.narrow(dim, first, length), rows.dtype)
        return grouped_product(rows, matrices.mT if transposed else matrices, ends)

    if width <= fitting:
        return band(0, width)
    results, step = rows.new_empty(len(rows), width), max(fitting // WIDEST_GROUP, 1) * WIDEST_GROUP
    for first in range(0, width, step):
        results[:, first : first + step] = band(first, min(step, width - first))
    return results


def fused_product(
    rows: torch.Tensor,
    stack: Packed,
    ends: torch.Tensor | None,
    transposed: bool,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Without `ends`, there is one matrix. The matrix of a group that has no rows is never read."""
    count, groups, width = len(rows), stack.shape[0], stack.shape[1 if transposed else 2]
    results, lines = rows.new_empty(count, width, dtype=dtype), _tile_lines(count, groups)
    narrow = 16 if rows.dtype == torch.float32 else 32  # float32 is multiplied in registers
    columns, step = (narrow, WIDEST_GROUP) if transposed else (WIDEST_GROUP, narrow)
    row_tiles = triton.cdiv(count, lines) + min(groups, count) - 1  # at most: each group may end inside one
    if count:
        with torch.cuda.device_of(rows):
            fused_kernel[(row_tiles * triton.cdiv(width, columns),)](
                *(rows.contiguous(), ends, bias, results, count, groups, *_described(stack)),
                *(transposed, triton.next_power_of_2(groups), lines, columns, step, widens(rows.dtype)),
                num_warps=8 if widens(rows.dtype) else 4,
                num_stages=3,
            )
    return results


def _tile_lines(rows: int, groups: int) -> int:
    return 16 if rows <= 16 * groups else 64


def _fusing_keeps_bits(weight: Packed, count: int) -> bool:
    """Try once on the card, as the compiler may order a sum otherwise where a factor comes from bytes."""
    lines, device = _tile_lines(count, 1), weight.codes.device
    key = (weight.shape, weight.format, weight.group, lines, device)
    if key not in _has_plain_bits:
        generator = torch.Generator(device).manual_seed(0)
        rows = torch.randn(lines, weight.shape[2], generator=generator, dtype=torch.bfloat16, device=device)
        plain = unsplit_linear(rows, unpack(weight, rows.dtype)[0], None, torch.float32)
        _has_plain_bits[key] = torch.equal(fused_product(rows, weight, None, True, None, torch.float32), plain)
    return _has_plain_bits[key]


def _described(packed: Packed) -> tuple[Any, ...]:
    codes, scales, form = packed.codes, packed.scales, packed.format
    strides = (*codes.stride()[:2], *scales.stride()[:2])
    return (
        codes,
        scales,
        form.table(codes.device),
        *packed.shape[1:],
        *strides,
        form.per_byte,
        packed.group,
        INTERPRETED,
    )


@triton.jit
def _tile_values(
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    ON_HOST: tl.constexpr,
) -> tl.tensor:
    """`codes` and `scales` point at the starts of some lines. Returns their values from the column `first` on."""
    places = first // PER_BYTE + tl.arange(0, COLUMNS // PER_BYTE)[None, :]
    code = tl.load(codes + places, inside & (places < width // PER_BYTE), 0).to(tl.int32)
    if PER_BYTE == 2:
        code = tl.interleave(code >> 4, code & 15)
    groups = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
    scale = tl.load(scales + groups, inside & (groups < width // GROUP), 0)
    if scale.dtype == tl.uint8:  # a float32's exponent field; the least power has a bit of the mantissa instead
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    if ON_HOST:
        values = tl.load(table + code)
    else:  # for a `load`, the compiler would pass each value's address through shared memory
        address = table.to(tl.int64) + (code * 4).to(tl.int64)
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1)
    values = values.reshape(code.shape[0], COLUMNS // GROUP, GROUP) * scale[:, :, None]
    values = values.reshape(code.shape[0], COLUMNS)
    if ON_HOST and DTYPE.is_bf16():  # the interpreter's cast drops the low bits, where a GPU's rounds to even
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def unpack_kernel(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    matrix_codes: tl.constexpr,
    line_codes: tl.constexpr,
    matrix_scales: tl.constexpr,
    line_scales: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUP: tl.constexpr,
    ON_HOST: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program writes one tile of one matrix."""
    matrix, across = tl.program_id(1).to(tl.int64), tl.cdiv(width, COLUMNS)
    lines = (tl.program_id(0) // across * LINES + tl.arange(0, LINES)).to(tl.int64)[:, None]
    first = tl.program_id(0) % across * COLUMNS
    codes += matrix * matrix_codes
    scales += matrix * matrix_scales
    own_codes, own_scales, inside = codes + lines * line_codes, scales + lines * line_scales, lines < height
    DTYPE: tl.constexpr = values.dtype.element_ty
    tile = _tile_values(own_codes, own_scales, table, inside, first, width, PER_BYTE, GROUP, COLUMNS, DTYPE, ON_HOST)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(values + (matrix * height + lines) * width + columns, tile, inside & (columns < width))


@triton.jit(do_not_specialize=["count"])
def fused_kernel(
    rows: tl.tensor,
    ends: tl.tensor,
    bias: tl.tensor,
    results: tl.tensor,
    count: int,
    groups: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    matrix_codes: tl.constexpr,
    line_codes: tl.constexpr,
    matrix_scales: tl.constexpr,
    line_scales: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUP: tl.constexpr,
    ON_HOST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program computes one tile of the result, from the first input to the last."""
    outputs: tl.constexpr = height if TRANSPOSED else width
    depth: tl.constexpr = width if TRANSPOSED else height
    DTYPE: tl.constexpr = rows.dtype.element_ty
    row_tile, first_column = tl.program_id(0) // tl.cdiv(outputs, N), tl.program_id(0) % tl.cdiv(outputs, N) * N
    if ends is None:
        group, first_line, end = row_tile * 0, row_tile * M, count
    else:
        group, first_line, end = find_row_tile(ends, row_tile, groups, GROUPS, M)
    if group < groups:
        lines, columns = (first_line + tl.arange(0, M)).to(tl.int64)[:, None], first_column + tl.arange(0, N)
        total = tl.zeros((M, N), tl.float32)
        for start in range(0, depth, K):
            inner = start + tl.arange(0, K)
            left = tl.load(rows + lines * depth + inner[None, :], (lines < end) & (inner[None, :] < depth), 0.0)
            stored = (columns if TRANSPOSED else inner).to(tl.int64)[:, None]
            right = _tile_values(
                codes + group.to(tl.int64) * matrix_codes + stored * line_codes,
                scales + group.to(tl.int64) * matrix_scales + stored * line_scales,
                table,
                stored < height,
                start if TRANSPOSED else first_column,
                width,
                PER_BYTE,
                GROUP,
                K if TRANSPOSED else N,
                DTYPE,
                ON_HOST,
            )
            total = dot(left, right.T if TRANSPOSED else right, total, WIDEN)
        if bias is not None:
            total += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
        inside = (lines < end) & (columns[None, :] < outputs)
        tl.store(results + lines * outputs + columns[None, :], total.to(results.dtype.element_ty), inside)
