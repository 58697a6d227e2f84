"""The element-wise terms of the loss. The fused head and the sequence-level objectives share them."""

from typing import Literal

import torch

KlEstimator = Literal["k1", "k2", "k3"]

# Log-ratios are cut here before `exp`, so that neither a value nor a gradient overflows.
MAX_LOG_RATIO = 20.0


def ratio_of(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_objective(
    ratio: torch.Tensor, advantages: torch.Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """−min(ratio·A, clamp(ratio)·A), and where a bound took effect."""
    gaining, losing = ratio.clamp(max=1 + clip_high), ratio.clamp(min=1 - clip_low, max=dual_clip)
    bounded = torch.where(advantages >= 0, gaining, losing)
    return -bounded * advantages, (bounded != ratio) & (advantages != 0)


def cispo_objective(
    ratio: torch.Tensor, advantages: torch.Tensor, logprobs: torch.Tensor, clip_high: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """−stop_gradient(min(ratio, 1 + clip_high))·A·logp, and where the bound took effect."""
    return -ratio.detach().clamp(max=1 + clip_high) * advantages * logprobs, ratio > 1 + clip_high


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


def importance_weights(log_weights: torch.Tensor, cap: float, mask: bool) -> torch.Tensor:
    """From log(trainer / sampler). Weights above `cap` are cut to it, or with `mask` become 0."""
    weights = ratio_of(log_weights.detach())
    return weights * (weights <= cap) if mask else weights.clamp(max=cap)
