"""Evaluate the engine's weights on the named sets. Seeds are apart from training's, and the same every time."""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from megatron_grpo.config import Config
from megatron_grpo.credit.teacher import TEACHER_KL
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import AgentCounts, EpisodeHeader, Group, Sampling, Score
from megatron_grpo.rollout.demonstrations import IMAGE_ROWS_AT_ONCE, measure_loss
from megatron_grpo.rollout.groups import Draw, GroupRunner
from megatron_grpo.rollout.kept_groups import KeptGroups, MeasureGroups
from megatron_grpo.rollout.summary import (
    by_attempt,
    cost_keys,
    counted,
    first_failures,
    pass_at_k,
    summarize_episodes,
    tally_means,
)
from megatron_grpo.rollout.task import Task
from megatron_grpo.serving.service import Serving

if TYPE_CHECKING:
    from megatron_grpo.backend.network import Network

logger = logging.getLogger(__name__)

# Metrics of the leaders' groups, which were sampled at that temperature. Collective.
SaveGroup = Callable[[int, Group], None]  # on a leader, with the prompt's place in its set

_EPISODES_AT_ONCE = 65_536  # on a leader; each that waits takes some memory
_POLL_SECONDS = 0.1  # the longest that a leader waits for its own groups before it hears of a stop


class _Stopped(Exception):
    """Raised on all ranks together."""


def is_evaluated(step: int, config: Config) -> bool:
    """Whether the weights are evaluated after so many steps."""
    return step in (0, config.train.steps) or (config.eval.every is not None and step % config.eval.every == 0)


@dataclass(frozen=True)
class Evaluator:
    """On every rank, though only leaders have a `task` and a `runner`. Every method is collective."""

    config: Config
    ranks: Ranks
    task: Task | None
    serving: Serving | None  # if the sets are sampled from
    runner: GroupRunner | None
    step: int
    saving: Callable[[str], AbstractContextManager[SaveGroup]]  # entered with each set's name
    measure_at: Callable[[float], MeasureGroups] | None = None  # a teacher's, for a set's temperature
    policy: Callable[[], "Network"] | None = None  # for the loss of SFT
    must_stop: Callable[[], bool] = lambda: False

    def run(self) -> list[dict[str, Any]] | None:
        """One result for each set, from one version of the weights; or None, once `must_stop` holds on any rank."""
        config, ranks = self.config, self.ranks
        sets = self.task.data.eval if self.task and ranks.is_first else {}
        is_plain = all((each.temperature, each.top_p, each.top_k) == (1, 1, None) for each in map(config.eval_of, sets))
        if config.teacher.is_on and self.step == 0 and not is_plain:
            logger.warning(
                "an evaluation's teacher_kl is the reverse KL only with eval.temperature=1 and no top_p or top_k"
            )
        facts = {
            name: (fingerprint_conditions(config, name, rows), bool(rows[0].demonstration))
            for name, rows in sets.items()
        }
        facts, loss_only = ranks.from_first((facts, self.task.loss_only_sets if self.task else ()))
        results = []
        for name, (conditions, has_loss) in facts.items():
            loss = self._loss(name) if has_loss else {}
            serving = None if name in loss_only else self.serving
            with closing(KeptGroups()) as kept:
                sampled = self._sample(serving, name, kept) if serving and loss is not None else {}
            if loss is None or sampled is None:
                return None
            results.append({"step": self.step, "set": name, **loss, **sampled, "conditions": conditions})
        return results

    def _loss(self, name: str) -> dict[str, float] | None:
        assert self.policy
        with self.ranks.monitor.phase("eval"):
            return measure_loss(self.policy(), self.config, self.task, name, self.must_stop)

    def _sample(self, serving: Serving, name: str, kept: KeptGroups) -> dict[str, Any] | None:
        config, ranks, step, must_stop = self.config, self.ranks, self.step, self.must_stop
        if ranks.max(must_stop()):  # before the sync, as a preemption may have ended the servers
            return None
        settings, headers, groups = config.eval_of(name), [], None
        with (
            serving.sampling_at(step, must_stop),
            ranks.monitor.phase("eval"),
            suppress(_Stopped),
            self.saving(name) as save,
        ):
            with closing(_complete_share(config, ranks, serving, self.runner, name, step, must_stop)) as finished:
                for number, group in finished:
                    save(number, group)
                    headers.append([episode.header() for episode in group])
                    if self.measure_at:
                        kept.add(group)
            groups = [group for share in ranks.from_leaders(headers) for group in share]
        if groups is None:
            return None
        episodes = [episode for group in groups for episode in counted(group)]
        if ranks.is_first:
            for subject, cause in first_failures(episodes).items():
                logger.warning("evaluating %s: %s failed: %s", name, subject, cause)
        with ranks.monitor.phase("eval"):  # only now, as the models beside a colocated server were off their device
            at = self.measure_at
            measured = kept.measure(at(settings.temperature), IMAGE_ROWS_AT_ONCE, ranks) if at else {}
        pass_on = config.eval.pass_on or _only_reward(config, episodes)
        judged = _judged_by(pass_on, config, [[roles[0] for roles in by_attempt(group)] for group in groups])
        return {
            "prompts": len(groups),
            "samples": settings.samples,
            **({"judged_prompts": len(judged)} if len(judged) < len(groups) else {}),
            "pass_on": pass_on,
            **(pass_at_k(judged, config.eval.pass_reward, pass_on) if judged else {}),
            **summarize_episodes(episodes, costs=cost_keys(config)),
            **measured,
            "tallies": tally_means(episodes),
        }


