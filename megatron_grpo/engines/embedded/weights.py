"""The engine's weights: the trainer's own tensors where they can be, and otherwise a copy that is loaded in place."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from megatron_grpo.kernels.layers.packed import Packed
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.packing import packing_of
from megatron_grpo.models.reading import read_shard
from megatron_grpo.models.sharding import EMBEDDING, FINAL_NORM, HEAD, Piece, Shard, shard_of
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.sync.buckets import Bucket, WholeWeights


class EngineWeights:
    """The decoder's tensors. Each keeps its address until `clear`, as a CUDA graph needs."""

    def __init__(
        self,
        model: Architecture,
        adapter: Adapter | None,
        tower: Tower | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.model, self.adapter, self.dtype, self.device = model, adapter, dtype, device
        self.tensors: dict[str, torch.Tensor] = {}  # the trainer's parameters, as a lone rank has them, and constants
        self.packed: dict[str, Packed] = {}  # views of those that are quantized
        self._kept: dict[str, torch.Tensor] = {}  # a base that `read_base` has read
        self.tower = tower  # the trainer's own, if it is frozen
        self._renew_tower()
        names = [*model.trained_tower, EMBEDDING, FINAL_NORM, *([] if model.tied else [HEAD])]
        names += (f"layers.{index}.{key}" for index, layer in enumerate(model.layers) for key in layer.table)
        shards = self._base = {name: shard_of(name, model, Layout(), 0) for name in names}
        self._packings = {name: packing for name in names if (packing := packing_of(name, model, Layout()))}
        if adapter:
            factors = (f"layers.{index}.{key}" for index, layer in enumerate(adapter.layers) for key in layer.table)
            shards = shards | {name: adapter.shard_of(name, Layout(), 0) for name in factors}
        self._targets: dict[str, list[tuple[str, Shard, Piece]]] = defaultdict(list)
        for name, shard in shards.items():
            for piece in shard.pieces:
                self._targets[piece.name].append((name, shard, piece))

    @property
    def head(self) -> torch.Tensor:
        return self.tensors[EMBEDDING if self.model.tied else HEAD][: self.model.vocab_size]  # without its padding

    @torch.no_grad()
    def use(self, whole: WholeWeights, copies: bool) -> None:
        """Share the trainer's tensors. With `copies`, the trained ones are copied, so that training may go on."""
        shared = whole.frozen if copies else {**whole.frozen, **whole.trained}
        self.tensors |= {name: tensor.detach() for name, tensor in shared.items()}
        self._view_packed()
        if copies:
            for name, tensor in whole.trained.items():
                self._own(name, tensor.shape, tensor.dtype).copy_(tensor)
        self._forget_features()

    def read_base(self, source: ModelSource) -> None:
        """Take a quantized base from its files, as a stream would bring only the dequantized values.

        They are read once. From `clear` until the next call, the base waits on the host.
        """
        if self._kept:
            self.tensors |= {name: tensor.to(self.device) for name, tensor in self._kept.items()}
            self._view_packed()
            return
        for name, packing in self._packings.items():
            self._own(name, (packing.size,), torch.uint8)
        self._view_packed()
        for name, shard in self._base.items():
            read_shard(source, shard, self.packed.get(name) or self._own(name, shard.shape, self.dtype))
        for name, stored in source.constants.items():
            self._own(name, stored.shape, torch.float32).copy_(stored.read())
        self._kept = {name: self.tensors[name] for name in (*self._base, *source.constants)}

    def load(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            for source, tensor in bucket.tensors().items():
                if source not in self._targets:
                    self._own(source, tensor.shape, torch.float32).copy_(tensor)
                for name, shard, piece in self._targets.get(source, ()):
                    self._own(name, shard.shape, self.dtype)[piece.in_parameter].copy_(tensor[piece.in_tensor])
        self._forget_features()

    def clear(self) -> None:
        self._kept = {name: tensor.cpu() for name, tensor in self._kept.items()}
        self.tensors.clear()
        self.packed.clear()
        self._renew_tower()

    def _view_packed(self) -> None:
        self.packed = {name: packing.view(self.tensors[name]) for name, packing in self._packings.items()}

    def _renew_tower(self) -> None:
        """A trained tower reads `tensors`, which it takes hold of with its first image."""
        if self.tower and self.model.trained_tower:
            self.tower = self.tower.reading(self.tensors)

    def _forget_features(self) -> None:
        if self.tower and self.model.trained_tower:
            self.tower.forget()

    def _own(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if name not in self.tensors:
            self.tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return self.tensors[name]
