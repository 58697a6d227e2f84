"""One description of a decoder, shared by the backend, the embedded engine and the weight stream."""

from dataclasses import dataclass
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.rope import Rope, read_rope

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
# In a layer with `fused_mlp`. The rows of the first are the gate's, then the up projection's.
FUSED_GATE_UP, FUSED_DOWN = "shared_mlp.input_linear", "shared_mlp.output_linear"


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    renormalize: bool  # the chosen experts' probabilities are scaled to sum to 1


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # of what attention and the MLP add to the hidden state
    attention: float | None = None  # of the scores, in place of 1 / √head_dim
    logit_divisor: float = 1.0  # the trainer's head takes it as a factor of the temperature


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    max_positions: int
    tied: bool
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    fused_mlp: bool = False  # its gate and up projections are stored as one tensor
    multipliers: Multipliers = Multipliers()
    experts: Experts | None = None
    sliding_window: int | None = None  # never applied: sequences that it would affect are refused

    @classmethod
    def from_transformers(cls, config: Any, **features: Any) -> "Architecture":
        """Read the fields that all families spell alike. `features` are the family's own."""
        if config.hidden_act != "silu":
            raise InputError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
        if getattr(config, "quantization_config", None):
            raise InputError("quantization_config is not supported; train from the unquantized model")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = config.num_key_value_heads or config.num_attention_heads
        if config.num_attention_heads % kv_heads:
            raise InputError("num_key_value_heads must divide num_attention_heads")
        rope = read_rope(config, head_dim)
        layer_types = getattr(config, "layer_types", None)
        slides = layer_types is None or "sliding_attention" in layer_types
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            mlp_width=config.intermediate_size,
            norm_eps=config.rms_norm_eps,
            max_positions=max(config.max_position_embeddings, rope.stretched_to),
            tied=config.tie_word_embeddings,
            rope=rope,
            sliding_window=getattr(config, "sliding_window", None) if slides else None,
            **features,
        )

    @property
    def softmax_scale(self) -> float:
        # YaRN multiplies both queries and keys by its attention factor.
        return float((self.multipliers.attention or self.head_dim**-0.5) * self.rope.attention_factor**2)

    @property
    def head_name(self) -> str:
        return EMBEDDING if self.tied else HEAD

    @property
    def max_tokens(self) -> int:
        return min(self.max_positions, self.sliding_window or self.max_positions)

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matrix products."""
        width = self.experts.width * self.experts.per_token if self.experts else self.mlp_width
        weights = self.hidden_size * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * width)
        return weights / (2 * self.heads * self.head_dim)

    def forward_flops(self, tokens: int, squares: int, predictions: int) -> float:
        """`squares` is twice the pairs of tokens that attend. `predictions` go through the head."""
        layer = (2 * tokens * self.attention_break_even + squares) * self.heads * self.head_dim
        return 2 * (self.layers * layer + predictions * self.vocab_size * self.hidden_size)

    def check_length(self, tokens: int, subject: str) -> None:
        """Refuse a sequence that this model cannot take exactly."""
        if self.sliding_window is not None and tokens > self.sliding_window:
            raise InputError(
                f"{subject} has {tokens} tokens, so the model's sliding_window of {self.sliding_window} "
                "would take effect; sliding-window attention is not supported"
            )
        if tokens > self.max_positions:
            limit = f"max_position_embeddings ({self.max_positions}{', with YaRN' * bool(self.rope.stretched_to)})"
            raise InputError(f"{subject} has {tokens} tokens, over {limit}")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor by its Hugging Face name, in layer order. A tied head is left out."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        layer_shapes = self.layer_shapes()
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
        shapes[FINAL_NORM] = (self.hidden_size,)
        shapes[self.head_name] = shapes[EMBEDDING]
        return shapes

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }

        def linear(name: str, outputs: int, inputs: int, bias: bool) -> None:
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)

        def mlp(prefix: str, width: int) -> None:
            linear(f"{prefix}.gate_proj", width, hidden, self.mlp_bias)
            linear(f"{prefix}.up_proj", width, hidden, self.mlp_bias)
            linear(f"{prefix}.down_proj", hidden, width, self.mlp_bias)

        for letter, outputs in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"self_attn.{letter}_proj", outputs, hidden, self.qkv_bias)
        linear("self_attn.o_proj", hidden, queries, self.output_bias)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        if self.fused_mlp:
            linear(FUSED_GATE_UP, 2 * self.mlp_width, hidden, bias=False)
            linear(FUSED_DOWN, hidden, self.mlp_width, bias=False)
        elif self.experts is None:
            mlp("mlp", self.mlp_width)
        else:
            linear("mlp.gate", self.experts.count, hidden, bias=False)
            for expert in range(self.experts.count):
                mlp(f"mlp.experts.{expert}", self.experts.width)
        return shapes
