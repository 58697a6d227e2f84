"""A pipeline stage as the memory plan sees it: its layers, and the parameters that one of its ranks holds."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from megatron_grpo.config.sections.training import ModelConfig
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.packing import held_bytes
from megatron_grpo.models.planning.fit import layers_per_stage
from megatron_grpo.models.sharding import padded_vocab_size, tensor_parts
from megatron_grpo.models.weights import Table
from megatron_grpo.parallel.layout import Layout


class Share(NamedTuple):
    """How many parameters one rank holds."""

    dense: int  # that every DP rank has
    experts: int  # of its own experts

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Stage:
    layout: Layout
    chunks: int  # interleaved ones
    index: int
    element: int  # bytes of a number in the model's dtype
    on_gpu: bool

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.layout.pipeline - 1

    @property
    def in_flight(self) -> float:
        """1F1B holds one micro-batch for each stage from here on. Interleaving warms up on more, smaller chunks."""
        later, chunks = self.layout.pipeline - self.index, self.chunks
        return later if chunks == 1 else (2 * later - 1 + (chunks - 1) * self.layout.pipeline) / chunks

    def alone(self) -> "Stage":
        """Return that of a rank which holds the whole model."""
        return Stage(Layout(), 1, 0, self.element, self.on_gpu)

    def layers(self, model: Architecture) -> list[int]:
        stages = self.layout.pipeline
        bounds = accumulate(layers_per_stage(len(model.layers), stages * self.chunks), initial=0)
        return [index for chunk in list(pairwise(bounds))[self.index :: stages] for index in range(*chunk)]

    def vocabulary(self, model: Architecture) -> int:
        return padded_vocab_size(model.vocab_size, self.layout.tensor) // self.layout.tensor

    def trained(self, model: Architecture, adapter: Adapter | None) -> Share:
        dense, experts = self._share([(adapter or model).layers[index].table for index in self.layers(model)])
        return Share(dense + (0 if adapter else self._outside_layers(model)), experts)

    def weight_bytes(self, model: Architecture) -> int:
        """Count a model's own weights, which may be quantized, and any frozen tower that a leader loads."""
        others = self._outside_layers(model) + (frozen_tower(model) if self.is_first else 0)
        layers = (held_bytes(model, index, self.layout, self.element) for index in self.layers(model))
        return sum(layers) + others * self.element

    def largest_mlp(self, model: Architecture) -> int:
        """Count the parameters of the largest MLP, or experts, that a rank holds."""
        return max(self._share([layer.mlp_table]).total for layer in model.kinds)

    def _outside_layers(self, model: Architecture) -> int:
        embeddings = int(self.is_first or self.is_last) if model.tied else self.is_first + self.is_last
        tower = sum(map(math.prod, model.trained_tower.values())) if self.is_first else 0
        return tower + (embeddings * self.vocabulary(model) + self.is_last) * model.hidden_size

    def _share(self, tables: list[Table]) -> Share:
        dense = experts = 0
        for weight in (weight for table in tables for weight in table.values()):
            if weight.role.is_expert_sharded:
                experts += weight.size // (tensor_parts(weight, self.layout) * self.layout.expert)
            else:
                dense += weight.size // tensor_parts(weight, self.layout)
        return Share(dense, experts)


def frozen_tower(model: Architecture) -> int:
    """Count its parameters."""
    return model.vision.size.parameters if model.vision and not model.trained_tower else 0


def element_size(config: ModelConfig, on_gpu: bool) -> int:
    return 2 if config.dtype == "bfloat16" or (config.dtype == "auto" and on_gpu) else 4
