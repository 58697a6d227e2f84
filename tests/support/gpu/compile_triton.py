"""Compile the Triton kernels for GPUs that are not here, from the arguments of real calls, and inspect the code.

python -m tests.support.gpu.compile_triton [CAPABILITY ...]
"""

import re
import subprocess
import sys
import tempfile

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_grpo.kernels.attention import triton_backward, triton_forward
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.kernels.attention.shared_reads import KeyReads
from megatron_grpo.kernels.choice import KernelsUnavailable, choose_kernels
from megatron_grpo.kernels.delta import triton_delta
from megatron_grpo.kernels.delta.rule import Tokens
from megatron_grpo.kernels.head import triton_loss, triton_rows, triton_sampling
from megatron_grpo.kernels.head.token_loss import LossInputs, LossSettings
from megatron_grpo.kernels.layers import triton_elementwise, triton_grouped, triton_heads, triton_linear, triton_norms
from megatron_grpo.kernels.layers.elementwise import GEGLU, SWIGLU, Gating
from megatron_grpo.kernels.layers.norms import CacheDestination, HeadNorms, Norm, Rotation

# Bytes of a thread's registers that a kernel may spill. In attention, only float32 and long rows come near.
SPILLS = {"attend_kernel": 128, "query_gradients_kernel": 256, "linear_kernel": 16, "add_norm_gradients_kernel": 16}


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


def call_rows(dtype, width, tokens=slice(2), entropy=True, cap=None):
    values, targets = torch.zeros(64)[tokens], torch.zeros(64, dtype=torch.int64)[tokens]
    logits = torch.empty(len(values), width, dtype=dtype)
    triton_rows.row_statistics(logits, targets, 1, cap)
    triton_rows.row_gradients_(logits, targets, 1, values, values, values, values if entropy else None, cap)


def call_loss(settings, inputs, tokens=slice(2)):
    values = torch.zeros(64)[tokens]
    triton_loss.token_loss(values, values, LossInputs(*[values] * inputs), settings)


