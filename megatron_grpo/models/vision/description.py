"""How a family's language model takes in images."""

from dataclasses import dataclass
from typing import Literal

from megatron_grpo.models.layers.site import AttentionSpec
from megatron_grpo.models.weights import Shape


@dataclass(frozen=True)
class Vision:
    placeholder_id: int
    parts: tuple[str, ...]  # the modules of transformers' model that turn pixels into features
    depth: int = 1  # vectors for each placeholder: its embedding, and one to add after each of the first layers
    two_way: Literal["none", "windowed", "all"] = "none"  # the layers in which an image's tokens see its later ones
    has_like_names: bool = True  # its projections are named as the language model's, so PEFT must be told to skip them
    trained: tuple[tuple[str, Shape], ...] = ()  # with `model.vision: trained`, the parameters under their stored names

    def holds(self, name: str) -> bool:
        """Whether a stored tensor is the tower's."""
        return name.removeprefix("model.").partition(".")[0] in self.parts

    def is_two_way(self, attention: AttentionSpec) -> bool:
        return self.two_way == "all" or (self.two_way == "windowed" and attention.window is not None)
