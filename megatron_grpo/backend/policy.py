"""The model under training: a network with gradient buffers and an optimizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from megatron_grpo.algorithm.objectives import HeadInput
from megatron_grpo.backend import workarounds
from megatron_grpo.backend.accumulation import gradient_buffer, report_in_backward
from megatron_grpo.backend.network import HeadFunction, Network
from megatron_grpo.backend.optimizer import Optimizer, shards_state
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.models import ModelSource
from megatron_grpo.models.sharding import HEAD
from megatron_grpo.models.weights import Role
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import SHARD_BYTES, read_as_stored
from megatron_grpo.sync.gather import WeightGatherer


class Policy(Network):
    """Every method is collective."""

    replays_routing = True

    def __init__(self, source: ModelSource, config: Config, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__(source, config, ranks, dtype)
        parallel = config.parallel
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=shards_state(config.optimizer),
            overlap_grad_reduce=parallel.overlap_grad_reduce,
            overlap_param_gather=parallel.overlap_param_gather,
        )
        self.modules = [DistributedDataParallel(self.settings, reduction, chunk) for chunk in self.chunks]
        self.optimizer = Optimizer(config.optimizer, self.modules, self.parameters, parallel.overlap_param_gather)
        # Not a method: with a reference from the settings back to it, a policy and its weights are never collected.
        by_heads = [self.parameters[name] for name, shard in self.shards.items() if shard.role is Role.EVERY_HEAD]
        self.settings.finalize_model_grads_func = partial(_finalize_gradients, by_heads if parallel.tensor > 1 else [])
        if parallel.overlap_grad_reduce:
            pauses = [module.no_sync for module in self.modules]
            self.settings.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        elif ranks.device.type == "cpu" and all(self._replicas_of(name).size() == 1 for name in self.parameters):
            for module in self.modules:
                workarounds.skip_exchanges_with_itself(module)
        self.updates = 0  # optimizer steps taken
        self._reduction = reduction
        self._gatherer = WeightGatherer(ranks, self.model, list(self.parameters))
        self._constants = list(read_as_stored(source.constants, SHARD_BYTES))

    def backward(self, batches: Sequence[MicroBatch], head_function: HeadFunction) -> float:
        """Sum the gradients of all micro-batches on all ranks. Returns their norm."""
        for module in self.modules:
            module.zero_grad_buffer()
        self.optimizer.zero_grad()
        with torch.enable_grad():
            self.run(batches, head_function)
        return self.optimizer.gradient_norm()

    def step(self, lr: float, gradient_norm: float) -> None:
        assert math.isfinite(gradient_norm)
        self.optimizer.step(lr, gradient_norm)
        self.updates += 1

    def weights(self, destinations: Sequence[int], bucket_bytes: int, by_stage: bool = False) -> Iterator[Bucket]:
        """The weight stream. Every rank must exhaust it. `destinations` get the buckets, or only their stage's."""
        if self._reduction.overlap_param_gather:  # or it would wait for the next forward pass
            self.gather_parameters()
        trained = self._gatherer.stream(self.parameters.__getitem__, destinations, bucket_bytes, by_stage)
        if self.ranks.rank not in destinations or (by_stage and self.ranks.place.pipeline > 0):
            return trained
        return chain(trained, (Bucket(each.shapes, each.data.to(self.ranks.device)) for each in self._constants))

    def gradients(self, destinations: Sequence[int], bucket_bytes: int) -> Iterator[Bucket]:
        """After `backward`: the gradients that the optimizer would use, before clipping, streamed like weights."""
        return self._gatherer.stream(self.complete_gradients().__getitem__, destinations, bucket_bytes)

    def complete_gradients(self) -> dict[str, torch.Tensor]:
        """After `backward`: in this rank's buffers, fill in the elements whose sums went to other DP ranks."""
        gradients = {name: gradient_buffer(parameter) for name, parameter in self.parameters.items()}
        if self._reduction.use_distributed_optimizer:
            owned = {each.name: each.elements for each in self.optimizer.owned()}
            for name, gradient in gradients.items():
                kept = owned.get(name, range(0))
                gradient.view(-1)[: kept.start] = gradient.view(-1)[kept.stop :] = 0
                dist.all_reduce(gradient, group=self._replicas_of(name))
        return gradients

    def gather_parameters(self) -> None:
        """Bring the weights that other DP ranks own up to date."""
        for module in self.modules if self._reduction.use_distributed_optimizer else ():
            module.start_param_sync(force_sync=True)

    def holds_first_copy(self, name: str) -> bool:
        """False where another rank's optimizer updates the same elements of the same weights."""
        tied_copy = self.model.tied and name == HEAD
        tensor_copy = self.shards[name].dim is None and self.ranks.place.tensor > 0
        data_copy = not self._reduction.use_distributed_optimizer and self._replicas_of(name).rank() > 0
        return not (tied_copy or tensor_copy or data_copy)

    def _head_input(self, batch: MicroBatch, hidden: torch.Tensor) -> HeadInput:
        weight = self.chunks[-1].head_weight
        if self._reduction.overlap_grad_reduce:
            hidden = report_in_backward(hidden, weight)
        return replace(super()._head_input(batch, hidden), weight_grad=gradient_buffer(weight))

    def _replicas_of(self, name: str) -> dist.ProcessGroup:
        """The ranks over which a parameter's gradient is summed."""
        if getattr(self.parameters[name], "allreduce", True):
            return parallel_state.get_data_parallel_group(with_context_parallel=True)
        return parallel_state.get_expert_data_parallel_group()


def _finalize_gradients(by_heads: list[Any], modules: list[Any], token_count: torch.Tensor, **options: Any) -> None:
    """Of the parameters `by_heads`, each TP rank has only the gradient that its own heads gave."""
    # Megatron would divide by the token count. The reducer's weights already hold the whole denominator.
    finalize_model_grads(modules, None, **options)
    if shares := list(map(gradient_buffer, by_heads)):
        dist.all_reduce(sums := torch.cat(shares), group=parallel_state.get_tensor_model_parallel_group())
        torch._foreach_copy_(shares, sums.split(list(map(len, shares))))
