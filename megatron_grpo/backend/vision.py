"""Images in a replica's passes. Its leader runs the tower, and the features go into the pipeline as inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel

from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.kernels.layers.accumulation import gradient_buffer
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.ranks import Ranks

Features = Mapping[Image, torch.Tensor]  # on the host


def features_of(batches: Sequence[MicroBatch], tower: Tower, ranks: Ranks) -> Features:
    """Return the features of the micro-batches' images. Collective over a replica."""
    counts = {image: count for each in batches if each.images for image, count in each.images.placeholders.items()}
    if not counts:
        return {}
    computed = ranks.from_own_leader(tower.features(list(counts)) if ranks.is_leader else None)
    for (image, count), features in zip(counts.items(), computed, strict=True):
        if len(features) != count:
            raise InputError(
                f"the image {image.digest} has {count} placeholders in its row, but the processor in "
                f"{tower.source.description} gives it {len(features)}, with this data.processor_kwargs"
            )
    return dict(zip(counts, computed, strict=True))


class TowerTrainer:
    """A tower's backward pass, after the pipeline's. The ranks of the first stage each hold the tower whole.

    So an image goes backward once in a replica, with the sum of what all its rows and micro-batches gave it.
    """

    def __init__(self, tower: Tower, settings: Any, reduction: Any, ranks: Ranks) -> None:
        self._tower, self._ranks, self._is_split = tower, ranks, settings.sequence_parallel
        self.parameters = tower.parameters() if ranks.place.pipeline == 0 else {}
        for parameter in self.parameters.values():
            parameter.requires_grad_()
        # Only the parameters: DDP's hooks expect each rank to run each module once, and ranks have other images.
        holder = torch.nn.ParameterList(self.parameters.values())
        vars(holder)["config"] = settings
        self.modules = [DistributedDataParallel(settings, reduction, holder)] if self.parameters else []

    def backward(self, features: Features) -> None:
        """From the gradients of this rank's `features` to the tower's, summed over all ranks. Collective."""
        ranks = self._ranks
        counts = self._is_split or ranks.place.tensor == 0  # without SP, TP ranks have the same gradients
        own = [each.grad if counts and each.grad is not None else torch.zeros_like(each) for each in features.values()]
        summed = ranks.sum_over_replica(torch.cat(own)).split(list(map(len, own))) if own else ()
        if not self.parameters:
            return
        layout, place = ranks.layout, ranks.place
        share = slice(place.context * layout.tensor + place.tensor, None, layout.context * layout.tensor)
        parameters = list(self.parameters.values())
        buffers = list(map(gradient_buffer, parameters))
        with torch.enable_grad():
            outputs = self._tower.differentiable_features(list(features)[share])
            for output, gradient in zip(outputs, summed[share], strict=True):
                gradients = torch.autograd.grad(output, parameters, gradient.to(output), materialize_grads=True)
                torch._foreach_add_(buffers, gradients)
        if layout.tensor > 1:
            for buffer in buffers:
                dist.all_reduce(buffer, group=parallel_state.get_tensor_model_parallel_group())
        self.modules[0].finish_grad_sync()
