"""What the engine keeps on the device: a slot for each token, and a lane for each row of the batch.

Slot 0 and lane 0 take what padding writes. Tensors keep their addresses until `reallocations` changes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_grpo.kernels.delta.net import DeltaState
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers import DeltaNet

Slots = NDArray[np.int64]
DeltaStates = dict[int, DeltaState]  # of one sequence, by recurrent layer

_LEAST_WIDTH = 2048


class FreeList:
    """The free numbers from 1 to `size`. The last to come back goes out first, as its memory is warm."""

    def __init__(self) -> None:
        self.size, self.free, self._stack = 0, 0, np.zeros(0, np.int64)

    def grow(self, size: int) -> None:
        stack = np.empty(size, np.int64)
        stack[: size - self.size] = np.arange(size, self.size, -1)
        stack[size - self.size :][: self.free] = self._stack[: self.free]
        self._stack, self.free, self.size = stack, self.free + size - self.size, size

    def reorder(self) -> None:
        """Restore the first order. All numbers must be free."""
        assert self.free == self.size, "a slot or a lane was lost"
        self._stack = np.arange(self.size, 0, -1)

    def take(self, count: int) -> Slots:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, numbers: Sequence[int] | Slots) -> None:
        self._stack[self.free : self.free + len(numbers)] = numbers[::-1]
        self.free += len(numbers)


class Cache:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device, keeps_routing: bool) -> None:
        self._model, self._dtype, self.device, self._keeps_routing = model, dtype, device, keeps_routing
        routing_bytes = 2 * int(np.prod(model.routing_shape)) if keeps_routing else 0
        self.slot_bytes = max(model.cache_width * dtype.itemsize + routing_bytes, 1)
        self.reallocations = 0
        self.free()

    def free(self) -> None:
        mixers = dict(enumerate(layer.mixer for layer in self._model.layers))
        # By layer with keys of its own: [slots, the key heads and then the value heads, dim]
        self.entries = {
            index: self._empty(self._dtype, 2 * mixer.cached.kv_heads, mixer.cached.dim)
            for index, mixer in mixers.items()
            if mixer.cached
        }
        self.routing = self._empty(torch.int16, *self._model.routing_shape) if self._keeps_routing else None
        # These three are by lane.
        self.table = self._empty(torch.int32, _LEAST_WIDTH)  # the slot of each position
        self.tokens = self._empty(torch.int64)  # the next input
        self.states = {
            index: mixer.empty_state(self._dtype, self.device)
            for index, mixer in mixers.items()
            if isinstance(mixer, DeltaNet)
        }
        self.slots, self.lanes = FreeList(), FreeList()
        self.reallocations += 1

    def grow_slots(self, size: int) -> None:
        """Grow one layer at a time, so that little ever exists twice. Nothing reads a slot before it is written."""
        for layer, entries in self.entries.items():
            self.entries[layer] = _extended(entries, size + 1)
        if self.routing is not None:
            self.routing = _extended(self.routing, size + 1)
        self.slots.grow(size)
        self.reallocations += 1

    def grow_lanes(self, size: int) -> None:
        self.table, self.tokens = _extended(self.table, size + 1), _extended(self.tokens, size + 1)
        for layer, state in self.states.items():
            self.states[layer] = DeltaState(*(_extended(part, size + 1) for part in state))
        self.lanes.grow(size)
        self.reallocations += 1

    def widen(self, positions: int) -> None:
        """Grow the table until each lane holds so many positions."""
        if positions > self.table.shape[1]:
            self.table = _extended(self.table, 1 << (positions - 1).bit_length(), dim=1)
            self.reallocations += 1

    def start(self, lanes: list[int], tokens: list[int], context: Slots, states: DeltaStates) -> None:
        """Set up the lanes of rows that continue one context, each with its next token."""
        self.widen(len(context))
        given = upload(np.concatenate([lanes, tokens, context]), self.device)
        places, inputs, slots = given.split_with_sizes([len(lanes), len(tokens), len(context)])
        self.tokens.index_copy_(0, places, inputs)
        self.table[:, : len(slots)].index_copy_(0, places, slots.int().expand(len(places), -1))
        for layer, state in self.states.items():
            for index, part in enumerate(state):
                if states:
                    part.index_copy_(0, places, states[layer][index].expand(len(places), *part.shape[1:]))
                else:
                    part.index_fill_(0, places, 0)

    def states_of(self, lane: int) -> DeltaStates:
        return {layer: state_of(state, lane) for layer, state in self.states.items()}

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """Return a tensor that has only entry 0, which padding writes to."""
        return torch.zeros(1, *shape, dtype=dtype, device=self.device)


def joined(states: Sequence[DeltaState]) -> DeltaState:
    return DeltaState(*map(torch.cat, zip(*states, strict=True)))


def state_of(state: DeltaState, sequence: int) -> DeltaState:
    """Return a copy of one sequence's state, as a view would keep those of all sequences alive."""
    return DeltaState(*(part[sequence, None].clone() for part in state))


def _extended(tensor: torch.Tensor, size: int, dim: int = 0) -> torch.Tensor:
    larger = tensor.new_empty(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    larger.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return larger
