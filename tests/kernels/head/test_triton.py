"""The Triton kernels against float64. Without a GPU, Triton's interpreter runs them."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch

from megatron_grpo.kernels import fused_linear_policy_loss
from megatron_grpo.kernels.choice import KernelsUnavailable, choose_kernels
from megatron_grpo.kernels.head.chunks import Softmax, fused_linear_logprobs
from megatron_grpo.kernels.head.token_loss import LossInputs, LossSettings, token_loss
from tests.support import oracle
from tests.support.gpu import DEVICE
from tests.support.head import assert_gradients_close, capped, exact, inputs
from tests.support.sweep import swept_after

pytestmark = pytest.mark.triton


@pytest.fixture
def kernels():
    return choose_kernels("triton", DEVICE, torch.float32)


def assert_rows_match(kernels, logits, targets, scale=1.0, with_entropy=True, cap=None):
    z = logits.double().requires_grad_()
    scaled = capped(z, cap) * scale
    peak, logsumexp = scaled.amax(1, keepdim=True), scaled.logsumexp(1)
    one_hot = torch.arange(logits.shape[1], device=DEVICE) == targets[:, None]
    chosen, shifted = (scaled * one_hot).sum(1), scaled - peak
    expected = torch.stack([peak[:, 0], shifted.exp().sum(1), (shifted.exp() * shifted).sum(1), chosen])
    slack = 1e-6 * max(30 if cap else 10, scaled.abs().max().item())  # float32 rounds z before anything else
    statistics = kernels.row_statistics(logits, targets, scale, cap).double()
    if cap:  # it crowds a row, so the moment's small terms are all rounding. Only its mean counts, in the entropy
        statistics[2], expected[2] = statistics[2] / statistics[1], expected[2] / expected[1]
    torch.testing.assert_close(statistics, expected, rtol=slack, atol=slack)

    entropy = -(scaled.softmax(1) * scaled.log_softmax(1)).sum(1)
    pull, push = torch.randn(len(logits), 2, device=DEVICE).T  # not contiguous
    (pull * (chosen - logsumexp) + push * entropy * with_entropy).sum().backward()
    saved = logsumexp.detach().float(), entropy.detach().float()
    kernels.row_gradients_(logits, targets, scale, *saved, pull, push if with_entropy else None, cap)
    rounding = torch.finfo(logits.dtype).eps  # a whole unit, because the interpreter truncates
    torch.testing.assert_close(logits.double(), z.grad, rtol=rounding + slack, atol=slack / 4)


@pytest.mark.parametrize("seed", range(24))
def test_rows_of_random_shapes_and_strides(kernels, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, width = draw.randint(1, 5), (1, 4095, 4096, 4097, 12_304, draw.randint(2, 20_000))[seed % 6]
    dtype, step = (torch.float32, torch.bfloat16)[seed // 6 % 2], draw.choice((1, 1, 2))
    margin = draw.choice((0, 3, 16))
    whole = torch.randn(rows, width * step + 2 * margin, device=DEVICE) * draw.choice((0.1, 4)) + draw.choice((0, -40))
    whole = whole.to(dtype)
    columns, before = slice(margin, margin + width * step, step), whole.clone()
    targets = torch.randint(-width // 4 - 1, width * 5 // 4 + 1, (rows,), device=DEVICE)  # some on other shards
    cap = (None, 30.0, None, 2.5, None)[seed % 5]
    targets[0] = draw.choice((0, width - 1, width, -1))
    assert_rows_match(kernels, whole[:, columns], targets, draw.choice((1, 0.6, 1.7)), seed // 12 == 0, cap)
    before[:, columns] = whole[:, columns]
    assert torch.equal(whole, before), "it wrote outside the logits"


def test_a_maximum_that_rises_in_every_block_and_one_that_dwarfs_the_rest(kernels):
    logits = torch.linspace(-6, 6, 151_936, device=DEVICE).repeat(3, 1)
    logits[1, 100_000], logits[2, 0] = 200, 200
    assert_rows_match(kernels, logits, torch.tensor([151_935, 7, 0], device=DEVICE))


def test_offsets_beyond_32_bits(kernels):
    """Only the three rows are touched, so on CPU the 4 GiB stay virtual."""
    width, stride = 48, 2**30 + 16
    logits = torch.empty(2 * stride + width, dtype=torch.bfloat16, device=DEVICE).as_strided((3, width), (stride, 1))
    logits.copy_(torch.randn(3, width))
    assert_rows_match(kernels, logits, torch.tensor([1, 2, 47], device=DEVICE))


@pytest.mark.parametrize("shape", [(0, 9), (3, 0)])
def test_no_rows_and_a_shard_of_padding(kernels, shape):
    logits, zeros = torch.zeros(shape, device=DEVICE), torch.zeros(shape[0], device=DEVICE)
    expected = torch.stack([zeros + torch.finfo(torch.float32).min, zeros, zeros, zeros])
    assert torch.equal(kernels.row_statistics(logits, zeros.long(), 2.0), expected)
    kernels.row_gradients_(logits, zeros.long(), 2.0, zeros, zeros, zeros, None)


def assert_losses_match(kernels, logprobs, entropy, loss_inputs, settings, atol=1e-6):
    def to(target, tensors):
        return [None if tensor is None else tensor.to(target) for tensor in tensors]

    actual = kernels.token_loss(*to(DEVICE, (logprobs, entropy)), LossInputs(*to(DEVICE, loss_inputs)), settings)
    expected = token_loss(logprobs.double(), entropy.double(), LossInputs(*to(torch.float64, loss_inputs)), settings)
    torch.testing.assert_close(
        to("cpu", actual), list(expected), rtol=2e-5, atol=atol, check_dtype=False, equal_nan=True
    )


@pytest.mark.parametrize("seed", range(24))
def test_token_losses_with_random_settings(kernels, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens = (0, 1, 256, 257, 1000, draw.randint(2, 700))[seed % 6]
    settings = LossSettings(
        objective=draw.choice(("clip", "clip", "cispo")),
        clip_low=draw.choice((0, 0.1, 1)),
        clip_high=draw.choice((0, 0.28)),
        dual_clip=draw.choice((None, 1.5, 3)),
        kl_coef=0.3,
        kl_estimator=draw.choice(("k1", "k2", "k3")),
        entropy_coef=draw.choice((0.0, 0.1)),
        importance_cap=draw.choice((1.3, 2)),
        importance_mask=draw.random() < 0.5,
    )
    logprobs, entropy, weights = -3 * torch.rand(tokens), torch.rand(tokens), torch.rand(tokens).round(decimals=1)

    def near(values):
        return (values + 0.6 * torch.randn(tokens)).masked_fill(weights == 0, math.nan)

    others = [near(logprobs) if draw.random() < 0.7 else None for _ in range(3)]
    assert_losses_match(kernels, logprobs, entropy, LossInputs(weights, near(0).round(), *others), settings)


def test_the_kl_keeps_its_digits_near_the_reference(kernels):
    gaps = torch.logspace(-6, 1, 50)
    ref, ones, zeros = torch.cat([gaps, -gaps]), torch.ones(100), torch.zeros(100)
    assert_losses_match(kernels, zeros, zeros, LossInputs(ones, zeros, ref=ref), LossSettings(kl_coef=1.0), atol=0)


@pytest.mark.parametrize("objective", ["clip", "cispo"])
def test_huge_log_ratios_stay_finite_and_nans_stay_nans(kernels, objective):
    settings, logprobs, ones = LossSettings(objective, kl_coef=0.1), torch.full((2,), -101.0), torch.ones(2)
    far = torch.tensor([-201.0, -1.0])
    assert_losses_match(kernels, logprobs, ones, LossInputs(ones, -ones, far, far, far.flip(0)), settings)
    one = torch.ones(1, device=DEVICE)
    for field in LossInputs._fields:
        broken = LossInputs(*[one] * 5)._replace(**{field: one * math.nan})
        result = kernels.token_loss(one, one, broken, settings)
        assert result.losses.isnan(), field
        assert result.grad_logprobs.isnan(), field


def on_device(tensors):
    return [tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad) for tensor in tensors]


@pytest.mark.parametrize("seed", range(8))
def test_the_public_loss(seed):
    draw = random.Random(seed)
    dtype, limit = ((torch.float32, 1e-5), (torch.bfloat16, 3e-2))[seed % 2]
    shape = draw.randint(5, 25), draw.randint(8, 40), draw.choice((261, 4099))
    hidden, weight, targets, advantages, weights = on_device(inputs(*shape, seed, dtype))
    vocab_size, temperature = len(weight) - draw.choice((0, 5)), draw.choice((1.0, 0.7))
    targets %= vocab_size
    settings = {"objective": draw.choice(("clip", "cispo")), "kl_coef": 0.2, "entropy_coef": draw.choice((0.0, 0.1))}
    leaves, logprobs, entropy = exact(hidden, weight[:vocab_size], targets, temperature)
    # Far enough from the clipping bounds that bfloat16 cannot cross one.
    old, ref, sampler = (
        logprobs.detach() + logprobs.new_tensor(draw.choices((-0.5, 0.05, 0.5), k=len(targets))) for _ in range(3)
    )
    oracle_settings = oracle.DEFAULTS | settings | {"importance": "token"}
    losses = weights * oracle.token_losses(logprobs, entropy, advantages.double(), old, ref, sampler, oracle_settings)
    output = fused_linear_policy_loss(
        *(hidden, weight, targets, advantages, weights),
        old_logprobs=old,
        ref_logprobs=ref,
        sampler_logprobs=sampler,
        temperature=temperature,
        vocab_size=vocab_size,
        chunk_tokens=draw.choice((7, None)),
        kernels="triton",
        **settings,
    )
    output.loss.backward()
    losses.sum().backward()
    assert output.loss.item() == pytest.approx(losses.sum().item(), abs=limit * losses.abs().sum().item())
    torch.testing.assert_close(output.logprobs.double(), logprobs, rtol=0, atol=limit)
    torch.testing.assert_close(output.entropy.double(), entropy, rtol=0, atol=limit)
    assert_gradients_close([hidden], leaves[:1], limit)
    assert (weight.grad[:vocab_size] - leaves[1].grad).norm() < limit * leaves[1].grad.norm()
    assert not weight.grad[vocab_size:].any()


def test_the_recomputing_path():
    hidden, weight, targets, _, _ = on_device(inputs(9, 6, 50))
    leaves, *expected = exact(hidden, weight, targets, 0.7)
    for logprobs, entropy in (expected, fused_linear_logprobs(hidden, weight, targets, Softmax(0.7, kernels="triton"))):
        (logprobs.sum() + entropy.sum()).backward()
    assert_gradients_close((hidden, weight), leaves, 1e-5)


def test_float64_is_refused():
    with pytest.raises(KernelsUnavailable, match="compute in float32"):
        choose_kernels("triton", DEVICE, torch.float64)


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile for this GPU")
@pytest.mark.parametrize("capability", swept_after(1, ["90", "80", "100"]))
def test_they_compile_for_each_gpu_generation(tmp_path, capability):
    """In another process, as this one has the interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.support.gpu.compile_triton", capability], env=environment, check=True)
