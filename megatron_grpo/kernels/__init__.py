"""Fused operations. `fused_linear_policy_loss` is public."""

from megatron_grpo.kernels.head.policy_loss import PolicyLossOutput, fused_linear_policy_loss

__all__ = ["PolicyLossOutput", "fused_linear_policy_loss"]
