"""Build the parts that sample and train, for `train`, `eval` and `verify`. Everything here is collective."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from megatron_grpo.config import Config
from megatron_grpo.engines.base import Engine, EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.errors import InputError
from megatron_grpo.learner.scoring import score_tokens
from megatron_grpo.models import ModelSource
from megatron_grpo.models.choices import routed_by_sampler
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.groups import GroupRunner
from megatron_grpo.rollout.task import Task
from megatron_grpo.serving.probe import Prober
from megatron_grpo.serving.service import Serving
from megatron_grpo.serving.teacher_servers import TEXT_ONLY, TeacherServers

if TYPE_CHECKING:
    from megatron_grpo.learner.learner import Learner


class Assembly:
    """What it builds lasts until `stack` is closed.

    Start serving before the learner is built, as a colocated server needs an empty device to start.
    """

    def __init__(self, config: Config, source: ModelSource, ranks: Ranks, stack: ExitStack) -> None:
        self._config, self._source, self._ranks, self._stack = config, source, ranks, stack
        self.dtype = resolve_dtype(config.model.dtype, ranks.device)
        self._tower = Tower(source, config.data.processor_kwargs, self.dtype, ranks.device)

    def serving(self, max_tokens: int, recovers: bool = True) -> Serving:
        """With an engine on each leader. With `recovers`, whoever waits for samples must call `Serving.revive`."""
        engine = None
        if self._ranks.is_leader:
            engine = self._stack.enter_context(closing(self._engine(max_tokens, recovers)))
        return self._stack.enter_context(closing(Serving(self._config, self._ranks, engine)))

    def sampling(self, task: Task | None) -> tuple[Serving, GroupRunner | None]:
        """Only the leaders have a `task`, and get a runner of its episodes."""
        annotate = self._teacher_servers(task).annotate if task and self._config.teacher.urls else None
        serving = self.serving(task.max_tokens if task else 0)
        if not (task and serving.engine):
            return serving, None
        return serving, GroupRunner(serving.engine, task, self._config.seed, annotate)

    def learner(self, frozen: Mapping[str, ModelSource]) -> Learner:
        # Megatron takes seconds to import, and `eval` may need none of it.
        from megatron_grpo.backend.groups import megatron_groups
        from megatron_grpo.learner.learner import Learner

        self._stack.enter_context(megatron_groups(self._ranks, self._config.parallel.virtual_pipeline))
        return Learner(self._config, self._source, self._ranks, self.dtype, frozen, self._tower)

    def prober(self, learner: Learner, task: Task | None) -> Prober:
        score = partial(score_tokens, learner.policy, learner.config)
        if not task:
            return Prober(self._config, self._ranks, [], frozenset(), score)
        sampled = next(iter(task.data.eval.values())) if task.demonstrator else task.data.train
        return Prober(self._config, self._ranks, task.codec.encode(sampled[0]), task.codec.stop_ids, score)

    def _teacher_servers(self, task: Task) -> TeacherServers:
        config, ranks = self._config, self._ranks
        if task.data.has_images:
            raise InputError(TEXT_ONLY)
        servers = TeacherServers(config.teacher.urls, config.vllm, ranks.layout.data, warns=ranks.is_first)
        self._stack.callback(servers.close)
        servers.connect(self._source.architecture.vocab_size, task.max_tokens, task.codec if ranks.is_first else None)
        return servers

    def _engine(self, max_tokens: int, recovers: bool) -> Engine:
        config, source, ranks = self._config, self._source, self._ranks
        context = EngineContext(
            model_folder=source.folder,
            shapes=source.architecture.streamed(),
            dtype=self.dtype,
            device=ranks.device,
            max_tokens=max_tokens,
            leader_index=ranks.place.data,
            leader_count=ranks.layout.data,
            gather=ranks.gather_among_leaders,
            routed=routed_by_sampler(source.architecture, config.algorithm.router_replay),
            adapter=source.adapter,
            described_in=source.described_in,
            recovers=recovers,
            tower=self._tower,
            quantized=source if source.architecture.quantization else None,
        )
        if config.rollout.engine == "vllm":
            from megatron_grpo.engines.vllm import VllmEngine

            return VllmEngine(config, context)
        return EmbeddedEngine(
            source.architecture, context, config.rollout, config.train.kernels, config.model.float32_logits
        )
