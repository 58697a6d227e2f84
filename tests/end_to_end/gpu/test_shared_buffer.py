"""The buffer through which a colocated vLLM worker gets weights: CUDA IPC on a GPU, and shared memory on CPU."""

import json
import subprocess
import sys

import torch

from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from tests.support.gpu import DEVICE

# As in vLLM, the other end has nothing of ours but the plug-in.
WORKER = """
import json, runpy, sys, torch
channels, device = runpy.run_path(sys.argv[1]), torch.device(sys.argv[2])
torch.zeros(1, device=device)
print(json.dumps(channels["device_identity"](device)), flush=True)
for line in sys.stdin:
    handle, size = json.loads(line)
    if handle:
        shared = channels["open_shared"](handle, device)
    print(json.dumps(shared[:size].view(torch.bfloat16)[::997].tolist()), flush=True)
"""


def test_another_process_reads_each_bucket():
    device = torch.zeros(1, device=DEVICE).device
    command = [sys.executable, "-c", WORKER, channels.__file__, str(device)]
    buffers = [channels.SharedBuffer(size, device) for size in (20_000, 3_000_000)]  # buckets may outgrow one
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        assert json.loads(worker.stdout.readline()) == channels.device_identity(device) is not None
        for buffer in buffers:
            for handle in (buffer.export(), None):
                bucket = torch.randn(len(buffer.data) // 2 - 5, device=device).bfloat16()
                buffer.data[: bucket.nbytes].copy_(bucket.view(torch.uint8))
                if DEVICE == "cuda":
                    torch.cuda.synchronize()
                print(json.dumps([handle, bucket.nbytes]), file=worker.stdin, flush=True)
                assert json.loads(worker.stdout.readline()) == bucket[::997].tolist()
    assert worker.returncode == 0
    for buffer in buffers:
        buffer.close()
