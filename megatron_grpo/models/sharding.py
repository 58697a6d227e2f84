"""Which slices of which Hugging Face tensors make up one rank's Megatron parameter.

Loading, the weight stream, checkpoints and export all use this one mapping.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_grpo.models.architecture import EMBEDDING, FINAL_NORM, FUSED_DOWN, FUSED_GATE_UP, Architecture
from megatron_grpo.parallel.layout import Layout

_VOCAB_ALIGNMENT = 8  # rows on each rank, so that the head's GEMMs are aligned for tensor cores

_REPLICATED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.linear_fc2.bias": "mlp.down_proj.bias",
    "mlp.router.weight": "mlp.gate.weight",
}
# A rank's experts share two parameters: the projections of each in turn, and the dimension along which they lie.
_STACKED = {"mlp.gate_up": (("gate_proj", "up_proj"), 0), "mlp.down": (("down_proj",), 1)}


@dataclass(frozen=True)
class Piece:
    """`length` rows (dim 0) or columns (dim 1): from `start` in tensor `name`, and from `offset` in the parameter."""

    name: str
    dim: int
    start: int
    offset: int
    length: int

    @property
    def in_tensor(self) -> tuple[slice, ...]:
        return (slice(None),) * self.dim + (slice(self.start, self.start + self.length),)

    @property
    def in_parameter(self) -> tuple[slice, ...]:
        return (slice(None),) * self.dim + (slice(self.offset, self.offset + self.length),)


@dataclass(frozen=True)
class Shard:
    pieces: tuple[Piece, ...]  # rows that no piece covers are vocabulary padding
    dim: int | None  # the dimension that TP splits; None if every TP rank holds the whole


def padded_vocab_size(vocab_size: int, tp_size: int) -> int:
    multiple = _VOCAB_ALIGNMENT * tp_size
    return -(-vocab_size // multiple) * multiple


def shard_of(parameter: str, model: Architecture, layout: Layout, rank: int) -> Shard:
    """`parameter` is a Megatron name whose layer number counts over the whole model."""
    tp_rank, tp_size = layout.place(rank).tensor, layout.tensor

    def whole(name: str, rows: int) -> Shard:
        return Shard((Piece(name, 0, 0, 0, rows),), None)

    def split(names: list[str], size: int, dim: int, parts: int = tp_size) -> Shard:
        share = size // parts
        return Shard(
            tuple(Piece(name, dim, rank % parts * share, i * share, share) for i, name in enumerate(names)), dim
        )

    def cut(runs: list[tuple[str, int, int]], rows: int) -> Shard:
        share = rows // tp_size
        return Shard(tuple(_window(runs, tp_rank * share, (tp_rank + 1) * share)), 0)

    if parameter in ("embedding.word_embeddings.weight", "output_layer.weight"):
        name = model.head_name if parameter == "output_layer.weight" else EMBEDDING
        return cut([(name, 0, model.vocab_size)], padded_vocab_size(model.vocab_size, tp_size))
    if parameter == "decoder.final_layernorm.weight":
        return whole(FINAL_NORM, model.hidden_size)

    _, _, layer, local = parameter.split(".", 3)
    prefix, kind = f"model.layers.{layer}.", local.rpartition(".")[2]
    if local in _REPLICATED:
        rows = model.experts.count if model.experts and "router" in local else model.hidden_size
        return whole(prefix + _REPLICATED[local], model.head_dim if re.search(r"\.[qk]_layernorm", local) else rows)
    if local.startswith("self_attention.linear_qkv."):
        # Megatron interleaves by KV head: its query heads, its key, its value. A cut may fall inside one.
        sizes = {"q": model.heads // model.kv_heads * model.head_dim, "k": model.head_dim, "v": model.head_dim}
        runs = [
            (f"{prefix}self_attn.{letter}_proj.{kind}", head * size, size)
            for head in range(model.kv_heads)
            for letter, size in sizes.items()
        ]
        return cut(runs, model.kv_heads * sum(sizes.values()))
    if local == "self_attention.linear_proj.weight":
        return split([f"{prefix}self_attn.o_proj.weight"], model.heads * model.head_dim, 1)
    if model.fused_mlp and local == "mlp.linear_fc1.weight":
        gate, up = split([f"{prefix}{FUSED_GATE_UP}.weight"] * 2, model.mlp_width, 0).pieces
        return Shard((gate, replace(up, start=model.mlp_width + up.start)), 0)
    if local.startswith("mlp.linear_fc1."):
        return split([f"{prefix}mlp.gate_proj.{kind}", f"{prefix}mlp.up_proj.{kind}"], model.mlp_width, 0)
    if local == "mlp.linear_fc2.weight":
        down = FUSED_DOWN if model.fused_mlp else "mlp.down_proj"
        return split([f"{prefix}{down}.weight"], model.mlp_width, 1)
    if model.experts and local in _STACKED:
        projections, dim = _STACKED[local]
        held = layout.experts_of(rank, model.experts.count)
        names = [f"{prefix}mlp.experts.{expert}.{projection}.weight" for expert in held for projection in projections]
        return split(names, model.experts.width, dim, layout.expert_tensor)
    raise KeyError(f"Megatron parameter {parameter} has no Hugging Face name")


def _window(runs: list[tuple[str, int, int]], first: int, last: int) -> Iterator[Piece]:
    """Rows `first` to `last` of the concatenation of `runs`, each a (name, start, length)."""
    position = 0
    for name, start, length in runs:
        low, high = max(first, position), min(last, position + length)
        if low < high:
            yield Piece(name, 0, start + low - position, low - first, high - low)
        position += length
