"""Run a step's updates."""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from megatron_grpo.algorithm.objectives import HeadInput, Objective
from megatron_grpo.algorithm.schedule import learning_rate
from megatron_grpo.backend.balance import balancing_loss
from megatron_grpo.backend.network import Network
from megatron_grpo.backend.offload import Offloader, has_room
from megatron_grpo.backend.policy import Policy
from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.errors import RunError
from megatron_grpo.learner.diagnostics import SUMS, Update, micro_batch_sums, summarize
from megatron_grpo.learner.parts import Part, prepare_parts
from megatron_grpo.learner.teacher import Teacher
from megatron_grpo.models import ModelSource
from megatron_grpo.parallel.ranks import Ranks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    advantages: list[float]  # of each episode, in group order
    flops: float  # that the updates need, without recomputation or extra forward passes


class Learner:
    """Every method is collective, and gives the same result on every rank."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        ranks: Ranks,
        dtype: torch.dtype,
        teacher: ModelSource | None = None,
        reference: ModelSource | None = None,
    ) -> None:
        self._config, self._ranks = config, ranks
        self._objective = Objective(config)
        self.policy = Policy(source, config, ranks, dtype)
        needs_copy = config.algorithm.kl_coef and (reference or not source.adapter)  # LoRA is its own reference
        self.reference = Network(reference or source, config, ranks, dtype) if needs_copy else None
        self.teacher = Teacher(teacher, config, ranks, dtype) if teacher else None
        others = self.reference, self.teacher.network if self.teacher else None
        self.offloader = Offloader(self.policy, [network for network in others if network])
        self.nonfinite_in_a_row = 0

    def learn(self, step: int, rollouts: Rollouts) -> StepResult:
        lr = learning_rate(self._config.optimizer, step, self._config.train.steps)
        parts = self.prepare(rollouts)
        updates = [self._update(step, part, lr) for _ in range(self._config.algorithm.epochs) for part in parts]
        metrics = summarize(updates, len(parts), bool(self._config.algorithm.kl_coef), self._config.teacher.is_on)
        metrics |= {"lr": lr, "computed_tokens": sum(part.computed_tokens for part in parts)}
        flops = self._config.algorithm.epochs * sum(part.flops for part in parts)
        return StepResult(metrics, torch.cat([part.advantages for part in parts]).tolist(), flops)

    def prepare(self, rollouts: Rollouts) -> list[Part]:
        """Plan the parts, and take the log-probs that must be known before the policy moves."""
        parts = prepare_parts(rollouts, self._config, self.policy.model, self._ranks)
        for index, part in enumerate(part for part in parts if part.loss_tokens):
            if index > 0:  # the first update's own forward pass gives its `old`
                for tokens, old in zip(part.tokens, self.policy.logprobs(part.batches), strict=True):
                    tokens.old = old
            if self._config.algorithm.kl_coef:
                for tokens, ref in zip(part.tokens, self.reference_logprobs(part.batches), strict=True):
                    tokens.ref = ref
            if self.teacher:
                for tokens, logprobs in zip(part.tokens, self.teacher.logprobs(part.batches), strict=True):
                    tokens.teacher = logprobs
        return parts

    def reference_logprobs(self, batches: Sequence[MicroBatch]) -> list[torch.Tensor | None]:
        return self.reference.logprobs(batches) if self.reference else self.policy.logprobs(batches, is_initial=True)

    def backward(self, part: Part) -> Update:
        """Leave the part's gradient in the policy."""
        algorithm = self._config.algorithm
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self._ranks.device)

        def loss_of(index: int, head: HeadInput) -> torch.Tensor:
            tokens = part.tokens[index]
            output = self._objective(head, tokens)
            if tokens.old is None:
                tokens.old = head.whole(output.logprobs)
            if self._ranks.place.tensor == 0:  # the other TP ranks hold the same values
                sums.add_(micro_batch_sums(output, tokens, head.own, algorithm.kl_estimator))
            return output.loss

        if idle := part.batches[part.trained :]:
            with torch.no_grad():
                self.policy.run(idle, lambda index, head: loss_of(part.trained + index, head))
        weights, coef = [tokens.weights for tokens in part.tokens], algorithm.router_aux_coef
        with balancing_loss(self.policy, part.batches, weights, coef) if coef else nullcontext() as aux_loss:
            grad_norm = self.policy.backward(part.batches[: part.trained], loss_of)
        totals = dict(zip(SUMS, self._ranks.sum(sums).tolist(), strict=True))
        totals["loss"] += coef * (aux_loss or 0.0)
        return Update(
            part.loss_tokens, totals, grad_norm, router_aux_loss=aux_loss, routing_mismatch=self._routing_mismatch(part)
        )

    def making_room(self) -> AbstractContextManager[None]:
        """Inside, a colocated engine has its share of the device. This one is not collective."""
        return self.offloader.making_room(lambda: has_room(self._ranks.device, self._config.vllm.expected_share))

    def _routing_mismatch(self, part: Part) -> float | None:
        """Right after the part's passes: the share of its loss tokens' choices of experts that the replay overruled."""
        if self._config.algorithm.router_replay == "none":
            return None
        overruled = sum(batch.tape.overruled() for batch in part.batches if batch.tape)
        choices = part.loss_tokens * math.prod(self.policy.model.routing_shape)
        return self._ranks.sum(torch.as_tensor(overruled)).item() / choices

    def _update(self, step: int, part: Part, lr: float) -> Update:
        if not part.loss_tokens:
            return self._skip(step, Update(0, dict.fromkeys(SUMS, 0.0), 0.0), "no loss tokens")
        update = self.backward(part)
        # Without a sharded optimizer, a replica measures only its own copy of the gradient. So ranks agree first.
        if not self._ranks.max(not math.isfinite(update.grad_norm)):
            self.nonfinite_in_a_row = 0
            self.policy.step(lr, update.grad_norm)
            return update
        self.nonfinite_in_a_row += 1
        if self.nonfinite_in_a_row >= self._config.train.max_nonfinite_updates:
            raise RunError(
                f"step {step}: the gradient was not finite in {self.nonfinite_in_a_row} updates in a row "
                "(train.max_nonfinite_updates); none of them was applied"
            )
        return self._skip(step, update, "non-finite gradient")

    def _skip(self, step: int, update: Update, reason: str) -> Update:
        if self._ranks.is_first:
            logger.warning("step %d: all ranks skipped an update: %s", step, reason)
        return replace(update, skipped=reason)
