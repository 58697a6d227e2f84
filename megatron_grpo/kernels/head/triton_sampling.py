"""Sampling in Triton: first the block of the vocabulary, and then the token in it. `sampling.py` defines it."""

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.head.triton_rows import load_capped

_BLOCK = 4096


def sample(logits: torch.Tensor, scale: float, uniforms: torch.Tensor, cap: float | None = None) -> torch.Tensor:
    rows, width = logits.shape
    blocks = triton.cdiv(width, _BLOCK)
    sums, tokens = logits.new_empty(rows, blocks, dtype=torch.float32), logits.new_empty(rows, dtype=torch.int64)
    options = {"CAP": cap, "BLOCK": _BLOCK, "num_warps": 8}
    with torch.cuda.device_of(logits):
        block_sums_kernel[(rows, blocks)](logits.contiguous(), sums, float(scale), width, **options)
        choose_kernel[(rows,)](
            logits.contiguous(), sums, uniforms, tokens, float(scale), width, triton.next_power_of_2(blocks), **options
        )
    return tokens


@triton.jit
def _scaled(
    row: tl.tensor, block: tl.tensor, scale: float, WIDTH: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = block * BLOCK + tl.arange(0, BLOCK)
    return tl.where(columns < WIDTH, load_capped(row + columns, columns < WIDTH, CAP) * scale, -float("inf"))


@triton.jit
def _peak(logits: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(logits, 0), -1e30)  # finite, for a block with no chance at all


@triton.jit
def _locate(logits: tl.tensor, fraction: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry that holds this fraction of the softmax, and how far into it that lies. It never has a share of 0."""
    shares, index = tl.exp(logits - _peak(logits)).to(tl.float64), tl.arange(0, logits.shape[0])
    ends = tl.cumsum(shares, 0)
    point = fraction * tl.max(ends, 0)
    last = tl.max(tl.where(shares > 0, index, 0), 0)
    found = tl.min(tl.where((shares > 0) & (ends > point), index, last), 0)
    share, end = tl.sum(tl.where(index == found, shares, 0.0), 0), tl.sum(tl.where(index == found, ends, 0.0), 0)
    return found, 1 - (end - point) / share


@triton.jit
def block_sums_kernel(
    logits: tl.tensor, sums: tl.tensor, scale: float, WIDTH: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program takes the log-sum-exp of one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    scaled = _scaled(logits + row * WIDTH, tl.program_id(1), scale, WIDTH, CAP, BLOCK)
    peak = _peak(scaled)
    tl.store(sums + row * tl.num_programs(1) + tl.program_id(1), peak + tl.log(tl.sum(tl.exp(scaled - peak), 0)))


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, blocks, count = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS), (WIDTH + BLOCK - 1) // BLOCK
    block, within = _locate(
        tl.load(sums + row * count + blocks, blocks < count, -float("inf")), tl.load(uniforms + row)
    )
    offset, _ = _locate(_scaled(logits + row * WIDTH, block, scale, WIDTH, CAP, BLOCK), within)
    tl.store(tokens + row, (block * BLOCK + offset).to(tl.int64))
