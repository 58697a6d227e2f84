"""What a micro-batch takes in a layer, under each setting of `train.recompute`. See backend/recompute.py."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_grpo.config import Config
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers import Layer
from megatron_grpo.models.layers.block import KeptBytes, Sizing
from megatron_grpo.models.packing import unpacked_bytes
from megatron_grpo.models.planning.stage import Stage
from megatron_grpo.parallel.layout import Layout

PREFILL_TOKENS = {"cpu": 2048, "cuda": 8192}  # the most in one of the embedded engine's passes
_FORWARD_COPIES = 4  # of the residual stream: the embeddings, the stream, what is to be added to it, and its norm
_USUAL_LENGTH = 0.25  # of a completion, as a share of its limit
_GRADIENT_COPIES = 3  # of the residual stream: the one that came, the one that a block gives, and their sum


class LayerNeeds(NamedTuple):
    """Bytes on one rank."""

    kept: float  # on the device, from forward to backward
    offloaded: float  # the same, on the host
    recomputed: float  # kept as well, while backward is in this layer
    working: float  # the most that backward takes here beyond `kept`: what it recomputes, and gradients


def prefill_bytes(model: Architecture, row_tokens: int, element: int, on_gpu: bool) -> int:
    """Return the most that one of the embedded engine's passes takes beside its cache, for rows so long."""
    sizing = Sizing(model.hidden_size, Layout(), element, element, adapted=True)
    blocks = (block.kept(sizing) for layer in model.kinds for block in layer.blocks.values())
    per_token = max(each.total + each.passing for each in blocks) + _FORWARD_COPIES * model.hidden_size * element
    tokens = min(row_tokens, PREFILL_TOKENS["cuda" if on_gpu else "cpu"])
    return int(tokens * per_token) + unpacked_bytes(model, Layout(), element, on_gpu)


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    config: Config
    stage: Stage
    tokens: int  # on one CP rank

    @cached_property
    def needs(self) -> LayerNeeds:
        recompute, tokens, mixer, rest = self.config.train.recompute, self.tokens, self._mixer, self._rest
        is_tiled = recompute != "none" and self._tile < tokens
        stream, tile = tokens * self.stream, self._tile if is_tiled else tokens
        in_mixer, in_rest = tokens * mixer.total, tile * rest.total + stream * is_tiled
        kept = {
            "none": in_mixer + in_rest,
            "selective": tokens * mixer.always + max(stream * is_tiled, tile * rest.always),
            "full": tokens * self._handed + stream,
            "offload": tokens * self._handed,
        }[recompute]
        gradients = _GRADIENT_COPIES * stream
        peak = max(
            in_mixer + tokens * mixer.passing + gradients,
            in_mixer + in_rest + tile * (rest.passing + _GRADIENT_COPIES * self.stream) + 2 * stream * is_tiled,
        )
        offloaded = stream * (recompute == "offload")  # the next layer's is on its way back meanwhile
        return LayerNeeds(kept, offloaded, in_mixer + in_rest - kept, peak + offloaded - kept)

    @property
    def forward_only(self) -> float:
        """Return a bound on the bytes of a pass without gradients, which takes tiles at any setting."""
        mixer, rest, stream = self._mixer, self._rest, self.tokens * self.stream
        return 2 * stream + max(self.tokens * mixer.total, stream + self._tile * (rest.total + rest.passing))

    @property
    def entries(self) -> float:
        """Count the numbers in a token's keys and values."""
        cached = self.layer.mixer.cached
        return 2 * max(cached.kv_heads / self.stage.layout.tensor, 1) * cached.dim if cached else 0

    @property
    def _tile(self) -> int:
        return min(self.tokens, self.config.train.tile_size(self.stage.on_gpu))

    @cached_property
    def _sizing(self) -> Sizing:
        size = self.stage.element
        normed = size if self.stage.on_gpu else 8  # on CPU a norm keeps two float32 steps
        return Sizing(self.layer.hidden_size, self.stage.layout, size, normed, self.config.lora.is_on)

    @property
    def stream(self) -> float:
        """Return a token's bytes in the residual stream."""
        parts = self.stage.layout.tensor if self.config.parallel.sequence else 1
        return self.layer.hidden_size / parts * self.stage.element

    @property
    def _handed(self) -> float:
        """Return a token's bytes in what passes between layers beside that stream."""
        numbers = self.layer.per_layer.width / self.stage.layout.tensor if self.layer.per_layer else 0
        return (numbers + self.entries * self.layer.mixer.lends) * self.stage.element

    @cached_property
    def _mixer(self) -> KeptBytes:
        layer, (always, recomputable, passing) = self.layer, self._blocks(["mixer"])
        always += layer.embedding.kept(self._sizing).always if layer.embedding else 0
        # Each branch of a tree starts from a recurrent state of its own.
        branch = self.config.rollout.max_new_tokens * _USUAL_LENGTH
        return KeptBytes(always + 4 * layer.mixer.state_size / self.stage.layout.tensor / branch, recomputable, passing)

    @cached_property
    def _rest(self) -> KeptBytes:
        return self._blocks([name for name in self.layer.blocks if name != "mixer"])

    def _blocks(self, names: list[str]) -> KeptBytes:
        """Return the bytes for each token in these blocks, with their norms."""
        blocks, sizing = [self.layer.blocks[name] for name in names], self._sizing
        always, recomputable, passing = zip(*(block.kept(sizing) for block in blocks), strict=True)
        normed = sizing.normed / sizing.element
        norms = sum(normed * (block.reads_norm + self.layer.sandwich) + block.reads_norm for block in blocks)
        return KeptBytes(sum(always) + norms * self.stream, sum(recomputable), max(passing))
