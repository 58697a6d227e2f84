"""Compile the Triton kernels for GPUs that are not here, from the arguments of real calls, and inspect the code."""

import re
import subprocess
import tempfile

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_grpo.kernels import triton_elementwise, triton_grouped, triton_loss, triton_rows
from megatron_grpo.kernels.choice import KernelsUnavailable, choose_kernels
from megatron_grpo.kernels.elementwise import GEGLU, SWIGLU, Gating
from megatron_grpo.kernels.token_loss import LossInputs, LossSettings


class AbsentGpu:
    """All that Triton asks of its driver before a launch."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability  # kernels are cached by device
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.variants = kernel, {}

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            compiled = self.kernel.warmup(*args, grid=grid, **kwargs)
            self.variants[compiled.hash] = compiled

        return launch


def call_rows(dtype, width, tokens=slice(2), entropy=True):
    values, targets = torch.zeros(64)[tokens], torch.zeros(64, dtype=torch.int64)[tokens]
    logits = torch.empty(len(values), width, dtype=dtype)
    triton_rows.row_statistics(logits, targets, 1)
    triton_rows.row_gradients_(logits, targets, 1, values, values, values, values if entropy else None)


def call_loss(settings, inputs, tokens=slice(2)):
    values = torch.zeros(64)[tokens]
    triton_loss.token_loss(values, values, LossInputs(*[values] * inputs), settings)


def call_layers(dtype, tokens, heads=32, hidden=2048, width=768, experts=128):
    """At Qwen3-30B-A3B's sizes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    angles, scales = empty(tokens, 64, dtype=torch.float32), empty(tokens, dtype=torch.float32)
    for direction in (1, -1):
        triton_elementwise.rotate(empty(tokens, heads, 128), angles, angles, direction)
    triton_elementwise.rotate(empty(tokens, heads, 256), *[empty(tokens, 32, dtype=torch.float32)] * 2, 1)
    gpt_oss = Gating(1.702, limit=7.0, shift=1.0, interleaved=True)
    for each, gating in ((None, SWIGLU), (scales, SWIGLU), (None, GEGLU), (scales, gpt_oss)):
        triton_elementwise.swiglu(empty(tokens, 2 * width), each, gating)
        triton_elementwise.swiglu_gradients(empty(tokens, width), empty(tokens, 2 * width), each, gating)
    triton_grouped.sum_rows(empty(tokens * 8, hidden), empty(tokens, 8, dtype=torch.int64))
    ends, wide, narrow = empty(experts, dtype=torch.int32), empty(tokens, hidden), empty(tokens, width)
    weights, totals = (empty(hidden, experts, width, dtype=each).transpose(0, 1) for each in (dtype, torch.float32))
    triton_grouped.grouped_product(narrow, weights.mT, ends)
    triton_grouped.grouped_product(wide, weights, ends)
    triton_grouped.add_grouped_product_(totals, wide, narrow, ends)


def check_layers(capability, kernels):
    call_layers(torch.bfloat16, 32)
    counts = [len(kernel.variants) for kernel in kernels]
    for tokens in (1, 17):
        call_layers(torch.bfloat16, tokens)
    assert [len(kernel.variants) for kernel in kernels] == counts, "a kernel compiles again for other tokens"
    for compiled in (compiled for kernel in kernels for compiled in kernel.variants.values()):
        ptx = compiled.asm["ptx"]
        assert re.search(r"ld\.global\S*\.v[24]\.b32|cp\.async\.cg", ptx), f"{compiled.name}: no wide load"
        assert ("mma" in ptx) == ("product" in compiled.name), f"{compiled.name}: tensor cores"
    if capability == 80:  # float32 is for checks, and not for speed
        call_layers(torch.float32, 32)
    for kernel in kernels:
        assert_fits(capability, kernel)


def assert_fits(capability, kernel):
    usage = [resources(compiled) for compiled in kernel.variants.values()]
    print(f"sm_{capability} {kernel.kernel.__name__}: {[each['REG'] for each in usage]} registers")
    assert all(each["STACK"] == each["LOCAL"] == 0 for each in usage), f"spills: {usage}"
    limit = 99 if capability == 80 else 227  # KiB of shared memory; sm_86 and sm_89 run the former's code paths
    assert all(compiled.metadata.shared <= limit * 1024 for compiled in kernel.variants.values())
    kernel.variants.clear()


def compile_only(module, *names):
    for name in names:
        setattr(module, name, CompileOnly(getattr(module, name)))
    return [getattr(module, name) for name in names]


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}


def check_head(capability, statistics, gradients, loss):
    for tokens in (slice(32), slice(1), slice(3, 20)):
        call_rows(torch.bfloat16, 151_936, tokens)
        call_loss(LossSettings(), 2, tokens)
    for kernel in (statistics, gradients, loss):
        assert len(kernel.variants) == 1, f"{kernel.kernel} compiles again for another number of tokens"
    for kernel, access in ((statistics, "ld"), (gradients, "ld"), (gradients, "st")):
        (compiled,) = kernel.variants.values()
        assert re.search(rf"{access}\.global\S*\.v4\.b32", compiled.asm["ptx"]), f"{compiled.name}: no 128-bit {access}"

    call_rows(torch.bfloat16, 50_257, entropy=False)
    call_rows(torch.float32, 151_936, entropy=False)
    call_loss(LossSettings(dual_clip=3, kl_coef=0.1, entropy_coef=0.1), 5)
    call_loss(LossSettings("cispo", kl_coef=0.1, kl_estimator="k1" if capability == 80 else "k2"), 4)
    for kernel in (statistics, gradients, loss):
        assert_fits(capability, kernel)


if __name__ == "__main__":
    with pytest.raises(KernelsUnavailable, match="TRITON_INTERPRET=1"):
        choose_kernels("triton", "cpu", torch.float32)
    head = compile_only(triton_rows, "statistics_kernel", "gradients_kernel") + compile_only(triton_loss, "loss_kernel")
    layers = compile_only(triton_elementwise, "rotate_kernel", "swiglu_kernel", "swiglu_gradients_kernel")
    layers += compile_only(triton_grouped, "sum_rows_kernel", "product_kernel", "add_product_kernel")
    for capability in (80, 90, 100):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        check_head(capability, *head)
        check_layers(capability, layers)
