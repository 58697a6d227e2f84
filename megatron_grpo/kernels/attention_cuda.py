"""A forest's attention as one call of torch's precompiled variable-length kernels.

Each span is one sequence of that call: its context's keys, then its own, under a causal mask that is aligned
at the last key. The copies of a shared prefix's keys live only during a call, as backward gathers them again.
Keys that a window hides from all of a span's queries are left out.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from megatron_grpo.kernels.nvidia import prefer_flash_attention_3
from megatron_grpo.kernels.sinks import join_sinks, share_of_keys, sinks_gradient
from megatron_grpo.kernels.spans import Span
from megatron_grpo.kernels.upload import upload

aten = torch.ops.aten

_DIM_MULTIPLE = 8  # both kernels load a head in 128-bit pieces
_CAUSAL_FROM_LAST_KEY = 2  # the memory-efficient kernel's `CausalFromBottomRight`; flash knows no other causal mask


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: Sequence[Span],
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `forest_attention`."""
    dim = query.shape[2]
    if query.is_cuda:
        prefer_flash_attention_3(query.device)
    if padding := -dim % _DIM_MULTIPLE:
        query, key, value = (F.pad(tensor, (0, padding)) for tensor in (query, key, value))
    sequences = _sequences(tuple(spans), len(key), window, query.device)
    output = _Varlen.apply(query.contiguous(), key, value, sinks, sequences, scale)
    return output[..., :dim] if padding else output


class _Sequences(NamedTuple):
    key_rows: torch.Tensor | None  # None where the keys already lie as the call needs them
    query_starts: torch.Tensor  # int32 [spans + 1]
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int
    window: int | None  # None where it hides none of the call's keys

    def gather(self, keys: torch.Tensor) -> torch.Tensor:
        return keys.contiguous() if self.key_rows is None else keys.index_select(0, self.key_rows)

    def sum_copies(self, gradient: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        if self.key_rows is None:
            return gradient
        # In bfloat16, a prefix's gradient would be rounded once for each of its copies.
        total = keys.new_zeros(keys.shape, dtype=torch.promote_types(keys.dtype, torch.float32))
        return total.index_add_(0, self.key_rows, gradient.to(total.dtype)).to(keys.dtype)


@lru_cache(maxsize=64)  # every layer asks again, and a pipeline has several micro-batches in flight
def _sequences(spans: tuple[Span, ...], keys: int, window: int | None, device: torch.device) -> _Sequences:
    seen = [np.concatenate([np.arange(part.start, part.stop) for part in span.keys(window)]) for span in spans]
    rows = np.concatenate(seen)
    lengths = np.array([(0, 0), *((len(span.queries), len(each)) for span, each in zip(spans, seen, strict=True))])
    query_starts, key_starts = (upload(torch.from_numpy(column.cumsum()).int(), device) for column in lengths.T)
    key_rows = None if np.array_equal(rows, np.arange(keys)) else upload(torch.from_numpy(rows), device)
    most_queries, most_keys = lengths.max(0).tolist()
    window = window if window is not None and window < most_keys else None
    return _Sequences(key_rows, query_starts, key_starts, most_queries, most_keys, window)


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        sequences: _Sequences,
        scale: float,
    ) -> torch.Tensor:
        flash = query.dtype in (torch.bfloat16, torch.float16) and query.shape[2] <= 256
        ctx.kernel = _Flash(sequences, scale) if flash else _MemoryEfficient(sequences, scale, len(query))
        output, logsumexp, *state = ctx.kernel.forward(query, sequences.gather(key), sequences.gather(value))
        if sinks is not None:
            output.mul_(share_of_keys(ctx.kernel.by_query(logsumexp), sinks).T[..., None])
            logsumexp = join_sinks(logsumexp, sinks)
        ctx.sequences = sequences
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp, *state)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> Any:
        query, key, value, sinks, output, logsumexp, *state = ctx.saved_tensors
        sequences = ctx.sequences
        grad_query, grad_key, grad_value = ctx.kernel.backward(
            grad_output.contiguous(), query, sequences.gather(key), sequences.gather(value), output, logsumexp, *state
        )
        grad_key, grad_value = sequences.sum_copies(grad_key, key), sequences.sum_copies(grad_value, value)
        grad_sinks = None
        if sinks is not None:
            by_head = grad_output.transpose(0, 1), output.transpose(0, 1), ctx.kernel.by_query(logsumexp)
            grad_sinks = sinks_gradient(*by_head, sinks)
        return grad_query, grad_key, grad_value, grad_sinks, None, None


