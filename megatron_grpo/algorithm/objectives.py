"""One micro-batch's share of the loss, from the last hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.errors import InputError
from megatron_grpo.kernels import PolicyLossOutput, fused_linear_policy_loss
from megatron_grpo.kernels.head.chunks import Softmax, fused_linear_logprobs
from megatron_grpo.kernels.head.token_loss import (
    LossSettings,
    policy_term,
    with_importance_and_kl,
)
from megatron_grpo.records import LOGPROBS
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

    def local_logprobs(self) -> torch.Tensor:
        return fused_linear_logprobs(self.hidden, self.weight, self.targets, self.softmax)[0]

    def logprobs(self) -> torch.Tensor:
        return self.gather_loss_tokens(self.local_logprobs())

    def at(self, temperature: float) -> "HeadInput":
        """The same input, with this temperature in place of the rollouts'."""
        return replace(self, softmax=replace(self.softmax, temperature=temperature * self.logit_divisor))


@dataclass
class LossTokens:
    """All the loss tokens of a micro-batch, episode by episode."""

    lengths: list[int]  # of each episode
    advantages: torch.Tensor
    weights: torch.Tensor
    values: dict[str, torch.Tensor]  # the rows' named arrays, and any that the step adds
    old: torch.Tensor | None = None  # None until the policy has moved: the ratio is then 1
    ref: torch.Tensor | None = None

    def value(self, name: str) -> torch.Tensor:
        """One of `values`, which is NaN for the tokens of rows that have none of that name."""
        return self.values[name] if name in self.values else torch.full_like(self.weights, torch.nan)


def couples_tokens(config: Config) -> bool:
    """Whether a token's loss depends on the others of its episode, which must then be in its micro-batch."""
    return config.algorithm.objective not in ("clip", "cispo", "sft") or config.importance_level == "sequence"


def has_gradient_at_zero_advantage(algorithm: AlgorithmConfig) -> bool:
    return any((algorithm.kl_coef, algorithm.entropy_coef, algorithm.router_aux_coef)) or ":" in algorithm.objective


class Objective:
    """Token-local losses take the fused head. Those that couple an episode's tokens recompute logits in backward."""

    def __init__(self, config: Config) -> None:
        algorithm = config.algorithm
        self._name, self._importance = algorithm.objective, config.importance_level
        self._custom = load_function(self._name) if ":" in self._name else None
        self._token_local = not couples_tokens(config)
        self._settings = LossSettings(
            objective="cispo" if self._name in ("cispo", "sft") else "clip",  # −logp, at a ratio and advantage of 1
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            dual_clip=algorithm.dual_clip,
            kl_coef=algorithm.kl_coef,
            kl_estimator=algorithm.kl_estimator,
            entropy_coef=algorithm.entropy_coef,
            importance_cap=algorithm.importance_cap,
            importance_mask=algorithm.importance_mode == "mask",
        )

    def __call__(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        """Every field covers this rank's own tokens, so sums over CP ranks count each token once."""
        return self._fused(head, tokens) if self._token_local else self._by_sequence(head, tokens)

    def _fused(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        def local(values: torch.Tensor | None) -> Any:
            return None if values is None else values[head.local_indices]

        return fused_linear_policy_loss(
            head.hidden,
            head.weight,
            head.targets,
            local(tokens.advantages),
            local(tokens.weights),
            old_logprobs=None if self._name == "sft" else local(tokens.old),
            ref_logprobs=local(tokens.ref),
            sampler_logprobs=local(tokens.value(LOGPROBS)) if self._importance == "token" else None,
            weight_grad=head.weight_grad,
            **vars(self._settings),
            **vars(head.softmax),
        )

    def _by_sequence(self, head: HeadInput, tokens: LossTokens) -> PolicyLossOutput:
        local_logprobs, local_entropy = fused_linear_logprobs(
            head.hidden, head.weight, head.targets, head.softmax, head.weight_grad
        )
        logprobs = head.gather_loss_tokens(local_logprobs)
        old = logprobs.detach() if tokens.old is None else tokens.old
        losses, clipped = self._policy_term(logprobs, old, tokens)
        gap = None if self._importance == "none" else old - tokens.value(LOGPROBS)
        if gap is not None and self._importance == "sequence":
            gap = _over_each_episode(torch.sum, gap, tokens.lengths)
        weighted = with_importance_and_kl(losses, logprobs, gap, tokens.ref, self._settings) * tokens.weights
        # The value counts only local tokens. The gradient counts all, as an episode's other tokens depend on these.
        loss = weighted[head.local_indices].sum().detach() + (weighted - weighted.detach()).sum()
        if self._settings.entropy_coef:
            loss = loss - self._settings.entropy_coef * (local_entropy * tokens.weights[head.local_indices]).sum()
        return PolicyLossOutput(loss, local_logprobs.detach(), local_entropy.detach(), clipped[head.local_indices])

    def _policy_term(
        self, logprobs: torch.Tensor, old: torch.Tensor, tokens: LossTokens
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not tokens.lengths:  # an empty micro-batch still has to run backward, because other ranks wait for it there
            return logprobs, torch.zeros_like(logprobs, dtype=torch.bool)
        if self._custom:
            sequences = zip(*(x.split(tokens.lengths) for x in (logprobs, old, tokens.advantages)), strict=True)
            losses = torch.cat([self._call_custom(*sequence) for sequence in sequences])
            return losses + 0 * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)
        log_ratio = logprobs - old
        if self._name == "gspo":
            log_ratio = _over_each_episode(torch.mean, log_ratio, tokens.lengths)
        return policy_term(logprobs, log_ratio, tokens.advantages, self._settings)

    def _call_custom(self, logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
        """It sees one whole episode at a time, so it cannot depend on the batching."""
        assert self._custom
        losses = self._custom(logprobs=logprobs, old_logprobs=old, advantages=advantages)
        if not isinstance(losses, torch.Tensor) or losses.shape != logprobs.shape:
            raise InputError(f"{self._name} must return one loss for each token, shaped like logprobs")
        return losses


def _over_each_episode(
    reduce: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor, lengths: list[int]
) -> torch.Tensor:
    """For each token, the sum or the mean of its episode's values."""
    return torch.cat([reduce(part).expand(len(part)) for part in values.split(lengths)]) if lengths else values
