"""Have the leaders generate what the buffer admits, and hand a step its groups once they have finished."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from megatron_grpo.batching.headers import GroupHeader, Rollouts, describe
from megatron_grpo.config import Config
from megatron_grpo.credit.peers import teaches
from megatron_grpo.data.sampler import TRAINING
from megatron_grpo.errors import RunError
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import ENGINE, Group, Sampling
from megatron_grpo.rollout.buffer import Buffer
from megatron_grpo.rollout.groups import Draw, GroupRunner
from megatron_grpo.rollout.reward_watch import RewardWatch
from megatron_grpo.rollout.shaping import mask_truncated, penalize_overlong
from megatron_grpo.rollout.source import Position
from megatron_grpo.rollout.summary import cost_keys, count_unscored, counted, summarize_rewards
from megatron_grpo.serving.service import Serving

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # the longest that a leader waits for its own groups before it hears of the others'


class _Finished(NamedTuple):
    header: GroupHeader
    is_flat: bool  # its rewards are all equal, before any penalty


class LiveRollouts:
    """Draw d goes to leader d mod DP, and nothing else about it depends on the layout.

    Without streaming, weights change only while nothing runs, and so no result depends on timing.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        serving: Serving,
        runner: GroupRunner | None,
        step: int,
        position: Position,
        grace_left: Callable[[], float],
    ) -> None:
        """Only leaders have a `runner`. `position` is that after `step` steps. Collective."""
        self._config, self._ranks, self._serving, self._runner = config, ranks, serving, runner
        self._grace_left = grace_left
        self._trained = step  # the trainer's version, whenever groups are waited for
        rollout = config.rollout
        self._buffer = Buffer(rollout.prompts_per_step, rollout.lag, position.next_draw, position.untrained)
        self._finished: dict[int, _Finished] = {}
        self._running: dict[int, Future[Group]] = {}  # this leader's
        self._held, self._first_draw = dict(position.held), position.first_draw  # as a checkpoint stores them
        self._shaped: dict[int, Group] = {}  # the same groups, as they are trained on
        self._rewound: Position | None = None
        self._version = step
        self._watch = RewardWatch(config, warns=ranks.is_first)
        self._metrics: dict[str, float] = {}
        self._announce(position.held)

    def collect(self, step: int) -> Rollouts | None:
        rollout, steps_left = self._config.rollout, self._config.train.steps - step
        if not rollout.streaming:
            self.wait_for_pending()
        if self._ranks.max(self._is_stopping()):  # no sync, as a preemption may have ended the servers
            return None
        start, self._version = self.position(), step - 1
        with self._serving.sampling_at(self._version, self._is_stopping), self._ranks.monitor.phase("generate"):
            draws, discarded = self._fill(step, 1 + min(rollout.lag, steps_left) if rollout.streaming else 1)
            if draws is None:
                self._give_up()
                if not rollout.streaming:  # the whole step is generated again, and so comes out the same
                    self._rewound = start
                return None
            held = {index: self._shaped[draw] for index, draw in enumerate(draws) if draw in self._shaped}
            rollouts = Rollouts(self._remove(draws), held)
            if not rollout.streaming:
                self._admit(step + 1, min(rollout.lag, steps_left))
        self._trained = step
        self._watch.observe(step, discarded + rollouts.headers)
        if rollout.max_refills:  # a group whose reward failed is among the first to be discarded
            dropped = counted([episode for header in discarded for episode in header.episodes])
            kept = counted(rollouts.episodes)
            lost = [episode for episode in dropped if episode.score.reward is None]
            self._metrics = {
                **summarize_rewards(kept + lost, 1, cost_keys(self._config)),
                "discarded_groups": len(discarded),
                **count_unscored(dropped + kept),
            }
        return rollouts

    def wait_for_pending(self) -> None:
        with self._serving.waiting(), self._ranks.monitor.phase("generate"):
            if not self._wait_until(lambda: not self._buffer.running):
                self._give_up()

    def position(self) -> Position:
        buffer = self._buffer
        return self._rewound or Position(
            buffer.next_draw, buffer.untrained, self._held | self._done(), self._first_draw
        )

    def gather_metrics(self) -> dict[str, float]:
        runner = self._runner
        laps = self._ranks.from_leaders(
            (runner.reward_time.lap()[0], runner.sampling_time.lap()[1]) if runner else None
        )
        reward, idle = zip(*laps, strict=True)
        return self._metrics | {"time/reward": max(reward), "time/sampler_idle": sum(idle) / len(idle)}

    def _fill(self, step: int, steps_admitted: int) -> tuple[list[int] | None, list[GroupHeader]]:
        """The step's draws, and the groups discarded. A round of refills draws just as many as are missing."""
        discarded: list[GroupHeader] = []
        refills = self._config.rollout.max_refills
        while True:
            self._admit(step, steps_admitted)
            self._wait_until(lambda: self._buffer.choose(step) is not None)
            draws = self._buffer.choose(step)
            flat = [draw for draw in draws or () if self._finished[draw].is_flat]
            if not flat or not refills:
                return draws, discarded
            discarded += self._remove(flat)
            refills -= 1

    def _admit(self, next_step: int, steps: int) -> None:
        config, ranks = self._config, self._ranks
        draws = self._buffer.admit(steps, self._version)
        if self._runner and (local_draws := [draw for draw in draws if draw % ranks.layout.data == ranks.place.data]):
            rollout, task = config.rollout, self._runner.task
            first = next_step * rollout.prompts_per_step
            places = {draw: divmod(n, rollout.prompts_per_step) for n, draw in enumerate(self._buffer.untrained, first)}
            prompts = [
                Draw(task.data.draw(draw - self._first_draw, config.seed, config.data), draw, *places[draw])
                for draw in local_draws
            ]
            sampling = Sampling(
                rollout.max_new_tokens, rollout.temperature, task.codec.stop_ids, stop_texts=rollout.stop
            )
            futures = self._runner.start(prompts, rollout.group_size, sampling, TRAINING, self._version)
            self._running |= zip(local_draws, futures, strict=True)

    def _wait_until(self, is_ready: Callable[[], bool]) -> bool:
        """False if a stop's grace ran out first."""
        self._poll()
        while not is_ready():
            assert self._buffer.running, "nothing is left to wait for"
            if self._ranks.max(self._grace_left() <= 0):
                return False
            self._serving.revive(self._trained, self._is_stopping)
            wait(self._running.values(), _POLL_SECONDS, FIRST_COMPLETED)
            self._poll()
        return True

    def _is_stopping(self) -> bool:
        return self._grace_left() < math.inf

    def _poll(self) -> None:
        self._held |= (done := self._done())
        self._running = {draw: future for draw, future in self._running.items() if draw not in done}
        self._announce(done)

    def _done(self) -> dict[int, Group]:
        ended = {draw: future for draw, future in self._running.items() if future.done()}
        if self._is_stopping():  # a preemption ends the servers too, which must not cost the checkpoint
            for draw in [draw for draw, future in ended.items() if _lost_its_engine(future)]:
                del ended[draw]
                self._running[draw] = Future()  # never done, and so given up with the rest
        return {draw: future.result() for draw, future in ended.items()}

    def _announce(self, groups: dict[int, Group]) -> None:
        self._shaped |= {draw: self._shape(group) for draw, group in groups.items()}
        finished = {
            draw: _Finished(
                describe(self._shaped[draw], self._config),
                is_flat=not teaches([episode.header() for episode in group], self._config.algorithm),
            )
            for draw, group in groups.items()
        }
        for share in self._ranks.from_leaders(finished):
            self._finished |= share
            for draw, (header, _) in share.items():
                versions = [episode.weight_version for episode in header.episodes]
                self._buffer.finish(draw, min((v for v in versions if v is not None), default=self._version))

    def _remove(self, draws: list[int]) -> list[GroupHeader]:
        self._buffer.remove(draws)
        for draw in draws:
            self._held.pop(draw, None)
            self._shaped.pop(draw, None)
        return [self._finished.pop(draw).header for draw in draws]

    def _give_up(self) -> None:
        if self._ranks.is_first and self._buffer.running:
            grace = self._config.train.stop_grace
            outlook = ", and so is not bit-equal to a run that never stopped" if self._config.rollout.lag else ""
            logger.warning(
                "%d group(s) did not finish within %g s (train.stop_grace); a resume draws them again%s",
                self._buffer.running,
                grace,
                outlook,
            )
        while self._running:
            self._running.popitem()[1].cancel()
        self._buffer.give_up()

    def _shape(self, group: Group) -> Group:
        algorithm, limit = self._config.algorithm, self._config.episode_tokens_of(group[0].data_row.source)
        return mask_truncated(penalize_overlong(group, algorithm, limit), algorithm)


def _lost_its_engine(ended: Future[Group]) -> bool:
    if error := ended.exception():
        return isinstance(error, RunError)
    return any(ENGINE in episode.score.failures for episode in ended.result())
