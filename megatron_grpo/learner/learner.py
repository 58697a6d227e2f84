"""Run a step's updates."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from megatron_grpo.algorithm.objectives import HeadInput, LossTokens, Objective
from megatron_grpo.algorithm.schedule import learning_rate
from megatron_grpo.backend.balance import balancing_loss
from megatron_grpo.backend.network import Network
from megatron_grpo.backend.offload import Offloader, has_room
from megatron_grpo.backend.policy import Policy
from megatron_grpo.backend.update_size import UpdateMeter
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.errors import RunError
from megatron_grpo.learner.diagnostics import StepResult, UpdateResult, micro_batch_sums, sum_names, summarize
from megatron_grpo.learner.update_batch import CreditedRollouts, UpdateBatch, prepare_update_batches
from megatron_grpo.models import ModelSource
from megatron_grpo.models.planning.memory import REFERENCE, Models, StageMemory, estimate_memory, fit_budget
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.free_memory import host_total_of_a_rank, usable_bytes
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.sync.buckets import WholeWeights

logger = logging.getLogger(__name__)


class Learner:
    """Every method is collective, and gives the same result on every rank."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        ranks: Ranks,
        dtype: torch.dtype,
        frozen: Mapping[str, ModelSource],
        tower: Tower | None = None,
    ) -> None:
        """`frozen` has the other models that run on the policy's micro-batches, by their roles."""
        self._models = models = Models.of(source, frozen)
        if ranks.device.type == "cuda":  # all ranks plan alike, and so by the one that has least
            config = fit_budget(models, config, ranks.layout, -ranks.max(-usable_bytes(ranks.device)))
        self.config, self._ranks = config, ranks
        if ranks.is_first and config.train.recomputes_layers:
            self._warn_if_the_host_is_small()
        self._objective = Objective(config)
        self.policy = Policy(source, config, ranks, dtype, tower)
        self._meter = UpdateMeter(self.policy)
        if config.algorithm.kl_coef and not source.adapter:  # with LoRA, the policy's own base serves
            frozen = {REFERENCE: source, **frozen}
        self._frozen_tower = None if source.architecture.trained_tower else self.policy.tower
        self.frozen = {
            role: Network(each, config, ranks, dtype, self._frozen_tower if each.home == source.home else None)
            for role, each in frozen.items()
        }
        self.offloader = Offloader(self.policy, list(self.frozen.values()))
        self.nonfinite_in_a_row = 0

    def learn(self, step: int, credited: CreditedRollouts) -> StepResult:
        algorithm = self.config.algorithm
        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        update_batches = self.prepare(credited)
        updates = [self._update(step, each, lr) for _ in range(algorithm.epochs) for each in update_batches]
        metrics = summarize(updates, len(update_batches), bool(algorithm.kl_coef), update_batches[0].reported)
        metrics |= {"lr": lr, "computed_tokens": sum(each.computed_tokens for each in update_batches)}
        return StepResult(metrics, algorithm.epochs * sum(each.flops for each in update_batches))

    def prepare(self, credited: CreditedRollouts, always_holds: bool = False) -> list[UpdateBatch]:
        """Plan each update's batch, and take the log-probs that must be known before the policy moves.

        With `always_holds`, shared prefixes are held even where that is slower, so that a check covers them.
        """
        update_batches = prepare_update_batches(
            credited, self.config, self.policy.model, self._ranks, self._frozen_tower, always_holds
        )
        for index, update_batch in enumerate(each for each in update_batches if each.loss_tokens):
            for credit in update_batch.token_credits:
                credit.prepare(update_batch)
            if index > 0 and not self.config.is_supervised:  # the first update's own pass gives its `old`
                self._take_old(update_batch)
            if self.config.algorithm.kl_coef:
                for tokens, ref in zip(update_batch.tokens, self.reference_logprobs(update_batch.batches), strict=True):
                    tokens.ref = ref
        return update_batches

    def reference_logprobs(self, batches: Sequence[MicroBatch]) -> list[torch.Tensor | None]:
        reference = self.frozen.get(REFERENCE)
        return reference.logprobs(batches) if reference else self.policy.logprobs(batches, is_initial=True)

    def backward(self, update_batch: UpdateBatch) -> UpdateResult:
        """Leave the gradient of this update's loss in the policy."""
        algorithm, reported = self.config.algorithm, update_batch.reported
        sums = torch.zeros(len(sum_names(reported)), dtype=torch.float64, device=self._ranks.device)

        def loss_of(index: int, head: HeadInput) -> torch.Tensor:
            tokens = update_batch.tokens[index]
            if tokens.old is None:
                _assign_token_credits(update_batch, head, tokens)
            output = self._objective(head, tokens)
            if tokens.old is None:
                tokens.old = head.gather_loss_tokens(output.logprobs)
            if self._ranks.place.tensor == 0:  # the other TP ranks hold the same values
                sums.add_(micro_batch_sums(output, tokens, head.local_indices, algorithm.kl_estimator, reported))
            return output.loss

        if forward_only := update_batch.batches[update_batch.backward_count :]:
            with torch.no_grad():
                self.policy.run(forward_only, lambda index, head: loss_of(update_batch.backward_count + index, head))
        weights, coef = [tokens.weights for tokens in update_batch.tokens], algorithm.router_aux_coef
        with balancing_loss(self.policy, update_batch.batches, weights, coef) if coef else nullcontext() as aux_loss:
            grad_norm = self.policy.backward(update_batch.batches[: update_batch.backward_count], loss_of)
        totals = dict(zip(sum_names(reported), self._ranks.sum(sums).tolist(), strict=True))
        totals["loss"] += coef * (aux_loss or 0.0)
        return UpdateResult(
            update_batch.loss_tokens,
            totals,
            grad_norm,
            router_aux_loss=aux_loss,
            routing_mismatch=self._routing_mismatch(update_batch),
        )

    def planned_bytes(self, prompt_tokens: int) -> int:
        """The memory that the plan gives a leader at the peak of a step."""
        return self._plan(prompt_tokens).total

    def whole_weights(self) -> WholeWeights | None:
        return self.policy.whole_weights()

    def making_room(self) -> AbstractContextManager[None]:
        """Free an engine's share of the device for the length of the block. Not collective."""
        if not self.config.colocated:
            return self.offloader.without_gradients()
        return self.offloader.making_room(lambda: has_room(self._ranks.device, self.config.vllm.expected_share))

    def _warn_if_the_host_is_small(self) -> None:
        """Memory is pinned when a long episode first needs it, and the system would then kill the rank unexplained."""
        planned, room = self._plan(self.config.data.max_prompt_tokens or 0).host, host_total_of_a_rank()
        if planned > room:
            logger.warning(
                "for the longest episodes a rank may pin %.1f GiB of the host's memory, and this machine has %.1f GiB "
                "for each. `megatron-grpo check` finds settings that fit",
                *(planned / 2**30, room / 2**30),
            )

    def _plan(self, prompt_tokens: int) -> StageMemory:
        """Return that of the first stage, which has the leaders and the most micro-batches in flight."""
        on_gpu = self._ranks.device.type == "cuda"
        return estimate_memory(self._models, self.config, self._ranks.layout, on_gpu, prompt_tokens)[0]

    @torch.no_grad()
    def _take_old(self, update_batch: UpdateBatch) -> None:
        def keep(index: int, head: HeadInput) -> torch.Tensor:
            tokens = update_batch.tokens[index]
            tokens.old = head.logprobs()
            _assign_token_credits(update_batch, head, tokens)
            return tokens.old.new_zeros(())

        self.policy.run(update_batch.batches, keep)

    def _routing_mismatch(self, update_batch: UpdateBatch) -> float | None:
        """The share of the loss tokens' choices of experts that replay overruled. Call it right after the passes."""
        if self.config.algorithm.router_replay == "none":
            return None
        overruled = sum(batch.tape.overruled() for batch in update_batch.batches if batch.tape)
        choices = update_batch.loss_tokens * math.prod(self.policy.model.routing_shape)
        return self._ranks.sum(torch.as_tensor(overruled)).item() / choices

    def _update(self, step: int, update_batch: UpdateBatch, lr: float) -> UpdateResult:
        if not update_batch.loss_tokens:
            return self._skip(
                step, UpdateResult(0, dict.fromkeys(sum_names(update_batch.reported), 0.0), 0.0), "no loss tokens"
            )
        update = self.backward(update_batch)
        # Without a sharded optimizer, a replica measures only its own copy of the gradient. So ranks agree first.
        if not self._ranks.max(not math.isfinite(update.grad_norm)):
            self.nonfinite_in_a_row = 0
            return replace(update, size=self._meter.step(lr, update.grad_norm))
        self.nonfinite_in_a_row += 1
        if self.nonfinite_in_a_row >= self.config.train.max_nonfinite_updates:
            raise RunError(
                f"step {step}: the gradient was not finite in {self.nonfinite_in_a_row} updates in a row "
                "(train.max_nonfinite_updates); none of them was applied"
            )
        return self._skip(step, update, "non-finite gradient")

    def _skip(self, step: int, update: UpdateResult, reason: str) -> UpdateResult:
        if self._ranks.is_first:
            logger.warning("step %d: all ranks skipped an update: %s", step, reason)
        return replace(update, skipped=reason)


@torch.no_grad()
def _assign_token_credits(update_batch: UpdateBatch, head: HeadInput, tokens: LossTokens) -> None:
    for credit in update_batch.token_credits:
        credit.assign(head, tokens)
