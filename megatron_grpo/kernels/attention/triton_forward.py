"""The forward pass of attention in Triton, for training, prefill and decoding. `forest.py` defines it.

A query gets the same bits in all three, because it goes through the same operations however its work is cut up:
- Blocks of keys start at multiples of N in the query's row, and a block that it does not see changes nothing.
- Each stretch of STRETCH keys has a softmax of its own, and the stretches are merged in order.
- A row's sum is a product with ones, as the order of `tl.sum` would depend on the tile's height.
- No multiply and add are fused, except where the code says so.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.attention.paths import ITEM_COLUMNS, Paths
from megatron_grpo.kernels.attention.shared_reads import KeyReads, SharingLimits
from megatron_grpo.kernels.triton_tiles import dot, is_large, widens

STRETCH = 2048
LOG2_E = tl.constexpr(math.log2(math.e))
COLUMNS = tl.constexpr(ITEM_COLUMNS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is 0
_SHARED_FROM = 256  # keys. On an H100, sharing 192 lost 3% of a step, and sharing 448 gained 7%


class Tiles(NamedTuple):
    """A tile's rows are the heads that share a key, for one token after another."""

    rows: int
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {"M": self.rows, "N": self.keys, "num_warps": self.warps, "num_stages": self.stages}

    def holding(self, group: int) -> "Tiles":
        """Return tiles with room for at least one token of `group` heads."""
        return self._replace(rows=max(self.rows, triton.next_power_of_2(group)))


