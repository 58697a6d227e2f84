"""Products with quantized matrices against float64: in plain torch, and in Triton's interpreter without a GPU."""

import gc
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.layers import accumulation
from megatron_grpo.kernels.layers.functions import Grouping
from megatron_grpo.kernels.layers.packed import Format, Packed
from tests.support.gpu import DEVICE
from tests.support.gpu.host_reads import no_host_reads
from tests.support.sweep import swept_after

# A format, and the values that share a scale.
KINDS = [("nf4", 64), ("mxfp4", 32), ("fp8", 128), ("nf4", 32), ("nf4", 16), ("fp4", 2), ("fp8_e5m2", 4)]
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.triton)])
def kernels(request):
    torch.manual_seed(0)
    return choose_kernels(request.param, DEVICE, torch.float32)


def random_stack(name, group, *shape):
    """Returns it, and its values in float64, which are worked out one code at a time."""
    form = Format(name, group)
    table = form.table(torch.device("cpu")).double()
    indices = torch.randint(len(table), shape)
    indices[~table[indices].isfinite()] = 1
    codes = indices if form.per_byte == 1 else indices[..., ::2] * 16 + indices[..., 1::2]
    sizes = (*shape[:2], shape[2] // group)
    scales = (
        torch.randint(120, 130, sizes).byte()
        if name == "mxfp4"
        else torch.rand(sizes) / table[-2].abs().nan_to_num(1e4)
    )
    factors = 2.0 ** (scales.double() - 127) if name == "mxfp4" else scales.double()
    values = table[indices] * factors.repeat_interleave(group, 2)
    return Packed(codes.byte().to(DEVICE), scales.to(DEVICE), form), values.to(DEVICE)


def assert_near(actual, expected):
    assert (actual - expected).norm() <= (1e-2 if actual.dtype == torch.bfloat16 else 1e-5) * expected.norm()


@DTYPES
@pytest.mark.parametrize(("name", "group"), KINDS)
def test_each_value_is_rounded_once(kernels, dtype, name, group):
    packed, values = random_stack(name, group, 2, 37, 128 + 3 * group)
    assert torch.equal(kernels.unpack(packed, dtype), values.float().to(dtype))
    part = packed.narrow(1, 3, 5).narrow(2, group, 2 * group)
    assert torch.equal(kernels.unpack(part, dtype), values[:, 3:8, group : 3 * group].float().to(dtype))


def test_every_exponent_of_mxfp4_scales_as_it_should(kernels):
    ones, exponents = torch.full((1, 255, 16), 0x22), torch.arange(255).view(1, -1, 1)
    packed = Packed(ones.byte().to(DEVICE), exponents.byte().to(DEVICE), Format("mxfp4", 32))
    assert kernels.unpack(packed, torch.float32)[0, :, 0].tolist() == [math.ldexp(1, e - 127) for e in range(255)]


@pytest.mark.parametrize(("name", "group"), KINDS[:3])
def test_a_row_gets_the_same_bits_among_few_rows_and_many(kernels, name, group):
    packed, values = random_stack(name, group, 1, 40, 384)
    rows, bias = torch.randn(140, 384).to(DEVICE).bfloat16(), torch.randn(40).to(DEVICE).bfloat16()
    many = kernels.packed_linear(rows, packed, bias, rows.dtype)
    assert torch.equal(many, kernels.linear(rows, values[0].float().bfloat16(), bias))
    for count in (0, 1, 20):
        assert torch.equal(kernels.packed_linear(rows[:count], packed, bias, rows.dtype), many[:count])


@pytest.mark.triton
@pytest.mark.parametrize("count", [3, 70])
def test_the_fused_linear_layer_is_right_whether_or_not_it_is_taken(count):
    from megatron_grpo.kernels.layers.triton_packed import fused_product

    packed, values = random_stack("nf4", 32, 1, 40, 160)
    rows, bias = torch.randn(count, 160).to(DEVICE).bfloat16(), torch.randn(40).to(DEVICE).bfloat16()
    assert_near(fused_product(rows, packed, None, True, bias, rows.dtype), rows.double() @ values[0].T + bias)


@DTYPES
def test_backward_dequantizes_again_and_nothing_is_kept_for_it(kernels, dtype):
    packed, values = random_stack("nf4", 64, 1, 24, 192)
    rows = torch.randn(7, 192).to(DEVICE, dtype).requires_grad_()

    def matrices():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.numel() == values.numel() for each in gc.get_objects())

    before = matrices()  # other tests' caches may hold some of this size
    output = accumulation.linear(rows, packed, None, dtype, kernels)
    assert matrices() == before
    assert not output.grad_fn.saved_tensors
    output.backward(grad := torch.randn_like(output))
    assert_near(output, rows.double() @ values[0].T)
    assert_near(rows.grad, grad.double() @ values[0])


@DTYPES
@pytest.mark.parametrize("is_inputs_first", [False, True])
@pytest.mark.parametrize("counts", [[0, 5, 0, 18], [0, 0, 0, 0], [70, 0, 1, 0], [300, 0, 215, 2]], ids=str)
def test_experts_at_few_rows_and_at_many(kernels, dtype, is_inputs_first, counts, monkeypatch):
    if kernels.is_triton:  # so that many rows take several bands
        monkeypatch.setattr("megatron_grpo.kernels.layers.triton_packed.UNPACKED_EXPERT_BYTES", 4 * 160 * 140)
    packed, values = random_stack("mxfp4", 32, 4, 136, 160)
    packed, matrices = replace(packed, is_inputs_first=is_inputs_first), values if is_inputs_first else values.mT
    chosen = torch.arange(4).repeat_interleave(torch.tensor(counts)).to(DEVICE)
    grouping = Grouping.of(chosen[:, None], 4, kernels)
    rows = torch.randn(len(chosen), matrices.shape[1]).to(DEVICE, dtype).requires_grad_()
    kernels.unpack(packed, dtype)  # the first use uploads the table
    with no_host_reads() if kernels.is_triton else nullcontext():
        output = accumulation.grouped_linear(rows, packed, None, grouping)
    output.backward(grad := torch.randn_like(output))
    parts = list(zip(rows.double().split(counts), grad.double().split(counts), matrices, strict=True))
    assert_near(output, torch.cat([own @ matrix for own, _, matrix in parts]))
    assert_near(rows.grad, torch.cat([own @ matrix.T for _, own, matrix in parts]))


@pytest.mark.triton
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile for this GPU")
@pytest.mark.parametrize("capability", swept_after(1, ["90", "80", "100"]))
def test_the_kernels_compile_for_gpus(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.support.gpu.compile_packed", capability], env=environment, check=True)
