"""Save and load master weights and Adam's moments through Megatron's distributed checkpointing.

Tensors are stored as `weights.<name>`, `exp_avg.<name>` and `exp_avg_sq.<name>`, with Hugging Face names and
shapes. So a checkpoint knows nothing of the layout, of vocabulary padding or of Megatron's version. Each
rank writes and reads the rectangles that its optimizer owns, and nothing is gathered.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_grpo.backend import workarounds
from megatron_grpo.backend.optimizer import OwnedSlice
from megatron_grpo.backend.policy import Policy
from megatron_grpo.models.sharding import Piece
from megatron_grpo.parallel import heartbeat
from megatron_grpo.sync.buckets import Shapes

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _FlatPart:
    """The weights, or a moment, of some consecutive elements of a flattened parameter."""

    kind: str
    values: torch.Tensor
    elements: range
    parameter_shape: torch.Size
    pieces: Sequence[Piece]

    def rectangles(self) -> Iterator[tuple[str, tuple[int, ...], torch.Tensor]]:
        """Yield views of `values`, each after the name of its Hugging Face tensor and its offset in that tensor."""
        position = 0
        for corner, size in _boxes(self.elements, self.parameter_shape):
            block = self.values.narrow(0, position, math.prod(size)).view(size)
            position += block.numel()
            for piece in self.pieces:
                low = np.maximum(corner, piece.offset)
                high = np.minimum(np.add(corner, size), np.add(piece.offset, piece.shape))
                if (low < high).all():
                    data = block[tuple(map(slice, low - corner, high - corner))]
                    yield piece.name, tuple((low - piece.offset + piece.start).tolist()), data


def _boxes(elements: range, shape: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The corners and sizes of the boxes that consecutive elements fill, such as a row's end and whole rows."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    position = elements.start
    while left := elements.stop - position:
        corner = [position // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(dim for dim, stride in enumerate(strides) if position % stride == 0 and stride <= left)
        count = min(left // strides[dim], shape[dim] - corner[dim])
        yield corner, [*[1] * dim, count, *shape[dim + 1 :]]
        position += count * strides[dim]


@dataclass(frozen=True)
class State:
    """A rank's share of a checkpoint's tensors. It refers to nothing else that training changes."""

    parts: list[_FlatPart]
    shapes: Shapes

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [part.values for part in self.parts]

    def held_in(self, copies: Sequence[torch.Tensor]) -> "State":
        pairs = zip(self.parts, copies, strict=True)
        return State([replace(part, values=copy) for part, copy in pairs], self.shapes)

    def write(self, folder: Path, group: dist.ProcessGroup, on_tensor: Callable[[], None]) -> None:
        """Save it, collectively over `group`, which holds all ranks. It uses no other, so any thread may call it."""
        workarounds.save_sharded(self.sharded(), folder, group, on_tensor)

    def sharded(self) -> dict[str, ShardedTensor]:
        tensors = (
            ShardedTensor(
                key=f"{part.kind}.{name}",
                data=data,
                dtype=data.dtype,
                local_shape=tuple(data.shape),
                global_shape=self.shapes[name],
                global_offset=offset,
                axis_fragmentations=None,
            )
            for part in self.parts
            for name, offset, data in part.rectangles()
        )
        return {str(index): tensor for index, tensor in enumerate(tensors)}


def state_to_save(policy: Policy, moments: bool) -> State:
    """Return views of the optimizer's own memory. Of elements that several ranks update, only one saves them."""
    if moments and not policy.updates:
        policy.optimizer.create_state(updates=0)
    return _state(policy, (owned for owned in policy.optimizer.owned() if policy.holds_first_copy(owned.name)), moments)


def load_state(policy: Policy, reader: dcp.FileSystemReader, moments_after: int | None) -> None:
    """Load the weights and, with `moments_after`, Adam's moments, which were saved after that many updates."""
    if moments_after is not None:
        policy.optimizer.create_state(moments_after)
        policy.updates = moments_after
    state = _state(policy, policy.optimizer.owned(), moments_after is not None)
    workarounds.load_sharded(state.sharded(), reader, heartbeat.beat)
    policy.optimizer.publish_masters()
    policy.gather_parameters()
    policy.tower.forget()


def _state(policy: Policy, slices: Iterable[OwnedSlice], moments: bool) -> State:
    parts = []
    for owned in slices:
        shape, pieces = policy.parameters[owned.name].shape, policy.shards[owned.name].pieces
        tensors = {"weights": owned.master} | {kind: owned.state[kind] for kind in MOMENTS if moments}
        for kind, tensor in tensors.items():
            parts.append(_FlatPart(kind, tensor.detach().view(-1), owned.elements, shape, pieces))
    return State(parts, policy.shapes)
