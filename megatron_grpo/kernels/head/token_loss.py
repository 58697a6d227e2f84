"""Each token's loss and its derivatives, from its log-prob and entropy, in plain torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

KlEstimator = Literal["k1", "k2", "k3"]

# Log-ratios are cut here before `exp`, so that neither a value nor a gradient overflows.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossSettings:
    objective: Literal["clip", "cispo"] = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0
    importance_cap: float = 2.0
    importance_mask: bool = False


class LossInputs(NamedTuple):
    """Each is [tokens], contiguous, and of the log-probs' dtype. What a token of weight 0 holds never matters."""

    weights: torch.Tensor
    advantages: torch.Tensor
    old: torch.Tensor | None = None  # None: the ratio is 1
    ref: torch.Tensor | None = None  # None: no KL term
    sampler: torch.Tensor | None = None  # None: no importance weight

    def select(self, tokens: slice) -> "LossInputs":
        old, ref, sampler = (None if values is None else values[tokens] for values in self[2:])
        return LossInputs(self.weights[tokens], self.advantages[tokens], old, ref, sampler)


class TokenLosses(NamedTuple):
    losses: torch.Tensor  # weighted, as are the gradients
    grad_logprobs: torch.Tensor
    grad_entropy: torch.Tensor | None  # None without an entropy term
    clipped: torch.Tensor


def token_loss(
    logprobs: torch.Tensor, entropy: torch.Tensor, inputs: LossInputs, settings: LossSettings
) -> TokenLosses:
    def take(values: torch.Tensor) -> torch.Tensor:
        return torch.where(inputs.weights != 0, values, 0)

    with torch.inference_mode(False), torch.enable_grad():
        logprobs, weights = logprobs.clone().requires_grad_(), inputs.weights.clone()
        old = logprobs.detach() if inputs.old is None else take(inputs.old)
        losses, clipped = policy_term(logprobs, logprobs - old, take(inputs.advantages), settings)
        log_weights = None if inputs.sampler is None else old - take(inputs.sampler)
        ref = None if inputs.ref is None else take(inputs.ref)
        losses = with_importance_and_kl(losses, logprobs, log_weights, ref, settings)
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        losses = losses * weights
        (grad_logprobs,) = torch.autograd.grad(losses.sum(), logprobs)
    grad_entropy = weights * -settings.entropy_coef if settings.entropy_coef else None
    return TokenLosses(losses.detach(), grad_logprobs, grad_entropy, clipped)


def policy_term(
    logprobs: torch.Tensor, log_ratio: torch.Tensor, advantages: torch.Tensor, settings: LossSettings
) -> tuple[torch.Tensor, torch.Tensor]:
    """The objective's loss for each token, and where a bound on the ratio took effect."""
    ratio, highest = _ratio(log_ratio), 1 + settings.clip_high
    if settings.objective == "cispo":
        return -ratio.detach().clamp(max=highest) * advantages * logprobs, ratio > highest
    gaining, losing = ratio.clamp(max=highest), ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip)
    bounded = torch.where(advantages >= 0, gaining, losing)  # so the loss is −min(ratio·A, clamp(ratio)·A)
    return -bounded * advantages, (bounded != ratio) & (advantages != 0)


def with_importance_and_kl(
    losses: torch.Tensor,
    logprobs: torch.Tensor,
    log_weights: torch.Tensor | None,
    ref: torch.Tensor | None,
    settings: LossSettings,
) -> torch.Tensor:
    """The policy term times any importance weights, given as log(trainer / sampler), plus any KL term."""
    if log_weights is not None:
        weights, cap = _ratio(log_weights.detach()), settings.importance_cap
        losses = losses * (weights * (weights <= cap) if settings.importance_mask else weights.clamp(max=cap))
    return losses if ref is None else losses + settings.kl_coef * kl_estimate(logprobs, ref, settings.kl_estimator)


def kl_estimate(logprobs: torch.Tensor, ref_logprobs: torch.Tensor, estimator: KlEstimator) -> torch.Tensor:
    gap = ref_logprobs - logprobs
    if estimator == "k1":
        # The gradient of −gap is 1 wherever the reference is, and so pulls nowhere. This has the gradient of k2.
        value = gap.detach()
        return value * (gap - value) - value
    if estimator == "k2":
        return gap.square() / 2
    gap = gap.clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap


def _ratio(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()