class _Flash:
    """FlashAttention, called as `torch.nn.attention.varlen` calls it. That wrapper changes from release to release."""

    def __init__(self, sequences: _Sequences, scale: float) -> None:
        # A bound of 1, as in a filler, would select the path for decoding, which lays out its log-sum-exp otherwise.
        bounds = max(2, sequences.most_queries), max(2, sequences.most_keys)
        dropout, causal = 0.0, sequences.window is None
        self._arguments = sequences.query_starts, sequences.key_starts, *bounds, dropout, causal
        self._options = {"scale": scale}
        if sequences.window is not None:  # the keys on each side of the query's own
            self._options |= {"window_size_left": sequences.window - 1, "window_size_right": 0}

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Sequence[torch.Tensor]:
        """The output, the log-sum-exp, and two tensors of random state."""
        return aten._flash_attention_forward(query, key, value, *self._arguments, False, **self._options)[:4]

    def backward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """From the output's gradient, and the inputs and results of `forward`."""
        return aten._flash_attention_backward(*tensors[:-2], *self._arguments, *tensors[-2:], **self._options)

    def by_query(self, logsumexp: torch.Tensor) -> torch.Tensor:
        """The kernel's log-sum-exp as [heads, queries], which is how it lies."""
        return logsumexp


class _MemoryEfficient:
    """The kernel that takes float32. It wants a batch dimension, and a key head for each query head.

    Its backward aligns a window at the first key, and its forward at the last. So under a window, zeros go before
    a sequence's queries until it has as many as keys.
    """

    def __init__(self, sequences: _Sequences, scale: float, queries: int) -> None:
        self._sequences, self._queries = sequences, queries
        self._options = {"scale": scale, "window_size": sequences.window}
        self._starts, most = sequences.query_starts, sequences.most_queries
        self._rows = None  # where the real queries lie among the zeros
        if sequences.window is not None:
            self._starts, most = sequences.key_starts, sequences.most_keys
            _, self._rows = self._places()
        self._arguments = self._starts, sequences.key_starts, most, sequences.most_keys

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Sequence[torch.Tensor]:
        output, logsumexp, seed, offset, _, _ = aten._efficient_attention_forward(
            self._padded(query, len(key)),
            *self._repeated(query.shape[1], key, value),
            None,
            *self._arguments,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL_FROM_LAST_KEY,
            compute_log_sumexp=True,
            **self._options,
        )
        return self._unpadded(output), logsumexp, seed, offset

    def backward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        grad_output, query, key, value, output, logsumexp, seed, offset = tensors
        grad_query, *others, _ = aten._efficient_attention_backward(
            self._padded(grad_output, len(key)),
            self._padded(query, len(key)),
            *self._repeated(query.shape[1], key, value),
            None,
            self._padded(output, len(key)),
            *self._arguments,
            logsumexp,
            dropout_p=0.0,
            philox_seed=seed,
            philox_offset=offset,
            custom_mask_type=_CAUSAL_FROM_LAST_KEY,
            bias_requires_grad=False,
            **self._options,
        )
        grad_key, grad_value = (gradient[0].unflatten(1, (key.shape[1], -1)).sum(2) for gradient in others)
        return self._unpadded(grad_query), grad_key, grad_value

    def by_query(self, logsumexp: torch.Tensor) -> torch.Tensor:
        """The kernel's log-sum-exp, [sequences, heads, the most queries rounded up], as [heads, queries]."""
        owners, rows = self._places()
        return logsumexp[owners, :, rows - self._starts[owners]].T

    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's sequence, and its row in the call."""
        ends = self._sequences.query_starts[1:]
        queries = torch.arange(self._queries, device=ends.device)
        owners = torch.searchsorted(ends, queries, right=True)
        return owners, queries + (self._starts[1:] - ends)[owners]

    def _padded(self, tensor: torch.Tensor, keys: int) -> torch.Tensor:
        if self._rows is not None:
            tensor = tensor.new_zeros(keys, *tensor.shape[1:]).index_copy_(0, self._rows, tensor)
        return tensor[None]

    def _unpadded(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[0] if self._rows is None else tensor[0].index_select(0, self._rows)

    @staticmethod
    def _repeated(heads: int, *keys: torch.Tensor) -> list[torch.Tensor]:
        return [tensor.repeat_interleave(heads // tensor.shape[1], 1)[None] for tensor in keys]
