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
from megatron_grpo.backend.network import HeadFunction, Network
from megatron_grpo.backend.optimizer import Optimizer, shards_state
from megatron_grpo.backend.vision import TowerTrainer, features_of
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.kernels.layers.accumulation import gradient_buffer, mark_gradient_ready
from megatron_grpo.models import ModelSource
from megatron_grpo.models.packing import PackedShard
from megatron_grpo.models.sharding import HEAD, is_whole, shard_of
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.models.weights import Role
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.sync.adapter import merged
from megatron_grpo.sync.buckets import Bucket, Form, WholeWeights, on_host
from megatron_grpo.sync.folder import SHARD_BYTES, read_as_stored
from megatron_grpo.sync.gather import WeightGatherer

# Of a parameter in such a role, each rank of the group has only the gradient that its own heads or slice gave.
_SUMMED_OVER = {
    Role.EVERY_HEAD: parallel_state.get_tensor_model_parallel_group,
    Role.EVERY_SLICE: parallel_state.get_expert_tensor_parallel_group,
}


class Policy(Network):
    """A network that is trained. Every method is collective."""

    replays_routing = True

    def __init__(
        self, source: ModelSource, config: Config, ranks: Ranks, dtype: torch.dtype, tower: Tower | None = None
    ) -> None:
        super().__init__(source, config, ranks, dtype, tower)
        parallel, model = config.parallel, self.model
        self.parameters = self.factors if self.adapter else self.base  # those that are trained
        self.shapes = self.adapter.shapes if self.adapter else self.model.shapes()  # of the whole trained tensors
        if self.adapter:
            is_own_reference = config.algorithm.kl_coef and not config.reference.path
            self._freeze_base(keeps_initial=bool(is_own_reference and self.adapter.stored))
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=shards_state(config.optimizer),
            overlap_grad_reduce=parallel.overlap_grad_reduce,
            overlap_param_gather=parallel.overlap_param_gather,
        )
        self._tower_trainer = TowerTrainer(self.tower, self.settings, reduction, ranks) if model.trained_tower else None
        if self._tower_trainer:
            self.base |= self._tower_trainer.parameters
            self.shards |= {name: shard_of(name, model, ranks.layout, ranks.rank) for name in model.trained_tower}
        for name, parameter in self.parameters.items():
            workarounds.mark_tensor_parallel(parameter, self.shards[name].dim, self._is_tensor_copy(name))
        self.modules = [DistributedDataParallel(self.settings, reduction, chunk) for chunk in self.chunks]
        self._tower_modules = self._tower_trainer.modules if self._tower_trainer else []
        self._all_modules = self.modules + self._tower_modules
        self.optimizer = Optimizer(
            config.optimizer, self._all_modules, self.parameters, dtype, ranks.device, parallel.overlap_param_gather
        )
        # Not a method: with a reference from the settings back to it, a policy and its weights are never collected.
        partial_sums = {
            role: [parameter for name, parameter in self.parameters.items() if self.shards[name].role is role]
            for role in _SUMMED_OVER
        }
        self.settings.finalize_model_grads_func = partial(_finalize_gradients, partial_sums)
        if parallel.overlap_grad_reduce:
            pauses = [module.no_sync for module in self.modules]
            self.settings.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        elif ranks.device.type == "cpu" and all(self._replicas_of(name).size() == 1 for name in self.parameters):
            for module in self._all_modules:
                workarounds.skip_exchanges_with_itself(module)
        self.updates = 0  # optimizer steps taken
        self._reduction = reduction
        self._dtype = dtype
        self._base_gatherer = WeightGatherer(
            ranks, self.model.shapes(), lambda name, *place: shard_of(name, model, *place), [*self.base]
        )
        self._gatherer = self._base_gatherer
        if self.adapter:
            self._gatherer = WeightGatherer(ranks, self.shapes, self.adapter.shard_of, [*self.factors])
        self._constants = list(read_as_stored(source.constants, SHARD_BYTES))

    def backward(self, batches: Sequence[MicroBatch], head_function: HeadFunction) -> float:
        """Sum the gradients of all micro-batches on all ranks. Returns their norm."""
        for module in self._all_modules:
            module.zero_grad_buffer()
        self.optimizer.zero_grad()
        features = features_of(batches, self.tower, self.ranks)
        if self._tower_trainer:  # in float32, as the micro-batches add up their gradients here
            features = {image: each.to(torch.float32, copy=True).requires_grad_() for image, each in features.items()}
        with torch.enable_grad():
            self.run(batches, head_function, features=features)
        if self._tower_trainer:
            self._tower_trainer.backward(features)
        return self.optimizer.gradient_norm()

    def step(self, lr: float, gradient_norm: float) -> None:
        assert math.isfinite(gradient_norm)
        self.optimizer.step(lr, gradient_norm)
        self.updates += 1
        if self._reduction.overlap_param_gather:  # no forward hook waits for the tower's
            for module in self._tower_modules:
                module.start_param_sync(force_sync=True)
        if self._tower_trainer:
            self.tower.forget()

    def weights(
        self, destinations: Sequence[int], bucket_bytes: int, by_stage: bool = False, form: Form = "merged"
    ) -> Iterator[Bucket]:
        """Stream the weights to `destinations`, or with `by_stage` only their stage's. Every rank must exhaust it."""
        if self._reduction.overlap_param_gather:  # or it would wait for the next forward pass
            self.gather_parameters()
        route = self._dtype, destinations, bucket_bytes, by_stage
        if form == "adapter":
            return self._gatherer.stream(self.factors, *route)
        packed = (pair for layer in self.layers for pair in layer.packed_weights())
        quantized = {name: PackedShard(weight, self.shards[name], self._kernels) for name, weight in packed}
        buckets = self._base_gatherer.stream(self.base | quantized, *route)
        if self.adapter and form == "merged":
            buckets = merged(buckets, self.adapter, on_host(self._gatherer.stream(self.factors, *route)).__getitem__)
        if self.ranks.rank not in destinations or (by_stage and self.ranks.place.pipeline > 0):
            return buckets
        return chain(buckets, (each.to(self.ranks.device) for each in self._constants))

    def whole_weights(self) -> WholeWeights | None:
        """Return the parameters themselves, or None unless each rank holds the whole model."""
        if not is_whole(self.model, self.ranks.layout):
            return None
        if self._reduction.overlap_param_gather:
            self.gather_parameters()
        prefix = self.model.layer_prefix
        frozen = {prefix(layer.index) + name: each for layer in self.layers for name, each in layer.constants.items()}
        return WholeWeights(self.parameters, frozen | (self.base if self.adapter else {}))

    def gradients(self, destinations: Sequence[int], bucket_bytes: int) -> Iterator[Bucket]:
        """After `backward`, stream the gradients that the optimizer would use, before clipping."""
        return self._gatherer.stream(self.complete_gradients(), torch.float32, destinations, bucket_bytes)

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
        if self._reduction.use_distributed_optimizer:
            for module in self._all_modules:
                module.start_param_sync(force_sync=True)

    def holds_first_copy(self, name: str) -> bool:
        """Return False where an earlier rank's optimizer updates the same elements of the same weights."""
        tied_copy = self.model.tied and name == HEAD
        data_copy = not self._reduction.use_distributed_optimizer and self._replicas_of(name).rank() > 0
        return not (tied_copy or self._is_tensor_copy(name) or data_copy)

    def _freeze_base(self, keeps_initial: bool) -> None:
        """Freeze the model's own weights, so that Megatron gives them no gradient buffers or optimizer state."""
        for parameter in self.base.values():
            parameter.requires_grad_(False)
        if keeps_initial:
            for layer in self.layers:
                layer.keep_initial_factors()

    def _is_tensor_copy(self, name: str) -> bool:
        shard, layout = self.shards[name], self.ranks.layout
        copies = layout.expert_tensor if shard.role.is_expert_sharded else layout.tensor
        return shard.dim is None and self.ranks.rank % copies > 0

    def _head_input(self, batch: MicroBatch, hidden: torch.Tensor) -> HeadInput:
        if self.adapter:
            return super()._head_input(batch, hidden)
        weight = self.chunks[-1].head_weight
        if self._reduction.overlap_grad_reduce:
            hidden = mark_gradient_ready(hidden, weight)
        return replace(super()._head_input(batch, hidden), weight_grad=gradient_buffer(weight))

    def _replicas_of(self, name: str) -> dist.ProcessGroup:
        """The ranks over which a parameter's gradient is summed."""
        if getattr(self.parameters[name], "allreduce", True):
            return parallel_state.get_data_parallel_group(with_context_parallel=True)
        return parallel_state.get_expert_data_parallel_group()


def _finalize_gradients(
    partial_sums: dict[Role, list[Any]], modules: list[Any], token_count: torch.Tensor, **options: Any
) -> None:
    # Megatron would divide by the token count. The reducer's weights already hold the whole denominator.
    finalize_model_grads(modules, None, **options)
    for role, parameters in partial_sums.items():
        if parameters and (group := _SUMMED_OVER[role]()).size() > 1:
            shares = [gradient_buffer(parameter).view(-1) for parameter in parameters]
            dist.all_reduce(sums := torch.cat(shares), group=group)
            torch._foreach_copy_(shares, sums.split(list(map(len, shares))))
