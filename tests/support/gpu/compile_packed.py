"""Compile the kernels of quantized weights for GPUs that are not here, at real models' sizes.

python -m tests.support.gpu.compile_packed [CAPABILITY ...]
"""

import re
import sys

import torch
import triton

from megatron_grpo.kernels.layers import triton_packed
from megatron_grpo.kernels.layers.packed import Format
from megatron_grpo.models.packing import Packing
from tests.support.gpu.compile_triton import SPILLS, AbsentGpu, assert_fits, compile_only

# Of Qwen3-32B, gpt-oss-120b, and DeepSeek-V3 under EP.
WEIGHTS = [
    Packing(Format("nf4", 64), (1, 5120, 25_600), False),
    Packing(Format("mxfp4", 32), (128, 5760, 2880), False),
    Packing(Format("fp8", 128), (8, 4096, 7168), False),
]


def call(packing, rows, dtype=torch.bfloat16):
    packed, groups = packing.view(torch.empty(packing.size, dtype=torch.uint8)), packing.shape[0]
    ends = torch.empty(groups, dtype=torch.int32) if groups > 1 else None
    triton_packed.unpack(packed.narrow(0, 0, 1), dtype)
    for transposed in (True, False)[:groups]:
        inputs = torch.empty(rows, packing.shape[1 + transposed], dtype=dtype)
        bias = None if groups > 1 else torch.empty(packing.shape[1], dtype=dtype)
        triton_packed.fused_product(inputs, packed, ends, transposed, bias, dtype)


if __name__ == "__main__":
    SPILLS["fused_kernel"] = 16
    unpack, fused = compile_only(triton_packed, "unpack_kernel", "fused_kernel")
    for capability in map(int, sys.argv[1:] or (80, 90, 100)):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        for packing in WEIGHTS:
            call(packing, 16)
        count = len(fused.variants)
        call(WEIGHTS[1], 17)
        assert len(fused.variants) == count, "a kernel compiles again for other rows"
        call(WEIGHTS[0], 64)
        call(WEIGHTS[1], 4096)
        for compiled in unpack.variants.values():
            assert re.search(r"st\.global\S*\.v4\.b32", compiled.asm["ptx"]), "no wide store"
        for compiled in fused.variants.values():
            assert "mma." in compiled.asm["ptx"], "tensor cores"
        if capability == 80:
            call(WEIGHTS[1], 16, torch.float32)
        for kernel in (unpack, fused):
            assert_fits(capability, kernel)
