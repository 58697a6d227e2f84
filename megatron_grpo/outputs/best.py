"""Choose the best checkpoint by `checkpoint.best`, so that none gains by the episodes that its evaluation lost."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_grpo.checkpoint.best import BEST, Best, Mode
from megatron_grpo.checkpoint.manifest import folder_name, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.errors import InputError
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.rollout.evaluation import fingerprint_conditions, metric_names, named_metrics
from megatron_grpo.rollout.summary import Tally

logger = logging.getLogger(__name__)

Result = Mapping[str, Any]
_COUNT = re.compile(r"unscored|(reward|engine|agent)_failures")


class _Metric(NamedTuple):
    name: str  # eval/SET/KEY
    set_name: str
    key: str
    mode: Mode


def check_best_metric(config: Config, sets: Mapping[str, PromptSet], loss_only_sets: Sequence[str]) -> None:
    """Refuse a name that no evaluation of these sets can give, and a `best.json` that is not ours."""
    if not config.checkpoint.best:
        return
    if not sets:
        raise InputError("checkpoint.best needs an evaluation set: set data.eval or data.eval_split")
    metric = _find_metric(config, sets)
    if metric.set_name in loss_only_sets and metric.key != "loss":
        raise InputError(f"checkpoint.best is {metric.name}, but that set gives only its loss")
    if metric.key.startswith("pass@") and not config.eval.pass_on and _sums_rewards(config):
        raise InputError(
            f"checkpoint.best is {metric.name}, and a format reward alone could reach the sum that passes; "
            "name the reward that decides in eval.pass_on"
        )
    if metric.mode == "max" and natural_mode(metric.key, config.reward_weights) == "min":
        logger.warning("checkpoint.best_mode=max keeps the checkpoint with the highest %s, the worst one", metric.key)
    if not config.eval.every:
        logger.warning("checkpoint.best has only the last step to choose; set eval.every")
    checkpoints = RunFolder(config.output_dir).checkpoints
    if os.path.lexists(checkpoints / BEST) and not Best.read(checkpoints):
        raise InputError(f"{checkpoints / BEST} is not a run's, and checkpoint.best would write there; move it away")


def _find_metric(config: Config, sets: Mapping[str, PromptSet]) -> _Metric:
    metric = config.checkpoint.best or ""
    known = {name: metric_names(config, name, prompts) for name, prompts in sets.items()}
    for name in sets:
        # What a reward logs, and an agent's roles, show only in an evaluation's result.
        later = [f"logged/{reward}/" for reward in config.reward_weights] + ["role/"] * bool(config.agents)
        if metric in known[name] or metric.startswith(tuple(f"eval/{name}/{each}" for each in later)):
            key = metric.removeprefix(f"eval/{name}/")
            if mode := config.checkpoint.best_mode or natural_mode(key, config.reward_weights):
                return _Metric(metric, name, key, mode)
            raise InputError(f"checkpoint.best is {metric}, which may be wanted high or low; set checkpoint.best_mode")
    raise InputError(_describe_unknown(metric, [each for names in known.values() for each in names]))


def _describe_unknown(metric: str, known: list[str]) -> str:
    return f"checkpoint.best is {metric!r}, but the evaluations give {', '.join(known)}{did_you_mean(metric, known)}"


def _sums_rewards(config: Config) -> bool:
    sources = [*config.data.mixture, *config.data.eval_sets, None]
    return any(sum(reward.covers(name) for reward in config.rewards if reward.weight) > 1 for name in sources)


class BestChoice:
    def __init__(self, config: Config, folder: RunFolder, sets: Mapping[str, PromptSet], stage_began: int) -> None:
        """The first rank makes it, once the logs are cut back to the step that the launch starts from.

        An evaluation may have been logged but not yet marked, the metric may be new, or the best may be gone. So the
        choice is made again among the checkpoints that exist. Without `checkpoint.best`, the marked one stays.
        """
        self._checkpoints = folder.checkpoints
        self._metric = metric = _find_metric(config, sets) if config.checkpoint.best and sets else None
        saved = {each.step for _, each in readable_checkpoints(folder.checkpoints)}
        marked = Best.read(folder.checkpoints)
        self.record = marked if marked and marked.step in saved else None
        self._after = 0
        self._results: list[Result] = []  # those that can be compared with this launch's
        if metric:
            conditions = fingerprint_conditions(config, metric.set_name, sets[metric.set_name])
            if config.data.eval_split and metric.set_name == "held_out":
                self._after = stage_began  # an earlier stage held out other rows
            first = self._after + 1 if self._after else 0
            of_set = [result for result in folder.read_evaluations() if result["set"] == metric.set_name]
            self._results = [r for r in of_set if r["step"] >= first and r.get("conditions", conditions) == conditions]
            incomparable = {result["step"] for result in of_set} - {result["step"] for result in self._results}
            if self.record and (self.record.step <= stage_began or self.record.step in incomparable):
                mark = self.record.keep_for_good(folder.checkpoints)
                logger.info("the earlier best checkpoint is kept for as long as %s is there", mark)
                self.record = None
            self.record = self._choose(saved) or self.record
        if self.record and self.record != marked:
            self.record.write(folder.checkpoints)
        elif marked and not self.record:
            (folder.checkpoints / BEST).unlink()

    def __str__(self) -> str:
        assert self.record
        lost = sum(result.get("unscored", 0) for result in self._results if result["step"] == self.record.step)
        text = f"{self.record.folder(self._checkpoints)}, with {self.record.metric} {self.record.value:.4g}"
        return f"{text} and {lost} unscored" if lost else text

    def find_problem(self, results: Sequence[Result]) -> str | None:
        """What is wrong with a metric that neither this evaluation nor an earlier one has given."""
        if not (metric := self._metric):
            return None
        (result,) = (each for each in results if each["set"] == metric.set_name)
        if result.get("reward") is None or any(metric.key in each for each in (result, *self._results)):
            return None
        known = list(named_metrics(result))
        return f"{_describe_unknown(metric.name, known)}. A reward must log it from the first evaluation on"

    def consider(self, step: int, results: Sequence[Result]) -> Best | None:
        """The new best, if this evaluation is it. The model before step 1 has no checkpoint, and is never the best."""
        if not (metric := self._metric):
            return None
        self._results += [result for result in results if result["set"] == metric.set_name]
        if self._results[-1].get(metric.key) is None:
            logger.warning("checkpoint.best: this evaluation has no %s, and does not count", metric.name)
        best = self._choose({step, self.record.step if self.record else step}) if step > self._after else None
        if not best or best.step != step:
            return None
        self.record = best
        logger.info("the best checkpoint so far is %s", self)
        return best

    def _choose(self, steps: set[int]) -> Best | None:
        metric = self._metric
        assert metric
        if (step := choose_step(self._results, steps, metric.key, metric.mode)) is None:
            return None
        value = {result["step"]: result for result in self._results}[step][metric.key]
        return Best(checkpoint=folder_name(step), step=step, metric=metric.name, mode=metric.mode, value=value)


def natural_mode(key: str, weights: Mapping[str, float]) -> Mode | None:
    """Which way a key of an evaluation is better. None for one that may be wanted either way, such as a length."""
    key = re.sub(r"^(source|role)/[^/]+/", "", key)
    if key.startswith("reward/"):
        return "min" if weights.get(key.removeprefix("reward/"), 0) < 0 else "max"
    if key == "reward" or key.startswith(("pass@", "logged/")):
        return "max"
    return "min" if key in ("loss", "teacher_kl", "truncated", "tool_failures") or _COUNT.fullmatch(key) else None


def choose_step(results: Sequence[Mapping[str, Any]], steps: set[int], key: str, mode: Mode) -> int | None:
    """The best of `steps`. All of the `results` tell how bad a missing episode may have been."""
    tallies = {result["step"]: tally for result in results if (tally := _tally(result, key))}
    if not (candidates := steps & tallies.keys()):
        return None
    lowest, highest = min(each.lowest for each in tallies.values()), max(each.highest for each in tallies.values())
    # Where 0 is no floor, nothing bounds the missing values. Placed beyond the worst by the whole range, they keep
    # an evaluation that lost half of its episodes behind any that lost none.
    if mode == "min":
        sign, worst = -1, highest + (highest - lowest)
    else:
        sign, worst = 1, 0.0 if lowest >= 0 else lowest - (highest - lowest)

    def merit(step: int) -> tuple[float, int, int]:
        value = float(f"{tallies[step].with_missing_at(worst):.12g}")  # so that rounding decides no tie
        return sign * value, -tallies[step].missing, -step

    return max(candidates, key=merit)


def _tally(result: Mapping[str, Any], key: str) -> Tally | None:
    if not isinstance(value := result.get(key), int | float) or not math.isfinite(value):
        return None
    if key in result.get("tallies", {}):
        return Tally(**result["tallies"][key])
    if key == "loss":
        return Tally(value, value, value, result["prompts"], 0)
    # A pass rate and a count of failures have the lost episodes in them. Any other figure left them out.
    is_whole = key.startswith("pass@") or _COUNT.fullmatch(key)
    missing = 0 if is_whole else result["unscored"]
    return Tally(value, value, value, result["prompts"] * result["samples"] - missing, missing)
