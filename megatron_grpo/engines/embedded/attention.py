"""Attention for one new token in each row of the batch.

A row's keys come in parts: its own tail, and tiles of the prefix cache. A tile meets the queries of all the rows that
share it at once. The parts' outputs are then merged by their log-sum-exps.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.engines.embedded.prefixes import Node
from megatron_grpo.engines.embedded.storage import Pool, Slots, Tails
from megatron_grpo.kernels.products import batched_float32_product
from megatron_grpo.kernels.upload import upload
from megatron_grpo.models.layers.site import Lookback

_TILE_KEYS = 128
_OUT_OF_SIGHT = -1e30  # finite, as a window may hide all of a tile, whose softmax must then still be a number


class _Segment(NamedTuple):
    """Cached tokens that exactly these rows see."""

    rows: tuple[int, ...]
    slots: Slots
    positions: Slots


class _Tiles(NamedTuple):
    """Segments cut to one shape, so that they take one call."""

    rows: torch.Tensor  # [tiles · rows of the fullest tile]; nothing reads the padding's output
    slots: torch.Tensor  # [tiles · keys]
    mask: torch.Tensor  # [1, tiles, 1, keys]
    positions: torch.Tensor  # [tiles, keys]


_Masks = tuple[torch.Tensor | None, list[torch.Tensor]]  # of the tails, and of each set of tiles


class DecodeAttention:
    """Good for as long as the batch has the same rows. `contexts` has each row's last node."""

    def __init__(self, contexts: Sequence[Node], pool: Pool, tails: Tails, like: torch.Tensor) -> None:
        self._pool, self._tails, self._like = pool, tails, like
        self._lengths = upload(torch.tensor([node.length for node in contexts]), like.device)
        self._rows = torch.arange(len(contexts), device=self._like.device)
        self._tiles: list[_Tiles] = []
        # Outputs are numbered: first the tails', then each row of each tile, padding included.
        parts = [[row] for row in range(len(contexts))]
        outputs = len(contexts)
        for segments in _similar_segments(contexts):
            tiles = _cut(segments)
            rows, _ = self._padded([tile.rows for tile in tiles])
            slots, mask = self._padded([tile.slots for tile in tiles])
            positions, _ = self._padded([tile.positions for tile in tiles])
            self._tiles.append(_Tiles(rows.flatten(), slots.flatten(), mask[None, :, None], positions))
            for tile in tiles:
                for place, row in enumerate(tile.rows):
                    parts[row].append(outputs + place)
                outputs += rows.shape[1]
        padded_parts, mask = self._padded(parts)
        self._parts, self._parts_mask = padded_parts.flatten(), mask[..., None, None]

    def aim(self, places: list[int]) -> None:
        """Before each forward pass: where in its tail each row's new token goes."""
        self._places = upload(torch.tensor(places), self._like.device)
        self._longest = max(places) + 1
        tails_mask = None
        if min(places) < max(places):
            beyond = torch.arange(self._longest, device=self._like.device) > self._places[:, None]
            tails_mask = self._mask(beyond)[:, None, None]
        self._masks: dict[int | None, _Masks] = {None: (tails_mask, [tiles.mask for tiles in self._tiles])}

    def __call__(
        self, layer: int, lookback: Lookback, query: torch.Tensor, entries: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        rows, _, kv_heads, dim = entries.shape
        query = query.view(rows, kv_heads, -1, dim)  # the heads that share a key are that key's queries
        tails_mask, masks = self._masks_for(lookback.window, query.shape[2])
        tails = self._tails.layers[layer]
        tails[:, self._rows, :, self._places] = entries
        output, logsumexp = attend(query, tails[:, :rows, :, : self._longest], tails_mask, lookback.scale)
        outputs, logsumexps = [output], [logsumexp]
        for tiles, mask in zip(self._tiles, masks, strict=True):
            count = tiles.mask.shape[1]
            queries = query.transpose(0, 1).index_select(1, tiles.rows).view(kv_heads, count, -1, dim)
            cached = self._pool.layers[layer].index_select(2, tiles.slots).view(2, kv_heads, count, -1, dim)
            output, logsumexp = attend(queries, cached, mask, lookback.scale)
            outputs.append(output.reshape(kv_heads, len(tiles.rows), -1, dim).transpose(0, 1))
            logsumexps.append(logsumexp.reshape(kv_heads, len(tiles.rows), -1).transpose(0, 1))
        logits = self._by_row(logsumexps).add_(self._parts_mask)
        if sinks is None:
            shares = logits.softmax(1)
        else:
            shares = torch.cat([logits, sinks.view(kv_heads, -1).expand(rows, 1, -1, -1)], 1).softmax(1)[:, :-1]
        return (self._by_row(outputs) * shares[..., None]).sum(1).to(query.dtype)

    def _masks_for(self, window: int | None, heads: int) -> _Masks:
        """`heads` share each key."""
        if window and window not in self._masks:
            distances = self._places[:, None] - torch.arange(self._longest, device=self._like.device)
            tails_mask = self._mask((distances < 0) | (distances >= window))[:, None, None]
            first_seen, masks = self._lengths + self._places - window + 1, []
            for tiles in self._tiles:
                firsts = first_seen[tiles.rows].repeat_interleave(heads).view(len(tiles.positions), -1, 1)
                masks.append(torch.where(tiles.positions[:, None] < firsts, _OUT_OF_SIGHT, tiles.mask))
            self._masks[window] = tails_mask, masks
        return self._masks[window]

    def _by_row(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """To [rows, parts, ...]."""
        return torch.cat(outputs).index_select(0, self._parts).unflatten(0, (len(self._rows), -1))

    def _padded(self, lists: Sequence[Sequence[int] | Slots]) -> tuple[torch.Tensor, torch.Tensor]:
        """A table whose short rows repeat their first entry, and the mask that hides the repeats."""
        lengths = np.array([len(each) for each in lists])
        columns = np.arange(lengths.max())
        beyond = columns >= lengths[:, None]
        table = np.concatenate(lists)[(lengths.cumsum() - lengths)[:, None] + np.where(beyond, 0, columns)]
        device = self._like.device
        return upload(torch.from_numpy(table), device), self._mask(upload(torch.from_numpy(beyond), device))

    def _mask(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def attend(
    query: torch.Tensor, entries: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """query [a, b, queries, dim] and entries [2, a, b, keys, dim], to the output and its float32 log-sum-exp."""
    key, value = entries.unbind()
    if query.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
    return attend_unfused(query, key, value, mask, scale)


def attend_unfused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    # A key bias adds thousands to every score, and bfloat16 would keep little of their differences.
    scores = batched_float32_product(query, key.mT).mul_(scale)
    if mask is not None:
        scores += mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def _similar_segments(contexts: Sequence[Node]) -> list[list[_Segment]]:
    """In each list, no segment has twice the rows of another, so that tiles need little padding."""
    readers: dict[Node, list[int]] = defaultdict(list)
    for row, last in enumerate(contexts):
        for node in last.lineage():
            readers[node].append(row)
    nodes: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node, rows in readers.items():
        nodes[tuple(rows)].append(node)
    similar: dict[int, list[_Segment]] = defaultdict(list)
    for shared_by, runs in nodes.items():
        slots = np.concatenate([node.slots for node in runs])
        positions = np.concatenate([np.arange(node.length - len(node.slots), node.length) for node in runs])
        similar[(len(shared_by) - 1).bit_length()].append(_Segment(shared_by, slots, positions))
    return list(similar.values())


def _cut(segments: list[_Segment]) -> list[_Segment]:
    """Only a segment's last tile is padded. Long segments get wide tiles, so that a row has few parts."""
    width = max(_TILE_KEYS, sum(len(segment.slots) for segment in segments) // (4 * len(segments)))
    return [
        _Segment(rows, slots[at : at + width], positions[at : at + width])
        for rows, slots, positions in segments
        for at in range(0, len(slots), width)
    ]
