"""`verify` over NCCL, on several GPUs or on one. tests/verify has the same on gloo."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from megatron_grpo.parallel.environment import STORE_VARIABLE
from tests.support.gpu import DEVICE
from tests.support.runs import write_config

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
@pytest.mark.parametrize("name", CASES if GPUS else ["ep"])
def test_verify_passes(tiny_model, tmp_path, name):
    """Without GPUs, one case shows that this test itself works."""
    ranks, family, dtype, parallel = CASES[name]
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": tiny_model(family), "dtype": dtype},
        "parallel": parallel,
        "data": {"train": "generated:addition"},
        "rewards": [{"function": "addition_sentence"}],
    }
    command = [sys.executable, "-m", "megatron_grpo", "verify", write_config(config)]
    if ranks <= GPUS:
        subprocess.run(command, check=True)
        return
    # NCCL takes several ranks on one card if each poses as a host of its own. They then talk over loopback.
    shared = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "LOCAL_RANK": "0",
        STORE_VARIABLE: str(tmp_path / "store"),
    }
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"}
            processes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | shared | own)))
            stack.callback(processes[-1].kill)
        assert [process.wait(300) for process in processes] == [0] * ranks
