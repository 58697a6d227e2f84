"""The fused head: projection, log-probs, entropy, loss and both gradients in three GEMMs."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from megatron_grpo.config.sections.training import KernelName
from megatron_grpo.kernels.head.chunks import HeadPass, Softmax
from megatron_grpo.kernels.head.rows import working_dtype
from megatron_grpo.kernels.head.token_loss import KlEstimator, LossInputs, LossSettings


@dataclass(frozen=True)
class PolicyLossOutput:
    loss: torch.Tensor  # Σ token_weights·token loss; the only field with a gradient
    logprobs: torch.Tensor  # [T]
    entropy: torch.Tensor  # [T]
    clipped: torch.Tensor  # [T], bool


def fused_linear_policy_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    advantages: torch.Tensor,
    token_weights: torch.Tensor,
    *,
    old_logprobs: torch.Tensor | None = None,
    temperature: float = 1.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    objective: Literal["clip", "cispo"] = "clip",
    dual_clip: float | None = None,
    ref_logprobs: torch.Tensor | None = None,
    kl_coef: float = 0.0,
    kl_estimator: KlEstimator = "k3",
    entropy_coef: float = 0.0,
    sampler_logprobs: torch.Tensor | None = None,
    importance_cap: float = 2.0,
    importance_mask: bool = False,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    chunk_tokens: int | None = None,
    kernels: KernelName = "auto",
    weight_grad: torch.Tensor | None = None,
    float32_logits: bool = False,
    logit_cap: float | None = None,
) -> PolicyLossOutput:
    """The policy loss of `hidden` [T, H] under the output projection `weight` [V, H]. The rest are [T].

    The T × V logits never exist: gradients are taken in the same pass, `chunk_tokens` at a time.
    Without `old_logprobs` the ratio is 1. With `sampler_logprobs`, each token's objective is multiplied
    by exp(old − sampler), cut to `importance_cap` or, with `importance_mask`, zeroed above it.
    With `group`, its ranks hold equal, consecutive slices of the weight and the same other inputs.
    Rows from `vocab_size` on are padding, and stay out of the softmax.
    With `weight_grad`, a float32 [V, H] buffer, this call adds the weight's gradient to it, unscaled, and
    backward reaches only `hidden`. That saves the memory and the time of a second [V, H] tensor.
    With `float32_logits`, the logits are not rounded to the dtype of `hidden`.
    With `logit_cap`, they become logit_cap·tanh(logits / logit_cap) before the temperature divides them.
    """
    per_token = {
        "targets": targets,
        "advantages": advantages,
        "token_weights": token_weights,
        "old_logprobs": old_logprobs,
        "ref_logprobs": ref_logprobs,
        "sampler_logprobs": sampler_logprobs,
    }
    softmax = Softmax(temperature, vocab_size, group, chunk_tokens, kernels, float32_logits, logit_cap)
    _check_inputs(hidden, weight, targets, per_token, softmax)
    if objective not in ("clip", "cispo") or kl_estimator not in ("k1", "k2", "k3"):
        raise ValueError(f"unknown objective {objective!r} or kl_estimator {kl_estimator!r}")
    if kl_coef and ref_logprobs is None:
        raise ValueError("kl_coef needs ref_logprobs")
    if weight_grad is not None and (weight_grad.shape, weight_grad.dtype) != (weight.shape, working_dtype(weight)):
        raise ValueError(f"weight_grad must be {working_dtype(weight)}, of shape {list(weight.shape)}")

    def prepared(values: torch.Tensor) -> torch.Tensor:
        return values.detach().to(working_dtype(hidden)).contiguous()

    optional = (old_logprobs, ref_logprobs if kl_coef else None, sampler_logprobs)
    inputs = LossInputs(
        prepared(token_weights), prepared(advantages), *(None if v is None else prepared(v) for v in optional)
    )
    settings = LossSettings(
        objective, clip_low, clip_high, dual_clip, kl_coef, kl_estimator, entropy_coef, importance_cap, importance_mask
    )
    return PolicyLossOutput(
        *_FusedLoss.apply(
            hidden, weight, targets.long(), softmax, inputs, settings, weight_grad, torch.is_grad_enabled()
        )
    )


def _check_inputs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    per_token: dict[str, torch.Tensor | None],
    softmax: Softmax,
) -> None:
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1]:
        raise ValueError(f"expected hidden [T, H] and weight [V, H], got {list(hidden.shape)} and {list(weight.shape)}")
    if hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} but weight is {weight.dtype}")
    for name, values in per_token.items():
        if values is not None and values.shape != hidden.shape[:1]:
            raise ValueError(f"{name} must have shape [{len(hidden)}], got {list(values.shape)}")
    if not softmax.temperature > 0:
        raise ValueError(f"temperature must be above 0, got {softmax.temperature}")
    if softmax.logit_cap is not None and not 0 < softmax.logit_cap < math.inf:
        raise ValueError(f"logit_cap must be a number above 0, got {softmax.logit_cap}")
    if softmax.chunk_tokens is not None and softmax.chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, got {softmax.chunk_tokens}")
    if targets.is_floating_point():
        raise ValueError(f"targets must be integers, got {targets.dtype}")
    rows = len(weight) * (softmax.group.size() if softmax.group else 1)
    vocab_size = rows if softmax.vocab_size is None else softmax.vocab_size
    if not 0 < vocab_size <= rows:
        raise ValueError(f"vocab_size must be from 1 to the weight's {rows} rows, got {vocab_size}")
    in_range, message = ((targets >= 0) & (targets < vocab_size)).all(), f"targets must be in [0, {vocab_size})"
    if targets.is_cuda:
        torch._assert_async(in_range, message)  # reading the value would stall the device
    elif not in_range:
        raise ValueError(message)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        softmax: Softmax,
        inputs: LossInputs,
        settings: LossSettings,
        weight_grad: torch.Tensor | None,
        grad_enabled: bool,
    ) -> tuple[torch.Tensor, ...]:
        head = HeadPass(hidden, weight, targets, softmax)
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[:2]]
        head.want_gradients(wanted[0], wanted[1], weight_grad)
        total = hidden.new_zeros((), dtype=torch.float64)
        clipped = torch.empty_like(targets, dtype=torch.bool)
        for tokens, logits in head.chunks():
            head.forward(tokens, logits)
            result = head.kernels.token_loss(
                head.logprobs[tokens], head.entropy[tokens], inputs.select(tokens), settings
            )
            if any(wanted):
                head.backward(tokens, logits, result.grad_logprobs, result.grad_entropy)
            total += result.losses.sum(dtype=torch.float64)
            clipped[tokens] = result.clipped
        grad_hidden, grad_weight = head.gradients()
        ctx.save_for_backward(grad_hidden, grad_weight if weight_grad is None else None)
        ctx.dtype = hidden.dtype
        ctx.mark_non_differentiable(head.logprobs, head.entropy, clipped)
        return total.to(head.logprobs.dtype), head.logprobs, head.entropy, clipped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: torch.Tensor, *_: torch.Tensor) -> Any:
        def scaled(grad: torch.Tensor) -> torch.Tensor:
            if grad.is_cpu and grad_loss == 1:  # on a GPU, looking would stall it
                return grad
            return torch.mul(grad, grad_loss, out=torch.empty_like(grad, dtype=ctx.dtype))

        return *(None if grad is None else scaled(grad) for grad in ctx.saved_tensors), *[None] * 6
