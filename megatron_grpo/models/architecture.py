"""A model as a sequence of layer descriptions. The trainer, the engines, the plans and export all read it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.models.layers import Experts, Layer, Norm
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.weights import Shape

_WIDE = 2048  # with a narrower window, attention costs about the same for every token


@dataclass(frozen=True)
class Names:
    """How a family's folder names its tensors."""

    trunk: str = "model."  # the start of all but the head
    head: str = "lm_head.weight"
    carried: tuple[str, ...] = ()  # the starts of parts that are exported and never run, such as a vision tower
    # What `trunk` is called in each class that transformers loads the folder as, the folder's own first.
    modules: tuple[str, ...] = ("model.",)


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    layers: tuple[Layer, ...]
    max_positions: int
    tied: bool
    names: Names = Names()
    embedding_multiplier: float = 1.0
    logit_divisor: float = 1.0  # the trainer's head takes it as a factor of the temperature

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
        lookbacks = (layer.mixer.lookback for layer in self.kinds)
        return list(dict.fromkeys(lookback.rope for lookback in lookbacks if lookback and lookback.rope))

    @cached_property
    def cache_width(self) -> int:
        """How many numbers the embedded engine keeps of a token."""
        lookbacks = filter(None, (layer.mixer.lookback for layer in self.layers))
        return sum(2 * lookback.kv_heads * lookback.dim for lookback in lookbacks)

    @cached_property
    def state_bytes(self) -> int:
        """The bytes that recurrent layers keep of one sequence."""
        return 4 * sum(layer.mixer.state_size for layer in self.layers)

    @property
    def row_state_bytes(self) -> int:
        """For each row, the embedded engine may hold four states: of a running and a finished sequence, and prompts."""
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

    def shapes(self) -> dict[str, Shape]:
        """Every trained tensor by its Hugging Face name, in layer order. A tied head is left out."""
        shapes: dict[str, Shape] = {self.embedding_name: (self.vocab_size, self.hidden_size)}
        for index, layer in enumerate(self.layers):
            shapes |= {self.layer_prefix(index) + name: shape for name, shape in layer.shapes.items()}
        shapes[self.final_norm_name] = (self.hidden_size,)
        shapes[self.head_name] = shapes[self.embedding_name]
        return shapes

    def constants(self) -> dict[str, Shape]:
        """The float32 tensors that layers read and that are never trained."""
        layers = enumerate(self.layers)
        return {self.layer_prefix(i) + name: shape for i, layer in layers for name, shape in layer.constants.items()}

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
            mixer.pair_products for mixer in mixers if mixer.lookback and (mixer.lookback.window or _WIDE) >= _WIDE
        )
        return sum(layer.products for layer in self.layers) / pairs if pairs else math.inf

    def forward_flops(self, tokens: int, squares: int, predictions: int) -> float:
        """Count a forward pass. `squares` is twice the pairs that attend, and `predictions` go through the head."""
        products = float(predictions * self.vocab_size * self.hidden_size)
        for layer in self.layers:
            window = layer.mixer.lookback and layer.mixer.lookback.window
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
