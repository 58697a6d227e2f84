"""Read this rank's share of a model's weights into its modules."""

from collections.abc import Mapping, Sequence

import torch

from megatron_grpo.backend.layers import LayerModule
from megatron_grpo.models import ModelSource
from megatron_grpo.models.reading import read_shard
from megatron_grpo.models.sharding import Shard


def load_weights(
    source: ModelSource,
    parameters: Mapping[str, torch.nn.Parameter],
    shards: Mapping[str, Shard],
    layers: Sequence[LayerModule],
    device: torch.device,
) -> None:
    packed = dict(pair for module in layers for pair in module.packed_weights())
    for name, parameter in parameters.items():
        read_shard(source, shards[name], packed.get(name, parameter))
    for module in layers:
        prefix = source.architecture.layer_prefix(module.index)
        module.constants = {
            name: source.read(prefix + name).to(device, torch.float32) for name in module.layer.constants
        }
