"""`verify` over NCCL, at each layout for which the host has GPUs. tests/layouts has the same on gloo."""

import subprocess
import sys

import pytest
import torch

from tests.gpu import DEVICE
from tests.runs.outputs import write_config

GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 0
OVERLAPPED = {"overlap_grad_reduce": True, "overlap_param_gather": True}
CASES = {
    "tp": (2, "qwen3", "bfloat16", {"tensor": 2, "sequence": True}),
    "ep": (2, "qwen3_moe", "bfloat16", {"expert": 2, **OVERLAPPED}),
    "pp": (2, "qwen2", "float32", {"pipeline": 2, "virtual_pipeline": 2}),
    "cp": (2, "qwen3_5_text", "float32", {"context": 2}),
    "cp-tp-ep": (4, "qwen3_moe", "float32", {"context": 2, "tensor": 2, "sequence": True, "expert": 2}),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, (ranks, *_) in CASES.items() if ranks <= GPUS] or ["ep"])
def test_verify_passes(tiny_model, tmp_path, name):
    """Without GPUs, one case shows that this test itself works."""
    if GPUS == 1:
        pytest.skip("each rank would need a GPU")
    _, family, dtype, parallel = CASES[name]
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": tiny_model(family), "dtype": dtype},
        "parallel": parallel,
        "data": {"train": "generated:addition"},
        "rewards": [{"function": "addition_sentence"}],
    }
    subprocess.run([sys.executable, "-m", "megatron_grpo", "verify", write_config(config)], check=True)
