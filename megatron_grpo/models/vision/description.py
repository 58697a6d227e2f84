"""How a family's language model takes in images."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from megatron_grpo.models.layers.site import AttentionSpec
from megatron_grpo.models.weights import Shape


class TowerSize(NamedTuple):
    """For the memory plan. It leaves out biases, norms and positions, which come to about 1%."""

    parameters: int
    passing: int  # numbers for each placeholder that one layer's forward pass holds
    kept: int  # and that all the layers keep for backward

    @classmethod
    def of(cls, config: Any, patches: int, projector: int, gated: bool = False) -> Self:
        """From transformers' `vision_config`. `patches` make one placeholder, and `projector` counts parameters."""
        layers = getattr(config, "depth", None) or config.num_hidden_layers
        width, mlp = config.hidden_size, (2 + gated) * config.intermediate_size
        pixels = 3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1)
        in_a_layer = patches * (10 * width + mlp * (4 / 3 if gated else 1))
        return cls((layers * (4 * width + mlp) + pixels) * width + projector, int(in_a_layer), int(layers * in_a_layer))

    @classmethod
    def of_qwen(cls, config: Any, mergers: int = 1, gated: bool = False) -> Self:
        merged = config.hidden_size * (patches := config.spatial_merge_size**2)
        return cls.of(config, patches, mergers * merged * (merged + config.out_hidden_size), gated)


@dataclass(frozen=True)
class Vision:
    parts: tuple[str, ...]  # the modules of transformers' model that turn pixels into features
    size: TowerSize
    depth: int = 1  # vectors for each placeholder: its embedding, and one to add after each of the first layers
    two_way: Literal["none", "windowed", "all"] = "none"  # the layers in which an image's tokens see its later ones
    has_like_names: bool = True  # its projections are named as the language model's, so PEFT must be told to skip them
    trained: tuple[tuple[str, Shape], ...] = ()  # with `model.vision: trained`, the parameters under their stored names
    # For a vLLM server that takes images: its other tensors, which each sync brings. None: the server has no tower.
    served: tuple[tuple[str, Shape], ...] | None = None

    def holds(self, name: str) -> bool:
        """Whether a stored tensor is the tower's."""
        return name.removeprefix("model.").partition(".")[0] in self.parts

    def is_two_way(self, attention: AttentionSpec) -> bool:
        return self.two_way == "all" or (self.two_way == "windowed" and attention.window is not None)
