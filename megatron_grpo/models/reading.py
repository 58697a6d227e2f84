"""Read a rank's share of a parameter from a model's files."""

import torch

from megatron_grpo.kernels.layers.packed import Packed
from megatron_grpo.models.packing import is_transposed, packed_pieces
from megatron_grpo.models.sharding import Shard
from megatron_grpo.models.source import ModelSource


@torch.no_grad()
def read_shard(source: ModelSource, shard: Shard, target: torch.Tensor | Packed) -> None:
    if isinstance(target, Packed):
        _read_packed(source, shard, target)
        return
    target.zero_()  # vocabulary padding stays 0
    for piece in shard.pieces:
        target[piece.in_parameter].copy_(source.read(piece.name, piece.in_tensor))


def _read_packed(source: ModelSource, shard: Shard, target: Packed) -> None:
    """Codes go from the files to the device as they are, one matrix at a time."""
    for piece, part in packed_pieces(target, shard):
        *stack, rows, columns = piece.in_tensor
        if is_transposed(target.format):
            rows, columns = columns, rows
        for index in range(part.shape[0]):
            whole = source.weights.tensors[piece.name].packed_rows(stack[0].start + index if stack else 0, rows)
            own = whole.in_groups_of(part.group).narrow(2, columns.start, part.shape[2])
            part.codes[index].copy_(own.codes[0])
            part.scales[index].copy_(own.scales[0])
