"""The layers' kernels against float64: in plain torch, and in Triton, which its interpreter runs without a GPU."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.elementwise import GEGLU, Gating
from megatron_grpo.kernels.layer_functions import Grouping, Rotation, swiglu
from tests.gpu import DEVICE

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.triton)])
def kernels(request):
    torch.manual_seed(0)
    return choose_kernels(request.param, DEVICE, torch.float32)


def random_tensor(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_rounded_once(actual, expected):
    """Triton's interpreter truncates where a GPU rounds to the nearest, so this allows a whole last place."""
    slack = 1e-5 * expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=slack)


def assert_same_function(ours, exact, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = ours(*leaves), exact(*wide)
    assert output.dtype == inputs[0].dtype
    assert_rounded_once(output, expected)
    output.backward(grad := torch.randn_like(output))
    expected.backward(grad.double())
    for leaf, reference in zip(leaves, wide, strict=True):
        assert_rounded_once(leaf.grad, reference.grad)


@pytest.mark.parametrize(("rows", "heads", "dim"), [(1, 1, 2), (5, 19, 128), (3, 2, 24)])
def test_rope_is_that_of_transformers(kernels, dtype, rows, heads, dim):
    angles = random_tensor(rows, dim // 2, dtype=torch.float32) * 100
    cos, sin = (function(angles.double().repeat(1, 2)) for function in (torch.cos, torch.sin))
    projected = random_tensor(rows, heads, 3 * dim, dtype=dtype)[..., dim : 2 * dim]  # a key, as Megatron cuts it
    assert_same_function(Rotation(angles, kernels), lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], projected)


@pytest.mark.parametrize(("dim", "turned"), [(256, 64), (24, 24), (13, 6)])
def test_rope_of_a_part_of_each_head_with_a_factor(kernels, dtype, dim, turned):
    angles = random_tensor(3, turned // 2, dtype=torch.float32) * 100
    cos, sin = (1.3 * function(angles.double().repeat(1, 2)) for function in (torch.cos, torch.sin))

    def exact(x):
        return torch.cat([apply_rotary_pos_emb(x[..., :turned], x[..., :turned], cos, sin)[0], x[..., turned:]], 2)

    projected = random_tensor(3, 19, 3 * dim, dtype=dtype)[..., dim : 2 * dim]
    assert_same_function(Rotation(angles, kernels, 1.3), exact, projected)


def gemma(x):
    gate, up = x.chunk(2, 1)
    return F.gelu(gate, approximate="tanh") * up


def gpt_oss(x):
    gate, up = x[:, 0::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (7, 50), (2, 1100)])
@pytest.mark.parametrize(
    ("gating", "exact"),
    [(GEGLU, gemma), (Gating(1.702, limit=7, shift=1, interleaved=True), gpt_oss)],
    ids=["gemma", "gpt-oss"],
)
def test_other_gatings(kernels, dtype, rows, width, gating, exact):
    projected, scales = random_tensor(rows, 2 * width, dtype=dtype) * 5, random_tensor(rows, dtype=torch.float32)
    projected[:, :2], projected[:, 2:4] = 7, -7  # at the limit, `clamp` still has a gradient
    assert_same_function(lambda x: swiglu(x, None, kernels, gating), exact, projected)
    assert_same_function(
        lambda x, s: swiglu(x, s, kernels, gating), lambda x, s: exact(x) * s[:, None], projected, scales
    )


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 1), (7, 50), (2, 1100)])
def test_swiglu(kernels, dtype, rows, width):
    projected, scales = random_tensor(rows, 2 * width, dtype=dtype) * 5, random_tensor(rows, dtype=torch.float32)

    def exact(x):
        return F.silu(x[:, :width]) * x[:, width:]

    assert_same_function(lambda x: swiglu(x, None, kernels), exact, projected)
    assert_same_function(lambda x, s: swiglu(x, s, kernels), lambda x, s: exact(x) * s[:, None], projected, scales)


@pytest.mark.parametrize(("tokens", "copies", "width"), [(0, 1, 8), (9, 1, 5), (6, 8, 1030)])
def test_permute_and_combine(kernels, dtype, tokens, copies, width):
    chosen = torch.rand(tokens, 11).topk(copies).indices.to(DEVICE)
    grouping = Grouping.of(chosen, 11, kernels)
    by_group = [(chosen == group).any(1).nonzero()[:, 0] for group in range(11)]
    assert grouping.ends.tolist() == torch.tensor(list(map(len, by_group))).cumsum(0).tolist()
    assert grouping.permute_gates(chosen).tolist() == sorted(chosen.flatten().tolist())
    owners = torch.cat(by_group)
    assert_same_function(grouping.permute, lambda x: x[owners], random_tensor(tokens, width, dtype=dtype))
    rows = random_tensor(tokens * copies, width, dtype=dtype)
    assert_same_function(grouping.combine, lambda x: x.new_zeros(tokens, width).index_add(0, owners, x), rows)


def check_grouped_products(kernels, dtype, sizes, inputs, outputs, side_by_side):
    ends = torch.tensor(sizes, device=DEVICE).cumsum(0).int()
    rows, grad = (random_tensor(sum(sizes), width, dtype=dtype) for width in (inputs, outputs))

    def stack(dtype):
        if side_by_side:  # as the down projections lie
            return random_tensor(outputs, len(sizes), inputs, dtype=dtype).transpose(0, 1)
        return random_tensor(len(sizes), outputs, inputs, dtype=dtype)

    weights, totals = stack(dtype), stack(torch.float32)
    for left, matrices in ((rows, weights.mT), (grad, weights)):
        expected = [part @ matrix for part, matrix in zip(left.double().split(sizes), matrices.double(), strict=True)]
        assert_rounded_once(kernels.grouped_product(left, matrices, ends), torch.cat(expected))
    pairs = zip(grad.double().split(sizes), rows.double().split(sizes), strict=True)
    expected = totals.double() + torch.stack([left.T @ right for left, right in pairs])
    kernels.add_grouped_product_(totals, grad, rows, ends)
    assert_rounded_once(totals, expected)  # to float32, whatever the factors' dtype


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [([0, 0], 8, 8), ([0, 130, 0, 64, 1, 0], 72, 136), ([3], 1, 1), ([2, 1, 5], 6, 3)],
    ids=["no-rows", "several-tiles", "one-column", "unaligned"],
)
def test_grouped_products(kernels, dtype, sizes, inputs, outputs, side_by_side):
    check_grouped_products(kernels, dtype, sizes, inputs, outputs, side_by_side)


def test_random_groups_on_the_kernel_that_any_gpu_runs(kernels, dtype):
    draw = random.Random(0)
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)):
        for _ in range(4):
            sizes = [draw.choice((0, 0, 1, 7, 63, 64, 65, 129)) for _ in range(draw.randint(1, 7))]
            check_grouped_products(kernels, dtype, sizes, 8 * draw.randint(1, 5), 16, draw.random() < 0.5)
