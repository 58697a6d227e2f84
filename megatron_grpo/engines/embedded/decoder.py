"""A model's layers, forward only, on whole weights and through the trainer's kernels."""

from typing import Protocol

import torch

from megatron_grpo.engines.embedded.cache import Cache
from megatron_grpo.engines.embedded.weights import EngineWeights
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.delta.net import DeltaInputs
from megatron_grpo.kernels.layers.functions import Grouping
from megatron_grpo.kernels.layers.norms import CacheDestination, HeadNorms, Rotation
from megatron_grpo.kernels.layers.packed import Packed
from megatron_grpo.models.layers.site import AttentionSpec, ResidualStream, Routing, RunExperts, Site, Tensor
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.sharding import EMBEDDING, FINAL_NORM
from megatron_grpo.models.vision.placing import PlacedFeatures


class Past(Protocol):
    """How the tokens of a forward pass meet the earlier ones of their sequences."""

    def attend(self, query: Tensor, entries: Tensor, attention: AttentionSpec, sinks: Tensor | None) -> Tensor:
        """Attend to the earlier tokens. `entries` is a layer's whole cache, with the pass's own tokens in it."""

    def run_delta_net(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Run the delta net of that layer, as `Site.run_delta_net` does."""


class Decoder:
    def __init__(self, weights: EngineWeights, cache: Cache, kernels: Kernels, float32_logits: bool) -> None:
        self.weights, self.cache, self.kernels, self.model = weights, cache, kernels, weights.model
        self._logits_dtype = torch.float32 if float32_logits else weights.dtype

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, past: Past, images: PlacedFeatures | None = None
    ) -> ResidualStream:
        """Run all layers, and fill each token's slot of the cache."""
        embeddings = self.model.scale_embeddings(self.weights.tensors[EMBEDDING].index_select(0, tokens))
        stream = ResidualStream(images.embed(embeddings) if images else embeddings)
        site = _DecoderSite(self, tokens, positions, slots, past, images)
        for index, layer in enumerate(self.model.layers):
            site.enter(index)
            stream = layer.forward(stream, site)
            stream = images.after_layer(index, stream) if images else stream
        if self.cache.routing is not None:
            self.cache.routing.index_copy_(0, slots, as_routing(site.chosen))
        return stream

    def logits(self, stream: ResidualStream) -> Tensor:
        """Return logits without the model's `logit_cap` and `logit_divisor`, which the kernels apply."""
        _, hidden = self.kernels.add_norm(*stream, self.weights.tensors[FINAL_NORM], self.model.final_norm)
        return self.kernels.linear(hidden, self.weights.head, None, self._logits_dtype)


class _DecoderSite(Site):
    """The site of all layers in one forward pass. `enter` says which layer runs next."""

    def __init__(
        self,
        decoder: Decoder,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        past: Past,
        images: PlacedFeatures | None,
    ) -> None:
        self._decoder, self._tensors, self._slots, self._past = decoder, decoder.weights.tensors, slots, past
        self.kernels, self.handed, self._tokens, self._images = decoder.kernels, {}, tokens, images
        self._rotations: dict[Rope | None, Rotation] = {rope: rope.rotation(positions) for rope in decoder.model.ropes}
        self.chosen: list[Tensor] = []

    def enter(self, index: int) -> None:
        self.index, self._prefix, adapter = index, f"layers.{index}.", self._decoder.weights.adapter
        self.table = self._decoder.model.layers[index].table
        self.pairs = adapter.layers[index].by_module if adapter else {}

    def token_ids(self, in_images: int) -> Tensor:
        return self._tokens.index_fill(0, self._images.rows, in_images) if self._images else self._tokens

    def weight(self, module: str) -> Tensor:
        return self._tensors[f"{self._prefix}{module}.weight"]

    def matrix(self, module: str) -> Tensor | Packed:
        return self._decoder.weights.packed.get(f"{self._prefix}{module}.weight") or self.weight(module)

    def bias(self, module: str) -> Tensor:
        return self._tensors[f"{self._prefix}{module}.bias"]

    def factor(self, module: str) -> Tensor:
        return self.weight(module)

    def constant(self, name: str) -> Tensor:
        return self._tensors[self._decoder.model.layer_prefix(self.index) + name]

    def rotate(
        self, attention: AttentionSpec, heads: Tensor, kv_heads: int, norms: HeadNorms | None
    ) -> tuple[Tensor, Tensor]:
        destination = CacheDestination(self._decoder.cache.entries[self.index], self._slots) if kv_heads else None
        return self.kernels.rotate_heads(heads, kv_heads, self._rotations.get(attention.rope), norms, destination)

    def attend(self, attention: AttentionSpec, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        return self._past.attend(query, entries, attention, sinks)

    def run_delta_net(self, inputs: DeltaInputs) -> Tensor:
        return self._past.run_delta_net(self.index, inputs)

    def dispatch(self, hidden: Tensor, routing: Routing, run: RunExperts) -> Tensor:
        self.chosen.append(routing.chosen)
        grouping = Grouping.of(routing.chosen, routing.probabilities.shape[1], self.kernels)
        return grouping.combine(run(grouping.permute(hidden), grouping.permute_gates(routing.gates), grouping))


def as_routing(chosen: list[Tensor]) -> Tensor:
    return torch.stack(chosen, 1).sort().values.short()
