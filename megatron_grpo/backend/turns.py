"""Micro-batches' turns in Megatron's schedules, which pair each forward pass with a backward pass, in order.

A held prefix must run backward after its readers, so it takes two turns. The first runs its forward pass, and shows the
schedule a result without a graph. The second computes nothing, and shows the result again, now with its graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from megatron_grpo.backend.held import HeldPrefix
from megatron_grpo.backend.layers import PipelineChunk
from megatron_grpo.batching.order import Turn
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.kernels.host_copies import HostPool

# Runs micro-batch i, given the prefixes that it continues and its own. Gives the next stage's input, or the loss.
Forward = Callable[[int, Sequence[HeldPrefix], HeldPrefix | None], torch.Tensor]


class _Waiting(NamedTuple):
    prefix: HeldPrefix | None  # None if it has no tokens
    received: torch.Tensor | None  # from the stage before
    result: torch.Tensor


class ChunkTurns:
    """One pipeline chunk in one pass over the micro-batches."""

    def __init__(
        self, chunk: PipelineChunk, batches: Sequence[MicroBatch], host: HostPool | None, forward: Forward
    ) -> None:
        self._chunk, self._batches, self._host, self._forward = chunk, batches, host, forward
        self._waiting: dict[int, _Waiting] = {}

    def take(self, turn: Turn) -> torch.Tensor:
        prefixes = [prefix for index in turn.prefixes if (prefix := self._waiting[index].prefix)]
        if turn.forward and turn.backward:
            return self._forward(turn.batch, prefixes, None)
        received = None if self._chunk.pre_process or not torch.is_grad_enabled() else self._chunk.decoder.input_tensor
        if received is not None:
            received.grad = torch.zeros_like(received)  # the schedule sends it back after either turn
        return self._hold(turn.batch, prefixes, received) if turn.forward else self._release(turn.batch, received)

    def _hold(self, index: int, prefixes: Sequence[HeldPrefix], received: torch.Tensor | None) -> torch.Tensor:
        if received is not None:
            self._chunk.set_input_tensor(received := received.detach().requires_grad_())
        batch = self._batches[index]
        prefix = HeldPrefix(batch.exits, self._host) if batch.computed else None
        self._waiting[index] = _Waiting(prefix, received, result := self._forward(index, prefixes, prefix))
        return result.detach()

    def _release(self, index: int, received: torch.Tensor | None) -> torch.Tensor:
        waiting = self._waiting.pop(index)
        if received is not None and waiting.received is not None:
            waiting.received.grad = received.grad  # autograd adds to it in place
        return waiting.result
