"""Qwen3.5's gated delta net: a short causal convolution, then the gated delta rule.

Outputs are [rows, key_heads·r, value_dim], in the dtype of the channels, where a key head has r value heads.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.delta import rule, rule_fla
from megatron_grpo.kernels.delta.rule import Tokens
from megatron_grpo.kernels.delta.segments import SegmentedForest, Segments
from megatron_grpo.kernels.transfers import upload


class DeltaInputs(NamedTuple):
    channels: torch.Tensor  # [rows, key_heads, channels]: a key head's query, its key, and its value heads' values
    taps: torch.Tensor  # [key_heads, channels, width], with the current token's last
    log_decay: torch.Tensor  # float32 [rows, key_heads, r]
    strength: torch.Tensor  # float32 [rows, key_heads, r]
    key_dim: int


class DeltaState(NamedTuple):
    """What a layer keeps of each sequence. It is zeros before the first token."""

    inputs: torch.Tensor  # [sequences, width − 1, key_heads, channels], the last inputs of the convolution
    matrices: torch.Tensor  # float32 [sequences, value_heads, key_dim, value_dim]

    @classmethod
    def empty(cls, inputs: DeltaInputs) -> "DeltaState":
        """Return that of one sequence before its first token."""
        (heads, channels, width), per_head = inputs.taps.shape, inputs.log_decay.shape[2]
        matrices = inputs.log_decay.new_zeros(
            1, heads * per_head, inputs.key_dim, (channels - 2 * inputs.key_dim) // per_head
        )
        return cls(inputs.channels.new_zeros(1, width - 1, heads, channels), matrices)


def forest_delta_net(
    inputs: DeltaInputs, forest: SegmentedForest, kernels: Kernels, before: DeltaState | None = None
) -> tuple[torch.Tensor, DeltaState | None]:
    """Compute each token once. A branch starts from the last state and inputs of the segment that it leaves.

    `before` has a state for each root, which a forest with exits needs. Return the outputs, and the states at those.
    """
    channels, taps, log_decay, strength, key_dim = inputs
    if len(channels) != len(forest.rows):
        raise ValueError(f"the forest has {len(forest.rows)} tokens, and the inputs have {len(channels)} rows")
    table = torch.cat([channels, before.inputs.flip(1).flatten(0, 1)]) if before else channels
    mixed = kernels.convolve(table, taps, sources := forest.recent(taps.shape[2], continues=before is not None))
    ordered = mixed, log_decay.index_select(0, forest.rows), strength.index_select(0, forest.rows)
    sizes = [level.segments.tokens for level in forest.levels]
    outputs, last = [], before.matrices if before else None
    at_exits: list[torch.Tensor] = []
    for (segments, parents), *parts in zip(forest.levels, *(each.split(sizes) for each in ordered), strict=True):
        first = last if last is None or parents is None else last.index_select(0, parents)
        output, last = _scan(_tokens(key_dim, *parts), first, segments)
        outputs.append(output)
        if len(at_exits) < len(forest.exits):
            at_exits.append(last[0])
    read = torch.cat(outputs).index_select(0, forest.places_in_scan)
    if not at_exits:
        return read, None
    return read, DeltaState(table[sources[1:].index_select(1, forest.exits).T], torch.stack(at_exits))


@torch.no_grad()
def continue_delta_net(
    inputs: DeltaInputs, lengths: Sequence[int], before: DeltaState, kernels: Kernels
) -> tuple[torch.Tensor, DeltaState]:
    """Continue sequences that lie end to end. Return the outputs and the new states; `before` stays as it is."""
    channels, taps, log_decay, strength, key_dim = inputs
    if (len(lengths), sum(lengths)) != (len(before.matrices), len(channels)):
        raise ValueError(f"lengths {list(lengths)} do not fit {len(before.matrices)} states and {len(channels)} rows")
    segments, sources, latest = _packed(tuple(lengths), taps.shape[2], channels.device)
    table = torch.cat([before.inputs.flatten(0, 1).to(channels.dtype), channels])
    mixed = kernels.convolve(table, taps, sources)
    output, state = _scan(_tokens(key_dim, mixed, log_decay, strength), before.matrices, segments)
    return output, DeltaState(table[latest].to(before.inputs.dtype), state.to(before.matrices.dtype))


@torch.no_grad()
def step_delta_net_(inputs: DeltaInputs, state: DeltaState, lanes: torch.Tensor, kernels: Kernels) -> torch.Tensor:
    """Compute one token for each of the sequences `lanes`, and update their states in place."""
    channels, taps, log_decay, strength, key_dim = inputs
    recent = torch.cat([state.inputs.index_select(0, lanes), channels[:, None]], 1)
    state.inputs.index_copy_(0, lanes, recent[:, 1:])
    sources = torch.arange(len(recent) * taps.shape[2], device=channels.device).view(len(recent), -1).T
    mixed = kernels.convolve(recent.flatten(0, 1), taps, sources)
    return kernels.delta_step_(_tokens(key_dim, mixed, log_decay, strength), state.matrices, lanes)


def _scan(tokens: Tokens, state: torch.Tensor | None, segments: Segments) -> tuple[torch.Tensor, torch.Tensor]:
    return (rule_fla.scan if rule_fla.supports(tokens) else rule.scan)(tokens, state, segments)


def _tokens(key_dim: int, mixed: torch.Tensor, log_decay: torch.Tensor, strength: torch.Tensor) -> Tokens:
    query, key, values = mixed.split_with_sizes([key_dim, key_dim, mixed.shape[2] - 2 * key_dim], 2)
    value = values.unflatten(2, (log_decay.shape[2], -1)).flatten(1, 2)
    return Tokens(query, key, value, log_decay.flatten(1), strength.flatten(1))


@lru_cache(maxsize=4)  # every layer asks again
def _packed(lengths: tuple[int, ...], width: int, device: torch.device) -> tuple[Segments, torch.Tensor, torch.Tensor]:
    """Return the segments, each token's sources and the inputs to keep, as rows of the kept and then the new inputs."""
    counts, kept = np.array(lengths), width - 1
    starts, sequences = counts.cumsum() - counts, np.arange(len(counts))

    def rows(owners: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        origins = np.where(positions < 0, (owners + 1) * kept, len(counts) * kept + starts[owners])
        return upload(origins + positions, device)

    owners = np.repeat(sequences, counts)
    sources = rows(owners, np.arange(len(owners)) - starts[owners] + np.arange(-kept, 1)[:, None])
    return Segments(counts, device), sources, rows(sequences[:, None], counts[:, None] + np.arange(-kept, 0))
