"""Read the fields of a transformers config that families spell alike."""

from collections.abc import Callable
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.elementwise import GEGLU, SWIGLU
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers import Attention, Layer, Mlp, Norm, Router
from megatron_grpo.models.layers.block import Block, Mixer
from megatron_grpo.models.rope import read_rope

_GATINGS = {"silu": SWIGLU, "gelu_pytorch_tanh": GEGLU}


def assemble(config: Any, layer: Callable[[int], Layer], **features: Any) -> Architecture:
    """Build an architecture. `layer(index)` describes each layer, and `features` are the family's own fields."""
    if config.num_hidden_layers < 1:
        raise InputError("num_hidden_layers must be at least 1")
    distinct: dict[Layer, Layer] = {}  # equal layers are one object, so that its table is made once
    layers = tuple(distinct.setdefault(each, each) for each in map(layer, range(config.num_hidden_layers)))
    ropes = [each.mixer.attention.rope for each in distinct if each.mixer.attention and each.mixer.attention.rope]
    longest = max([config.max_position_embeddings, *(rope.stretched_to for rope in ropes)])
    longest = min([longest, *(rope.changes_after for rope in ropes if rope.changes_after)])
    # Beside a vision tower, only the outer config may have the field.
    features.setdefault("tied", getattr(config, "tie_word_embeddings", False))
    return Architecture(config.vocab_size, layers, longest, **features)


def read_layer(config: Any, mixer: Mixer, mlp: Block, centered: bool = False, **features: Any) -> Layer:
    return Layer(config.hidden_size, Norm(config.rms_norm_eps, centered), mixer, mlp, **features)


def read_attention(config: Any, partial_rope: bool = False, **features: Any) -> Attention:
    """With `partial_rope`, the family's code in transformers follows `partial_rotary_factor`."""
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads != 0:
        raise InputError("num_key_value_heads must divide num_attention_heads")
    if "rope" not in features:
        features["rope"] = read_rope(config, head_dim, partial=partial_rope)
    return Attention(heads, kv_heads, head_dim, **features)


def read_window(config: Any, index: int) -> int | None:
    """Return that layer's sliding window, if any. Without `layer_types`, every layer has the window."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
        raise InputError(f"layer_types: {kinds[index]} layers are not supported in this family")
    window = config.sliding_window if not kinds or kinds[index] == "sliding_attention" else None
    if window is not None and window < 1:
        raise InputError(f"sliding_window must be at least 1, not {window}")
    return window


def read_mlp(config: Any, width: int | None = None, activation: str = "hidden_act", **features: Any) -> Mlp:
    require(config, activation, *_GATINGS)
    return Mlp(width or config.intermediate_size, gating=_GATINGS[getattr(config, activation)], **features)


def read_router(config: Any, count: int, **features: Any) -> Router:
    require(config, "hidden_act", "silu")
    if not 0 < config.num_experts_per_tok <= count:
        raise InputError(f"num_experts_per_tok must be from 1 to {count}, not {config.num_experts_per_tok}")
    return Router(count, config.num_experts_per_tok, **features)


def require(config: Any, field: str, *allowed: Any) -> None:
    """Refuse a field whose value is not allowed. An absent field is fine."""
    if (value := getattr(config, field, allowed[0])) not in allowed:
        raise InputError(f"{field} {value!r} is not supported; only {' or '.join(map(str, allowed))} is")
