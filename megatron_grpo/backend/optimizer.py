"""Megatron's optimizer, with a gradient norm that does not depend on the layout."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer

from megatron_grpo.backend import workarounds
from megatron_grpo.backend.host_adam import HostAdam, HostSlice, move_to_host
from megatron_grpo.config.sections.training import OptimizerConfig
from megatron_grpo.kernels.layers.accumulation import gradient_buffer
from megatron_grpo.kernels.transfers import freed, storages_of

_NORM_BLOCK = 1 << 22  # elements that are widened to float64 at a time


@dataclass(frozen=True)
class OwnedSlice:
    """The consecutive elements of a flattened parameter that this rank updates."""

    name: str
    elements: range
    master: torch.Tensor  # float32; the parameter's own memory in a float32 run
    state: dict[str, torch.Tensor]  # the optimizer's, for `master`

    def slice_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return these elements of the parameter, or of its gradient."""
        return tensor.detach().view(-1)[self.elements.start : self.elements.stop]


def shards_state(config: OptimizerConfig) -> bool:
    return config.name == "adamw"  # Megatron's distributed optimizer takes only Adam


class Optimizer:
    """Build it after the weights are loaded: it copies its master weights from them."""

    def __init__(
        self,
        config: OptimizerConfig,
        modules: list[Any],
        parameters: Mapping[str, torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
        overlap_gather: bool,
    ) -> None:
        self._config, self._parameters, self._device = config, parameters, device
        settings = MegatronOptimizerConfig(
            optimizer="adam" if config.name == "adamw" else "sgd",
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            sgd_momentum=0.0,
            clip_grad=0.0,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=shards_state(config),
            overlap_param_gather=overlap_gather,
        )
        # Megatron makes the master weights on the device. Until they have left it, they take the gradients' room.
        with freed(storages_of(map(gradient_buffer, parameters.values())) if config.offload else []):
            self._chain = get_megatron_optimizer(settings, modules, use_gloo_process_groups=False)
            self._active = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
            masters = [owned.master for owned in self._owned_on_device()] if config.offload else []
            masters = move_to_host(masters) if masters and dtype != torch.float32 else masters
        for part in self._active:
            for group in part.optimizer.param_groups:
                workarounds.apply_weight_decay(group, config.weight_decay)
                if isinstance(part.optimizer, torch.optim.AdamW):
                    group["fused"] = True  # one pass, and no temporaries
        self._gather_after_step = [] if overlap_gather else modules
        self._host = HostAdam(list(self._slices(masters))) if config.offload else None

    def zero_grad(self) -> None:
        self._chain.zero_grad()

    @torch.no_grad()
    def gradient_norm(self) -> float:
        """Hand the gradients to the master weights, and measure them. Every rank gets the same value.

        Megatron sums squares in float32, with an error that grows with the size of a shard and so with the layout.
        """
        self._chain.prepare_grads()
        total = 0.0
        for part in self._chain.chained_optimizers:
            squares = torch.zeros((), dtype=torch.float64, device=self._device)
            for gradient in workarounds.gradients_for_norm(part):
                for block in gradient.flatten().split(_NORM_BLOCK):
                    squares += torch.linalg.vector_norm(block, dtype=torch.float64).square()
            dist.all_reduce(squares, group=part.get_grad_stats_parallel_group())
            total += squares.item()
        return math.sqrt(total)

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> None:
        limit = self._config.max_grad_norm
        scale = 1.0 if limit is None else limit / (gradient_norm + 1e-6)
        for part in self._active:
            for group in part.optimizer.param_groups:
                group["lr"] = lr
                if scale < 1 and group["params"]:
                    torch._foreach_mul_([master.grad for master in group["params"]], scale)
        if self._host is None:
            self._chain.step_with_ready_grads()
            return
        self._host.step()
        for module in self._gather_after_step:
            module.start_param_sync()

    def owned(self) -> Iterator[OwnedSlice]:
        if self._host is None:
            yield from self._owned_on_device()
            return
        for owned, master, state in zip(self._owned_on_device(), self._host.masters, self._host.states, strict=True):
            yield replace(owned, master=master, state=state)

    def device_tensors(self) -> Iterator[torch.Tensor]:
        if self._host is None:
            for owned in self.owned():
                yield from (owned.master, *owned.state.values())

    def _owned_on_device(self) -> Iterator[OwnedSlice]:
        for part in self._active:
            masters = set(part.get_parameters())
            for name, parameter in self._parameters.items():
                if shards_state(self._config):
                    found = workarounds.owned_elements(part, parameter)
                else:
                    master = getattr(parameter, "main_param", parameter)
                    found = (range(parameter.numel()), master) if master in masters else None
                if found:
                    yield OwnedSlice(name, *found, part.optimizer.state[found[1]])

    def _slices(self, masters: list[torch.Tensor]) -> Iterator[HostSlice]:
        groups = (group for part in self._active for group in part.optimizer.param_groups)
        group_of = {master: group for group in groups for master in group["params"]}
        for owned, master in zip(self._owned_on_device(), masters, strict=True):
            parameter = self._parameters[owned.name]
            weights, gradient = owned.slice_of(parameter), owned.slice_of(gradient_buffer(parameter))
            yield HostSlice(weights, gradient, master, group_of[owned.master])

    def create_state(self, updates: int) -> None:
        """Allocate Adam's moments, for a checkpoint to fill, as they are after `updates` optimizer steps."""
        if self._host:  # it has them from the start
            self._host.updates = updates
            return
        if self._config.name != "adamw":
            return
        for part in self._active:
            for group in part.optimizer.param_groups:
                for master in group["params"]:
                    state = part.optimizer.state[master]
                    state.update(exp_avg=torch.zeros_like(master), exp_avg_sq=torch.zeros_like(master))
                    if isinstance(part.optimizer, torch.optim.AdamW):
                        state["step"] = master.new_tensor(updates)  # one each: Adam adds to it in place
                    else:
                        group["step"] = updates  # where apex's and Transformer Engine's Adam count

    @torch.no_grad()
    def publish_masters(self) -> None:
        """Copy the master weights that this rank owns into the model."""
        for owned in self.owned():
            owned.slice_of(self._parameters[owned.name]).copy_(owned.master.view(-1))
