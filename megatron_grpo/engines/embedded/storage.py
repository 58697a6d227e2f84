"""What the engine keeps of earlier tokens. It grows a layer at a time, so that little of it ever exists twice."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from megatron_grpo.kernels.delta_net import Memory
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers.site import Lookback

Slots = NDArray[np.int64]
Memories = dict[int, Memory]  # by recurrent layer

_LEAST_TAIL = 64


class Pool:
    """A slot for each token of the prefix cache."""

    def __init__(self, model: Architecture, like: torch.Tensor, keeps_routing: bool = False) -> None:
        # By attention layer: [key or value, kv_heads, slots, dim]
        self.layers = {index: like.new_empty(2, at.kv_heads, 0, at.dim) for index, at in _lookbacks(model).items()}
        self.routing = np.zeros((0, *model.routing_shape), np.int16) if keeps_routing else None
        self._size = 0
        self._free: list[int] = []

    def take(self, count: int) -> Slots:
        if (lacking := count - len(self._free)) > 0:
            growth = max(lacking, self._size // 4)  # the memory plan counts this quarter
            for layer, entries in self.layers.items():
                self.layers[layer] = F.pad(entries, (0, 0, 0, growth))
            if self.routing is not None:
                self.routing = np.pad(self.routing, ((0, growth), (0, 0), (0, 0)))
            self._free += range(self._size, self._size + growth)
            self._size += growth
        slots = np.array(self._free[:count], np.int64)
        del self._free[:count]
        return slots

    def give_back(self, slots: Slots) -> None:
        self._free += slots.tolist()


class Tails:
    """The tokens that each row of the batch has decoded. They lie side by side, so attention reads them in place."""

    def __init__(self, model: Architecture, like: torch.Tensor) -> None:
        # By attention layer: [key or value, rows, kv_heads, tokens, dim]
        self.layers = {index: like.new_empty(2, 0, at.kv_heads, 0, at.dim) for index, at in _lookbacks(model).items()}
        self._rows = self._tokens = 0

    def reserve(self, rows: int, tokens: int, most_tokens: int) -> None:
        more_rows = max(rows - self._rows, 0)
        more_tokens = min(max(_LEAST_TAIL, tokens * 3 // 2), most_tokens) - self._tokens if tokens > self._tokens else 0
        if more_rows or more_tokens:
            for layer, entries in self.layers.items():  # with zeros, as a mask does not hide NaN
                self.layers[layer] = F.pad(entries, (0, 0, 0, more_tokens, 0, 0, 0, more_rows))
            self._rows, self._tokens = self._rows + more_rows, self._tokens + more_tokens

    def move(self, source: int, target: int, tokens: int) -> None:
        if tokens:
            for entries in self.layers.values():
                entries[:, target, :, :tokens] = entries[:, source, :, :tokens]

    def save(self, row: int, tokens: range, pool: Pool, slots: torch.Tensor) -> None:
        for layer, entries in self.layers.items():
            pool.layers[layer].index_copy_(2, slots, entries[:, row, :, tokens.start : tokens.stop])


class RowMemories:
    """What the recurrent layers remember of each row of the batch."""

    def __init__(self) -> None:
        self._layers: Memories = {}

    def of_first(self, rows: int, layer: int) -> Memory:
        """Views, through which a decoding step updates the rows in place."""
        return Memory(*(part[:rows] for part in self._layers[layer]))

    def put(self, first_row: int, memories: Sequence[Memories]) -> None:
        if not memories:
            return
        for layer in memories[0]:
            new = joined([each[layer] for each in memories])
            if layer in self._layers and first_row + len(memories) <= len(self._layers[layer].state):
                for part, values in zip(self._layers[layer], new, strict=True):
                    part[first_row:][: len(values)] = values
            else:
                self._layers[layer] = joined([self.of_first(first_row, layer), new]) if first_row else new

    def move(self, source: int, target: int) -> None:
        for memory in self._layers.values():
            for part in memory:
                part[target] = part[source]

    def copy_of(self, row: int) -> Memories:
        return {layer: one_of(memory, row) for layer, memory in self._layers.items()}


def joined(memories: Sequence[Memory]) -> Memory:
    return Memory(*map(torch.cat, zip(*memories, strict=True)))


def one_of(memory: Memory, sequence: int) -> Memory:
    """A copy, as a view would keep all the sequences' memory alive."""
    return Memory(*(part[sequence, None].clone() for part in memory))


def _lookbacks(model: Architecture) -> dict[int, Lookback]:
    return {index: layer.mixer.lookback for index, layer in enumerate(model.layers) if layer.mixer.lookback}
