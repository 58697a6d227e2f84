"""Where a config would run, and whether it fits there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch

from megatron_grpo.config import Config
from megatron_grpo.config.sections.slurm import SlurmConfig
from megatron_grpo.engines.vllm.launch.command import FIRST_DIRECT_RELEASE, can_reload_directly, installed_release
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.planning.fit import check_fit
from megatron_grpo.models.planning.memory import Models, StageMemory, estimate_memory, fit_budget, sampling_memory
from megatron_grpo.models.planning.servers import layerwise_reload_memory, server_memory
from megatron_grpo.parallel.free_memory import USABLE_SHARE, host_total
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.placement import has_server_gpus, place

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """The hardware that a plan is for."""

    layout: Layout
    is_here: bool
    is_job: bool  # `slurm:` has placed the ranks
    on_gpu: bool
    gpu_gib: float | None  # None on CPU, or where nothing says
    server_gpus: int | None = None  # that only generate; None where nothing says

    @classmethod
    def find(cls, config: Config, world_size: int | None, gpu_gib: float | None) -> Self:
        """`world_size` counts the trainer's ranks, or else all the GPUs with vLLM's among them."""
        slurm, default = config.slurm, SlurmConfig()
        is_here = world_size is None and gpu_gib is None and slurm == default
        on_gpu = gpu_gib is not None or torch.cuda.is_available()
        if is_here and on_gpu:
            gpu_gib = torch.cuda.get_device_properties(0).total_memory / GIB
        sizes = ("nodes", "gpus_per_node", "ranks_per_node", "vllm_nodes")
        if any(getattr(slurm, key) != getattr(default, key) for key in sizes):
            gpus = slurm.nodes * slurm.gpus_per_node
            try:
                layout = place(config, slurm.nodes, slurm.gpus_per_node).layout
                if world_size in (None, gpus, layout.world_size):
                    server_gpus = gpus - layout.world_size if gpus and has_server_gpus(config) else None
                    return cls(layout, False, True, gpus > 0, gpu_gib, server_gpus)
            except InputError:
                if world_size in (None, gpus):
                    raise
        layout = Layout.resolve(config.parallel)
        if config.parallel.data and has_server_gpus(config) and (spare := (world_size or 0) - layout.world_size) > 0:
            return cls(layout, False, False, on_gpu, gpu_gib, spare)
        return cls(Layout.resolve(config.parallel, world_size), is_here, False, on_gpu, gpu_gib)


@dataclass(frozen=True)
class Need:
    holder: str
    gib: float
    room_gib: float | None  # None where it is not known
    room: str  # what `room_gib` is

    @property
    def fits(self) -> bool:
        return self.room_gib is None or self.gib <= self.room_gib


@dataclass(frozen=True)
class MemoryPlan:
    config: Config
    model: Architecture
    target: Hardware
    prompt_tokens: int
    adapter: Adapter | None = None
    frozen: Mapping[str, Architecture] = field(default_factory=dict)  # see `Models`

    def __post_init__(self) -> None:
        check_fit(self.model, self.config.parallel, self.frozen)
        vllm, gpus = self.config.vllm, self.target.server_gpus
        heads = math.gcd(*(layer.mixer.heads for layer in self.model.kinds))
        if self.starts_servers and heads % vllm.tensor != 0:
            raise InputError(f"vllm.tensor={vllm.tensor} must divide the model's {heads} attention heads")
        if gpus is not None and gpus < (needed := vllm.tensor * (vllm.servers or 1)):
            raise InputError(f"vLLM needs {needed} GPU(s), and the trainer leaves {gpus}")

    @cached_property
    def fitted(self) -> Config:
        """The config with the `micro_batch_tokens` that a run would choose on the target."""
        target = self.target
        if not (target.on_gpu and target.gpu_gib):
            return self.config
        return fit_budget(self._models, self.config, target.layout, target.gpu_gib * GIB * USABLE_SHARE)

    @cached_property
    def stages(self) -> list[StageMemory]:
        return estimate_memory(self._models, self.fitted, self.target.layout, self.target.on_gpu, self.prompt_tokens)

    @property
    def trainer(self) -> Need:
        target, stages = self.target, self.stages
        if not target.on_gpu and target.is_here:  # its ranks share this machine's memory
            ranks = target.layout.world_size // len(stages)
            size = sum((stage.total + stage.host - stage.engine) * ranks for stage in stages)
            return _on_this_machine("The trainer", size + stages[0].engine * target.layout.data)
        # A colocated server wakes to take the new weights while the trainer's state is still there.
        woken = self._server[0] + self._held_in_a_sync if self.config.colocated and target.on_gpu else 0
        size = max(max(stage.total, stage.total - stage.in_a_pass + woken) for stage in stages)
        return self._on_a_gpu("A rank", size, USABLE_SHARE, "we plan with")

    @property
    def least_for_the_engine(self) -> Need:
        size = sampling_memory(self.model, self.config, self.prompt_tokens)
        return self._on_a_gpu("The embedded engine", size, USABLE_SHARE, "we plan with")

    def least_on(self, ranks: int) -> Need:
        """Return what no layout of so many ranks goes below: an even share of the weights and the gradients."""
        (lone,) = estimate_memory(self._models, self.config, Layout(), True, self.prompt_tokens)
        return self._on_a_gpu("A rank", (lone.weights + lone.gradients) // ranks, USABLE_SHARE, "we plan with")

    @property
    def host_bytes(self) -> int:
        """The most pinned memory that a rank takes."""
        return max(stage.host for stage in self.stages)

    @property
    def host(self) -> Need | None:
        """Only this machine's memory is known."""
        if not (self.target.on_gpu and self.target.is_here and self.host_bytes):
            return None
        ranks = self.target.layout.world_size // len(self.stages)
        return _on_this_machine("What the ranks offload", ranks * sum(stage.host for stage in self.stages))

    @property
    def server(self) -> Need | None:
        if not (self.starts_servers and self.target.on_gpu):
            return None
        holder = "A GPU of a vLLM server, with the cache for one sequence,"
        return self._on_a_gpu(holder, sum(self._server), self.config.vllm.expected_share, "it takes")

    @property
    def sync(self) -> Need | None:
        """A server fills its share with the cache. A colocated one has none while it syncs."""
        if not (self.server and self._held_in_a_sync) or self.config.colocated:
            return None
        holder = "A sync, in which this server holds whole layers of experts,"
        return self._on_a_gpu(
            holder, self._held_in_a_sync, 1 - self.config.vllm.started_share, "vllm.memory_share leaves"
        )

    @property
    def layerwise_bytes(self) -> int:
        """What a sync takes on a server's GPU, unless that reloads directly."""
        return layerwise_reload_memory(self.model, self.config, self.target.layout.pipeline)

    @cached_property
    def reloads_directly(self) -> bool:
        """Where vLLM is not installed, the plan is for a recent release."""
        release = installed_release(self.config.vllm) or FIRST_DIRECT_RELEASE
        return release >= FIRST_DIRECT_RELEASE and can_reload_directly(self.config.vllm)

    @property
    def needs(self) -> list[Need]:
        return [need for need in (self.trainer, self.host, self.server, self.sync) if need]

    @property
    def starts_servers(self) -> bool:
        return self.config.engine == "vllm" and not self.config.vllm.urls

    @property
    def _models(self) -> Models:
        return Models(self.model, self.adapter, self.frozen)

    @property
    def _server(self) -> tuple[int, int]:
        return server_memory(self.model, self.config, self.prompt_tokens)

    @property
    def _held_in_a_sync(self) -> int:
        return 0 if self.reloads_directly else self.layerwise_bytes

    def _on_a_gpu(self, holder: str, size: int, share: float, reason: str) -> Need:
        gpu_gib = self.target.gpu_gib
        return Need(holder, size / GIB, gpu_gib and gpu_gib * share, f"the {share:.0%} of a GPU that {reason}")


def _on_this_machine(holder: str, size: int) -> Need:
    return Need(holder, size / GIB, host_total() / GIB, "this machine's memory")
