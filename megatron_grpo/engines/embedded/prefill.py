"""Compute the tokens of new contexts that the prefix cache lacks, packed end to end."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.engines.embedded.cache import Memories, Slots, joined, one_of
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.prefixes import Node
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.kernels.delta.net import Memory, continue_delta_net
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models.layers.site import Lookback, Tensor

# The limits of one forward pass. A chunk with more keys has a pass to itself.
_MOST_TOKENS = {"cpu": 2048, "cuda": 8192}
_MOST_KEYS = 65536


class Piece(NamedTuple):
    """Consecutive tokens of one context."""

    tokens: list[int]
    slots: Slots  # of the context from its start to the last of `tokens`
    cached: int  # how many of its first tokens have their slots filled already
    memories: Memories  # from before its first token. A context's chunks share and update them
    ends: Node | None  # the node that keeps the states, if this chunk ends the context


def pieces_of(context: list[int], last: Node, slots: Slots, cached: int, decoder: Decoder) -> Iterator[Piece]:
    first, most = cached, _MOST_TOKENS[decoder.cache.device.type]
    memories: Memories = {}
    if decoder.cache.memories:  # a recurrence can go on only from where an earlier sequence has ended
        known = next((node for node in last.lineage() if node.memories), None)
        first, memories = (known.length, dict(known.memories)) if known else (0, {})
    for start in range(first, len(context), most):
        stop = start + most
        yield Piece(context[start:stop], slots[:stop], cached - start, memories, last if stop >= len(context) else None)


def passes_of(pieces: Iterable[Piece], device: torch.device) -> Iterator[list[Piece]]:
    """Group the chunks into forward passes. They stay in order, as a chunk may attend to any earlier one."""
    together: list[Piece] = []
    tokens = keys = 0
    for piece in pieces:
        if together and (
            tokens + len(piece.tokens) > _MOST_TOKENS[device.type] or keys + len(piece.slots) > _MOST_KEYS
        ):
            yield together
            together, tokens, keys = [], 0, 0
        together.append(piece)
        tokens, keys = tokens + len(piece.tokens), keys + len(piece.slots)
    if together:
        yield together


class Prefill:
    """One forward pass, which fills the pieces' slots and their nodes' memories."""

    def __init__(self, decoder: Decoder, pieces: list[Piece]) -> None:
        self._decoder, self._pieces = decoder, pieces
        self._paths = Paths(list(_spans(pieces)), decoder.cache.device, np.concatenate([each.slots for each in pieces]))

    def run(self) -> None:
        columns = []
        for piece in self._pieces:
            places = np.arange(len(piece.slots))[-len(piece.tokens) :]
            # A token that is computed again, for a recurrence, leaves its slot as other rows know it.
            targets = np.where(np.arange(len(places)) < piece.cached, 0, piece.slots[places])
            columns.append(np.stack([piece.tokens, places, targets]))
        tokens, positions, slots = upload(np.hstack(columns), self._decoder.cache.device)
        self._decoder.forward(tokens, positions, slots, self)
        for piece in self._pieces:
            if piece.ends:
                piece.ends.memories = piece.memories

    def attend(self, query: Tensor, entries: Tensor, lookback: Lookback, sinks: Tensor | None) -> Tensor:
        return self._decoder.kernels.attend(query, entries, self._paths, lookback.scale, lookback.window, sinks)

    def recur(self, layer: int, inputs: Tensor, taps: Tensor, decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        blank = Memory(*(torch.zeros_like(part[:1]) for part in self._decoder.cache.memories[layer]))
        before = joined([piece.memories.get(layer, blank) for piece in self._pieces])
        lengths = [len(piece.tokens) for piece in self._pieces]
        read, after = continue_delta_net(inputs, taps, decay, strength, key_dim, lengths, before, self._decoder.kernels)
        for index, piece in enumerate(self._pieces):
            piece.memories[layer] = one_of(after, index)
        return read


def _spans(pieces: list[Piece]) -> Iterator[Span]:
    queries = keys = range(0)
    for piece in pieces:
        queries = range(queries.stop, queries.stop + len(piece.tokens))
        keys = range(keys.stop, keys.stop + len(piece.slots))
        yield Span(queries, keys)
