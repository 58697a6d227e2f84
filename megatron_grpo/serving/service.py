"""Keep the leaders' engines awake and on the right weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Protocol

import torch

from megatron_grpo.config import Config
from megatron_grpo.engines.base import Engine, Probe
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.serving.probe import Prober
from megatron_grpo.serving.weights import WeightStream, WeightSync
from megatron_grpo.sync.buckets import WholeWeights


class DeviceOwner(Protocol):
    """What an engine needs of the learner whose device it shares."""

    def planned_bytes(self, prompt_tokens: int) -> int: ...

    def whole_weights(self) -> WholeWeights | None:
        """Collective."""

    def making_room(self) -> AbstractContextManager[None]: ...


def _never() -> bool:
    return False


class Serving:
    """On every rank, though only leaders have an engine. Every method is collective."""

    def __init__(self, config: Config, ranks: Ranks, engine: Engine | None) -> None:
        self._config, self._ranks, self.engine = config, ranks, engine
        self._weight_sync = WeightSync(ranks, engine, config.rollout)
        self._version: int | None = None
        self._weights: WeightStream | None = None
        self._trainer: DeviceOwner | None = None
        self._embedded = engine if isinstance(engine, EmbeddedEngine) else None
        self._prober: Prober | None = None
        self._probes: list[Probe] = []  # that the trainer has yet to check
        self._room = ExitStack()  # what the trainer has freed for the engine
        if config.colocated:
            self._on_leaders(lambda engine: engine.release())

    def connect(self, weights: WeightStream, trainer: DeviceOwner | None = None, prober: Prober | None = None) -> None:
        """The trainer is built after the engine, because a colocated server needs an empty device to start."""
        self._weights, self._trainer, self._prober = weights, trainer, prober
        if self._embedded and self._config.rollout.lag:
            prompt_tokens = max(self._embedded.max_tokens - self._config.longest_completion, 0)
            self._embedded.run_beside_training(trainer.planned_bytes(prompt_tokens) if trainer else 0)

    @contextmanager
    def sampling_at(self, version: int, is_stopping: Callable[[], bool] = _never) -> Iterator[None]:
        """Inside, engines generate with the trainer's weights, which are those after `version` steps.

        Once the caller `is_stopping` on this rank, no lost server is started again.
        """
        is_new, colocated = version != self._version, self._config.colocated
        embedded = None if self._config.rollout.lag else self._embedded  # if it takes turns with training
        self._update(version, is_stopping)
        with self._room:
            if colocated or embedded:
                self._make_room()
            with self._ranks.monitor.phase("sync"):
                self._probes = self._prober.take(self.engine, version) if self._prober and is_new else []
            with self.waiting():
                yield
            if embedded:
                embedded.free_cache()
            if colocated:
                self._on_leaders(lambda engine: engine.release())
                self._version = None  # a sleeping server drops its weights
        if self._probes and self._prober:  # only now, as a colocated trainer was off its device
            with self._ranks.monitor.phase("sync"):
                self._prober.check(self._probes, version)

    def revive(self, version: int, is_stopping: Callable[[], bool] = _never) -> None:
        """Whoever waits for samples calls this often. If the last server is lost, requests wait for it.

        The trainer's weights are those after `version` steps.
        """
        config, ranks = self._config, self._ranks
        if config.rollout.engine != "vllm":
            return
        if not ranks.max(bool(self.engine and self.engine.is_down)) or ranks.max(is_stopping()):
            return
        if config.colocated:
            self._on_leaders(lambda engine: engine.release())
            self._room.close()
        self._sync(version, is_stopping)
        if config.colocated:
            self._make_room()
        if self._prober and (probes := self._prober.take(self.engine, version)):
            if config.colocated:
                self._probes += probes
            else:
                self._prober.check(probes, version)

    def waiting(self) -> AbstractContextManager[None]:
        """Inside, this thread only waits for samples. `sampling_at` includes it."""
        return self._embedded.allowing_captures() if self._embedded and self._config.rollout.lag else nullcontext()

    def hand_over(self, version: int) -> None:
        """Leave the engines awake with the trainer's weights. A colocated trainer cannot be used afterwards."""
        self._update(version)
        if self._config.colocated:
            ExitStack().enter_context(self._offload())  # never undone, as the engine keeps the memory
            self._on_leaders(lambda engine: engine.resume())

    def free_embedded_engine(self) -> None:
        """While nothing is sampled, its memory can serve training or an export. The next sync replaces all anyway."""
        if self._config.rollout.engine == "torch":
            self._on_leaders(lambda engine: engine.release())
            self._version = None

    def close(self) -> None:
        self._weight_sync.close()

    def _offload(self) -> AbstractContextManager[None]:
        return self._trainer.making_room() if self._trainer else nullcontext()

    def _make_room(self) -> None:
        self._room.enter_context(self._offload())
        if self._config.colocated:
            self._on_leaders(lambda engine: engine.resume())

    def _update(self, version: int, is_stopping: Callable[[], bool] = _never) -> None:
        with self._ranks.monitor.phase("sync"):
            if version != self._version:
                self._sync(version, is_stopping)

    def _sync(self, version: int, is_stopping: Callable[[], bool]) -> None:
        assert self._weights
        if self._trainer and self._config.rollout.engine == "torch" and (whole := self._trainer.whole_weights()):
            if self._embedded:
                self._embedded.use_weights(whole, version, copies=self._config.rollout.lag > 0)
            self._version = version
            return
        if self._config.colocated:  # the server wakes into the memory that torch kept from training's activations
            torch.cuda.empty_cache()
            self._ranks.barrier()
        making_room = self._offload if self._config.colocated else nullcontext
        self._version = version if self._weight_sync.run(self._weights, version, making_room, is_stopping) else None

    def _on_leaders(self, action: Callable[[Engine], None]) -> None:
        self._ranks.barrier()
        if self.engine:
            action(self.engine)
        self._ranks.barrier()
