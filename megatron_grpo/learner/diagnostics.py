"""What an update reports. Ranks add up sums and counts, and divide last, so every mean is a global one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megatron_grpo.algorithm.objectives import LossTokens
from megatron_grpo.kernels import PolicyLossOutput
from megatron_grpo.kernels.head.token_loss import KlEstimator, kl_estimate
from megatron_grpo.records import LOGPROBS

_SUMS = ("loss", "entropy", "kl", "clipped")


@dataclass(frozen=True)
class UpdateResult:
    loss_tokens: int
    sums: Mapping[str, float]  # see `sum_names`
    grad_norm: float
    skipped: str | None = None  # the reason
    router_aux_loss: float | None = None
    routing_mismatch: float | None = None
    size: float = 0.0  # the root mean square of the change in a trained weight


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    flops: float  # that the updates need, without recomputation or extra forward passes


def sum_names(reported: Sequence[str]) -> list[str]:
    """`reported` names the tokens' values whose means the step reports. Each has a count too, as NaN is left out."""
    return [*_SUMS, *(each for name in ("logprob_gap", *reported) for each in (name, f"{name} tokens"))]


def micro_batch_sums(
    output: PolicyLossOutput, tokens: LossTokens, local: torch.Tensor, estimator: KlEstimator, reported: Sequence[str]
) -> torch.Tensor:
    """The sums that `sum_names` lists, over this rank's own loss tokens, whose indices are `local`."""
    assert tokens.old is not None
    kl = tokens.old[:0] if tokens.ref is None else kl_estimate(output.logprobs, tokens.ref[local], estimator)
    terms = [output.loss.detach(), output.entropy, kl, output.clipped]
    for values in ((tokens.old - tokens.value(LOGPROBS)).abs(), *map(tokens.value, reported)):
        terms += [(own := values[local]).nan_to_num(0.0), ~own.isnan()]
    return torch.stack([term.sum(dtype=torch.float64) for term in terms])


def summarize(
    updates: Sequence[UpdateResult], updates_per_epoch: int, has_reference: bool, reported: Sequence[str]
) -> dict[str, Any]:
    """The learner's metrics of a step. Those that describe the rollouts count only the first epoch."""
    first_epoch = updates[:updates_per_epoch]
    applied = [update for update in updates if not update.skipped]
    tokens = sum(update.loss_tokens for update in applied)

    def total(name: str, among: Sequence[UpdateResult]) -> float:
        return sum(update.sums[name] for update in among)

    def mean(value: float, count: float) -> float:
        return value / count if count else 0.0

    def token_mean(name: str) -> float | None:
        count = total(f"{name} tokens", first_epoch)
        return total(name, first_epoch) / count if count else None

    aux_losses = [update.router_aux_loss for update in applied if update.router_aux_loss is not None]
    mismatches = [each.routing_mismatch * each.loss_tokens for each in applied if each.routing_mismatch is not None]
    return {
        "loss": mean(total("loss", applied), len(applied)),
        "grad_norm": mean(sum(update.grad_norm for update in applied), len(applied)),
        "update_size": mean(sum(update.size for update in applied), len(applied)),
        "loss_tokens": sum(update.loss_tokens for update in first_epoch),
        "logprob_gap": token_mean("logprob_gap"),
        "entropy": mean(total("entropy", applied), tokens),
        "kl": mean(total("kl", applied), tokens) if has_reference else None,
        **{name: token_mean(name) for name in reported},
        "clip_fraction": mean(total("clipped", applied), tokens),
        **({"router_aux_loss": sum(aux_losses) / len(aux_losses)} if aux_losses else {}),
        **({"routing_mismatch": sum(mismatches) / tokens} if mismatches else {}),
        "skipped_updates": len(updates) - len(applied),
        "updates": [
            {
                "loss": update.sums["loss"],
                "grad_norm": update.grad_norm,
                "loss_tokens": update.loss_tokens,
                "clip_fraction": mean(update.sums["clipped"], update.loss_tokens),
                "skipped": update.skipped,
            }
            for update in updates
        ],
    }
