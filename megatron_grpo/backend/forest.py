"""What every layer needs to know of a micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.kernels.attention.paths import Paths
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.delta.segments import SegmentedForest
from megatron_grpo.kernels.layers.norms import Rotation
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers.site import Routing
from megatron_grpo.models.rope import Rope


@dataclass(kw_only=True)
class Forest:
    """One micro-batch on its way through the layers. Each table is made when the first layer asks for it."""

    batch: MicroBatch
    model: Architecture
    kernels: Kernels
    device: torch.device
    context_size: int
    recompute: str  # as `train.recompute`
    is_initial: bool  # use the adapter as it was before step 1
    tape: RoutingTape | None
    watch: Callable[[int, Routing], Routing] | None  # takes the layer's number among those with experts

    @cached_property
    def key_order(self) -> torch.Tensor | None:
        return None if self.batch.key_order is None else upload(self.batch.key_order, self.device)

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.batch.spans, self.device)

    @cached_property
    def rotations(self) -> dict[Rope | None, Rotation]:
        positions = upload(self.batch.positions, self.device)
        return {rope: rope.rotation(positions) for rope in self.model.ropes}

    @cached_property
    def segmented(self) -> SegmentedForest:
        """The segments of all CP ranks' tokens, end to end. Their padding forms one more sequence."""
        batch, rows = self.batch, len(self.batch.tokens) * self.context_size
        parents = np.arange(rows) - 1
        parents[batch.computed : batch.computed + 1] = -1
        for path in batch.paths.values():
            parents[[piece.start for piece in path]] = [-1, *(piece.stop - 1 for piece in path[:-1])]
        if batch.key_order is None:
            return SegmentedForest.of(parents, self.device)
        places = batch.key_order[: batch.computed].numpy()
        return SegmentedForest.of(parents, self.device, np.concatenate([places, np.setdiff1d(np.arange(rows), places)]))
