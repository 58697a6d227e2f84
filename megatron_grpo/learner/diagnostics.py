"""What an update reports. Ranks add up sums and counts, and divide last, so every mean is a global one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megatron_grpo.algorithm.objectives import LossTokens
from megatron_grpo.kernels import PolicyLossOutput
from megatron_grpo.kernels.head.token_terms import KlEstimator, kl_estimate

SUMS = ("loss", "entropy", "kl", "clipped", "gap", "gap_tokens", "teacher_kl", "teacher_tokens")


@dataclass(frozen=True)
class Update:
    loss_tokens: int
    sums: dict[str, float]
    grad_norm: float
    skipped: str | None = None  # the reason
    router_aux_loss: float | None = None
    routing_mismatch: float | None = None


def micro_batch_sums(
    output: PolicyLossOutput, tokens: LossTokens, local_indices: torch.Tensor, estimator: KlEstimator
) -> torch.Tensor:
    """In the order of SUMS, over this rank's own loss tokens."""
    assert tokens.old is not None
    gap = (tokens.old - tokens.sampler)[local_indices].abs()
    kl = gap[:0] if tokens.ref is None else kl_estimate(output.logprobs, tokens.ref[local_indices], estimator)
    student = tokens.old if tokens.student is None else tokens.student
    teacher_kl = gap[:0] if tokens.teacher is None else (student - tokens.teacher)[local_indices]
    terms = [output.loss.detach(), output.entropy, kl, output.clipped]
    for values in (gap, teacher_kl):
        terms += [values.nan_to_num(0.0), ~values.isnan()]
    return torch.stack([term.sum(dtype=torch.float64) for term in terms])


def summarize(
    updates: Sequence[Update], updates_per_epoch: int, has_reference: bool, has_teacher: bool
) -> dict[str, Any]:
    """The learner's metrics of a step. Those that describe the rollouts count only the first epoch."""
    first_epoch = updates[:updates_per_epoch]
    applied = [update for update in updates if not update.skipped]
    tokens = sum(update.loss_tokens for update in applied)

    def total(name: str, among: Sequence[Update]) -> float:
        return sum(update.sums[name] for update in among)

    def mean(value: float, count: float) -> float:
        return value / count if count else 0.0

    gap_tokens = total("gap_tokens", first_epoch)
    teacher_tokens = total("teacher_tokens", first_epoch)
    teacher_kl = total("teacher_kl", first_epoch) / teacher_tokens if teacher_tokens else None
    aux_losses = [update.router_aux_loss for update in applied if update.router_aux_loss is not None]
    mismatches = [each.routing_mismatch * each.loss_tokens for each in applied if each.routing_mismatch is not None]
    return {
        "loss": mean(total("loss", applied), len(applied)),
        "grad_norm": mean(sum(update.grad_norm for update in applied), len(applied)),
        "loss_tokens": sum(update.loss_tokens for update in first_epoch),
        "logprob_gap": total("gap", first_epoch) / gap_tokens if gap_tokens else None,
        "entropy": mean(total("entropy", applied), tokens),
        "kl": mean(total("kl", applied), tokens) if has_reference else None,
        **({"teacher_kl": teacher_kl} if has_teacher else {}),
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
