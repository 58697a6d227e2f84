"""Attention for one new token in each row, in plain torch.

A row's keys come in at most two parts: a prefix, which meets the queries of all the rows that share it at once, and
the rest. The parts' outputs are merged by their log-sum-exps.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.attention.forest import attend_block, attention_dtype
from megatron_grpo.kernels.attention.shared_reads import KeyReads, SharingLimits

_CHUNK_BYTES = {"cpu": 1 << 20, "cuda": 1 << 27}  # copied out at a time; on a CPU, they stay in its own cache


def sharing(group: int, dim: int, dtype: torch.dtype) -> SharingLimits:
    """Return how the torch kernels share reads, which does not depend on the heads' shape."""
    return SharingLimits(block=1, stretch=1 << 30, most_rows=64, least_keys=16)


class _Chunk(NamedTuple):
    """Items that are padded to one shape, so that they take one call."""

    rows: torch.Tensor  # [items · most rows]; nothing reads the padding's output
    slots: torch.Tensor  # [items · most keys]
    mask: torch.Tensor  # [items, 1, 1, most keys]


class _ChunkPlan(NamedTuple):
    chunks: list[_Chunk]
    parts: torch.Tensor  # [rows · 2], the outputs of the chunks that belong to each row
    absent: torch.Tensor  # [rows, 2, 1]


def attend_rows(
    query: torch.Tensor,
    cache: torch.Tensor,
    reads: KeyReads,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend `query` [rows, heads, dim] to `cache` [slots, key and then value heads, dim], which has the new keys."""
    (rows, heads, dim), kv_heads, dtype = query.shape, cache.shape[1] // 2, attention_dtype(query)
    if window not in reads.derived:
        reads.derived[window] = _plan(reads, window, dtype, _CHUNK_BYTES[cache.device.type] // cache[0].nbytes)
    plan, outputs, logsumexps = reads.derived[window], [], []
    for chunk in plan.chunks:
        items, group = len(chunk.mask), heads // kv_heads
        queries = query.index_select(0, chunk.rows).to(dtype).view(items, -1, kv_heads, group, dim).transpose(1, 2)
        key, value = (
            cache.index_select(0, chunk.slots).to(dtype).view(items, -1, 2, kv_heads, dim).permute(2, 0, 3, 1, 4)
        )
        # The heads that share a key are that key's queries.
        output, logsumexp = attend_block(queries.flatten(2, 3), key, value, False, chunk.mask, scale)
        outputs.append(output.unflatten(2, (-1, group)).transpose(1, 2).reshape(-1, heads, dim))
        logsumexps.append(logsumexp.unflatten(2, (-1, group)).transpose(1, 2).reshape(-1, heads))
    logits = (
        torch.cat(logsumexps).index_select(0, plan.parts).view(rows, 2, heads).masked_fill_(plan.absent, -torch.inf)
    )
    if sinks is not None:
        logits = torch.cat([logits, sinks.expand(rows, 1, heads)], 1)
    parts = torch.cat(outputs).index_select(0, plan.parts).view(rows, 2, heads, dim)
    return (parts * logits.softmax(1)[:, :2, :, None]).sum(1).to(query.dtype)


def _plan(reads: KeyReads, window: int | None, dtype: torch.dtype, chunk_keys: int) -> _ChunkPlan:
    own, ahead = reads.own.cpu().numpy().copy(), reads.ahead.cpu().numpy()
    ahead = ahead[ahead[:, 1] > 0]
    if window:
        own[:, 3], ahead = np.maximum(own[:, 4] - window, 0), ahead[:0]
    device, chunks, parts, outputs = reads.table.device, [], np.full((len(own), 2), -1), 0
    for part, items in enumerate((own, ahead)):
        for first, count, offset, start, stop in (each.T[..., None] for each in _similar(items, chunk_keys)):
            readers, keys = np.arange(count.max()), start + np.arange((stop - start).max())
            rows, is_real = first + np.minimum(readers, count - 1), readers < count
            parts[rows[is_real], part] = outputs + np.flatnonzero(is_real)
            outputs += rows.size
            tables = rows.flatten(), (offset + np.minimum(keys, stop - 1)).flatten(), np.where(keys < stop, 0, -np.inf)
            rows, places, mask = (torch.from_numpy(table).to(device) for table in tables)
            chunks.append(_Chunk(rows, reads.table.view(-1)[places], mask.to(dtype)[:, None, None]))
    by_row = torch.from_numpy(parts).to(device)
    return _ChunkPlan(chunks, by_row.clamp(min=0).flatten(), by_row[..., None] < 0)


def _similar(items: np.ndarray, chunk_keys: int) -> Iterator[np.ndarray]:
    """Cut the items into chunks of similar lengths, the longest first, so that a chunk needs little padding."""
    items = items[np.argsort(items[:, 3] - items[:, 4], kind="stable")]
    while len(items):
        count = max(1, chunk_keys // (items[0, 4] - items[0, 3]))
        yield items[:count]
        items = items[count:]
