"""Rotary position embeddings, with the frequencies that transformers computes."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from megatron_grpo.errors import InputError

# `dynamic` and `longrope` change with the longest sequence in a batch, so an update would depend on the batching.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # head_dim / 2 of them
    attention_factor: float = 1.0

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        """[tokens] to float32 [tokens, head_dim / 2]."""
        return positions[:, None].float() * _on_device(self.frequencies, positions.device)


@cache  # a copy in each micro-batch could make the host wait
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def read_rope(config: Any, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise InputError(f"rope type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise InputError("partial_rotary_factor is not supported")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), attention_factor)
