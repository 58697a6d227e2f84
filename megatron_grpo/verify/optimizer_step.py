"""Whether an optimizer step leaves every rank with the weights that plain torch computes from the whole gradient."""

import math
from collections.abc import Sequence

import torch

from megatron_grpo.backend.policy import Policy
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config.sections.training import OptimizerConfig
from megatron_grpo.verify.findings import error_share

# Large, so that bfloat16 weights move by much more than they are rounded.
_RATES = {"adamw": 0.1, "sgd": 100.0}


@torch.no_grad()
def step_errors(
    policy: Policy, config: OptimizerConfig, gradient_norm: float, batches: Sequence[MicroBatch]
) -> dict[str, float]:
    """Take the step. For each parameter of each rank, its error as a share of how far it should move. Collective."""
    if policy.ranks.max(not math.isfinite(gradient_norm)):
        return {"none, as the gradient is not finite": math.inf}
    gradients = policy.complete_gradients()
    expected = {
        name: _plain_step(name, p, gradients[name], gradient_norm, config) for name, p in policy.parameters.items()
    }
    policy.step(_RATES[config.name], gradient_norm)
    policy.logprobs(batches)  # an overlapped gather runs during the next forward pass
    errors = {}
    for name, parameter in policy.parameters.items():
        weights, distance = expected[name]
        weights = weights.to(parameter.device).float()
        rounding = weights.abs() * torch.finfo(parameter.dtype).eps
        excess = ((parameter - weights).abs() - rounding).clamp(min=0).norm().item()
        errors[f"{name} on rank {policy.ranks.rank}"] = error_share(excess, distance)
    return {name: error for share in policy.ranks.gather(errors) for name, error in share.items()}


def _plain_step(
    name: str, parameter: torch.Tensor, gradient: torch.Tensor, norm: float, config: OptimizerConfig
) -> tuple[torch.Tensor, float]:
    """The new weights, on the host, and how far they moved."""
    master = parameter.detach().to(torch.float32, copy=True)
    master.grad = gradient * min(1.0, (config.max_grad_norm or math.inf) / (norm + 1e-6))
    lr, decay = _RATES[config.name], config.weight_decay if master.ndim > 1 and not name.endswith(".bias") else 0.0
    if config.name == "adamw":
        torch.optim.AdamW([master], lr, config.betas, config.eps, decay).step()
    else:
        torch.optim.SGD([master], lr, weight_decay=decay).step()
    return master.to(parameter.dtype).cpu(), (master - parameter).norm().item()
