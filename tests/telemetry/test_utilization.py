import os
import subprocess

import psutil
import pytest
import torch

from megatron_grpo.telemetry.utilization import peak_flops, peak_memory_bytes, peak_resident_bytes


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_peak_is_known_only_for_whole_listed_gpus_in_bfloat16(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == peak
    assert peak_flops(torch.device("cuda"), torch.float32) is None
    assert peak_flops(torch.device("cpu"), torch.bfloat16) is None


def test_peak_memory_outlasts_an_allocation_and_is_not_inherited():
    block = torch.ones(2**26)
    resident = psutil.Process().memory_info().rss
    del block
    assert peak_memory_bytes(torch.device("cpu")) > resident - 2**24
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"x")
        child.stdout.read(1)
        assert peak_resident_bytes(child.pid) < 2**24 < peak_resident_bytes(os.getpid())
