"""One rank's view of a layout, and its exchanges of Python values.

These run on gloo, so a rank that waits for its leader to generate is not spinning inside NCCL.
"""

import pickle
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from megatron_grpo.parallel.environment import COLLECTIVE_TIMEOUT
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.world import World

T = TypeVar("T")


class Ranks:
    """Building one is collective, and so is every method, over all ranks unless it says otherwise."""

    def __init__(self, world: World, layout: Layout) -> None:
        self.rank, self.device, self.monitor = world.rank, world.device, world.monitor
        self.layout = layout
        self.place = layout.place(world.rank)
        self.is_first = world.rank == 0
        self.is_leader = world.rank in layout.leaders
        replicas = [layout.replica(data) for data in range(layout.data)]
        self._leader = replicas[self.place.data][0]
        self._all = self._own_group([list(range(world.size))])
        self._replica = self._own_group(replicas)
        self._data = self._own_group([list(peers) for peers in zip(*replicas, strict=True)])

    def close(self) -> None:
        for group in (self._all, self._replica, self._data):
            dist.destroy_process_group(group)

    def barrier(self) -> None:
        dist.barrier(self._all)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values := values.to("cpu", copy=True), group=self._all)
        return values

    def share_seen_by_routers(self, values: torch.Tensor) -> torch.Tensor:
        """Keep the values of the micro-batch's tokens that this rank's routers see. With TP, experts always have SP."""
        return values.chunk(self.layout.tensor)[self.place.tensor]

    def sum_over_data(self, values: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks that have this place in each DP replica."""
        dist.all_reduce(values := values.to("cpu", copy=True), group=self._data)
        return values

    def sum_over_replica(self, values: torch.Tensor) -> torch.Tensor:
        """It is collective only over the ranks of a replica."""
        dist.all_reduce(values := values.to("cpu", copy=True), group=self._replica)
        return values

    def max(self, value: float) -> float:
        dist.all_reduce(values := torch.tensor(float(value), dtype=torch.float64), dist.ReduceOp.MAX, self._all)
        return values.item()

    def gather(self, value: T) -> list[T]:
        return _gather(value, self._all)

    def gather_among_leaders(self, value: T) -> list[T]:
        """Return every leader's value. Only the leaders call this."""
        return _gather(value, self._data)

    def from_leaders(self, value: T | None) -> list[T]:
        """Return every leader's value, on every rank. What the others pass is ignored."""
        return self.from_own_leader(self.gather_among_leaders(cast(T, value)) if self.is_leader else None)

    def from_own_leader(self, value: T | None) -> T:
        """Return the leader's value. It is collective only over the ranks of a replica."""
        return cast(T, _broadcast(value, self._leader, self._replica))

    def exchange_among_leaders(self, outgoing: Sequence[T]) -> list[T]:
        """Leader i gets `outgoing[i]` of each leader. Only the leaders call this."""
        if len(outgoing) == 1:
            return list(outgoing)
        messages = [pickle.dumps(value) for value in outgoing]
        sizes = torch.tensor([len(message) for message in messages])
        dist.all_to_all_single(arriving := torch.empty_like(sizes), sizes, group=self._data)
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        received = sent.new_empty(int(arriving.sum()))
        dist.all_to_all_single(received, sent, arriving.tolist(), sizes.tolist(), group=self._data)
        return [pickle.loads(message.numpy().data) for message in received.split(arriving.tolist())]

    def from_first(self, value: T | None) -> T:
        return cast(T, _broadcast(value, 0, self._all))

    def _own_group(self, partition: list[list[int]]) -> dist.ProcessGroup:
        return dist.new_subgroups_by_enumeration(partition, timeout=COLLECTIVE_TIMEOUT, backend="gloo")[0]


class Channel:
    """All ranks on a group of their own, for a thread whose exchanges must not cross the main thread's."""

    def __init__(self, ranks: Ranks) -> None:
        """All ranks build it together, on the main thread."""
        self.rank, self.size, self.is_first = ranks.rank, ranks.layout.world_size, ranks.is_first
        self.group = dist.new_group(timeout=COLLECTIVE_TIMEOUT, backend="gloo")

    def close(self) -> None:
        dist.destroy_process_group(self.group)

    def gather(self, value: T) -> list[T]:
        return _gather(value, self.group)

    def from_first(self, value: T | None) -> T:
        return cast(T, _broadcast(value, 0, self.group))


def _gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def _broadcast(value: Any, source: int, group: dist.ProcessGroup) -> Any:
    box = [value]
    if group.size() > 1:
        dist.broadcast_object_list(box, source, group=group)
    return box[0]
