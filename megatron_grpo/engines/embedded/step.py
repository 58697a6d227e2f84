"""One decoding step: a forward pass for one token of each row, and the choice of the next.

The next token stays on the device, so a step can be launched before the host has seen the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.batching.tree import common_length
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.draft import ActiveRow, Distribution
from megatron_grpo.engines.embedded.graphs import Download, Graphs
from megatron_grpo.kernels.attention.paths import ITEM_COLUMNS
from megatron_grpo.kernels.attention.shared_reads import (
    KeyReads,
    SharedPrefixes,
    SharingLimits,
    find_shared_prefixes,
    list_items,
)
from megatron_grpo.kernels.delta.net import DeltaInputs, step_delta_net_
from megatron_grpo.kernels.head.chunks import logprobs_of
from megatron_grpo.kernels.head.sampling import sample_likeliest
from megatron_grpo.kernels.layers.linear import PADDED_ROW_COUNTS
from megatron_grpo.models.layers.site import AttentionSpec, Tensor

_NO_SHARING = SharingLimits(block=1, stretch=1 << 30, most_rows=1, least_keys=1)


class _StepLayout(NamedTuple):
    """What stays the same for as long as the batch has the same rows. Arrays include the padding."""

    rows: list[ActiveRow]
    lanes: np.ndarray
    offsets: np.ndarray  # of each lane in the cache's table
    prefixes: SharedPrefixes
    distributions: tuple[Distribution, ...]
    choices: np.ndarray  # each row's index in `distributions`
    shifts: np.ndarray  # each row's `position_shift`


@dataclass
class _Decoding:
    """The `Past` of a decoding step, in which each row has one new token."""

    decoder: Decoder
    reads: KeyReads
    lanes: Tensor

    def attend(self, query: Tensor, entries: Tensor, attention: AttentionSpec, sinks: Tensor | None) -> Tensor:
        return self.decoder.kernels.attend_rows(query, entries, self.reads, attention.scale, attention.window, sinks)

    def run_delta_net(self, layer: int, inputs: DeltaInputs) -> Tensor:
        state = self.decoder.cache.states[layer]
        return step_delta_net_(inputs, state, self.lanes, self.decoder.kernels)


class StepLauncher:
    def __init__(self, decoder: Decoder, graphs: Graphs) -> None:
        self._decoder, self._cache, self._graphs = decoder, decoder.cache, graphs
        self._layout: _StepLayout | None = None
        self._reallocations = self._cache.reallocations
        mixers = (layer.mixer for layer in decoder.model.kinds)
        shapes = {(each.heads // at.kv_heads, at.dim) for each in mixers if (at := each.attention) and not at.window}
        assert len(shapes) < 2, "one plan serves all layers without a window"
        self._sharing = decoder.kernels.sharing(*shapes.pop(), decoder.weights.dtype) if shapes else _NO_SHARING

    def launch(self, rows: list[ActiveRow]) -> Download:
        """Start a step, which takes a slot for each row. It gives their tokens and log-probs, and then padding's."""
        slots, positions, uniforms = self._cache.slots.take(len(rows)), [], []
        for row, slot in zip(rows, slots.tolist(), strict=True):
            positions.append(row.context.length + len(row.slots))
            uniforms.append(row.draft.uniform(row.drawn))
            row.slots.append(slot)
            row.drawn += 1
        self._cache.widen(max(positions) + 1)
        if self._reallocations != self._cache.reallocations:
            self.clear()
        if not self._layout or self._layout.rows != rows:
            self._layout = self._lay_out(rows)
        layout = self._layout
        vectors = np.zeros((6, len(layout.lanes)), np.int64)
        vectors[:2] = layout.lanes, layout.choices
        vectors[2:5, : len(rows)] = positions, slots, np.array(uniforms).view(np.int64)
        vectors[5] = vectors[2] + layout.shifts
        own, ahead = list_items(layout.prefixes, layout.offsets, vectors[2], self._sharing.stretch)
        items = np.zeros((len(own) + self._padded_items(len(ahead), len(own)), ITEM_COLUMNS), np.int32)
        items[: len(own)], items[len(own) :][: len(ahead)] = own, ahead
        return self._graphs.run(self._compute, (self._cache.table.shape[1], layout.distributions), [vectors, items])

    def clear(self) -> None:
        """Drop the graphs, as is needed when a tensor of the cache or of the weights has moved."""
        self._graphs.clear()
        self._layout, self._reallocations = None, self._cache.reallocations

    def _compute(self, constants: tuple[int, Sequence[Distribution]], vectors: Tensor, items: Tensor) -> list[Tensor]:
        """Do the device's part of a step. It depends on the host only through its arguments."""
        (width, distributions), (lanes, choices, positions, slots, uniforms, rope_positions) = constants, vectors
        cache, table = self._cache, self._cache.table
        table.view(-1).index_copy_(0, positions.add(lanes, alpha=width), slots.int())
        past = _Decoding(self._decoder, KeyReads(table, positions, items[: len(lanes)], items[len(lanes) :]), lanes)
        logits = self._decoder.logits(
            self._decoder.forward(cache.tokens.index_select(0, lanes), rope_positions, slots, past)
        )
        chosen = self._choose(logits, uniforms.view(torch.float64), distributions[0])
        for number, distribution in enumerate(distributions[1:], 1):  # as when an evaluation runs beside training
            others = self._choose(logits, uniforms.view(torch.float64), distribution)
            chosen = [torch.where(choices == number, new, old) for new, old in zip(others, chosen, strict=True)]
        cache.tokens.index_copy_(0, lanes, chosen[0])
        return chosen

    def _choose(self, logits: Tensor, uniforms: Tensor, distribution: Distribution) -> list[Tensor]:
        (temperature, top_k, top_p), kernels = distribution, self._decoder.kernels
        scale = 1.0 / ((temperature or 1.0) * self._decoder.model.logit_divisor)  # rounded as the trainer's is
        cap = self._decoder.model.logit_cap
        if not temperature:
            tokens = logits.argmax(1)
        elif top_k or top_p < 1:
            tokens = sample_likeliest(logits, scale, uniforms, top_k, top_p, cap)
        else:
            tokens = kernels.sample(logits, scale, uniforms, cap)
        return [tokens, logprobs_of(kernels.row_statistics(logits, tokens, scale, cap))]

    def _lay_out(self, rows: list[ActiveRow]) -> _StepLayout:
        size = next(size for size in PADDED_ROW_COUNTS if size >= len(rows)) if self._graphs.captures else len(rows)
        padding, wanted = [0] * (size - len(rows)), [row.draft.distribution for row in rows]
        distributions = tuple(sorted(set(wanted)))
        for before, row in pairwise(rows):
            if row.neighbour is not before.context:
                row.neighbour, row.common = before.context, common_length(before.context_slots, row.context_slots)
        lanes = np.array([row.lane for row in rows] + padding)
        offsets = lanes * self._cache.table.shape[1]
        prefixes = find_shared_prefixes([0, *(row.common for row in rows[1:]), *padding], offsets, self._sharing)
        choices = np.array([*map(distributions.index, wanted), *padding])
        shifts = np.array([row.draft.position_shift for row in rows] + padding)
        return _StepLayout(rows, lanes, offsets, prefixes, distributions, choices, shifts)

    def _padded_items(self, count: int, rows: int) -> int:
        """Round the count up to a power of two if graphs are captured, so that few graphs serve."""
        return 1 << (max(count, rows // 8) - 1).bit_length() if count and self._graphs.captures else count
