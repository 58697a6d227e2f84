"""Attention over a forest in Triton, with its backward pass: a kernel for the queries, and one for the keys.

No key is copied for the branches that share it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from megatron_grpo.kernels.attention import triton_forward
from megatron_grpo.kernels.attention.paths import Paths
from megatron_grpo.kernels.attention.triton_forward import (
    COLUMNS,
    LOG2_E,
    Tiles,
    first_block,
    load_heads,
    sees,
    store_heads,
    tile_rows,
)
from megatron_grpo.kernels.triton_tiles import dot, is_large


def attend(
    query: torch.Tensor,
    entries: torch.Tensor,
    paths: Paths,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `forest.attend`."""
    return _Attend.apply(query.contiguous(), entries.contiguous(), sinks, paths, scale, window)


def _key_tiles(query: torch.Tensor) -> Tiles:
    """Return the tiles of the keys' kernel. Those for heads of 128 were the fastest of seven on an H100."""
    if query.dtype == torch.float32:
        return Tiles(16, 16, 4, 1)
    if query.shape[2] > 256:
        return Tiles(16, 16, 8, 2)  # with 32 keys, Triton 3.9 spills registers
    if query.shape[2] > 128:
        return Tiles(32, 32, 8, 2)
    return Tiles(64, 128, 8, 3) if is_large(query.device) else Tiles(32, 64, 8, 2)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        entries: torch.Tensor,
        sinks: torch.Tensor | None,
        paths: Paths,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        output, logsumexp = triton_forward.attend_paths(query, entries, paths, scale, window, sinks)
        ctx.save_for_backward(query, entries, sinks, output, logsumexp)
        ctx.others = paths, scale, window
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (query, entries, sinks, output, logsumexp), (paths, scale, window) = ctx.saved_tensors, ctx.others
        (kv_heads, tokens, group), sizes = logsumexp.shape, triton_forward.sizes(query, entries)
        query_tiles, key_tiles = triton_forward.query_tiles(query).holding(group), _key_tiles(query)
        items = paths.query_items(query_tiles.rows // group)
        readers = paths.readers(len(entries), key_tiles.keys, window)
        deltas, grad_query = torch.empty_like(logsumexp), torch.empty_like(query)
        grad_entries = torch.zeros_like(entries, dtype=torch.float32)
        shared = query, entries, paths.positions, grad.contiguous(), logsumexp, deltas, tokens, scale * LOG2_E.value
        with torch.cuda.device_of(query):
            query_gradients_kernel[(len(items) * kv_heads,)](
                *shared, paths.reaches, paths.table, items, output, grad_query, window, **sizes | query_tiles.options()
            )
            key_gradients_kernel[(len(readers.items) * kv_heads,)](
                *shared, *readers, grad_entries, len(entries), window, **sizes | key_tiles.options()
            )
        grad_sinks = None
        if sinks is not None:
            shares = (sinks.float().view(kv_heads, 1, group) * LOG2_E.value - logsumexp).exp2()
            grad_sinks = -(shares * deltas).sum(1).flatten().to(sinks.dtype)
        return grad_query, grad_entries.to(entries.dtype), grad_sinks, None, None, None


@triton.jit
def _scan_keys(
    total: tl.tensor,
    tile: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    WINDOW: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    N: tl.constexpr,
    MASK: tl.constexpr,
) -> tl.tensor:
    query, grad, position, reach, logsumexp, delta, entries, slots, scale = tile
    for start in range(first, stop, N):
        index = start + tl.arange(0, N)
        place = tl.load(slots + (tl.minimum(index, stop - 1) if MASK else index)).to(tl.int64) * (2 * KV)
        keys = load_heads(entries, place, DIM, WIDTH)
        shares = tl.exp2(dot(query, tl.trans(keys), None, WIDEN) * scale - logsumexp[:, None])
        if MASK:
            shares = tl.where(sees(position[:, None], reach[:, None], index[None, :], WINDOW), shares, 0.0)
        pulls = dot(grad, tl.trans(load_heads(entries + KV * DIM, place, DIM, WIDTH)), None, WIDEN) - delta[:, None]
        total = dot((shares * pulls).to(keys.dtype), keys, total, WIDEN)
    return total


@triton.jit(do_not_specialize=["tokens"])
def query_gradients_kernel(
    queries: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    grads: tl.tensor,
    logsumexps: tl.tensor,
    deltas: tl.tensor,
    tokens: int,
    scale: float,
    reaches: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    outputs: tl.tensor,
    grad_queries: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One program takes the queries of an item. It stores each one's delta, grad · output, for the keys' kernel."""
    item, kv = items + COLUMNS * (tl.program_id(0) // KV), tl.program_id(0) % KV
    token, member, live = tile_rows(item, HEADS // KV, M)
    place, by_key = token * HEADS + kv * (HEADS // KV) + member, (kv * tokens + token) * (HEADS // KV) + member
    position, grad = tl.load(positions + token), load_heads(grads, place, DIM, WIDTH)
    delta = tl.sum(grad.to(tl.float32) * load_heads(outputs, place, DIM, WIDTH).to(tl.float32), 1)
    tl.store(deltas + by_key, delta, live)
    query, logsumexp = load_heads(queries, place, DIM, WIDTH), tl.load(logsumexps + by_key)
    reach = position if reaches is None else tl.load(reaches + token)
    tile = query, grad, position, reach, logsumexp, delta, entries + kv * DIM, table + tl.load(item + 2), scale
    first, total = first_block(position, WINDOW, N), tl.zeros([M, WIDTH], tl.float32)
    if WINDOW is None:
        seen_by_all = (tl.min(reach, 0) + 1) // N * N
        total = _scan_keys(total, tile, first, seen_by_all, None, KV, DIM, WIDTH, WIDEN, N, False)
        first = seen_by_all
    total = _scan_keys(total, tile, first, tl.max(reach, 0) + 1, WINDOW, KV, DIM, WIDTH, WIDEN, N, True)
    store_heads(grad_queries, place, total * (scale / LOG2_E), live, DIM, WIDTH)


@triton.jit
def _scan_readers(
    totals: tl.tuple,
    tile: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A reader is one of the heads that share these keys, at one token."""
    keys, values, firsts, stops, key_position, queries, grads, positions, logsumexps, deltas, scale = tile
    grad_keys, grad_values = totals
    for start in range(first, stop, M):
        reader = start + tl.arange(0, M)
        safe = tl.minimum(reader, stop - 1) if MASK else reader
        place = safe // GROUP * HEADS + safe % GROUP
        query, grad = load_heads(queries, place, DIM, WIDTH), load_heads(grads, place, DIM, WIDTH)
        shares = tl.exp2(dot(keys, tl.trans(query), None, WIDEN) * scale - tl.load(logsumexps + safe)[None, :])
        if MASK:
            seen = (reader[None, :] >= firsts[:, None]) & (reader[None, :] < stops[:, None])
            if WINDOW is not None:
                seen &= key_position[:, None] > tl.load(positions + safe // GROUP)[None, :] - WINDOW
            shares = tl.where(seen, shares, 0.0)
        grad_values = dot(shares.to(query.dtype), grad, grad_values, WIDEN)
        pulls = dot(values, tl.trans(grad), None, WIDEN) - tl.load(deltas + safe)[None, :]
        grad_keys = dot((shares * pulls).to(query.dtype), query, grad_keys, WIDEN)
    return grad_keys, grad_values


@triton.jit(do_not_specialize=["tokens", "key_count"])
def key_gradients_kernel(
    queries: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    grads: tl.tensor,
    logsumexps: tl.tensor,
    deltas: tl.tensor,
    tokens: int,
    scale: float,
    ranges: tl.tensor,
    items: tl.tensor,
    grad_entries: tl.tensor,
    key_count: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One program takes a block of keys over some of its readers. Those that see all of the block need no mask."""
    GROUP: tl.constexpr = HEADS // KV
    item, kv = items + 3 * (tl.program_id(0) // KV), tl.program_id(0) % KV
    index = tl.load(item) + tl.arange(0, N)
    key, first, stop = tl.minimum(index, key_count - 1), tl.load(item + 1) * GROUP, tl.load(item + 2) * GROUP
    place = key * (2 * KV) + kv
    keys, values = load_heads(entries, place, DIM, WIDTH), load_heads(entries, place + KV, DIM, WIDTH)
    firsts, stops = tl.load(ranges + 3 * key) * GROUP, tl.minimum(tl.load(ranges + 3 * key + 1) * GROUP, stop)
    queries, grads = queries + kv * GROUP * DIM, grads + kv * GROUP * DIM
    logsumexps, deltas = logsumexps + kv * tokens * GROUP, deltas + kv * tokens * GROUP
    key_position = tl.load(ranges + 3 * key + 2)
    tile = keys, values, firsts, stops, key_position, queries, grads, positions, logsumexps, deltas, scale
    totals = tl.zeros([N, WIDTH], tl.float32), tl.zeros([N, WIDTH], tl.float32)
    if WINDOW is None:
        low = tl.minimum(first + tl.cdiv(tl.maximum(tl.max(firsts, 0) - first, 0), M) * M, stop)
        high = low + tl.maximum(tl.min(stops, 0) - low, 0) // M * M
        totals = _scan_readers(totals, tile, first, low, None, HEADS, GROUP, DIM, WIDTH, WIDEN, M, True)
        totals = _scan_readers(totals, tile, low, high, None, HEADS, GROUP, DIM, WIDTH, WIDEN, M, False)
        first = high
    grad_keys, grad_values = _scan_readers(totals, tile, first, stop, WINDOW, HEADS, GROUP, DIM, WIDTH, WIDEN, M, True)
    columns = tl.arange(0, WIDTH)[None, :]
    at, live = (
        grad_entries + place.to(tl.int64)[:, None] * DIM + columns,
        (index < key_count)[:, None] & (columns < DIM),
    )
    tl.atomic_add(at, grad_keys * (scale / LOG2_E), live, "relaxed")
    tl.atomic_add(at + KV * DIM, grad_values, live, "relaxed")
