"""The norms of queries and keys with RoPE in Triton, in one pass forward and one back. `norms.py` defines it.

A head is read in three pieces: the two halves of the columns that rotate, and the rest.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from megatron_grpo.kernels.layers.norms import CacheDestination, HeadNorms, Rotation
from megatron_grpo.kernels.layers.triton_norms import load_scales

_TILE = 1024  # numbers in the widest piece of a program's heads
_PROGRAMS = 256  # in backward, for each block of heads. Each sums the weights' gradients over its rows


def rotate_heads(
    heads: torch.Tensor,
    kv_heads: int,
    rotation: Rotation | None,
    norms: HeadNorms | None,
    destination: CacheDestination | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights = [norms.query_weight, norms.key_weight] if norms else [None, None]
    options = _options(heads.shape, kv_heads, rotation, norms)
    if destination:
        return _forward(heads.contiguous(), weights, rotation, options, destination)
    return _RotateHeads.apply(heads.contiguous(), *weights, rotation, options)


def _options(shape: torch.Size, kv_heads: int, rotation: Rotation | None, norms: HeadNorms | None) -> dict[str, Any]:
    (_, count, dim), norm = shape, norms.norm if norms else None
    half = rotation.cos.shape[1] if rotation else dim // 2
    pairs, kept = triton.next_power_of_2(half), triton.next_power_of_2(max(dim - 2 * half, 1))
    sizes = {"HEADS": count - 2 * kv_heads, "KV": kv_heads, "DIM": dim, "HALF": half, "PAIRS": pairs, "KEPT": kept}
    sizes["BLOCK"] = min(max(_TILE // max(pairs, kept), 1), 16)
    sizes["VALUES"] = bool(norms and norms.values)
    return sizes | {"eps": norm.eps if norm else 0.0, "CENTERED": bool(norm and norm.centered), "num_warps": 4}


def _forward(
    heads: torch.Tensor,
    weights: list[Any],
    rotation: Rotation | None,
    options: dict[str, Any],
    destination: CacheDestination | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, count, dim), kv_heads = heads.shape, options["KV"]
    query = heads.new_empty(rows, count - 2 * kv_heads, dim)
    entries, slots = destination or (heads.new_empty(rows, 2 * kv_heads, dim), None)
    with torch.cuda.device_of(heads):
        rotate_kernel[(rows, triton.cdiv(count, options["BLOCK"]))](
            *(heads, *weights, *(rotation or (None, None)), query, entries, slots),
            **options,
            enable_fp_fusion=False,  # the variants with and without slots must round alike
        )
    return query, entries


class _RotateHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        heads: torch.Tensor,
        query_weight: torch.Tensor | None,
        key_weight: torch.Tensor | None,
        rotation: Rotation | None,
        options: dict[str, Any],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(None if query_weight is None else heads, query_weight, key_weight)
        ctx.others = heads.shape, rotation, options
        return _forward(heads, [query_weight, key_weight], rotation, options, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_query: torch.Tensor, grad_entries: torch.Tensor) -> Any:
        (rows, count, dim), rotation, options = ctx.others
        saved, kv_heads = ctx.saved_tensors, options["KV"]
        is_normed = saved[0] is not None
        grad, programs = grad_query.new_empty(rows, count, dim), min(rows, _PROGRAMS) if is_normed else rows
        partial = grad.new_empty(programs, count, dim, dtype=torch.float32) if is_normed else None
        with torch.cuda.device_of(grad):
            rotate_gradients_kernel[(programs, triton.cdiv(count, options["BLOCK"]))](
                *(*saved, *(rotation or (None, None)), grad_query.contiguous(), grad_entries.contiguous()),
                *(grad, partial, rows),
                **options,
            )
        if partial is None:
            return grad, None, None, None, None
        by_head = partial.sum(0).split_with_sizes([count - 2 * kv_heads, kv_heads, kv_heads])
        return grad, *(each.sum(0).to(grad.dtype) for each in by_head[:2]), None, None


@triton.jit
def _load(
    heads: tl.tensor, live: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, KEPT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the three pieces of the heads whose starts `heads` [BLOCK, 1] points at."""
    pair, kept = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, KEPT)[None, :]
    low = tl.load(heads + pair, live & (pair < HALF), 0.0).to(tl.float32)
    high = tl.load(heads + HALF + pair, live & (pair < HALF), 0.0).to(tl.float32)
    rest = tl.zeros([low.shape[0], KEPT], tl.float32)
    if DIM > 2 * HALF:
        rest = tl.load(heads + kept, live & (kept < DIM), 0.0).to(tl.float32)
    return low, high, rest


@triton.jit
def _store(heads: tl.tensor, live: tl.tensor, pieces: tl.tuple, DIM: tl.constexpr, HALF: tl.constexpr) -> None:
    low, high, rest = pieces
    pair, kept = tl.arange(0, low.shape[1])[None, :], 2 * HALF + tl.arange(0, rest.shape[1])[None, :]
    tl.store(heads + pair, low.to(heads.dtype.element_ty), live & (pair < HALF))
    tl.store(heads + HALF + pair, high.to(heads.dtype.element_ty), live & (pair < HALF))
    if DIM > 2 * HALF:
        tl.store(heads + kept, rest.to(heads.dtype.element_ty), live & (kept < DIM))


