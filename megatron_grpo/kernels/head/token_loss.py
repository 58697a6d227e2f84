"""Each token's loss and its derivatives, from its log-prob and entropy, in plain torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from megatron_grpo.kernels.head.token_terms import (
    KlEstimator,
    cispo_objective,
    clipped_objective,
    importance_weights,
    kl_estimate,
    ratio_of,
)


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
        ratio, advantages = ratio_of(logprobs - old), take(inputs.advantages)
        if settings.objective == "clip":
            losses, clipped = clipped_objective(
                ratio, advantages, settings.clip_low, settings.clip_high, settings.dual_clip
            )
        else:
            losses, clipped = cispo_objective(ratio, advantages, logprobs, settings.clip_high)
        if inputs.sampler is not None:
            log_weights = old - take(inputs.sampler)
            losses = losses * importance_weights(log_weights, settings.importance_cap, settings.importance_mask)
        if inputs.ref is not None:
            losses = losses + settings.kl_coef * kl_estimate(logprobs, take(inputs.ref), settings.kl_estimator)
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        losses = losses * weights
        (grad_logprobs,) = torch.autograd.grad(losses.sum(), logprobs)
    grad_entropy = weights * -settings.entropy_coef if settings.entropy_coef else None
    return TokenLosses(losses.detach(), grad_logprobs, grad_entropy, clipped)
