"""Attention over a forest of packed sequences, in plain torch and in memory that is linear in tokens."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch

from megatron_grpo.kernels.attention.paths import Lookahead, Paths, Span

_TILE = 64  # queries that share a call under a window; each pays for as many keys that it does not see


def attend(
    query: torch.Tensor,
    entries: torch.Tensor,
    paths: Paths,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend `query` [T, heads, dim] to `entries` [S, the key heads and then the value heads, dim].

    A query sees the last `window` tokens of its row, itself included, and the rest of its block in `paths`.
    `sinks` [heads] are logits without a value.
    """
    if paths.slots is not None:
        entries = entries.index_select(0, paths.slots)
    if not _is_fused(query):  # without the fused operator, only tiles keep the scores small
        window = min(window or paths.longest, paths.longest)
    elif window is not None and paths.longest <= window:
        window = None
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, *entries.chunk(2, 1)))
    return _MergedBlocks.apply(query, key, value, sinks, paths, scale, window)[0].transpose(0, 1)


def attention_dtype(query: torch.Tensor) -> torch.dtype:
    """Return the forward pass's dtype. Rounded from float64, a bfloat16 result does not show how its keys were cut."""
    return torch.float64 if _is_fused(query) and query.dtype == torch.bfloat16 else query.dtype


