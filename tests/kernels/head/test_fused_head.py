import math
import random

import pytest
import torch
import torch.distributed as dist

from megatron_grpo.kernels import fused_linear_policy_loss
from megatron_grpo.kernels.head.chunks import Softmax, fused_linear_logprobs
from megatron_grpo.parallel.world import join_world
from tests.support import oracle
from tests.support.head import Watch, assert_gradients_close, exact, inputs
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_and_settings_match_float64(seed):
    draw = random.Random(seed)
    hidden, weight, targets, advantages, weights = inputs(
        draw.randint(2, 70), draw.randint(2, 40), draw.randint(2, 300), seed
    )
    temperature = draw.choice((1.0, 0.6, 1.7))
    settings = {
        "objective": draw.choice(("clip", "cispo")),
        "clip_low": draw.choice((0.1, 0.2)),
        "clip_high": draw.choice((0.2, 0.3)),
        "dual_clip": draw.choice((None, 1.5)),
        "kl_coef": draw.choice((0.0, 0.3)),
        "kl_estimator": draw.choice(("k1", "k2", "k3")),
        "entropy_coef": draw.choice((0.0, 0.1)),
    }
    cap = (None, 1.5, None)[seed % 3]
    leaves, logprobs, entropy = exact(hidden, weight, targets, temperature, cap)
    torch.manual_seed(seed)
    old, ref = (logprobs.detach() + 0.4 * torch.randn(len(targets)) for _ in range(2))
    losses = oracle.token_losses(logprobs, entropy, advantages.double(), old, ref, None, oracle.DEFAULTS | settings)
    output = fused_linear_policy_loss(
        *(hidden, weight, targets, advantages, weights),
        old_logprobs=old,
        ref_logprobs=ref,
        temperature=temperature,
        logit_cap=cap,
        chunk_tokens=draw.choice((1, 7, None)),
        **settings,
    )
    (3 * output.loss).backward()
    (3 * (losses * weights).sum()).backward()
    assert output.loss.item() == pytest.approx((losses * weights).sum().item(), rel=1e-5, abs=1e-5)
    assert torch.allclose(output.logprobs.double(), logprobs, atol=1e-5)
    assert torch.allclose(output.entropy.double(), entropy, atol=1e-5)
    assert_gradients_close((hidden, weight), leaves, 1e-5)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-12)])
def test_other_dtypes(dtype, limit):
    hidden, weight, targets, advantages, weights = inputs(50, 32, 200, dtype=dtype)
    leaves, logprobs, _ = exact(hidden, weight, targets)
    fused_linear_policy_loss(hidden, weight, targets, advantages, weights, chunk_tokens=16).loss.backward()
    (-logprobs * advantages * weights).sum().backward()
    assert hidden.grad.dtype == weight.grad.dtype == dtype
    assert_gradients_close((hidden, weight), leaves, limit)


@pytest.mark.parametrize("cap", [None, 0.8])
def test_the_recomputing_path_passes_gradcheck(cap):
    hidden, weight, targets, _, _ = inputs(5, 3, 8, dtype=torch.float64)
    softmax = Softmax(temperature=0.7, vocab_size=7, chunk_tokens=2, logit_cap=cap)
    assert torch.autograd.gradcheck(lambda h, w: fused_linear_logprobs(h, w, targets % 7, softmax), (hidden, weight))


def test_three_gemms_and_no_full_logits():
    tokens, width, vocab = 2000, 8, 500
    arguments = inputs(tokens, width, vocab)
    with Watch() as training:
        fused_linear_policy_loss(*arguments, entropy_coef=0.1).loss.backward()
    assert training.products == 3 * tokens * width * vocab
    assert training.largest == 256 * vocab
    with Watch() as scoring, torch.no_grad():
        fused_linear_policy_loss(*arguments)
    assert scoring.products == tokens * width * vocab


def test_backward_can_run_twice_and_a_frozen_weight_gets_no_gradient():
    hidden, weight, *rest = inputs(9, 4, 11)
    loss = fused_linear_policy_loss(hidden, weight.detach(), *rest).loss
    (first,) = torch.autograd.grad(2 * loss, hidden, retain_graph=True)
    assert torch.equal(first, torch.autograd.grad(2 * loss, hidden)[0])


def test_no_tokens_give_a_zero_loss_with_a_graph():
    hidden, weight, *rest = inputs(0, 4, 11)
    loss = fused_linear_policy_loss(hidden, weight, *rest).loss
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()


def test_logprobs_are_at_the_given_temperature():
    ones = torch.ones(1)
    output = fused_linear_policy_loss(
        ones[None], torch.tensor([[2.0], [0.0]]), torch.tensor([0]), ones, ones, temperature=0.5
    )
    assert output.logprobs.item() == pytest.approx(-0.0181, abs=1e-4)


