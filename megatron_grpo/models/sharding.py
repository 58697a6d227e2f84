"""Which boxes of which Hugging Face tensors make up one rank's parameter.

Loading, the weight stream, checkpoints, export and the embedded engine all use this one mapping.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.weights import Role, Shape, Weight
from megatron_grpo.parallel.layout import Layout

# Parameters have one of these names, a trained tower's stored one, or `layers.N.` and a key of that layer's table.
EMBEDDING, FINAL_NORM, HEAD = "embedding.weight", "final_norm.weight", "head.weight"

_VOCAB_ALIGNMENT = 8  # rows on each rank, so that the head's GEMMs are aligned for tensor cores


class Piece(NamedTuple):
    """A box that has its corner at `start` in the tensor `name`, and at `offset` in the parameter."""

    name: str
    start: Shape
    offset: Shape
    shape: Shape

    @property
    def in_tensor(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.start, self.shape, strict=True))

    @property
    def in_parameter(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offset, self.shape, strict=True))


@dataclass(frozen=True)
class Shard:
    role: Role
    shape: Shape
    pieces: tuple[Piece, ...]  # rows that no piece covers are vocabulary padding
    dim: int | None  # the dimension that TP splits; None if every TP rank holds the whole


def padded_vocab_size(vocab_size: int, tp_size: int) -> int:
    multiple = _VOCAB_ALIGNMENT * tp_size
    return -(-vocab_size // multiple) * multiple


def is_whole(model: Architecture, layout: Layout) -> bool:
    """Whether each rank holds all of the model."""
    return layout.tensor == layout.pipeline == 1 and (layout.expert == 1 or not model.experts)


def shard_of(parameter: str, model: Architecture, layout: Layout, rank: int) -> Shard:
    hidden = model.hidden_size
    if parameter == FINAL_NORM:
        return Shard(Role.WHOLE, (hidden,), (Piece(model.final_norm_name, (0,), (0,), (hidden,)),), None)
    if parameter in (EMBEDDING, HEAD):
        share = padded_vocab_size(model.vocab_size, layout.tensor) // layout.tensor
        rows = range(model.vocab_size)[layout.place(rank).tensor * share :][:share]
        name = model.head_name if parameter == HEAD else model.embedding_name
        pieces = (Piece(name, (rows.start, 0), (0, 0), (len(rows), hidden)),) if rows else ()
        return Shard(Role.COLUMN, (share, hidden), pieces, 0)
    if shape := model.trained_tower.get(parameter):
        return Shard(Role.WHOLE, shape, (Piece(parameter, corner := (0,) * len(shape), corner, shape),), None)
    _, number, key = parameter.split(".", 2)
    return layer_shard(model.layers[int(number)].table[key], model, int(number), layout, rank)


def tensor_parts(weight: Weight, layout: Layout) -> int:
    """Return the number of parts into which TP cuts each of the weight's sections."""
    if weight.role is Role.EXPERT:
        return layout.expert_tensor
    return layout.tensor if weight.most_parts else 1


def layer_shard(weight: Weight, model: Architecture, layer: int, layout: Layout, rank: int) -> Shard:
    dim, parts, prefix = weight.dim, tensor_parts(weight, layout), model.weight_prefix(layer, weight)
    held_experts = layout.experts_of(rank, model.experts.count) if model.experts else range(0)
    pieces, filled = [], 0
    for section in weight.sections:
        if section.expert is None or section.expert in held_experts:
            start, offset, shape = [0] * len(section.shape), [0] * len(section.shape), list(section.shape)
            shape[dim] = section.length // parts
            start[dim], offset[dim] = section.start + rank % parts * shape[dim], filled
            if weight.stacked:
                start[0], shape[0] = held_experts.start, len(held_experts)
            pieces.append(Piece(prefix + section.name, tuple(start), tuple(offset), tuple(shape)))
            filled += shape[dim]
    shape[dim] = filled
    return Shard(weight.role, tuple(shape), tuple(pieces), dim if weight.most_parts else None)
