"""The C++ kernels against float64, on both instruction sets."""

import math
import random

import pytest
import torch

from megatron_grpo.kernels.choice import KernelsUnavailable, choose_kernels
from megatron_grpo.kernels.head import cpp_rows, rows
from megatron_grpo.kernels.head.cpp_rows import CppRows
from tests.support.head import capped


@pytest.fixture(params=[True, False], ids=["best", "portable"])
def kernels(request):
    kernels = CppRows()
    kernels.avx2 &= request.param
    return kernels


def assert_rows_match(kernels, logits, targets, scale=1.0, with_entropy=True, cap=None):
    leaf = logits.double().requires_grad_()
    z = capped(leaf, cap) * scale
    shifted = z - z.amax(1, keepdim=True)
    chosen = (z * (torch.arange(z.shape[1]) == targets[:, None])).sum(1)
    expected = torch.stack([z.amax(1), shifted.exp().sum(1), (shifted.exp() * shifted).sum(1), chosen])
    slack = 3e-7 * max(30 if cap else 4, z.abs().max().item())  # float32 rounds z before anything else
    statistics = kernels.row_statistics(logits, targets, scale, cap)
    if cap:  # it crowds a row, so the moment's small terms are all rounding. Only its mean counts, in the entropy
        statistics[2], expected[2] = statistics[2] / statistics[1], expected[2] / expected[1]
    torch.testing.assert_close(statistics.double(), expected, rtol=slack, atol=slack)

    logsumexp, entropy = z.logsumexp(1), -(z.softmax(1) * z.log_softmax(1)).sum(1)
    pull, push = torch.randn(len(z), 2).T
    (pull * (chosen - logsumexp) + push * entropy * with_entropy).sum().backward()
    kernels.row_gradients_(logits, targets, scale, logsumexp, entropy, pull, push if with_entropy else None, cap)
    rounding = torch.finfo(logits.dtype).eps / 2
    torch.testing.assert_close(logits.double(), leaf.grad, rtol=rounding + slack, atol=slack)


def test_random_shapes_and_strides(kernels):
    for seed in range(120):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        count, width = draw.randint(1, 9), draw.choice((seed % 18 + 1, 511, 512, 521, draw.randint(2, 20_000)))
        margin, dtype = draw.choice((0, 3, 16)), draw.choice(cpp_rows.DTYPES)
        whole = (torch.randn(count, width + 2 * margin) * draw.choice((0.1, 4, 30)) + draw.choice((0, -40))).to(dtype)
        columns, before = slice(margin, margin + width), whole.clone()
        targets = torch.randint(-width // 4 - 1, width * 5 // 4 + 1, (count,))  # some on other shards
        cap = (None, 30.0, None, 2.5, None)[seed % 5]
        targets[0] = draw.choice((0, width - 1, width, -1))
        assert_rows_match(kernels, whole[:, columns], targets, draw.choice((1, 0.6, 1.7)), draw.random() < 0.5, cap)
        before[:, columns] = whole[:, columns]
        assert torch.equal(whole, before), "it wrote outside the logits"


def test_the_exponential_keeps_its_digits_over_its_whole_range(kernels):
    logits, zero = torch.linspace(-86, 0, 100_001)[None], torch.zeros(1)
    expected = logits.double().exp()
    kernels.row_gradients_(logits, torch.tensor([-1]), 1.0, zero, zero, zero - 1, None)
    torch.testing.assert_close(logits.double(), expected, rtol=2e-7, atol=0)


def test_offsets_beyond_32_bits(kernels):
    """Only three rows are touched, so the 4 GiB stay virtual."""
    width, stride = 48, 2**30 + 16
    logits = torch.empty(2 * stride + width, dtype=torch.bfloat16).as_strided((3, width), (stride, 1))
    assert_rows_match(kernels, logits.copy_(torch.randn(3, width)), torch.tensor([1, 2, 47]))


@pytest.mark.parametrize("shape", [(0, 9), (3, 0)])
def test_no_rows_and_a_shard_of_padding(kernels, shape):
    logits, zeros = torch.zeros(shape), torch.zeros(shape[0])
    expected = rows.row_statistics(logits, zeros.long(), 2.0)
    assert torch.equal(kernels.row_statistics(logits, zeros.long(), 2.0), expected)
    kernels.row_gradients_(logits, zeros.long(), 2.0, zeros, zeros, zeros, None)


@pytest.mark.parametrize("dtype", cpp_rows.DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_logit_is_never_hidden(kernels, dtype, value):
    logits, targets, ones = (
        torch.zeros(19, 19, dtype=dtype).fill_diagonal_(value),
        torch.full((19,), -1),
        torch.ones(19),
    )
    peak, total, _, _ = kernels.row_statistics(logits, targets, 1.0)
    assert total.isnan().all()
    kernels.row_gradients_(logits, targets, 1.0, peak + total.log(), ones, ones, None)
    assert logits.isnan().all()


def test_threads_do_not_change_a_bit(kernels):
    logits, targets, before = torch.randn(7, 30_000), torch.arange(7), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(kernels.row_statistics(logits, targets, 1.3))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_auto_takes_them_and_falls_back_where_they_cannot_run(monkeypatch):
    assert choose_kernels("auto", "cpu", torch.float32).description.startswith("C++")
    assert choose_kernels("auto", "cpu", torch.float64).row_statistics is rows.row_statistics
    monkeypatch.setattr(cpp_rows, "find_spec", lambda name: None)
    choose_kernels.cache_clear()
    try:
        assert "not built" in choose_kernels("auto", "cpu", torch.float32).description
        with pytest.raises(KernelsUnavailable, match=r"not built; install .* with a C\+\+ compiler"):
            choose_kernels("cpp", "cpu", torch.float32)
    finally:
        choose_kernels.cache_clear()
