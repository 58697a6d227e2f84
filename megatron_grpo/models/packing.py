"""How a rank holds its share of a quantized weight, and how many bytes that takes.

A rank's share may begin or end inside one of the checkpoint's blocks. Its groups are therefore a divisor of the block,
and each has its block's scale. So the values are the same at any layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layers.packed import UNPACKED_EXPERT_BYTES, WIDEST_GROUP, Format, Packed
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.sharding import Piece, Shard, tensor_parts
from megatron_grpo.models.weights import Role
from megatron_grpo.parallel.layout import Layout

_ALIGNMENT = 16  # bytes, of the scales after the codes


@dataclass(frozen=True)
class Packing:
    """The layout of one flat tensor of bytes: a `Packed`'s codes, and then its scales."""

    format: Format
    shape: tuple[int, int, int]
    is_inputs_first: bool

    @property
    def group(self) -> int:
        return math.gcd(self.format.block, WIDEST_GROUP, self.shape[2])

    @property
    def size(self) -> int:
        """In bytes."""
        return self._scales_start + math.prod(self.shape) // self.group * self.format.scale_dtype.itemsize

    def view(self, data: torch.Tensor) -> Packed:
        codes = data[: math.prod(self.shape) // self.format.per_byte].view(*self.shape[:2], -1)
        scales = data[self._scales_start :].view(self.format.scale_dtype).view(*self.shape[:2], -1)
        return Packed(codes, scales, self.format, self.is_inputs_first)

    @property
    def _scales_start(self) -> int:
        return -(-math.prod(self.shape) // self.format.per_byte // _ALIGNMENT) * _ALIGNMENT


def packing_of(parameter: str, model: Architecture, layout: Layout) -> Packing | None:
    """Return how each rank holds the parameter, or None if that is in the model's dtype."""
    if not model.quantization or parameter not in model.quantized_parameters:
        return None
    _, number, key = parameter.split(".", 2)
    layer, form = model.layers[int(number)], model.quantization.format
    weight, matrices, is_inputs_first = layer.table[key], 1, False
    shape, parts = weight.sections[0].shape, tensor_parts(weight, layout)
    along = len(shape) - 1  # the dimension that the blocks lie along
    size = weight.size // parts
    if weight.role is Role.EXPERT and layer.experts:
        matrices, size = layer.experts.count // layout.expert, size // layout.expert
        along -= is_transposed(form)
        is_inputs_first = layer.experts.is_stored_inputs_first and not is_transposed(form)
    columns = shape[along] // (parts if along == weight.dim else 1)
    packing = Packing(form, (matrices, size // matrices // columns, columns), is_inputs_first)
    return packing if packing.group > 1 else None


def is_transposed(form: Format) -> bool:
    """Whether the format stores the transposes of the matrices that transformers computes with."""
    return form.name == "mxfp4"


def packed_pieces(packed: Packed, shard: Shard) -> Iterator[tuple[Piece, Packed]]:
    """Yield each of the shard's pieces with its part of `packed`, in which their rows lie end to end."""
    if len(shard.shape) == 2:  # experts that are stored apart follow one another too
        packed = replace(packed, codes=packed.codes.flatten(0, 1)[None], scales=packed.scales.flatten(0, 1)[None])
    first = 0
    for piece in shard.pieces:
        rows = piece.shape[-1 if is_transposed(packed.format) else -2]
        yield piece, packed.narrow(1, first, rows)
        first += rows


class PackedShard:
    """A rank's quantized parameter, whose pieces are dequantized one by one."""

    def __init__(self, packed: Packed, shard: Shard, kernels: Kernels) -> None:
        self._parts, self._kernels = dict(packed_pieces(packed, shard)), kernels

    def unpack_into(self, target: torch.Tensor, piece: Piece) -> None:
        part = self._parts[piece]
        for index, matrix in enumerate(target if target.ndim == 3 else target[None]):
            values = self._kernels.unpack(part.narrow(0, index, 1), target.dtype)[0]
            matrix.copy_(values.T if is_transposed(part.format) else values)


def held_bytes(model: Architecture, index: int, layout: Layout, element: int) -> int:
    """Return the bytes of that layer's weights on one rank. A plain weight takes `element` for each number."""
    total = 0
    for key, weight in model.layers[index].table.items():
        ranks = tensor_parts(weight, layout) * (layout.expert if weight.role.is_expert_sharded else 1)
        packing = packing_of(f"layers.{index}.{key}", model, layout)
        total += packing.size if packing else weight.size // ranks * element
    return total


def unpacked_bytes(model: Architecture, layout: Layout, element: int, on_gpu: bool) -> int:
    """Return the most bytes that a product takes for a moment, to dequantize its weight. It is 0 for a plain model."""

    def needs(packing: Packing) -> int:
        matrices, rows, columns = packing.shape
        one = rows * columns * element
        return min(matrices * one, UNPACKED_EXPERT_BYTES) if on_gpu and matrices > 1 else one

    packings = (packing_of(name, model, layout) for name in model.quantized_parameters)
    return max(map(needs, filter(None, packings)), default=0)
