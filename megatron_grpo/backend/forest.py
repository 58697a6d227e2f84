"""What every layer needs to know of a micro-batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from megatron_grpo.backend.held import HeldPrefix
from megatron_grpo.backend.tiles import count_tiles
from megatron_grpo.backend.vision import Features
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.kernels.attention.paths import Paths
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.delta.segments import SegmentedForest
from megatron_grpo.kernels.host_copies import HostCopy, HostPool
from megatron_grpo.kernels.layers.norms import Rotation
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers.site import AttentionSpec, HandedKey, Routing
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.vision.placing import PlacedFeatures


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
    watch: Callable[[int, Routing, slice], Routing] | None  # a `RouterWatch`, given its micro-batch
    features: Features
    sequence_share: tuple[int, int]  # this rank's place, and the ranks among which SP cuts the residual stream
    tile_tokens: int
    host: HostPool
    prefixes: Sequence[HeldPrefix]  # those that it continues, apart from empty ones
    held: HeldPrefix | None  # its own, if it is a prefix and has tokens
    handed: dict[HandedKey, torch.Tensor] = field(default_factory=dict)
    last_offloaded: HostCopy | None = None  # the input of the latest layer, which backward fetches during the next

    @cached_property
    def tile_count(self) -> int:
        return count_tiles(len(self.batch.tokens), self.tile_tokens, self.device)

    @cached_property
    def tokens(self) -> torch.Tensor:
        return upload(self.batch.tokens, self.device)

    @cached_property
    def in_images(self) -> torch.Tensor | None:
        return upload(self.batch.images.feature_numbers > 0, self.device) if self.batch.images else None

    @cached_property
    def key_order(self) -> torch.Tensor | None:
        return None if self.batch.key_order is None else upload(self.batch.key_order, self.device)

    def joined(self, name: Hashable, rows: torch.Tensor, keeps: bool = True) -> torch.Tensor:
        """From a row for each of `tokens` to the joined rows. A held prefix `keeps` its own for its readers."""
        if self.held and keeps:
            rows = self.held.keep(name, rows[: self.batch.kept_rows], rows)
        return torch.cat([*(each.read(name, rows) for each in self.prefixes), rows]) if self.prefixes else rows

    def paths(self, attention: AttentionSpec) -> Paths:
        is_two_way = self.batch.images and self.model.vision and self.model.vision.is_two_way(attention)
        return self._two_way_paths if is_two_way else self._causal_paths

    @cached_property
    def _causal_paths(self) -> Paths:
        return Paths(self.batch.spans, self.device)

    @cached_property
    def _two_way_paths(self) -> Paths:
        assert self.batch.images
        return Paths(self.batch.spans, self.device, blocks=self.batch.images.runs)

    def placed_features(self, first_layer: int, dtype: torch.dtype) -> PlacedFeatures | None:
        """Return those of this rank's tokens, if the chunk that starts with this layer takes any."""
        images, vision = self.batch.images, self.model.vision
        if not (images and vision) or first_layer >= max(vision.depth - 1, 1):
            return None
        place, parts = self.sequence_share
        numbers = images.feature_numbers.chunk(parts)[place]
        rows = numbers.nonzero()[:, 0]
        features = torch.cat([self.features[image] for image in images.placeholders])[numbers[rows] - 1]
        return PlacedFeatures(upload(rows, self.device), upload(features, self.device).to(dtype))

    @cached_property
    def rotations(self) -> dict[Rope | None, Rotation]:
        positions = upload(self.batch.positions, self.device)
        in_grids = upload(self.batch.images.positions, self.device) if self.batch.images else positions
        return {rope: rope.rotation(in_grids if rope.axes else positions) for rope in self.model.ropes}

    @cached_property
    def segmented(self) -> SegmentedForest:
        """The segments of all CP ranks' tokens, end to end. Their padding forms one more sequence."""
        batch, rows = self.batch, len(self.batch.tokens) * self.context_size
        places = np.concatenate([batch.places, np.setdiff1d(np.arange(rows), batch.places, assume_unique=True)])
        parents = np.maximum(self._parents - batch.start, -1)
        return SegmentedForest.of(parents, self.device, places, [key - batch.start for key in batch.exits])

    @cached_property
    def root_exits(self) -> torch.Tensor:
        """For each root of `segmented`, which exit of the held prefixes it continues, counted from 1. 0 is none."""
        exits = [key for prefix in self.prefixes for key in prefix.exits]
        return upload(np.searchsorted(exits, self._parents[self._parents < self.batch.start], "right"), self.device)

    @cached_property
    def _parents(self) -> np.ndarray:
        """The key before each of all CP ranks' tokens, or −1."""
        batch = self.batch
        parents = batch.start + np.arange(len(batch.tokens) * self.context_size) - 1
        parents[batch.computed : batch.computed + 1] = -1
        for path in batch.paths.values():
            for before, piece in zip([-1, *(piece[-1] for piece in path)], path, strict=False):
                if piece.start >= batch.start:
                    parents[piece.start - batch.start] = before
        return parents
