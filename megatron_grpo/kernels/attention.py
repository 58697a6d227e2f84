"""Attention over a forest of packed sequences, in memory that is linear in tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from megatron_grpo.kernels.attention_cuda import varlen_attention
from megatron_grpo.kernels.sinks import join_sinks, share_of_keys, sinks_gradient
from megatron_grpo.kernels.spans import Span

_TILE = 64  # queries that share a call under a window; each pays for as many keys that it does not see


def forest_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: Sequence[Span],
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """query [T, heads, dim]; key and value [S, kv_heads, dim]. `spans` cover the queries in order.

    A query sees the last `window` tokens of its row, itself included. `sinks` [heads] are logits without a value.
    """
    if window is not None and window < 1:
        raise ValueError(f"a window holds at least the query itself, so it cannot be {window}")
    if query.device.type != "cpu":
        return varlen_attention(query, key, value, spans, scale, window, sinks)
    if window is not None and all(span.row_length() <= window for span in spans):
        window = None
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return _MergedBlocks.apply(query, key, value, sinks, spans, scale, window)[0].transpose(0, 1)


class _Block(NamedTuple):
    queries: range
    keys: Sequence[range]
    causal: bool = False
    mask: torch.Tensor | None = None

    def is_first(self) -> bool:
        """Each query is in one block with a mask of either kind, which comes before its others."""
        return self.causal or self.mask is not None


class _MergedBlocks(torch.autograd.Function):
    """The CPU kernel skips work only under a square causal mask. So run blocks, and merge by log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        spans: Sequence[Span],
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        dtype = torch.promote_types(query.dtype, torch.float32)
        output = torch.empty_like(query, dtype=dtype)
        logsumexp = query.new_empty(query.shape[:3], dtype=dtype)
        for block in _blocks(spans, window, query.dtype):
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                _rows(query, block.queries),
                _joined(key, block.keys),
                _joined(value, block.keys),
                is_causal=block.causal,
                attn_mask=block.mask,
                scale=scale,
            )
            merged, merged_logsumexp = _rows(output, block.queries), _rows(logsumexp, block.queries)
            if block.is_first():
                merged.copy_(part)
                merged_logsumexp.copy_(part_logsumexp)
            else:
                merged.lerp_(part.to(dtype), (part_logsumexp - merged_logsumexp).sigmoid()[..., None])
                merged_logsumexp.copy_(torch.logaddexp(merged_logsumexp, part_logsumexp))
        if sinks is not None:
            output.mul_(share_of_keys(logsumexp, sinks)[..., None])
            logsumexp = join_sinks(logsumexp, sinks)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.spans, ctx.scale, ctx.window = spans, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Any:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=logsumexp.dtype) for tensor in (query, key, value)]
        for queries, keys, causal, mask in _blocks(ctx.spans, ctx.window, query.dtype):
            # Given the merged output and log-sum-exp, a block's backward yields its share of the whole gradient.
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                _rows(grad_output, queries),
                _rows(query, queries),
                _joined(key, keys),
                _joined(value, keys),
                _rows(output, queries),
                _rows(logsumexp, queries),
                0.0,
                causal,
                attn_mask=mask,
                scale=ctx.scale,
            )
            for total, part, pieces in zip(totals, parts, ([queries], keys, keys), strict=True):
                _add_(total, part, pieces)
        grad_sinks = None if sinks is None else sinks_gradient(grad_output[0], output[0], logsumexp[0], sinks)
        return *totals, grad_sinks, None, None, None


def _blocks(spans: Sequence[Span], window: int | None, dtype: torch.dtype) -> Iterator[_Block]:
    return _whole_rows(spans) if window is None else _tiles(spans, window, dtype)


def _whole_rows(spans: Sequence[Span]) -> Iterator[_Block]:
    for span in spans:
        yield _Block(span.queries, [span.causal_keys[-len(span.queries) :]], causal=True)
        if earlier := span.causal_keys[: -len(span.queries)]:
            yield _Block(span.queries, [earlier])
    # Neighbours that see the same piece of a prefix share one block.
    for depth in range(max(len(span.context) for span in spans)):
        for piece, group in groupby(spans, key=lambda span: span.context[depth : depth + 1]):
            if piece:
                neighbours = list(group)
                yield _Block(range(neighbours[0].queries.start, neighbours[-1].queries.stop), piece)


def _tiles(spans: Sequence[Span], window: int, dtype: torch.dtype) -> Iterator[_Block]:
    """A few queries at a time, with all the keys that they see. Each sees itself, so no row is wholly masked."""
    hidden = torch.full((_TILE, _TILE + window - 1), -torch.inf, dtype=dtype)
    band = hidden.tril(-1) + hidden.triu(window)
    for span in spans:
        before = len(span.causal_keys) - len(span.queries)
        for start in range(0, len(span.queries), _TILE):
            queries = span.queries[start : start + _TILE]
            keys = Span(queries, span.causal_keys[: before + start + len(queries)], span.context).keys(window)
            end = len(queries) + window - 1
            yield _Block(queries, keys, mask=band[: len(queries), end - sum(map(len, keys)) : end].contiguous())


def _rows(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    return tensor[:, :, rows.start : rows.stop]


def _joined(tensor: torch.Tensor, pieces: Sequence[range]) -> torch.Tensor:
    return _rows(tensor, pieces[0]) if len(pieces) == 1 else torch.cat([_rows(tensor, piece) for piece in pieces], 2)


def _add_(total: torch.Tensor, joined: torch.Tensor, pieces: Sequence[range]) -> None:
    parts = [joined] if len(pieces) == 1 else joined.split_with_sizes(list(map(len, pieces)), 2)
    for piece, part in zip(pieces, parts, strict=True):
        _rows(total, piece).add_(part)