def test_huge_log_ratios_and_masked_garbage_leave_the_gradient_finite():
    hidden, weight, targets, advantages, _ = inputs(4, 8, 20)
    logprobs = exact(hidden, weight, targets)[1].detach()
    offsets = torch.tensor([100.0, 100.0, math.nan, 0.0])
    output = fused_linear_policy_loss(
        *(hidden, weight, targets, -advantages.abs(), torch.tensor([1.0, 0.0, 0.0, 1.0])),
        old_logprobs=logprobs - offsets,
        ref_logprobs=logprobs + offsets,
        kl_coef=0.1,
    )
    output.loss.backward()
    assert output.loss.isfinite()
    assert weight.grad.isfinite().all()
    assert not hidden.grad[1:3].any()
    assert hidden.grad[3].any()


def _gradient_of_zero_logits():
    with join_world():
        weight, ones = torch.zeros(4, 1, requires_grad=True), torch.ones(1)
        fused_linear_policy_loss(
            ones[None], weight, torch.tensor([6]), -ones, ones, group=dist.group.WORLD
        ).loss.backward()
        return weight.grad[:, 0].tolist()


def test_vocabulary_parallel_gradient():
    """Zero logits over 8 tokens on 2 ranks, and target 6."""
    first, second = run_ranks(2, _gradient_of_zero_logits)
    assert first + second == pytest.approx([-1 / 8] * 6 + [7 / 8, -1 / 8])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, 11, 1])}, r"targets must be in \[0, 11\)"),
        ({"targets": torch.tensor([0, -100, 1])}, "targets must be in"),
        ({"targets": torch.zeros(3)}, "must be integers"),
        ({"advantages": torch.ones(3, 1)}, r"advantages must have shape \[3\]"),
        ({"weight": torch.ones(11, 5)}, "expected hidden"),
        ({"weight": torch.ones(11, 4).double()}, "but weight is"),
        ({"temperature": 0.0}, "temperature"),
        ({"logit_cap": 0.0}, "logit_cap must be a number above 0"),
        ({"kl_coef": 0.1}, "needs ref_logprobs"),
        ({"objective": "gspo"}, "unknown objective"),
        ({"vocab_size": 12}, "vocab_size"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = ("hidden", "weight", "targets", "advantages", "token_weights")
    with pytest.raises(ValueError, match=message):
        fused_linear_policy_loss(**dict(zip(names, inputs(3, 4, 11), strict=True)) | change)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_weights_gradient_can_be_summed_into_a_buffer(dtype, limit):
    hidden, weight, targets, advantages, weights = inputs(40, 16, 90, dtype=dtype)
    leaves, logprobs, _ = exact(hidden, weight, targets)
    (-logprobs * advantages * weights).sum().backward()
    buffer = torch.zeros(weight.shape)
    for part in (slice(0, 15), slice(15, 40)):
        per_token = (values[part] for values in (targets, advantages, weights))
        fused_linear_policy_loss(hidden[part], weight, *per_token, weight_grad=buffer, chunk_tokens=7).loss.backward()
    assert weight.grad is None
    assert (buffer - leaves[1].grad).norm() < limit * leaves[1].grad.norm()
    assert_gradients_close([hidden], leaves[:1], limit)
    with pytest.raises(ValueError, match=r"weight_grad must be torch.float32, of shape \[90, 16\]"):
        fused_linear_policy_loss(hidden, weight, targets, advantages, weights, weight_grad=buffer.bfloat16())


def test_float32_logits_give_exact_logprobs_from_bfloat16_factors():
    hidden, weight, targets, advantages, weights = inputs(40, 32, 200, dtype=torch.bfloat16)
    weight = (weight.detach() * 8).requires_grad_()  # logits of the size that trained models have
    leaves, logprobs, _ = exact(hidden, weight, targets)
    (weights * -advantages * logprobs).sum().backward()
    rounded = fused_linear_policy_loss(hidden, weight, targets, advantages, weights)
    output = fused_linear_policy_loss(hidden, weight, targets, advantages, weights, float32_logits=True)
    output.loss.backward()
    assert (rounded.logprobs - logprobs).abs().max() > 1e-2
    assert (output.logprobs - logprobs).abs().max() < 1e-5
    assert_gradients_close((hidden, weight), leaves, 5e-3)


@pytest.mark.parametrize("shift", [-0.5, 0.0, 0.5])
def test_k1_keeps_its_value_and_pulls_towards_the_reference(shift):
    hidden, weight, targets, _, weights = inputs(9, 4, 12, dtype=torch.float64)
    leaves, logprobs, _ = exact(hidden, weight, targets)
    ref = logprobs.detach() + shift
    output = fused_linear_policy_loss(
        hidden, weight, targets, torch.zeros(9), weights, ref_logprobs=ref, kl_coef=1.0, kl_estimator="k1"
    )
    output.loss.backward()
    (-shift * logprobs * weights).sum().backward()
    assert output.loss.item() == pytest.approx(-shift * weights.sum().item())
    assert torch.allclose(hidden.grad, leaves[0].grad)