@triton.jit
def _times(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return left[0] * right[0], left[1] * right[1], left[2] * right[2]


@triton.jit
def _choose(first: tl.tensor, left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.where(first, left[0], right[0]), tl.where(first, left[1], right[1]), tl.where(first, left[2], right[2])


@triton.jit
def _mean(pieces: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    return (tl.sum(pieces[0] + pieces[1], 1) + tl.sum(pieces[2], 1))[:, None] / DIM


@triton.jit
def _scales(
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    is_query: tl.tensor,
    CENTERED: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pair, kept = tl.arange(0, PAIRS)[None, :], 2 * HALF + tl.arange(0, KEPT)[None, :]
    return (
        _scale_of(query_weight, key_weight, is_query, pair, pair < HALF, CENTERED),
        _scale_of(query_weight, key_weight, is_query, HALF + pair, pair < HALF, CENTERED),
        _scale_of(query_weight, key_weight, is_query, kept, kept < DIM, CENTERED),
    )


@triton.jit
def _scale_of(
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    is_query: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    CENTERED: tl.constexpr,
) -> tl.tensor:
    of_queries = load_scales(query_weight + column, inside, CENTERED)
    return tl.where(is_query, of_queries, load_scales(key_weight + column, inside, CENTERED))


@triton.jit
def _rotated(
    pieces: tl.tuple, cos: tl.tensor, sin: tl.tensor, DIRECTION: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    low, high, rest = pieces
    pair = tl.arange(0, low.shape[1])[None, :]
    cosine, sine = tl.load(cos + pair, pair < HALF, 0.0), tl.load(sin + pair, pair < HALF, 0.0) * DIRECTION
    return low * cosine - high * sine, high * cosine + low * sine, rest


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_kernel(
    heads: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    eps: float,
    CENTERED: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """One program takes some heads of one row. Values pass through as they are, or with VALUES only normed."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live, is_query = head < HEADS + 2 * KV, head < HEADS
    given = _load(heads + (row * (HEADS + 2 * KV) + head) * DIM, live, DIM, HALF, PAIRS, KEPT)
    pieces = given
    if query_weight is not None:
        inverse = tl.rsqrt(_mean(_times(given, given), DIM) + eps)
        scales = _scales(query_weight, key_weight, is_query, CENTERED, DIM, HALF, PAIRS, KEPT)
        normed = _times(given, (inverse, inverse, inverse))
        pieces = _times(normed, scales)
        if VALUES:
            given = normed
    if cos is not None:
        pieces = _rotated(pieces, cos + row * HALF, sin + row * HALF, 1.0, HALF)
    pieces = _choose(head < HEADS + KV, pieces, given)
    slot = row if slots is None else tl.load(slots + row)
    _store(queries + (row * HEADS + head) * DIM, is_query, pieces, DIM, HALF)
    _store(entries + (slot * (2 * KV) + head - HEADS) * DIM, live & (head >= HEADS), pieces, DIM, HALF)


@triton.jit(do_not_specialize=["rows"])
def rotate_gradients_kernel(
    heads: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    grad_queries: tl.tensor,
    grad_entries: tl.tensor,
    grads: tl.tensor,
    partial: tl.tensor,
    rows: int,
    eps: float,
    CENTERED: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live, is_query = head < HEADS + 2 * KV, head < HEADS
    low_sums, high_sums = tl.zeros([BLOCK, PAIRS], tl.float32), tl.zeros([BLOCK, PAIRS], tl.float32)
    rest_sums = tl.zeros([BLOCK, KEPT], tl.float32)
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        at, of_entries = (row * (HEADS + 2 * KV) + head) * DIM, grad_entries + (row * (2 * KV) + head - HEADS) * DIM
        given = _choose(
            is_query,
            _load(grad_queries + (row * HEADS + head) * DIM, is_query, DIM, HALF, PAIRS, KEPT),
            _load(of_entries, live & (head >= HEADS), DIM, HALF, PAIRS, KEPT),
        )
        pull = given
        if cos is not None:
            pull = _rotated(pull, cos + row * HALF, sin + row * HALF, -1.0, HALF)
        if query_weight is not None:
            x = _load(heads + at, live if VALUES else head < HEADS + KV, DIM, HALF, PAIRS, KEPT)
            inverse = tl.rsqrt(_mean(_times(x, x), DIM) + eps)
            x = _times(x, (inverse, inverse, inverse))
            low_sums += pull[0] * x[0]
            high_sums += pull[1] * x[1]
            rest_sums += pull[2] * x[2]
            pull = _times(pull, _scales(query_weight, key_weight, is_query, CENTERED, DIM, HALF, PAIRS, KEPT))
            if VALUES:
                pull = _choose(head < HEADS + KV, pull, given)
            along = _mean(_times(pull, x), DIM)
            pull = pull[0] - x[0] * along, pull[1] - x[1] * along, pull[2] - x[2] * along
            pull = _times(pull, (inverse, inverse, inverse))
        _store(grads + at, live, pull if VALUES else _choose(head < HEADS + KV, pull, given), DIM, HALF)
    if partial is not None:
        target = partial + (tl.program_id(0) * (HEADS + 2 * KV) + head) * DIM
        _store(target, live, (low_sums, high_sums, rest_sums), DIM, HALF)