def fingerprint_conditions(config: Config, name: str, prompts: PromptSet) -> str:
    """Two evaluations can be compared only if this is the same."""
    own = config.eval_of(name)
    settings = own.model_dump(include={"samples", "temperature", "top_p", "top_k", "pass_reward", "pass_on"})
    longest = own.max_new_tokens or config.rollout.max_new_tokens
    weights = sorted((reward, weight) for reward, weight in config.reward_weights.items() if weight)
    sizes = [sorted(config.data.processor_kwargs.items())] if prompts.has_images else []
    return hashlib.sha256(ascii([prompts.fingerprint, settings, longest, weights, *sizes]).encode()).hexdigest()[:12]


def named_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """A result's numbers, under the names that loggers and `checkpoint.best` use."""
    numbers = {key: value for key, value in result.items() if isinstance(value, int | float) and key != "step"}
    return {f"eval/{result['set']}/{key}": value for key, value in numbers.items()}


def metric_names(config: Config, name: str, prompts: PromptSet) -> list[str]:
    """The numbers in a set's result that are known before any evaluation, from the summary of made-up episodes."""
    functions = dict(zip(config.reward_weights, config.rewards, strict=False))
    episodes = []
    for source in prompts.spans:
        counts = AgentCounts(1, 0, 0) if source in config.agents else None
        parts = {each: 0.0 for each in config.reward_weights if each not in functions or functions[each].covers(source)}
        episodes.append(EpisodeHeader(Score(0.0, parts), 1, 1, "stop", 0, counts, source))
    judged = _judged_by(config.eval.pass_on, config, [[episode] * config.eval_of(name).samples for episode in episodes])
    keys = [*(pass_at_k(judged, 1.0) if judged else ()), *summarize_episodes(episodes)]
    keys = (
        (keys if config.engine else [])
        + [TEACHER_KL] * config.teacher.is_on
        + ["loss"] * bool(prompts[0].demonstration)
    )
    return [f"eval/{name}/{key}" for key in keys]


def _only_reward(config: Config, episodes: list[EpisodeHeader]) -> str | None:
    """The name of the function that gives the whole reward, if one does. An agent need not give one of its own."""
    weights = config.reward_weights
    for name in list(weights)[len(config.rewards) :]:
        if all(episode.score.parts.get(name) is None for episode in episodes):
            del weights[name]
    return next(iter(weights)) if list(weights.values()) == [1] else None


def _judged_by(name: str | None, config: Config, groups: list[list[EpisodeHeader]]) -> list[list[EpisodeHeader]]:
    """A function with `sources` neither passes nor fails the prompts of another source."""
    reward = dict(zip(config.reward_weights, config.rewards, strict=False)).get(name or "")
    return [group for group in groups if reward is None or reward.covers(group[0].source)]


def _complete_share(
    config: Config,
    ranks: Ranks,
    serving: Serving,
    runner: GroupRunner | None,
    name: str,
    step: int,
    must_stop: Callable[[], bool],
) -> Generator[tuple[int, Group], None, None]:
    """This leader's groups, each with its prompt's place in the set. Collective, so that all hear of a stop."""
    batches = _start_batches(config, ranks, runner, name, step) if runner else iter(())
    running: deque[tuple[int, Future[Group]]] = deque()
    try:
        while True:
            running = running or deque(next(batches, ()))
            if running:
                wait([running[0][1]], _POLL_SECONDS)
            ended = list(takewhile(lambda each: each[1].done(), running))
            if ranks.max(must_stop()):  # before any result is read, as what ended the run may have spoiled it
                raise _Stopped
            if not ranks.max(bool(running)):
                return
            serving.revive(step, must_stop)
            for number, future in ended:
                running.popleft()
                yield number, future.result()
    finally:
        for _, future in running:
            future.cancel()


def _start_batches(
    config: Config, ranks: Ranks, runner: GroupRunner, name: str, step: int
) -> Iterator[Iterable[tuple[int, Future[Group]]]]:
    settings, task = config.eval_of(name), runner.task
    rows = task.data.eval[name]
    sampling = Sampling(
        max_new_tokens=settings.max_new_tokens or config.rollout.max_new_tokens,
        temperature=settings.temperature,
        stop_ids=task.codec.stop_ids,
        top_p=settings.top_p,
        top_k=settings.top_k,
        stop_texts=config.rollout.stop,
        keeps_routing=False,
    )
    share, size = range(ranks.place.data, len(rows), ranks.layout.data), max(1, _EPISODES_AT_ONCE // settings.samples)
    if rows.has_images:
        size = min(size, max(IMAGE_ROWS_AT_ONCE, config.rollout.prompts_per_step // ranks.layout.data))
    for start in range(0, len(share), size):
        numbers = share[start : start + size]
        prompts = [Draw(rows[number], number, step, number) for number in numbers]
        yield zip(numbers, runner.start(prompts, settings.samples, sampling, f"eval:{name}", step), strict=True)