def call_layers(dtype, tokens, heads=32, hidden=2048, width=768, experts=128):
    """At Qwen3-30B-A3B's sizes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    scales = empty(tokens, dtype=torch.float32)
    for shape in ((hidden,), (1536,), (7168,), (heads, 128)):
        stream, weight = empty(tokens, *shape).requires_grad_(), empty(shape[-1]).requires_grad_()
        for update in (None, stream):
            backward(*triton_norms.add_norm(stream, update, weight, Norm(1e-6)))
    norms = Norm(1e-6), None, Norm(1e-6, centered=True), Norm(1e-6)
    for dim, turned, norm in zip((128, 128, 256, 512), (64, 64, 32, 256), norms, strict=True):
        rotation = Rotation(*[empty(tokens, turned, dtype=torch.float32)] * 2)
        arguments = (
            empty(tokens, heads + 8, dim).requires_grad_(),
            4,
            rotation,
            norm and HeadNorms(norm, *empty(2, dim), values=dim == 512),
        )
        backward(*triton_heads.rotate_heads(*arguments))
        triton_heads.rotate_heads(*arguments, CacheDestination(empty(9, 8, dim), empty(tokens, dtype=torch.int64)))
    queries = empty(tokens, 8, 512).requires_grad_()  # of a layer that borrows its keys
    backward(triton_heads.rotate_heads(queries, 0, *arguments[2:])[0])
    lanes, rates = empty(tokens, dtype=torch.int64), empty(tokens, 32, dtype=torch.float32)
    backward(triton_delta.convolve(empty(tokens, 16, 512).requires_grad_(), empty(16, 512, 4), lanes.expand(4, -1)))
    step = Tokens(empty(tokens, 16, 128), empty(tokens, 16, 128), empty(tokens, 32, 128), rates, rates)
    triton_delta.delta_step_(step, empty(2, 32, 128, 128, dtype=torch.float32), lanes)
    triton_sampling.sample(empty(tokens, 151_936), 0.7, empty(tokens, dtype=torch.float64))
    triton_sampling.sample(empty(tokens, 262_144), 0.7, empty(tokens, dtype=torch.float64), 30.0)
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
    if dtype == torch.bfloat16:
        for tiles in triton_grouped.GRADIENT_TILES[: None if triton_linear.is_large(None) else 3]:
            triton_grouped.add_with_tiles_(totals, wide, narrow, ends, tiles, 1.0)
        for rows, outputs, bias in ((0, hidden, None), (0, 4096, empty(4096)), (64, hidden, None), (512, hidden, None)):
            triton_linear.linear(empty(rows + tokens, width), empty(outputs, width), bias)
        triton_linear.linear(narrow, empty(48, width), None, torch.float32)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


# Heads, KV heads, their width, the window, and whether there are sinks.
# They are of Qwen3, gpt-oss, Gemma 3, Gemma 4's full layers, Qwen2.5 and DeepSeek.
ATTENTIONS = [
    (32, 8, 128, None, 0),
    (64, 8, 64, 128, 1),
    (8, 4, 256, None, 0),
    (32, 4, 512, None, 0),
    (12, 2, 128, None, 0),
    (4, 4, 192, None, 0),
]


def call_attention(dtype, tokens, heads, kv_heads, dim, window, has_sinks, blocks=()):
    query, entries = (
        torch.empty(tokens, count, dim, dtype=dtype, requires_grad=True) for count in (heads, 2 * kv_heads)
    )
    paths, sinks = (
        Paths([Span(range(tokens), range(tokens))], query.device, None, blocks),
        query.new_empty(heads) if has_sinks else None,
    )
    backward(triton_backward.attend(query, entries, paths, 0.1, window, sinks))
    table, items = torch.empty(2, max(tokens, 2048), dtype=torch.int32), torch.empty(4, 5, dtype=torch.int32)
    for ahead in (items, items[:0]):
        reading = KeyReads(table, torch.empty(tokens, dtype=torch.int64), items, ahead)
        triton_forward.attend_rows(query, entries, reading, 0.1, window, sinks)


def check_attention(capability, kernels):
    for shape in ATTENTIONS[: None if capability == 90 else 4]:
        call_attention(torch.bfloat16, 32, *shape)
    call_attention(torch.bfloat16, 4096, *ATTENTIONS[0])
    call_attention(torch.bfloat16, 32, *ATTENTIONS[2], [range(3, 9)])
    counts = [len(kernel.variants) for kernel in kernels]
    for tokens in (3, 17):
        call_attention(torch.bfloat16, tokens, *ATTENTIONS[0])
    assert [len(kernel.variants) for kernel in kernels] == counts, "a kernel compiles again for other tokens"
    for compiled in (compiled for kernel in kernels for compiled in kernel.variants.values()):
        assert re.search(r"cp\.async\.cg", compiled.asm["ptx"]), f"{compiled.name}: its loads are not pipelined"
        assert "mma." in compiled.asm["ptx"], f"{compiled.name}: tensor cores"
    if capability == 80:
        call_attention(torch.float32, 32, *ATTENTIONS[2])
    for kernel in kernels:
        assert_fits(capability, kernel)


def check_layers(capability, kernels):
    call_layers(torch.bfloat16, 32)
    counts = [len(kernel.variants) for kernel in kernels]
    for tokens in (1, 17):
        call_layers(torch.bfloat16, tokens)
    assert [len(kernel.variants) for kernel in kernels] == counts, "a kernel compiles again for other tokens"
    for compiled in (compiled for kernel in kernels for compiled in kernel.variants.values()):
        ptx = compiled.asm["ptx"]
        assert re.search(r"ld\.global\S*\.v[24]\.b32|cp\.async\.cg", ptx), f"{compiled.name}: no wide load"
        assert ("mma." in ptx) == bool(re.search("product|linear", compiled.name)), f"{compiled.name}: tensor cores"
    if capability == 80:  # float32 is for checks, and not for speed
        call_layers(torch.float32, 32)
    for kernel in kernels:
        assert_fits(capability, kernel)


def assert_fits(capability, kernel):
    usage = [resources(compiled) for compiled in kernel.variants.values()]
    print(f"sm_{capability} {kernel.kernel.__name__}: {[each['REG'] for each in usage]} registers")
    allowed = SPILLS.get(kernel.kernel.__name__, 0)
    assert all(each["STACK"] + each["LOCAL"] <= allowed for each in usage), f"spills: {usage}"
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
    call_rows(torch.bfloat16, 262_144, cap=30.0)
    call_rows(torch.float32, 151_936, entropy=False)
    call_loss(LossSettings(dual_clip=3, kl_coef=0.1, entropy_coef=0.1), 5)
    call_loss(LossSettings("cispo", kl_coef=0.1, kl_estimator="k1" if capability == 80 else "k2"), 4)
    for kernel in (statistics, gradients, loss):
        assert_fits(capability, kernel)


if __name__ == "__main__":
    with pytest.raises(KernelsUnavailable, match="TRITON_INTERPRET=1"):
        choose_kernels("triton", "cpu", torch.float32)
    head = compile_only(triton_rows, "statistics_kernel", "gradients_kernel") + compile_only(triton_loss, "loss_kernel")
    layers = compile_only(triton_elementwise, "swiglu_kernel", "swiglu_gradients_kernel")
    layers += compile_only(triton_grouped, "sum_rows_kernel", "product_kernel", "add_product_kernel")
    layers += compile_only(triton_norms, "add_norm_kernel", "add_norm_gradients_kernel")
    layers += compile_only(triton_heads, "rotate_kernel", "rotate_gradients_kernel")
    layers += compile_only(triton_delta, "convolve_kernel", "convolve_gradients_kernel", "delta_step_kernel")
    layers += compile_only(triton_sampling, "block_sums_kernel", "choose_kernel")
    layers += compile_only(triton_linear, "linear_kernel")
    attention = compile_only(triton_forward, "attend_kernel", "ahead_kernel")
    attention += compile_only(triton_backward, "query_gradients_kernel", "key_gradients_kernel")
    for capability in map(int, sys.argv[1:] or (80, 90, 100)):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        for module in (triton_forward, triton_backward, triton_linear):
            module.is_large = lambda device, capability=capability: capability > 80
        check_head(capability, *head)
        check_layers(capability, layers)
        check_attention(capability, attention)
