"""Choose the best checkpoint by `checkpoint.best`. Only the first rank does."""

import logging
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_grpo.checkpoint.best import BEST, Best
from megatron_grpo.checkpoint.manifest import folder_name, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.config.base import did_you_mean
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.evaluation import metric_names, named_metrics
from megatron_grpo.session.folder import RunFolder

logger = logging.getLogger(__name__)


def check_best_metric(config: Config, sets: Iterable[str]) -> None:
    """Refuse a name that no evaluation of these sets can give, and a `best.json` that is not ours."""
    if not (metric := config.checkpoint.best):
        return
    prefixes = [f"eval/{name}/" for name in sets]
    if not prefixes:
        raise InputError("checkpoint.best needs an evaluation set: set data.eval or data.eval_split")
    known = [prefix + name for prefix in prefixes for name in metric_names(config)]
    # What rewards log, and what is counted for each source, shows only in an evaluation's result.
    open_ended = ["source/", *(f"logged/{name}/" for name in config.reward_weights)]
    if metric not in known and not any(metric.startswith(prefix + name) for prefix in prefixes for name in open_ended):
        raise InputError(
            f"checkpoint.best is {metric!r}, but the evaluations give {', '.join(known)}{did_you_mean(metric, known)}"
        )
    if "/pass@" in metric and not config.eval.pass_on and _sums_rewards(config):
        raise InputError(
            f"checkpoint.best is {metric}, and a format reward alone could reach the sum that passes; "
            "name the reward that decides in eval.pass_on"
        )
    if not config.eval.every:
        logger.warning("checkpoint.best has only the last step to choose; set eval.every")
    checkpoints = RunFolder(config.output_dir).checkpoints
    if os.path.lexists(checkpoints / BEST) and not Best.read(checkpoints):
        raise InputError(f"{checkpoints / BEST} is not a run's, and checkpoint.best would write there; move it away")


def _sums_rewards(config: Config) -> bool:
    sources = [*config.data.mixture, *config.data.eval_sets, None]
    return any(sum(reward.covers(name) for reward in config.rewards if reward.weight) > 1 for name in sources)


class BestChoice:
    def __init__(self, config: Config, folder: RunFolder, stage_began: int) -> None:
        """Made once the logs are cut back to the step that the launch starts from.

        An evaluation may have been logged but not yet marked, the metric may be new, or the best may be gone. So the
        choice is made again among the checkpoints that exist. Without `checkpoint.best`, the marked one stays.
        """
        self._metric, self._mode = config.checkpoint.best, config.checkpoint.best_mode
        self._checkpoints = folder.checkpoints
        is_split = config.data.eval_split and (self._metric or "").startswith("eval/held_out/")
        self._after = stage_began if is_split else 0  # an earlier stage held out other rows
        saved = {each.step for _, each in readable_checkpoints(folder.checkpoints) if each.step > self._after}
        marked = Best.read(folder.checkpoints)
        self.record = marked if marked and marked.step in saved else None
        for result in folder.read_evaluations():
            if result["step"] in saved:
                self._enter(result["step"], named_metrics(result))
        if self.record and self.record != marked:
            self.record.write(folder.checkpoints)
        elif marked and not self.record:
            (folder.checkpoints / BEST).unlink()

    def __str__(self) -> str:
        assert self.record
        return f"{self.record.folder(self._checkpoints)}, with {self.record.metric} {self.record.value:.4g}"

    def consider(self, step: int, results: Iterable[Mapping[str, Any]]) -> Best | None:
        """The new best, if this evaluation is it. The model before step 1 has no checkpoint, and is never the best."""
        metrics = {key: value for result in results for key, value in named_metrics(result).items()}
        if self._metric and self._metric not in metrics:
            logger.warning("checkpoint.best: this evaluation has no %s, only %s", self._metric, ", ".join(metrics))
        if step <= self._after or not self._enter(step, metrics):
            return None
        logger.info("the best checkpoint so far is %s", self)
        return self.record

    def _enter(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record an evaluation, and return whether it is the new best."""
        if not self._metric or not math.isfinite(value := metrics.get(self._metric, math.nan)):
            return False
        candidate = Best(checkpoint=folder_name(step), step=step, metric=self._metric, mode=self._mode, value=value)
        if is_better := candidate.beats(self.record):
            self.record = candidate
        return is_better