def attend_block(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and its log-sum-exp, from inputs [batch, heads, tokens, dim]. Only a CPU takes `causal`."""
    if _is_fused(query):
        fused = torch._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, is_causal=causal, attn_mask=mask, scale=scale)
    scores = _scores(query, key, mask, scale)
    return (scores.softmax(4) @ value.float()[:, :, None]).flatten(1, 2), scores.logsumexp(4).flatten(1, 2)


def _is_fused(query: torch.Tensor) -> bool:
    return query.is_cpu


def _block_gradients(*tensors: torch.Tensor, block: "_ScoreBlock", scale: float) -> Sequence[torch.Tensor]:
    """Given the merged output and log-sum-exp, a block's backward yields its share of the whole gradient."""
    grad, query, key, value, output, logsumexp = tensors
    if _is_fused(query):
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return fused(*tensors, 0.0, block.causal, attn_mask=block.mask, scale=scale)
    grad, queries, output, logsumexp = (
        each.float().unflatten(1, (key.shape[1], -1)) for each in (grad, query, output, logsumexp[..., None])
    )
    shares = (_scores(query, key, block.mask, scale) - logsumexp).exp()
    pulls = shares * (grad @ value.float()[:, :, None].mT - (grad * output).sum(4, keepdim=True)) * scale
    return (pulls @ key.float()[:, :, None]).flatten(1, 2), (pulls.mT @ queries).sum(2), (shares.mT @ grad).sum(2)


def _scores(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Return float32 [batch, kv_heads, group, queries, keys]. A key bias adds thousands, too much for bfloat16."""
    scores = query.float().unflatten(1, (key.shape[1], -1)) @ key.float()[:, :, None].mT * scale
    return scores if mask is None else scores + mask.unsqueeze(-3)


class _ScoreBlock(NamedTuple):
    queries: range
    keys: Sequence[range]
    causal: bool = False
    mask: torch.Tensor | None = None
    is_first: bool = False  # of its queries' blocks


class _MergedBlocks(torch.autograd.Function):
    """The CPU kernel skips work only under a square causal mask. So run blocks, and merge by log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        paths: Paths,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        queries, keys, values = (tensor.to(attention_dtype(query)) for tensor in (query, key, value))
        dtype = torch.promote_types(queries.dtype, torch.float32)
        output = torch.empty_like(query, dtype=dtype)
        logsumexp = query.new_empty(query.shape[:3], dtype=dtype)
        for block in _blocks(paths, window, queries):
            inputs = _rows(queries, block.queries), _joined(keys, block.keys), _joined(values, block.keys)
            part, part_logsumexp = attend_block(*inputs, block.causal, block.mask, scale)
            merged, merged_logsumexp = _rows(output, block.queries), _rows(logsumexp, block.queries)
            if block.is_first:
                merged.copy_(part)
                merged_logsumexp.copy_(part_logsumexp)
            else:
                merged.lerp_(part.to(dtype), (part_logsumexp - merged_logsumexp).sigmoid()[..., None])
                merged_logsumexp.copy_(torch.logaddexp(merged_logsumexp, part_logsumexp))
        if sinks is not None:
            output.mul_((logsumexp - sinks[:, None]).sigmoid()[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks.to(dtype)[:, None])
        output, logsumexp = output.to(query.dtype), logsumexp.to(torch.promote_types(query.dtype, torch.float32))
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.paths, ctx.scale, ctx.window = paths, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Any:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=logsumexp.dtype) for tensor in (query, key, value)]
        for block in _blocks(ctx.paths, ctx.window, query):
            inputs = _rows(query, block.queries), _joined(key, block.keys), _joined(value, block.keys)
            results = _rows(output, block.queries), _rows(logsumexp, block.queries)
            parts = _block_gradients(_rows(grad_output, block.queries), *inputs, *results, block=block, scale=ctx.scale)
            for total, part, pieces in zip(totals, parts, ([block.queries], block.keys, block.keys), strict=True):
                _add_(total, part, pieces)
        grad_sinks = None
        if sinks is not None:
            pulls = (grad_output[0].to(logsumexp.dtype) * output[0]).sum(2)
            grad_sinks = -((sinks[:, None] - logsumexp[0]).exp() * pulls).sum(1).to(sinks.dtype)
        return *totals, grad_sinks, None, None, None


def _blocks(paths: Paths, window: int | None, like: torch.Tensor) -> Iterator[_ScoreBlock]:
    causal = _whole_rows(paths.spans) if window is None else _tiles(paths.spans, window, like)
    return chain(causal, _later_tiles(paths.lookaheads, like))


def _whole_rows(spans: Sequence[Span]) -> Iterator[_ScoreBlock]:
    for span in spans:
        yield _ScoreBlock(span.queries, [span.causal_keys[-len(span.queries) :]], causal=True, is_first=True)
        if earlier := span.causal_keys[: -len(span.queries)]:
            yield _ScoreBlock(span.queries, [earlier])
    # Neighbours that see the same piece of a prefix share one block.
    for depth in range(max(len(span.context) for span in spans)):
        for piece, group in groupby(spans, key=lambda span: span.context[depth : depth + 1]):
            if piece:
                neighbours = list(group)
                yield _ScoreBlock(range(neighbours[0].queries.start, neighbours[-1].queries.stop), piece)


def _tiles(spans: Sequence[Span], window: int, like: torch.Tensor) -> Iterator[_ScoreBlock]:
    """Yield a few queries at a time, with all the keys that they see. Each sees itself, so no row is wholly masked."""
    hidden = like.new_full((_TILE, _TILE + window - 1), -torch.inf)
    band = hidden.tril(-1) + hidden.triu(window)
    for span in spans:
        before = len(span.causal_keys) - len(span.queries)
        for start in range(0, len(span.queries), _TILE):
            queries = span.queries[start : start + _TILE]
            keys = Span(queries, span.causal_keys[: before + start + len(queries)], span.context).keys(window)
            end = len(queries) + window - 1
            mask = band[: len(queries), end - sum(map(len, keys)) : end].contiguous()
            yield _ScoreBlock(queries, keys, mask=mask, is_first=True)


def _later_tiles(lookaheads: Sequence[Lookahead], like: torch.Tensor) -> Iterator[_ScoreBlock]:
    """Yield a few queries at a time, with the keys after their own. Each sees at least one, and no window hides any."""
    for lookahead in lookaheads:
        for start in range(0, len(lookahead.queries), _TILE):
            queries, keys = lookahead.queries[start : start + _TILE], lookahead.keys[start:]
            yield _ScoreBlock(queries, [keys], mask=like.new_full((len(queries), len(keys)), -torch.inf).tril(-1))


def _rows(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    return tensor[:, :, rows.start : rows.stop]


def _joined(tensor: torch.Tensor, pieces: Sequence[range]) -> torch.Tensor:
    return _rows(tensor, pieces[0]) if len(pieces) == 1 else torch.cat([_rows(tensor, piece) for piece in pieces], 2)


def _add_(total: torch.Tensor, joined: torch.Tensor, pieces: Sequence[range]) -> None:
    parts = [joined] if len(pieces) == 1 else joined.split_with_sizes(list(map(len, pieces)), 2)
    for piece, part in zip(pieces, parts, strict=True):
        _rows(total, piece).add_(part)
