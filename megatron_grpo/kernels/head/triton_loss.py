"""Each token's loss and its derivatives in one Triton launch. `token_loss.py` defines what it computes."""

import math

import torch
import triton
import triton.language as tl

from megatron_grpo.kernels.head.token_loss import MAX_LOG_RATIO, LossInputs, LossSettings, TokenLosses

_BLOCK = 256
_MAX_LOG_RATIO = tl.constexpr(MAX_LOG_RATIO)


def token_loss(
    logprobs: torch.Tensor, entropy: torch.Tensor, inputs: LossInputs, settings: LossSettings
) -> TokenLosses:
    tokens = len(logprobs)
    result = TokenLosses(
        losses=logprobs.new_empty(tokens),
        grad_logprobs=logprobs.new_empty(tokens),
        grad_entropy=logprobs.new_empty(tokens) if settings.entropy_coef else None,
        clipped=logprobs.new_empty(tokens, dtype=torch.bool),
    )
    if tokens:
        with torch.cuda.device_of(logprobs):
            loss_kernel[(triton.cdiv(tokens, _BLOCK),)](
                *(logprobs.contiguous(), entropy.contiguous(), *inputs, *result, tokens),
                lowest=1.0 - settings.clip_low,
                highest=1.0 + settings.clip_high,
                dual_clip=math.inf if settings.dual_clip is None else float(settings.dual_clip),
                kl_coef=float(settings.kl_coef),
                entropy_coef=float(settings.entropy_coef),
                importance_cap=float(settings.importance_cap),
                above_cap=0.0 if settings.importance_mask else float(settings.importance_cap),
                CISPO=settings.objective == "cispo",
                KL_ORDER=int(settings.kl_estimator.removeprefix("k")),
                BLOCK=_BLOCK,
                enable_fp_fusion=False,  # the default changes between versions
            )
    return result


@triton.jit
def _at_most(values: tl.tensor, bound: float) -> tl.tensor:
    """tl.minimum drops a NaN, which has to reach the gradient norm for the update to be skipped."""
    return tl.where(values > bound, bound, values)


@triton.jit
def _kl(gap: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """The estimate from ref − logp, and its derivative in logp. k1 takes the derivative of k2."""
    if ORDER == 1:
        estimate, slope = -gap, -gap
    elif ORDER == 2:
        estimate, slope = gap * gap * 0.5, -gap
    else:
        # Near the reference, exp(d) − 1 − d would be all rounding error. There its series takes over.
        d = _at_most(gap, _MAX_LOG_RATIO)
        series = tl.full(gap.shape, 1.0, tl.float32)
        for power in tl.static_range(9, 2, -1):
            series = 1.0 + series * d * (1.0 / power)
        near, expm1 = tl.abs(d) < 0.5, tl.exp(d) - 1.0
        estimate = tl.where(near, 0.5 * d * d * series, expm1 - d)
        slope = tl.where(gap > _MAX_LOG_RATIO, 0.0, -tl.where(near, estimate + d, expm1))
    return estimate, slope


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["logprobs", "entropy", "weights", "advantages", "old", "ref", "sampler"],
)
def loss_kernel(
    logprobs: tl.tensor,
    entropy: tl.tensor,
    weights: tl.tensor,
    advantages: tl.tensor,
    old: tl.tensor,
    ref: tl.tensor,
    sampler: tl.tensor,
    losses: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    clipped: tl.tensor,
    tokens: int,
    lowest: float,
    highest: float,
    dual_clip: float,
    kl_coef: float,
    entropy_coef: float,
    importance_cap: float,
    above_cap: float,
    CISPO: tl.constexpr,
    KL_ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    weight, logprob = tl.load(weights + token, inside, 0.0), tl.load(logprobs + token, inside, 0.0)
    counted = weight != 0  # the inputs of other tokens may be garbage, and are not read
    advantage = tl.load(advantages + token, counted, 0.0)
    before = logprob
    if old is not None:
        before = tl.load(old + token, counted, 0.0)
    log_ratio = logprob - before
    ratio = tl.exp(_at_most(log_ratio, _MAX_LOG_RATIO))

    if CISPO:
        slope = -_at_most(ratio, highest) * advantage
        loss, bound = slope * logprob, ratio > highest
    else:
        losing = _at_most(tl.where(ratio < lowest, lowest, ratio), dual_clip)
        bounded = tl.where(advantage >= 0, _at_most(ratio, highest), losing)
        loss, bound = -bounded * advantage, (bounded != ratio) & (advantage != 0)
        slope = tl.where((bounded == ratio) & (log_ratio <= _MAX_LOG_RATIO), -advantage, 0.0) * ratio

    if sampler is not None:
        importance = tl.exp(_at_most(before - tl.load(sampler + token, counted, 0.0), _MAX_LOG_RATIO))
        importance = tl.where(importance > importance_cap, above_cap, importance)
        loss, slope = loss * importance, slope * importance
    if ref is not None:
        kl, kl_slope = _kl(tl.load(ref + token, counted, 0.0) - logprob, KL_ORDER)
        loss, slope = loss + kl_coef * kl, slope + kl_coef * kl_slope
    if grad_entropy is not None:
        loss -= entropy_coef * tl.load(entropy + token, inside, 0.0)
        tl.store(grad_entropy + token, weight * -entropy_coef, inside)
    tl.store(losses + token, loss * weight, inside)
    tl.store(grad_logprobs + token, slope * weight, inside)
    tl.store(clipped + token, bound, inside)
