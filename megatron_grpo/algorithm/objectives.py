"""One micro-batch's share of the loss, from the last hidden states."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.kernels import PolicyLossOutput, fused_linear_policy_loss
from megatron_grpo.kernels.head.chunks import Softmax, fused_linear_logprobs
from megatron_grpo.kernels.head.token_terms import (
    cispo_objective,
    clipped_objective,
    importance_weights,
    kl_estimate,
    ratio_of,
)
from megatron_grpo.usercode.importing import load_function


@dataclass(frozen=True)
class HeadInput:
    """What the backend hands over for a micro-batch. Under CP, this rank holds only some of its loss tokens."""

    hidden: torch.Tensor  # [local loss tokens, H]
    weight: torch.Tensor  # this rank's slice of the output projection
    targets: torch.Tensor  # [local loss tokens]
    local_indices: torch.Tensor  # [local loss tokens], their indices among all the micro-batch's loss tokens
    loss_tokens: int
    softmax: Softmax
    context_group: dist.ProcessGroup | None = None
    weight_grad: torch.Tensor | None = None  # where the weight's gradient may be summed directly
    logit_divisor: float = 1.0  # the model's own part of the softmax's temperature

    def gather_loss_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Join each CP rank's values into one for every loss token. Only this rank's keep their gradient."""
        if self.context_group is None or self.loss_tokens == 0:
            return values
        others = values.new_zeros(self.loss_tokens).index_put_((self.local_indices,), values.detach())
        dist.all_reduce(others, group=self.context_group)
        return others.index_put((self.local_indices,), values)

    def logprobs(self) -> torch.Tensor:
        return self.gather_loss_tokens(fused_linear_logprobs(self.hidden, self.weight, self.targets, self.softmax)[0])

    def at(self, temperature: float) -> "HeadInput":
        """In place of the rollouts' temperature."""
        return replace(self, softmax=replace(self.softmax, temperature=temperature * self.logit_divisor))


@dataclass
class LossTokens:
    """All the loss tokens of a micro-batch, episode by episode."""

    lengths: list[int]  # of each episode
    advantages: torch.Tensor
    weights: torch.Tensor
    sampler: torch.Tensor  # the engine's log-probs; NaN where a replayed record has none
    old: torch.Tensor | None = None  # None until the policy has moved: the ratio is then 1
    ref: torch.Tensor | None = None
    teacher: torch.Tensor | None = None  # NaN for an id beyond the teacher's vocabulary
    student: torch.Tensor | None = None  # `old` at temperature 1, as `teacher` is. None while that is `old` itself


def couples_tokens(config: Config) -> bool:
    """Whether a token's loss depends on the others of its episode, which must then be in its micro-batch."""
    return config.algorithm.objective not in ("clip", "cispo") or config.importance_level == "sequence"


def has_gradient_at_zero_advantage(config: Config) -> bool:
    algorithm = config.algorithm
    coefficients = algorithm.kl_coef, algorithm.entropy_coef, algorithm.router_aux_coef
    return any(coefficients) or ":" in algorithm.objective or bool(config.teacher.is_on and config.teacher.coef)