def key_block(dim: int, dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 or dim > 256 else 64 if dim <= 128 else 32


def query_tiles(query: torch.Tensor) -> Tiles:
    """Return the tiles for many queries of one row. Those for heads of 128 were the fastest of seven on an H100."""
    dim, keys = query.shape[2], key_block(query.shape[2], query.dtype)
    if query.dtype == torch.float32:
        return Tiles(16, keys, 8, 1)
    if dim > 256:
        return Tiles(32, keys, 8, 3) if is_large(query.device) else Tiles(16, keys, 8, 2)
    if dim > 128:
        return Tiles(64, keys, 8, 3) if is_large(query.device) else Tiles(32, keys, 8, 2)
    return Tiles(128, keys, 8, 5) if is_large(query.device) else Tiles(64, keys, 8, 2)


def sharing(group: int, dim: int, dtype: torch.dtype) -> SharingLimits:
    return SharingLimits(
        key_block(dim, dtype), STRETCH, _shared_prefix_tiles(group, dim, dtype, True).rows // group, _SHARED_FROM
    )


def _shared_prefix_tiles(group: int, dim: int, dtype: torch.dtype, is_large: bool) -> Tiles:
    """Return the tiles for a prefix that about eight rows of the batch share."""
    most = 16 if dtype == torch.float32 else 64 if dim <= 128 else 32
    rows = min(max(16, triton.next_power_of_2(8 * group)), most)
    return Tiles(rows, key_block(dim, dtype), 8 if dim > 256 else 4, 4 if is_large else 2).holding(group)


def sizes(query: torch.Tensor, entries: torch.Tensor) -> dict[str, Any]:
    heads, dim = query.shape[1:]
    width = max(16, triton.next_power_of_2(dim))
    return {"HEADS": heads, "KV": entries.shape[1] // 2, "DIM": dim, "WIDTH": width, "WIDEN": widens(query.dtype)}


def attend_paths(
    query: torch.Tensor,
    entries: torch.Tensor,
    paths: Paths,
    scale: float,
    window: int | None,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and its log-sum-exp to base 2, as [kv_heads, tokens, the heads of each]."""
    (tokens, heads, _), kv_heads = query.shape, entries.shape[1] // 2
    tiles = query_tiles(query).holding(heads // kv_heads)
    items = paths.query_items(tiles.rows // (heads // kv_heads))
    output, logsumexp = (
        torch.empty_like(query),
        query.new_empty(kv_heads, tokens, heads // kv_heads, dtype=torch.float32),
    )
    with torch.cuda.device_of(query):
        attend_kernel[(len(items) * kv_heads,)](
            *(query, entries, paths.table, paths.positions, paths.reaches, items, sinks, None, None, output, logsumexp),
            *(tokens, 0, scale * LOG2_E.value, window, STRETCH, paths.longest > STRETCH),
            **sizes(query, entries) | tiles.options(),
            enable_fp_fusion=False,
        )
    return output, logsumexp


def attend_rows(
    query: torch.Tensor,
    cache: torch.Tensor,
    reads: KeyReads,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `decoding.attend_rows`. Under a window, nothing is done ahead."""
    (rows, heads, dim), kv_heads = query.shape, cache.shape[1] // 2
    group, stretches = heads // kv_heads, triton.cdiv(reads.table.shape[1], STRETCH)
    output, sums, statistics = torch.empty_like(query), None, None
    warps = 2 if stretches == 1 and dim <= 128 else 4 if dim <= 256 else 8  # the others need the registers
    options = sizes(query, cache) | {"enable_fp_fusion": False}
    with torch.cuda.device_of(query):
        if len(reads.ahead) and window is None:
            sums, statistics = (query.new_empty(rows, heads, stretches, n, dtype=torch.float32) for n in (dim, 2))
            ahead_kernel[(len(reads.ahead) * kv_heads,)](
                *(query, cache, reads.table, reads.ahead, sums, statistics, stretches),
                *(scale * LOG2_E.value, STRETCH),
                **options | _shared_prefix_tiles(group, dim, query.dtype, is_large(query.device)).options(),
            )
        attend_kernel[(rows * kv_heads,)](
            *(query, cache, reads.table, reads.positions, None, reads.own, sinks, sums, statistics, output, None),
            *(rows, stretches, scale * LOG2_E.value, window, STRETCH, stretches > 1),
            **options | Tiles(16, key_block(dim, query.dtype), warps, 3).holding(group).options(),
        )
    return output


@triton.jit
def load_heads(base: tl.tensor, places: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load rows of a contiguous [places, DIM], with zeros up to WIDTH."""
    columns = tl.arange(0, WIDTH)[None, :]
    at = base + places.to(tl.int64)[:, None] * DIM + columns
    return tl.load(at) if DIM == WIDTH else tl.load(at, columns < DIM, 0.0)


@triton.jit
def store_heads(
    base: tl.tensor, places: tl.tensor, values: tl.tensor, live: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    at = base + places.to(tl.int64)[:, None] * DIM + columns
    tl.store(at, values.to(base.dtype.element_ty), live[:, None] & (columns < DIM))


@triton.jit
def tile_rows(item: tl.tensor, GROUP: tl.constexpr, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's token, its head among those that share a key, and whether it is real. The rest repeat a token."""
    row, count = tl.arange(0, M), tl.load(item + 1)
    return (tl.load(item) + tl.minimum(row // GROUP, count - 1)).to(tl.int64), row % GROUP, row < count * GROUP


@triton.jit
def first_block(position: tl.tensor, WINDOW: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Where the keys that any of these queries sees begin."""
    lowest = tl.min(position, 0)
    return lowest * 0 if WINDOW is None else tl.maximum(lowest - WINDOW + 1, 0) // N * N


@triton.jit
def sees(query_position: tl.tensor, reach: tl.tensor, key_position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """`reach` is the position of the last key that the query sees."""
    seen = key_position <= reach
    if WINDOW is not None:
        seen &= key_position > query_position - WINDOW
    return seen


@triton.jit
def _scan(
    query: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tuple,
    peak: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    N: tl.constexpr,
    MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Move a softmax on over some keys. `total` has 16 equal columns. Only a mask reads the queries' `bounds`."""
    ones = tl.full([N, 16], 1.0, tl.float32).to(query.dtype)
    for start in range(first, stop, N):
        index = start + tl.arange(0, N)
        place = tl.load(slots + (tl.minimum(index, stop - 1) if MASK else index)).to(tl.int64) * (2 * KV)
        scores = dot(query, tl.trans(load_heads(keys, place, DIM, WIDTH)), None, WIDEN)
        if MASK:
            position, reach = bounds
            scores = tl.where(sees(position[:, None], reach[:, None], index[None, :], WINDOW), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(tl.fma(scores, scale, -higher[:, None])).to(query.dtype)
        fade = tl.exp2(peak - higher)[:, None]
        total = dot(shares, ones, total * fade, WIDEN)
        output = dot(shares, load_heads(keys + KV * DIM, place, DIM, WIDTH), output * fade, WIDEN)
        peak = higher
    return peak, total, output


@triton.jit(do_not_specialize=["stretches"])
def ahead_kernel(
    queries: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    stretches: int,
    scale: float,
    STRETCH: tl.constexpr,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One program takes an item's queries over whole blocks from the start of a stretch, and stores their softmax."""
    item, kv = items + COLUMNS * (tl.program_id(0) // KV), tl.program_id(0) % KV
    if tl.load(item + 1) > 0:
        token, member, live = tile_rows(item, HEADS // KV, M)
        place, first = token * HEADS + kv * (HEADS // KV) + member, tl.load(item + 3)
        query, keys, slots = load_heads(queries, place, DIM, WIDTH), entries + kv * DIM, table + tl.load(item + 2)
        peak, total = tl.full([M], _NO_PEAK, tl.float32), tl.zeros([M, 16], tl.float32)
        output, stop = tl.zeros([M, WIDTH], tl.float32), tl.load(item + 4)
        peak, total, output = _scan(
            query, keys, slots, None, peak, total, output, first, stop, scale, None, KV, DIM, WIDTH, WIDEN, N, False
        )
        part = place * stretches + first // STRETCH
        store_heads(sums, part, output, live, DIM, WIDTH)
        tl.store(statistics + 2 * part, peak, live)
        tl.store(statistics + 2 * part + 1, tl.max(total, 1), live)


@triton.jit(do_not_specialize=["tokens", "stretches"])
def attend_kernel(
    queries: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    reaches: tl.tensor,
    items: tl.tensor,
    sinks: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    tokens: int,
    stretches: int,
    scale: float,
    WINDOW: tl.constexpr,
    STRETCH: tl.constexpr,
    LONG: tl.constexpr,  # without it the loop over stretches is compiled away, which frees a third of the registers
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One program takes an item's queries over all their keys. With `sums`, it goes on from what was done ahead."""
    item, kv = items + COLUMNS * (tl.program_id(0) // KV), tl.program_id(0) % KV
    token, member, live = tile_rows(item, HEADS // KV, M)
    head = kv * (HEADS // KV) + member
    place, position = token * HEADS + head, tl.load(positions + token).to(tl.int32)
    query, keys, slots = load_heads(queries, place, DIM, WIDTH), entries + kv * DIM, table + tl.load(item + 2)
    reach = position if reaches is None else tl.load(reaches + token)
    bounds, first, stop = (position, reach), first_block(position, WINDOW, N), tl.max(reach, 0) + 1
    seen_by_all = (tl.min(reach, 0) + 1) // N * N
    all_peak, all_total = tl.full([M], _NO_PEAK, tl.float32), tl.zeros([M], tl.float32)
    all_output = tl.zeros([M, WIDTH], tl.float32)
    if sinks is not None:
        all_peak, all_total = tl.load(sinks + head).to(tl.float32) * LOG2_E, all_total + 1
    for begin in range(first // STRETCH * STRETCH if LONG else 0, stop if LONG else 1, STRETCH):
        start, end = tl.maximum(first, begin), tl.minimum(stop, begin + STRETCH)
        peak, total = tl.full([M], _NO_PEAK, tl.float32), tl.zeros([M, 16], tl.float32)
        output = tl.zeros([M, WIDTH], tl.float32)
        if sums is not None:
            shared = tl.load(item + 3)
            start = tl.where(shared > begin, tl.minimum(shared, end), tl.where(end < stop, end, start))
            if start > begin:
                part = place * stretches + begin // STRETCH
                peak, output = tl.load(statistics + 2 * part), load_heads(sums, part, DIM, WIDTH)
                total += tl.load(statistics + 2 * part + 1)[:, None]
        if M > 16 and WINDOW is None:  # a short tile waits on memory, and gains nothing from a loop without a mask
            middle = tl.minimum(tl.maximum(start, seen_by_all), end)
            peak, total, output = _scan(
                query,
                keys,
                slots,
                None,
                peak,
                total,
                output,
                start,
                middle,
                scale,
                None,
                KV,
                DIM,
                WIDTH,
                WIDEN,
                N,
                False,
            )
            start = middle
        peak, total, output = _scan(
            query, keys, slots, bounds, peak, total, output, start, end, scale, WINDOW, KV, DIM, WIDTH, WIDEN, N, True
        )
        higher = tl.maximum(all_peak, peak)
        fade_all, fade = tl.exp2(all_peak - higher), tl.exp2(peak - higher)
        all_total = all_total * fade_all + tl.max(total, 1) * fade
        all_output = all_output * fade_all[:, None] + output * fade[:, None]
        all_peak = higher
    store_heads(outputs, place, all_output / all_total[:, None], live, DIM, WIDTH)
    if logsumexp is not None:
        tl.store(logsumexp + (kv * tokens + token) * (HEADS // KV) + member, all_peak + tl.log2(all_total), live)
