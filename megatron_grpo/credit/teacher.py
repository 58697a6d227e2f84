"""On-policy distillation: each token's advantage gains by how much likelier the teacher finds it than the student."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from megatron_grpo.algorithm.objectives import HeadInput, LossTokens
from megatron_grpo.batching.headers import Rollouts, describe
from megatron_grpo.config import Config
from megatron_grpo.learner.scoring import score_rollouts
from megatron_grpo.learner.update_batch import UpdateBatch
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import LOGPROBS, TEACHER_LOGPROBS, Group

if TYPE_CHECKING:
    from megatron_grpo.backend.network import Network

TEACHER = "teacher"  # its role among a run's frozen models
TEACHER_KL = "teacher_kl"


@dataclass(frozen=True)
class Teacher:
    """A `TokenCredit`. Both models are read at temperature 1, the only one that a server offers."""

    config: Config
    network: Network | None  # without one, the rows come with the log-probs of `teacher.urls`
    metrics: tuple[str, ...] = (TEACHER_KL,)

    @property
    def changes_advantages(self) -> bool:
        return bool(self.config.teacher.coef)

    def prepare(self, update_batch: UpdateBatch) -> None:
        if self.network:
            for tokens, logprobs in zip(
                update_batch.tokens, self.network.logprobs(update_batch.batches, 1.0), strict=True
            ):
                if logprobs is not None:
                    tokens.values[TEACHER_LOGPROBS] = logprobs

    def assign(self, head: HeadInput, tokens: LossTokens) -> None:
        student = tokens.old if self.config.rollout.temperature == 1 else None
        student = head.at(1.0).logprobs() if student is None else student
        tokens.values[TEACHER_KL] = gap = student - tokens.value(TEACHER_LOGPROBS)
        tokens.advantages = tokens.advantages - self.config.teacher.coef * gap.nan_to_num(0.0)

    def evaluate(self, groups: Sequence[Group], temperature: float, ranks: Ranks) -> dict[str, float | None]:
        """The mean of (sampler − teacher) over the leaders' groups, at the evaluation's temperature. Collective."""
        if self.network:
            gaps = self._gaps(self.network, groups, temperature)
        else:
            rows = [row for group in groups for episode in group for row in episode.rows]
            gaps = [
                torch.from_numpy(row.at_loss_tokens(LOGPROBS) - row.at_loss_tokens(TEACHER_LOGPROBS)) for row in rows
            ]
        joined = torch.cat([torch.zeros(0), *gaps])
        total, count = ranks.sum(torch.stack([joined.double().nansum(), (~joined.isnan()).sum()])).tolist()
        return {TEACHER_KL: total / count if count else None}

    def _gaps(self, network: Network, groups: Sequence[Group], temperature: float) -> list[torch.Tensor]:
        shares = network.ranks.from_leaders([describe(group, self.config) for group in groups])
        held = dict(enumerate(groups, sum(map(len, shares[: network.ranks.place.data]))))
        rollouts = Rollouts([header for share in shares for header in share], held)
        if not any(episode.loss_tokens for episode in rollouts.episodes):
            return []
        scored = score_rollouts(network, self.config, rollouts, temperature or 1.0)
        return [batch.values[LOGPROBS] - logprobs for batch, logprobs in scored if batch.lengths]
