"""Compute the tokens of new contexts that the prefix cache lacks, packed end to end."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.engines.embedded.cache import DeltaStates, Slots, joined, state_of
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.prefixes import PrefixNode
from megatron_grpo.images import PlacedImage, rope_positions
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.kernels.delta.net import DeltaInputs, DeltaState, continue_delta_net
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models.layers.site import AttentionSpec, Tensor
from megatron_grpo.models.planning.activations import PREFILL_TOKENS
from megatron_grpo.models.vision.placing import PlacedFeatures

# The limits of one forward pass. A chunk with more keys has a pass to itself.
_MOST_TOKENS, _MOST_KEYS = PREFILL_TOKENS, 65536


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one context."""

    tokens: list[int]  # as `Draft.cache_keys`
    images: Sequence[PlacedImage]  # those of the context that start before the chunk ends. None is cut
    slots: Slots  # of the context from its start to the last of `tokens`
    cached: int  # how many of its first tokens have their slots filled already
    states: DeltaStates  # from before its first token. A context's chunks share and update them
    ends: PrefixNode | None  # the node that keeps the states, if this chunk ends the context

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.tokens)


def split_context(
    context: list[int], images: Sequence[PlacedImage], last: PrefixNode, slots: Slots, cached: int, decoder: Decoder
) -> Iterator[PrefillChunk]:
    first, most = cached, _MOST_TOKENS[decoder.cache.device.type]
    states: DeltaStates = {}
    if decoder.cache.states:  # a recurrence can go on only from where an earlier sequence has ended
        known = next((node for node in last.path_to_root() if node.states), None)
        first, states = (known.length, dict(known.states)) if known else (0, {})
    while (start := first) < len(context):
        begun = [each for each in images if each.runs[0].start < start + most]
        first = stop = max([start + most, *(each.runs[-1].stop for each in begun)])
        ends = last if stop >= len(context) else None
        yield PrefillChunk(context[start:stop], begun, slots[:stop], cached - start, states, ends)


def group_into_passes(chunks: Iterable[PrefillChunk], device: torch.device) -> Iterator[list[PrefillChunk]]:
    """Group the chunks into forward passes. They stay in order, as a chunk may attend to any earlier one."""
    together: list[PrefillChunk] = []
    tokens = keys = 0
    for chunk in chunks:
        if together and (
            tokens + len(chunk.tokens) > _MOST_TOKENS[device.type] or keys + len(chunk.slots) > _MOST_KEYS
        ):
            yield together
            together, tokens, keys = [], 0, 0
        together.append(chunk)
        tokens, keys = tokens + len(chunk.tokens), keys + len(chunk.slots)
    if together:
        yield together


class Prefill:
    """One forward pass, which fills the chunks' slots and their nodes' states."""

    def __init__(self, decoder: Decoder, chunks: list[PrefillChunk]) -> None:
        self._decoder, self._chunks = decoder, chunks
        self._device, self._vision = decoder.cache.device, decoder.model.vision
        self._spans, self._slots = list(_spans(chunks)), np.concatenate([each.slots for each in chunks])
        self._paths = Paths(self._spans, self._device, self._slots)
        self._has_images = any(chunk.images for chunk in chunks)

    def run(self) -> None:
        columns = []
        for chunk in self._chunks:
            places = np.arange(len(chunk.slots))[-len(chunk.tokens) :]
            # A token that is computed again, for a recurrence, leaves its slot as other rows know it.
            targets = np.where(np.arange(len(places)) < chunk.cached, 0, chunk.slots[places])
            columns.append(np.stack([chunk.tokens, places, targets]))
        tokens, positions, slots = upload(np.hstack(columns).clip(0), self._device)  # any id serves for a placeholder
        if self._has_images and any(rope.axes for rope in self._decoder.model.ropes):
            in_grids = [rope_positions(len(chunk.slots), chunk.images)[chunk.start :] for chunk in self._chunks]
            positions = upload(np.concatenate(in_grids), self._device)
        self._decoder.forward(tokens, positions, slots, self, self._placed_features())
        for chunk in self._chunks:
            if chunk.ends:
                chunk.ends.states = chunk.states

    def attend(self, query: Tensor, entries: Tensor, attention: AttentionSpec, sinks: Tensor | None) -> Tensor:
        is_two_way = self._has_images and self._vision and self._vision.is_two_way(attention)
        paths = self._two_way_paths if is_two_way else self._paths
        return self._decoder.kernels.attend(query, entries, paths, attention.scale, attention.window, sinks)

    def run_delta_net(self, layer: int, inputs: DeltaInputs) -> Tensor:
        blank = DeltaState(*(torch.zeros_like(part[:1]) for part in self._decoder.cache.states[layer]))
        before = joined([chunk.states.get(layer, blank) for chunk in self._chunks])
        lengths = [len(chunk.tokens) for chunk in self._chunks]
        read, after = continue_delta_net(inputs, lengths, before, self._decoder.kernels)
        for index, chunk in enumerate(self._chunks):
            chunk.states[layer] = state_of(after, index)
        return read

    @cached_property
    def _two_way_paths(self) -> Paths:
        pairs = zip(self._chunks, self._spans, strict=True)
        runs = [
            span.causal_keys[run.start : run.stop]
            for chunk, span in pairs
            for each in chunk.images
            for run in each.runs
        ]
        return Paths(self._spans, self._device, self._slots, runs)

    def _placed_features(self) -> PlacedFeatures | None:
        new = [
            (each.image, each.places + (span.queries.start - chunk.start))
            for chunk, span in zip(self._chunks, self._spans, strict=True)
            for each in chunk.images
            if each.runs[0].start >= chunk.start
        ]
        if not new:
            return None
        (images, rows), tower = zip(*new, strict=True), self._decoder.weights.tower
        assert tower
        features = torch.cat(tower.features(images))
        return PlacedFeatures(upload(np.concatenate(rows), self._device), upload(features, self._device))


def _spans(chunks: list[PrefillChunk]) -> Iterator[Span]:
    queries = keys = range(0)
    for chunk in chunks:
        queries = range(queries.stop, queries.stop + len(chunk.tokens))
        keys = range(keys.stop, keys.stop + len(chunk.slots))
        yield Span(queries, keys)