class Objective:
    """Token-local losses take the fused head. Those that couple an episode's tokens recompute logits in backward."""

    def __init__(self, config: Config) -> None:
        self._algorithm, self._importance = config.algorithm, config.importance_level
        self._has_teacher, self._teacher_coef = config.teacher.is_on, config.teacher.coef
        self._temperature = config.rollout.temperature
        name = config.algorithm.objective
        self._custom = load_function(name) if ":" in name else None
        self._token_local = not couples_tokens(config)

    def __call__(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        """Every field covers this rank's own tokens, so sums over CP ranks count each token once."""
        self.take_student(head, tokens)
        if tokens.teacher is not None and self._teacher_coef:
            tokens = self._with_teacher(head, tokens, tokens.teacher)
        return self._fused(head, tokens) if self._token_local else self._by_sequence(head, tokens)

    @torch.no_grad()
    def take_student(self, head: HeadInput, tokens: LossTokens) -> None:
        """Before the policy moves. A teacher behind a server gives log-probs at no other temperature than 1."""
        if self._has_teacher and self._temperature != 1 and tokens.student is None:
            tokens.student = head.at(1.0).logprobs()

    def _with_teacher(self, head: HeadInput, tokens: LossTokens, teacher: torch.Tensor) -> LossTokens:
        if (old := tokens.old if tokens.student is None else tokens.student) is None:
            with torch.no_grad():  # before the policy has moved, that takes one more pass of the head alone
                old = head.logprobs()
        gains = self._teacher_coef * (teacher - old).nan_to_num(0.0)
        return replace(tokens, advantages=tokens.advantages + gains)

    def _fused(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        algorithm = self._algorithm

        def local(values: torch.Tensor | None) -> Any:
            return None if values is None else values[head.local_indices]

        return fused_linear_policy_loss(
            head.hidden,
            head.weight,
            head.targets,
            local(tokens.advantages),
            local(tokens.weights),
            old_logprobs=local(tokens.old),
            ref_logprobs=local(tokens.ref),
            sampler_logprobs=local(tokens.sampler) if self._importance == "token" else None,
            objective="cispo" if algorithm.objective == "cispo" else "clip",
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            dual_clip=algorithm.dual_clip,
            kl_coef=algorithm.kl_coef,
            kl_estimator=algorithm.kl_estimator,
            entropy_coef=algorithm.entropy_coef,
            importance_cap=algorithm.importance_cap,
            importance_mask=algorithm.importance_mode == "mask",
            weight_grad=head.weight_grad,
            **vars(head.softmax),
        )

    def _by_sequence(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        algorithm = self._algorithm
        local_logprobs, local_entropy = fused_linear_logprobs(
            head.hidden, head.weight, head.targets, head.softmax, head.weight_grad
        )
        logprobs = head.gather_loss_tokens(local_logprobs)
        old = logprobs.detach() if tokens.old is None else tokens.old
        losses, clipped = self._policy_term(logprobs, old, tokens)
        if self._importance != "none":
            gap = old - tokens.sampler
            gap = _sequence_sums(gap, tokens.lengths) if self._importance == "sequence" else gap
            losses = losses * importance_weights(gap, algorithm.importance_cap, algorithm.importance_mode == "mask")
        if tokens.ref is not None:
            losses = losses + algorithm.kl_coef * kl_estimate(logprobs, tokens.ref, algorithm.kl_estimator)
        weighted = losses * tokens.weights
        # The value counts only local tokens. The gradient counts all, as an episode's other tokens depend on these.
        loss = weighted[head.local_indices].sum().detach() + (weighted - weighted.detach()).sum()
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * (local_entropy * tokens.weights[head.local_indices]).sum()
        return PolicyLossOutput(loss, local_logprobs.detach(), local_entropy.detach(), clipped[head.local_indices])

    def _policy_term(
        self, logprobs: torch.Tensor, old: torch.Tensor, tokens: LossTokens
    ) -> tuple[torch.Tensor, torch.Tensor]:
        algorithm = self._algorithm
        if not tokens.lengths:  # an empty micro-batch still has to run backward, because other ranks wait for it there
            return logprobs, torch.zeros_like(logprobs, dtype=torch.bool)
        if self._custom:
            sequences = zip(*(x.split(tokens.lengths) for x in (logprobs, old, tokens.advantages)), strict=True)
            losses = torch.cat([self._call_custom(*sequence) for sequence in sequences])
            return losses + 0 * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)
        log_ratio = logprobs - old
        if algorithm.objective == "cispo":
            return cispo_objective(ratio_of(log_ratio), tokens.advantages, logprobs, algorithm.clip_high)
        if algorithm.objective == "gspo":
            log_ratio = torch.cat([part.mean().expand(len(part)) for part in log_ratio.split(tokens.lengths)])
        bounds = algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
        return clipped_objective(ratio_of(log_ratio), tokens.advantages, *bounds)

    def _call_custom(self, logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
        """It sees one whole episode at a time, so it cannot depend on the batching."""
        assert self._custom
        losses = self._custom(logprobs=logprobs, old_logprobs=old, advantages=advantages)
        if not isinstance(losses, torch.Tensor) or losses.shape != logprobs.shape:
            raise InputError(f"{self._algorithm.objective} must return one loss for each token, shaped like logprobs")
        return losses


def _sequence_sums(values: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return torch.cat([part.sum().expand(len(part)) for part in values.split(lengths)]) if lengths else values
