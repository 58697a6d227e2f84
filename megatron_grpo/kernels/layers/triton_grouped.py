"""The steps of a mixture of experts in Triton. `grouped.py` defines what they compute.

Each kernel reads the groups' sizes on the device, so the host never waits for them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

from megatron_grpo.kernels.layers import grouped
from megatron_grpo.kernels.triton_tiles import dot, is_large, widens

_COLUMNS = 1024
# For the weight gradient in 16 bits: lines, columns, rows in a step, warps, stages, and whether to add with atomics.
# A program that adds so need not wait for its tile of the total, which for small experts takes as long as the product.
GRADIENT_TILES = (
    (128, 128, 64, 8, 3, False),
    (128, 128, 64, 8, 3, True),
    (128, 128, 64, 4, 3, True),
    (128, 256, 64, 8, 3, True),
    (256, 128, 64, 8, 4, True),
)
_TUNED_FROM = 1 << 22  # numbers in the totals. An adapter's take too little time to matter
_fastest: dict[tuple[Any, ...], tuple[Any, ...]] = {}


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
    """The first call for a shape times the tiles on its own inputs. Each tile sums in the same order."""
    if not len(left):
        return
    launch = partial(add_with_tiles_, totals, left.contiguous(), right.contiguous(), ends)
    if widens(left.dtype):
        launch((64, 64, 32, 8, 3, False), 1.0)
    elif totals.numel() < _TUNED_FROM or not left.is_cuda:
        launch(GRADIENT_TILES[0], 1.0)
    else:
        if (key := (totals.shape, totals.stride(), left.dtype, left.device)) not in _fastest:
            _fastest[key] = _time_tiles(launch, GRADIENT_TILES if is_large(left.device) else GRADIENT_TILES[:3])
        launch(_fastest[key], 1.0)


def add_with_tiles_(
    totals: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    ends: torch.Tensor,
    tiles: tuple[Any, ...],
    factor: float,
) -> None:
    (groups, height, width), (lines, columns, step, warps, stages, is_atomic) = totals.shape, tiles
    with torch.cuda.device_of(left):
        add_product_kernel[(triton.cdiv(width, columns), triton.cdiv(height, lines), groups)](
            *(totals, left, right, ends, factor, height, width, *totals.stride()),
            *(lines, columns, step, is_atomic, widens(left.dtype)),
            num_warps=warps,
            num_stages=stages,
        )


def _time_tiles(launch: Callable[..., None], choices: tuple[tuple[Any, ...], ...]) -> tuple[Any, ...]:
    """Return the fastest tiles. A factor of 0 leaves the totals alone, which Triton's autotuner would copy."""
    return min(choices, key=lambda tiles: do_bench(partial(launch, tiles, 0.0), warmup=2, rep=20))


def _torch_has_a_kernel(rows: torch.Tensor, groups: int) -> bool:
    """Whether `grouped_mm` is one kernel here. Elsewhere it reads the sizes on the host and loops over the groups."""
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and groups < 1024):
        return False
    return torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def _tiles(rows: torch.Tensor) -> dict[str, Any]:
    """Three stages of either size fit in the 99 KiB of shared memory that the smaller Ampere and Ada cards have."""
    widen = widens(rows.dtype)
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
def find_row_tile(
    ends: tl.tensor, row_tile: tl.tensor, groups: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the tile's group, its first row, and that group's end. A spare tile gets a group beyond the last."""
    each = tl.arange(0, GROUPS)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tile_counts = tl.cdiv(tl.load(ends + each, each < groups, 0) - starts, TILE)
    earlier = tl.cumsum(tile_counts, 0) <= row_tile
    group = tl.sum(earlier.to(tl.int32), 0)
    first = tl.sum(tl.where(each == group, starts, 0) - tl.where(earlier, tile_counts * TILE, 0), 0)
    return group, first + row_tile * TILE, tl.load(ends + group, group < groups, 0)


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
    group, first, end = find_row_tile(ends, row_tile, groups, GROUPS, TILE)
    if group < groups:
        lines = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        columns = (column_tile * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
        own_lines, own_columns = lines < end, columns < width
        matrix = matrices + group.to(tl.int64) * group_stride + columns * column_stride
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, depth, STEP):
            inner = (start + tl.arange(0, STEP)).to(tl.int64)
            left = tl.load(rows + lines * depth + inner[None, :], own_lines & (inner[None, :] < depth), 0.0)
            right = tl.load(matrix + inner[:, None] * depth_stride, own_columns & (inner[:, None] < depth), 0.0)
            total = dot(left, right, total, WIDEN)
        tl.store(results + lines * width + columns, total.to(results.dtype.element_ty), own_lines & own_columns)


@triton.jit
def add_product_kernel(
    totals: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    factor: float,
    height: tl.constexpr,
    width: tl.constexpr,
    group_stride: tl.constexpr,
    line_stride: tl.constexpr,
    column_stride: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ATOMIC: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program adds to one tile of one group's total. A group with no rows is not touched."""
    group = tl.program_id(2)
    first, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    if first < end:
        lines = (tl.program_id(1) * LINES + tl.arange(0, LINES))[:, None]
        columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        total = tl.zeros((LINES, COLUMNS), tl.float32)
        for start in range(first, end, STEP):
            rows = (start + tl.arange(0, STEP)).to(tl.int64)
            turned = tl.load(left + rows[None, :] * height + lines, (rows[None, :] < end) & (lines < height), 0.0)
            plain = tl.load(right + rows[:, None] * width + columns, (rows[:, None] < end) & (columns < width), 0.0)
            total = dot(turned, plain, total, WIDEN)
        tile = totals + group.to(tl.int64) * group_stride + lines.to(tl.int64) * line_stride + columns * column_stride
        inside = (lines < height) & (columns < width)
        if ATOMIC:
            tl.atomic_add(tile, total * factor, inside, "relaxed")
        else:
            tl.store(tile, tl.load(tile, inside) + total * factor, inside)
