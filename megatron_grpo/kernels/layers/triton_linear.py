"""A linear layer's forward pass in which a row's bits do not depend on the other rows. `linear.py` defines it.

cuBLAS is the faster, but it splits the sum over the inputs when it has few outputs to compute. The kernel here never
does, and has the bits of cuBLAS's unsplit sum. Each shape of weight is tried once on the card, to see where cuBLAS
may stand in for it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.layers import linear as library
from megatron_grpo.kernels.triton_tiles import dot, is_large, widens

_TRIED_OUTPUTS = 1 << 26  # outputs that a trial has at most. So many fill any card, so cuBLAS does not split
_LEAST_WIDTH = 128  # cuBLAS may split a narrower product, such as an adapter's, at any number of rows
_ROW_GROUP = 8  # tiles of rows that run side by side, and so find the weight in the L2 cache


class LibraryAgreement(NamedTuple):
    """Where cuBLAS gave the bits of our kernel."""

    agrees: dict[int, bool]  # by the numbers of rows that were tried

    def trusts(self, rows: int) -> bool:
        """Whether to use cuBLAS. An untried count needs the tried one below it, and all above that, to agree."""
        if rows in self.agrees:
            return self.agrees[rows]
        below = max((tried for tried in self.agrees if tried < rows), default=None)
        return below is not None and all(agrees for tried, agrees in self.agrees.items() if tried >= below)


def linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    dtype = dtype or rows.dtype
    if rows.dtype != torch.bfloat16 or not (rows.numel() and weight.numel()):
        return library.linear(rows, weight, bias, dtype)
    rows, weight = rows.contiguous(), weight.contiguous()
    is_tried = rows.is_cuda and len(weight) >= _LEAST_WIDTH
    if is_tried and try_library(weight.shape, bias is not None, dtype, rows.device).trusts(len(rows)):
        return library.linear(rows, weight, bias, dtype)
    return unsplit_linear(rows, weight, bias, dtype)


def unsplit_linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (count, depth), width = rows.shape, len(weight)
    output, tiles = rows.new_empty(count, width, dtype=dtype), _tiles(count, width, rows.device)
    with torch.cuda.device_of(rows):
        linear_kernel[(triton.cdiv(count, tiles["M"]) * triton.cdiv(width, tiles["N"]),)](
            rows, weight, bias, output, count, width, depth, _ROW_GROUP, widens(rows.dtype), **tiles
        )
    return output


@cache
def try_library(shape: tuple[int, int], has_bias: bool, dtype: torch.dtype, device: torch.device) -> LibraryAgreement:
    """Compare cuBLAS with our kernel. Every other row's terms cancel to mere rounding, which shows another order."""
    generator, (width, depth) = torch.Generator(device).manual_seed(0), shape

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=torch.bfloat16, device=device)

    counts = [count for count in library.PADDED_ROW_COUNTS if count <= 256 or count * width <= _TRIED_OUTPUTS]
    rows, weight, half = draw(counts[-1], depth), draw(width, depth), depth // 2
    weight[:, half : 2 * half], rows[::2, half : 2 * half] = weight[:, :half], -rows[::2, :half]
    bias = draw(width).relu_() if has_bias else None
    ours = unsplit_linear(rows, weight, bias, dtype)
    return LibraryAgreement({n: torch.equal(library.linear(rows[:n], weight, bias, dtype), ours[:n]) for n in counts})


def _tiles(rows: int, width: int, device: torch.device) -> dict[str, Any]:
    """Return the launch settings. The first two sets were measured on an H100."""
    stages = 5 if is_large(device) else 3
    if rows <= 32:
        return {"M": 16, "N": 16 if width <= 2048 else 32, "K": 256, "num_warps": 4, "num_stages": stages}
    if rows <= 256 or width < _LEAST_WIDTH:
        return {"M": 64, "N": 32, "K": 128, "num_warps": 4, "num_stages": stages}
    return {"M": 128, "N": 128, "K": 64, "num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    count: int,
    width: int,
    depth: int,
    GROUP: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One program computes one tile, from the first input to the last."""
    per_group = GROUP * tl.cdiv(width, N)
    first, number = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(count, M) - first, GROUP)
    lines = ((first + number % height) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    columns = (number // height * N + tl.arange(0, N)).to(tl.int64)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, depth, K):
        inner = start + tl.arange(0, K)
        left = tl.load(rows + lines * depth + inner[None, :], (lines < count) & (inner[None, :] < depth), 0.0)
        right = tl.load(weight + columns * depth + inner[:, None], (columns < width) & (inner[:, None] < depth), 0.0)
        total = dot(left, right, total, WIDEN)
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    inside = (lines < count) & (columns < width)
    tl.store(output + lines * width + columns, total.to(output.dtype.element_ty), inside)
