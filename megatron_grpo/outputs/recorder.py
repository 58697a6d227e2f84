"""Write down and show each step and evaluation."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.config import Config
from megatron_grpo.learner.diagnostics import StepResult
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.evaluation import named_metrics
from megatron_grpo.rollout.summary import summarize_step
from megatron_grpo.telemetry.console import say
from megatron_grpo.telemetry.loggers import open_loggers
from megatron_grpo.telemetry.progress import Progress, describe_evaluation, describe_sample
from megatron_grpo.telemetry.utilization import peak_flops, peak_memory_bytes


class Recorder:
    """On every rank; the first does the writing."""

    def __init__(self, config: Config, ranks: Ranks, folder: RunFolder, done: int) -> None:
        self._config, self._ranks, self._folder = config, ranks, folder
        self._loggers = open_loggers(config, done) if ranks.is_first else []
        self._progress = Progress(done, config.train.steps) if ranks.is_first else None
        self.start_clock()

    def start_clock(self) -> None:
        self._ranks.monitor.seconds.clear()
        self._since = time.monotonic()

    def step(self, step: int, rollouts: Rollouts, result: StepResult, extra: Mapping[str, float]) -> dict[str, Any]:
        """Collective; the first rank gets the metrics.

        Their times cover all since the last step's record, so they include an evaluation or a save.
        """
        peak_memory = self._ranks.max(peak_memory_bytes(self._ranks.device))
        sample = self._sample(step, rollouts)
        if self._progress is None:
            return {}
        seconds = time.monotonic() - self._since
        metrics = {
            "step": step,
            **summarize_step(step, rollouts, self._config),
            **extra,
            **result.metrics,
            "tokens_per_second": sum(episode.completion_tokens for episode in rollouts.episodes) / seconds,
            **self._utilization(result.flops),
            "peak_memory_gib": peak_memory / 2**30,
            **{f"time/{phase}": spent for phase, spent in self._ranks.monitor.seconds.items()},
            "time/step": seconds,
        }
        self.start_clock()
        self._folder.append("metrics.jsonl", metrics)
        self._log(step, metrics)
        self._progress.step(metrics, dict.fromkeys(name for each in rollouts.episodes for name in each.score.parts))
        if sample:
            say(sample)
        return metrics

    def evaluations(self, results: Sequence[Mapping[str, Any]]) -> None:
        for result in results:
            if self._progress:
                self._folder.append("eval.jsonl", result)
                self._log(result["step"], named_metrics(result))
                when = f"after step {result['step']}" if result["step"] else "before training"
                say(f"{when}, {describe_evaluation(result)}")

    def close(self) -> None:
        while self._loggers:
            self._loggers.pop().close()
        if self._progress:
            self._progress.close()

    def _sample(self, step: int, rollouts: Rollouts) -> str | None:
        """The step's first episode, if one is due. The leader that holds it cuts it down before it is sent."""
        every = self._config.logging.sample_every
        if not (every and step % every == 0 and self._ranks.is_leader):
            return None
        text = describe_sample(step, rollouts.held[0][0]) if 0 in rollouts.held else None
        return next(filter(None, self._ranks.gather_among_leaders(text)), None)

    def _utilization(self, flops: float) -> dict[str, float]:
        ranks = self._ranks
        rate = flops / ranks.monitor.seconds["train"] / ranks.layout.world_size
        peak = peak_flops(ranks.device, resolve_dtype(self._config.model.dtype, ranks.device))
        return {"tflops_per_second": rate / 1e12} | ({"mfu": rate / peak} if peak else {})

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        for logger in self._loggers:
            logger.log(step, values)
