"""The steps of a mixture of experts in Triton. `grouped.py` defines what they compute.

Each kernel reads the groups' sizes on the device, so the host never waits for them.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels import grouped

_COLUMNS = 1024
_INTERPRETED = triton.knobs.runtime.interpret  # as Triton reads it for the kernels below


def sum_rows(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    (tokens, copies), width = places.shape, rows.shape[1]
    sums = rows.new_empty(tokens, width)
    if tokens:
        with torch.cuda.device_of(rows):
            sum_rows_kernel[(tokens, triton.cdiv(width, _COLUMNS))](
                rows.contiguous(), places, sums, width, copies, BLOCK=_COLUMNS
            )
    return sums


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    groups, depth, width = matrices.shape
    if not len(rows):
        return rows.new_empty(0, width)
    if _torch_has_a_kernel(rows, groups):
        return grouped.grouped_product(rows, matrices, ends)
    results, tiles = rows.new_empty(len(rows), width), _tiles(rows)
    row_tiles = triton.cdiv(len(rows), tiles["TILE"]) + groups  # at most: each group may end inside one
    with torch.cuda.device_of(rows):
        product_kernel[(row_tiles * triton.cdiv(width, tiles["TILE"]),)](
            *(rows.contiguous(), matrices, ends, results, groups, depth, width, *matrices.stride()),
            GROUPS=triton.next_power_of_2(groups),
            **tiles,
        )
    return results


def add_grouped_product_(totals: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> None:
    (groups, height, width), tiles = totals.shape, _tiles(left)
    if len(left):
        with torch.cuda.device_of(left):
            add_product_kernel[(triton.cdiv(width, tiles["TILE"]), triton.cdiv(height, tiles["TILE"]), groups)](
                totals, left.contiguous(), right.contiguous(), ends, height, width, *totals.stride(), **tiles
            )


def _torch_has_a_kernel(rows: torch.Tensor, groups: int) -> bool:
    """Elsewhere, `grouped_mm` reads the sizes on the host and loops over the groups."""
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and groups < 1024):
        return False
    return torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def _tiles(rows: torch.Tensor) -> dict[str, Any]:
    """Three stages of either size fit in the 99 KiB of shared memory that the smaller Ampere and Ada cards have."""
    # Triton's interpreter, which runs these on CPU, multiplies bfloat16 wrongly.
    widen = rows.dtype == torch.float32 or _INTERPRETED
    tile, step = (64, 32) if widen else (128, 64)
    return {"TILE": tile, "STEP": step, "WIDEN": widen, "num_warps": 8, "num_stages": 3}


@triton.jit
def sum_rows_kernel(
    rows: tl.tensor, places: tl.tensor, sums: tl.tensor, width: tl.constexpr, copies: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program sums one block of one token's rows, in a fixed order and with no atomics."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros((BLOCK,), tl.float32)
    for copy in tl.static_range(copies):
        row = tl.load(places + token * copies + copy)
        total += tl.load(rows + row * width + columns, inside, 0.0).to(tl.float32)
    tl.store(sums + token * width + columns, total.to(sums.dtype.element_ty), inside)


@triton.jit
def _add_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:  # Triton's default for float32 is TF32, which keeps 10 bits
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def product_kernel(
    rows: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    results: tl.tensor,
    groups: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    group_stride: tl.constexpr,
    depth_stride: tl.constexpr,
    column_stride: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program computes one tile of the result. A tile's rows all belong to one group."""
    row_tile, column_tile = tl.program_id(0) // tl.cdiv(width, TILE), tl.program_id(0) % tl.cdiv(width, TILE)
    each = tl.arange(0, GROUPS)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tile_counts = tl.cdiv(tl.load(ends + each, each < groups, 0) - starts, TILE)
    earlier = tl.cumsum(tile_counts, 0) <= row_tile
    group = tl.sum(earlier.to(tl.int32), 0)
    if group < groups:
        first = tl.sum(tl.where(each == group, starts, 0) - tl.where(earlier, tile_counts * TILE, 0), 0)
        lines = (first + row_tile * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
        columns = (column_tile * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
        own_lines, own_columns = lines < tl.load(ends + group), columns < width
        matrix = matrices + group.to(tl.int64) * group_stride + columns * column_stride
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, depth, STEP):
            inner = (start + tl.arange(0, STEP)).to(tl.int64)
            left = tl.load(rows + lines * depth + inner[None, :], own_lines & (inner[None, :] < depth), 0.0)
            right = tl.load(matrix + inner[:, None] * depth_stride, own_columns & (inner[:, None] < depth), 0.0)
            total = _add_dot(left, right, total, WIDEN)
        tl.store(results + lines * width + columns, total.to(results.dtype.element_ty), own_lines & own_columns)


@triton.jit
def add_product_kernel(
    totals: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    group_stride: tl.constexpr,
    line_stride: tl.constexpr,
    column_stride: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program adds to one tile of one group's total. A group with no rows is not touched."""
    group = tl.program_id(2)
    first, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    if first < end:
        lines = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
        columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(first, end, STEP):
            rows = (start + tl.arange(0, STEP)).to(tl.int64)
            turned = tl.load(left + rows[None, :] * height + lines, (rows[None, :] < end) & (lines < height), 0.0)
            plain = tl.load(right + rows[:, None] * width + columns, (rows[:, None] < end) & (columns < width), 0.0)
            total = _add_dot(turned, plain, total, WIDEN)
        tile = totals + group.to(tl.int64) * group_stride + lines.to(tl.int64) * line_stride + columns * column_stride
        inside = (lines < height) & (columns < width)
        tl.store(tile, tl.load(tile, inside) + total, inside)
