"""The layers' kernels against float64: in plain torch, and in Triton, which its interpreter runs without a GPU."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.delta.rule import Tokens
from megatron_grpo.kernels.layers.elementwise import GEGLU, Gating
from megatron_grpo.kernels.layers.functions import Grouping, swiglu
from megatron_grpo.kernels.layers.norms import CacheDestination, HeadNorms, Norm, Rotation
from tests.support.gpu import DEVICE

MANY = 1100 if DEVICE == "cuda" else 5  # rows; more than a backward pass has programs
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


def exact_norm(x, weight, norm):
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (weight + norm.centered)


def assert_close_functions(ours, exact, *inputs):
    """For functions that round more than once, by the error over each whole tensor."""
    leaves, wide = (
        [each.detach().to(t or each.dtype).requires_grad_() for each in inputs] for t in (None, torch.double)
    )
    outputs, expected = ours(*leaves), exact(*wide)
    grads = [torch.randn_like(each) for each in outputs]
    actual = *outputs, *torch.autograd.grad(outputs, leaves, grads)
    wanted = *expected, *torch.autograd.grad(expected, wide, [each.double() for each in grads])
    for index, (one, other) in enumerate(zip(actual, wanted, strict=True)):
        assert one.dtype == inputs[0].dtype
        assert (one - other).norm() <= (1e-2 if one.dtype == torch.bfloat16 else 1e-5) * other.norm(), index


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (37, 50), (5, 9, 128), (3, 2560), (MANY, 2048)], ids=str)
def test_the_residual_add_and_its_norm(kernels, dtype, shape, centered):
    norm, weight = Norm(1e-2, centered), random_tensor(shape[-1], dtype=dtype)
    stream, update = random_tensor(2, *shape, dtype=dtype)
    assert_close_functions(
        lambda *tensors: kernels.add_norm(*tensors, norm),
        lambda x, y, w: (x + y, exact_norm(x + y, w, norm)),
        *(stream, update, weight),
    )
    assert_close_functions(
        lambda x, w: kernels.add_norm(x, None, w, norm)[1:], lambda x, w: [exact_norm(x, w, norm)], stream, weight
    )
    summed, normed = kernels.add_norm(stream, update, weight, norm)
    assert torch.equal(kernels.add_norm(summed[-1:], None, weight, norm)[1], normed[-1:])


@pytest.mark.parametrize(
    ("norm", "values"),
    [(None, False), (Norm(1e-2), False), (Norm(1e-6, centered=True), False), (Norm(1e-2), True)],
    ids=["plain", "normed", "centered", "with values"],
)
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "turned"),
    [
        (5, 19, 1, 128, 128),
        (3, 4, 2, 256, 64),
        (MANY, 2, 2, 24, 24),
        (3, 6, 3, 13, 6),
        (2, 4, 2, 16, 0),
        (2, 3, 0, 512, 512),
    ],
)
def test_heads_are_normed_and_turned_as_by_transformers(
    kernels, dtype, rows, heads, kv_heads, dim, turned, norm, values
):
    angles = random_tensor(rows, turned // 2, dtype=torch.float32) * 100
    rotation = Rotation(1.3 * angles.cos(), 1.3 * angles.sin()) if turned else None

    def ours(joined, *weights, destination=None):
        return kernels.rotate_heads(joined, kv_heads, rotation, norm and HeadNorms(norm, *weights, values), destination)

    def exact(joined, *weights):
        *turning, value = joined.split([heads, kv_heads, kv_heads], 1)
        if norm:
            turning = [exact_norm(x, weight, norm) for x, weight in zip(turning, weights, strict=True)]
            value = exact_norm(value, 1, norm) if values else value
        if rotation:
            turns = apply_rotary_pos_emb(
                *(x[..., :turned] for x in turning), *(x.double().repeat(1, 2) for x in rotation)
            )
            turning = [torch.cat([new, x[..., turned:]], 2) for new, x in zip(turns, turning, strict=True)]
        return turning[0], torch.cat([turning[1], value], 1)

    inputs = [
        random_tensor(rows, heads + 2 * kv_heads, dim, dtype=dtype),
        *random_tensor(2 * bool(norm), dim, dtype=dtype),
    ]
    assert_close_functions(ours, exact, *inputs)
    cache, slots = inputs[0].new_zeros(2 * rows, 2 * kv_heads, dim), torch.randperm(2 * rows, device=DEVICE)[:rows]
    with torch.no_grad():
        (query, entries), (same_query, _) = ours(*inputs), ours(*inputs, destination=CacheDestination(cache, slots))
    assert torch.equal(query, same_query)
    assert torch.equal(cache, torch.zeros_like(cache).index_copy_(0, slots, entries))


@pytest.mark.parametrize(
    ("count", "depth", "width"), [(0, 8, 8), (1, 1, 1), (17, 300, 40), (70, 96, 136), (300, 72, 130)]
)
def test_linear(kernels, dtype, count, depth, width):
    rows, weight, bias = (random_tensor(*shape, dtype=dtype) for shape in ((count, depth), (width, depth), (width,)))
    assert_rounded_once(kernels.linear(rows, weight, bias), F.linear(rows.double(), weight.double(), bias.double()))
    assert_rounded_once(kernels.linear(rows, weight, None, torch.float32), F.linear(rows.double(), weight.double()))


@pytest.mark.parametrize(("rows", "tokens", "shape", "width"), [(9, 9, (2, 7), 4), (10 * MANY, 9 * MANY, (1, 130), 3)])
def test_convolution(kernels, dtype, rows, tokens, shape, width):
    sources = torch.randint(rows + 1, (width, tokens), device=DEVICE)

    def exact(inputs, taps):
        return [F.silu((F.pad(inputs, (0, 0, 0, 0, 0, 1))[sources].movedim(0, -1) * taps).sum(-1))]

    inputs = random_tensor(rows, *shape, dtype=dtype), random_tensor(*shape, width, dtype=dtype)
    assert_close_functions(lambda *given: [kernels.convolve(*given, sources)], exact, *inputs)


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "value_dim"), [(2, 4, 6, 40), (1, 1, 128, 128)])
def test_a_step_of_the_delta_rule_moves_only_its_lanes(kernels, dtype, key_heads, heads, key_dim, value_dim):
    lanes, states = (
        torch.tensor([3, 0, 1], device=DEVICE),
        random_tensor(5, heads, key_dim, value_dim, dtype=torch.float32),
    )
    query, key = random_tensor(2, 3, key_heads, key_dim, dtype=dtype)
    value, rates = random_tensor(3, heads, value_dim, dtype=dtype), torch.rand(2, 3, heads, device=DEVICE)
    unit_query, unit_key = (
        F.normalize(x.double(), dim=2).repeat_interleave(heads // key_heads, 1) for x in (query, key)
    )
    expected = states.double()
    faded = expected[lanes] * (-rates[0]).exp()[..., None, None]
    written = (value - torch.einsum("rhk,rhkv->rhv", unit_key, faded)) * rates[1][..., None]
    expected[lanes] = faded + unit_key[..., None] * written[..., None, :]
    output = kernels.delta_step_(Tokens(query, key, value, -rates[0], rates[1]), states, lanes)
    assert_rounded_once(states, expected)
    assert_rounded_once(output, torch.einsum("rhk,rhkv->rhv", unit_query, expected[lanes]) * key_dim**-0.5)


@pytest.mark.parametrize(("vocabulary", "scale"), [(5, 1.0), (1000, 0.6), (9001, 1.7)])
def test_sampling_inverts_the_float64_distribution(kernels, dtype, vocabulary, scale):
    logits, uniforms = 3 * random_tensor(vocabulary, dtype=dtype), torch.rand(64, dtype=torch.float64, device=DEVICE)
    logits[::3], logits[4096:8192], logits[-1], uniforms[0], uniforms[1] = *[-torch.inf] * 3, 0, 1 - 2**-53
    tokens, shares = kernels.sample(logits.expand(64, -1), scale, uniforms), (logits.double() * scale).softmax(0)
    ends = shares.cumsum(0)[tokens]
    assert ((ends - shares[tokens] - 1e-6 <= uniforms) & (uniforms <= ends + 1e-6)).all()
    assert shares[tokens].all()
    assert 0 <= kernels.sample(logits[None] * torch.nan, scale, uniforms[2:3]) < vocabulary


def test_sampling_caps_the_logits_before_it_scales_them(kernels, dtype):
    logits, uniforms = 9 * random_tensor(50, dtype=dtype), torch.rand(64, dtype=torch.float64, device=DEVICE)
    ends = (4 * (logits.double() / 4).tanh() * 0.6).softmax(0).cumsum(0)
    assert torch.equal(kernels.sample(logits.expand(64, -1), 0.6, uniforms, 4.0), torch.searchsorted(ends, uniforms))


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
