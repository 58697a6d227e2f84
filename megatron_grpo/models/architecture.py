"""A model as a sequence of layer descriptions. The trainer, the engines, the plans and export all read it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.packed import Format
from megatron_grpo.models.layers import Experts, Layer, Norm
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.vision.description import Vision
from megatron_grpo.models.weights import Shape, Weight

_WIDE = 2048  # with a narrower window, attention costs about the same for every token


@dataclass(frozen=True)
class TensorNames:
    """How a family's folder names its tensors."""

    trunk: str = "model."  # the start of all but the head
    head: str = "lm_head.weight"
    carried: tuple[str, ...] = ()  # the starts of parts that are exported and never run, such as a draft head
    # What `trunk` is called in each class that transformers loads the folder as, the folder's own first.
    modules: tuple[str, ...] = ("model.",)


@dataclass(frozen=True)
class Quantization:
    format: Format
    tensors: frozenset[str] = field(repr=False)  # the Hugging Face names of those that are in it


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    layers: tuple[Layer, ...]
    max_positions: int
    tied: bool
    names: TensorNames = TensorNames()
    embedding_multiplier: float = 1.0
    logit_divisor: float = 1.0  # the trainer's head takes it as a factor of the temperature
    logit_cap: float | None = None  # logits become cap·tanh(logits / cap)
    vision: Vision | None = None
    quantization: Quantization | None = None  # set if a frozen base is held quantized

    @cached_property
    def quantized_parameters(self) -> frozenset[str]:
        """The layers' parameters of which every tensor is quantized."""
        if not self.quantization:
            return frozenset()
        return frozenset(
            f"layers.{index}.{key}"
            for index, layer in enumerate(self.layers)
            for key, weight in layer.table.items()
            if weight.is_matrix
            and all(
                self.weight_prefix(index, weight) + each.name in self.quantization.tensors for each in weight.sections
            )
        )

    @cached_property
    def trained_tower(self) -> dict[str, Shape]:
        return dict(self.vision.trained) if self.vision else {}

    @property
    def has_served_tower(self) -> bool:
        return bool(self.vision and self.vision.served is not None)

    def with_trained_tower(self, shapes: Mapping[str, Shape]) -> "Architecture":
        """The same model, in which those of these tensors that are the tower's are trained."""
        if not (vision := self.vision):
            return self
        trained = tuple((name, shape) for name, shape in shapes.items() if vision.holds(name))
        return replace(self, vision=replace(vision, trained=trained))

    def carries(self, name: str) -> bool:
        """Whether a stored tensor that is not trained belongs in an export."""
        return name.startswith(self.names.carried) or bool(self.vision and self.vision.holds(name))

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def final_norm(self) -> Norm:
        return self.layers[-1].norm

    @cached_property
    def kinds(self) -> list[Layer]:
        """Each different layer, once."""
        return list(dict.fromkeys(self.layers))

    @property
    def experts(self) -> Experts | None:
        """The experts of the model, if any. All layers that have experts have the same."""
        return next((layer.experts for layer in self.kinds if layer.experts), None)

    @cached_property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.experts]

    @property
    def routing_shape(self) -> tuple[int, int]:
        """The shape of one token's choices: the layers that have experts, and the experts that it takes in each."""
        return len(self.expert_layers), self.experts.router.per_token if self.experts else 0

    @cached_property
    def ropes(self) -> list[Rope]:
        attentions = (layer.mixer.attention for layer in self.kinds)
        return list(dict.fromkeys(attention.rope for attention in attentions if attention and attention.rope))

    @cached_property
    def cache_width(self) -> int:
        """How many numbers the embedded engine keeps of a token."""
        attentions = filter(None, (layer.mixer.cached for layer in self.layers))
        return sum(2 * attention.kv_heads * attention.dim for attention in attentions)

    @cached_property
    def state_bytes(self) -> int:
        """The bytes that recurrent layers keep of one sequence."""
        return 4 * sum(layer.mixer.state_size for layer in self.layers)

    @property
    def row_state_bytes(self) -> int:
        """The embedded engine's states for one row: a running and a finished sequence, and the prompt of each."""
        return 4 * self.state_bytes

    @property
    def embedding_name(self) -> str:
        return f"{self.names.trunk}embed_tokens.weight"

    @property
    def final_norm_name(self) -> str:
        return f"{self.names.trunk}norm.weight"

    @property
    def head_name(self) -> str:
        return self.embedding_name if self.tied else self.names.head

    def layer_prefix(self, index: int) -> str:
        return f"{self.names.trunk}layers.{index}."

    def weight_prefix(self, index: int, weight: Weight) -> str:
        """Return what comes before the names of a weight in that layer's table."""
        return self.names.trunk if weight.in_trunk else self.layer_prefix(index)

    def shapes(self) -> dict[str, Shape]:
        """Every trained tensor by its Hugging Face name, in layer order. A tied head is left out."""
        shapes = self.trained_tower | {self.embedding_name: (self.vocab_size, self.hidden_size)}
        for index, layer in enumerate(self.layers):
            for weight in layer.table.values():
                prefix = self.weight_prefix(index, weight)
                shapes |= {prefix + section.name: section.shape for section in weight.sections}
        shapes[self.final_norm_name] = (self.hidden_size,)
        shapes[self.head_name] = shapes[self.embedding_name]
        return shapes

    def constants(self) -> dict[str, Shape]:
        """The tensors that engines need and that are never trained: layers' float32 ones, and a served tower's."""
        layers = enumerate(self.layers)
        shapes = {self.layer_prefix(i) + name: shape for i, layer in layers for name, shape in layer.constants.items()}
        return shapes | dict((self.vision and self.vision.served) or ())

    def streamed(self) -> dict[str, Shape]:
        """Return the shapes of all tensors that an engine needs."""
        return self.shapes() | self.constants()

    @cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def scale_embeddings(self, embeddings: torch.Tensor) -> torch.Tensor:
        if self.embedding_multiplier == 1:
            return embeddings
        return embeddings * torch.tensor(self.embedding_multiplier, dtype=embeddings.dtype)  # rounded, as Gemma's is

    @cached_property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matrix products."""
        mixers = (layer.mixer for layer in self.layers)
        pairs = sum(
            mixer.pair_products for mixer in mixers if mixer.attention and (mixer.attention.window or _WIDE) >= _WIDE
        )
        return sum(layer.products for layer in self.layers) / pairs if pairs else math.inf

    def forward_flops(self, tokens: int, squares: int, predictions: int) -> float:
        """Count a forward pass. `squares` is twice the pairs that attend, and `predictions` go through the head."""
        products = float(predictions * self.vocab_size * self.hidden_size)
        for layer in self.layers:
            window = layer.mixer.attention and layer.mixer.attention.window
            products += tokens * layer.products
            products += min(squares / 2, tokens * window if window else math.inf) * layer.mixer.pair_products
        return 2 * products

    def check_length(self, tokens: int, subject: str) -> None:
        if tokens <= self.max_positions:
            return
        if any(rope.changes_after for rope in self.ropes):
            raise InputError(
                f"{subject} has {tokens} tokens, over original_max_position_embeddings ({self.max_positions}). "
                "Beyond that, longrope changes the positions of earlier tokens too, which is not supported"
            )
        yarn = ", with YaRN" if any(rope.stretched_to for rope in self.ropes) else ""
        raise InputError(f"{subject} has {tokens} tokens, over max_position_embeddings ({self.max_positions}{yarn})")
