"""Read this rank's share of a model's weights into its modules."""

from collections.abc import Mapping, Sequence

import torch

from megatron_grpo.backend.layers import LayerModule
from megatron_grpo.models import ModelSource
from megatron_grpo.models.sharding import Shard


@torch.no_grad()
def load_weights(
    source: ModelSource,
    parameters: Mapping[str, torch.nn.Parameter],
    shards: Mapping[str, Shard],
    layers: Sequence[LayerModule],
    device: torch.device,
) -> None:
    for name, parameter in parameters.items():
        parameter.zero_()  # vocabulary padding stays 0
        for piece in shards[name].pieces:
            parameter[piece.in_parameter].copy_(source.read(piece.name, piece.in_tensor))
    for module in layers:
        prefix = source.architecture.layer_prefix(module.index)
        module.constants = {
            name: source.read(prefix + name).to(device, torch.float32) for name in module.layer.constants
        }
