"""Compute the tokens of new contexts that the prefix cache lacks, packed end to end."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.engines.embedded.decoder import Decoder, as_routing
from megatron_grpo.engines.embedded.prefixes import Node
from megatron_grpo.engines.embedded.storage import Memories, Pool, Slots, joined, one_of
from megatron_grpo.kernels.attention import forest_attention
from megatron_grpo.kernels.delta_net import Memory, continue_delta_net
from megatron_grpo.kernels.spans import Span
from megatron_grpo.kernels.upload import upload
from megatron_grpo.models.layers.site import Lookback, Tensor

# Of one forward pass. A piece may have more keys, and is then alone.
_MOST_TOKENS = 2048
_MOST_KEYS = 65536


class Piece(NamedTuple):
    """Consecutive tokens of one context."""

    tokens: list[int]
    slots: Slots  # of the context from its start to the last of `tokens`
    cached: int  # its first tokens, whose slots are already filled
    memories: Memories  # from before its first token. The context's pieces share them, and each moves them on
    ends: Node | None  # takes the last hidden state


def pieces_of(context: list[int], last: Node, cached: int, recurs: bool) -> Iterator[Piece]:
    """At least one token, because sampling needs the last one's hidden state."""
    slots, first = last.all_slots(), min(cached, len(context) - 1)
    memories: Memories = {}
    if recurs:  # it can go on only from where an earlier sequence has ended
        known = next((node for node in last.lineage() if node is not last and node.memories), None)
        first, memories = (known.length, dict(known.memories)) if known else (0, {})
    for start in range(first, len(context), _MOST_TOKENS):
        stop = start + _MOST_TOKENS
        yield Piece(context[start:stop], slots[:stop], cached - start, memories, last if stop >= len(context) else None)


def passes_of(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """In order, because a piece may attend to the keys of any before it."""
    together: list[Piece] = []
    tokens = keys = 0
    for piece in pieces:
        if together and (tokens + len(piece.tokens) > _MOST_TOKENS or keys + len(piece.slots) > _MOST_KEYS):
            yield together
            together, tokens, keys = [], 0, 0
        together.append(piece)
        tokens, keys = tokens + len(piece.tokens), keys + len(piece.slots)
    if together:
        yield together


class Prefill:
    """One forward pass, which fills the pieces' slots and their nodes' states."""

    def __init__(self, decoder: Decoder, pool: Pool, pieces: list[Piece]) -> None:
        self._decoder, self._pool, self._pieces = decoder, pool, pieces
        self._spans = list(_spans(pieces))
        self._new = np.flatnonzero(np.concatenate([np.arange(len(piece.tokens)) >= piece.cached for piece in pieces]))
        self._slots = np.concatenate([piece.slots[-len(piece.tokens) :] for piece in pieces])[self._new]
        self._new_rows, self._new_slots = self._upload([self._new]), self._upload([self._slots])
        self._seen_slots = self._upload([piece.slots for piece in pieces])

    def run(self) -> None:
        pieces = self._pieces
        positions = self._upload([np.arange(len(piece.slots))[-len(piece.tokens) :] for piece in pieces])
        hidden, chosen = self._decoder.hidden_states(self._upload([piece.tokens for piece in pieces]), positions, self)
        if self._pool.routing is not None:
            self._pool.routing[self._slots] = as_routing(chosen)[self._new]
        for piece, span in zip(pieces, self._spans, strict=True):
            if piece.ends:
                piece.ends.state, piece.ends.memories = hidden[span.queries[-1], None].clone(), piece.memories

    def attend(self, layer: int, lookback: Lookback, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        cache = self._pool.layers[layer]
        cache.index_copy_(2, self._new_slots, entries[self._new_rows].permute(1, 2, 0, 3))
        key, value = cache.index_select(2, self._seen_slots).transpose(1, 2)
        return forest_attention(query, key, value, self._spans, lookback.scale, lookback.window, sinks)

    def recur(self, layer: int, inputs: Tensor, taps: Tensor, decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        (heads, channels, width), per_head = taps.shape, decay.shape[2]
        state = decay.new_zeros(1, heads * per_head, key_dim, (channels - 2 * key_dim) // per_head)
        blank = Memory(inputs.new_zeros(1, width - 1, heads, channels), state)
        before = joined([piece.memories.get(layer, blank) for piece in self._pieces])
        lengths = [len(piece.tokens) for piece in self._pieces]
        read, after = continue_delta_net(inputs, taps, decay, strength, key_dim, lengths, before)
        for index, piece in enumerate(self._pieces):
            piece.memories[layer] = one_of(after, index)
        return read

    def _upload(self, parts: list) -> Tensor:
        return upload(torch.from_numpy(np.concatenate(parts)), self._decoder.device)


def _spans(pieces: list[Piece]) -> Iterator[Span]:
    queries = keys = range(0)
    for piece in pieces:
        queries = range(queries.stop, queries.stop + len(piece.tokens))
        keys = range(keys.stop, keys.stop + len(piece.slots))
        yield Span(queries, keys)
