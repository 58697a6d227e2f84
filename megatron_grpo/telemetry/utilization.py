"""A process's peak memory, and the FLOP/s that its device could reach."""

import os
import re
import resource
import sys
from pathlib import Path

import torch

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_BFLOAT16_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "B200": 2250,
    "GB200": 2500,
    "L40S": 362,
}


def peak_memory_bytes(device: torch.device) -> int:
    """Return this process's peak memory: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return peak_resident_bytes(os.getpid()) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_resident_bytes(pid: int) -> int | None:
    """Read the peak from /proc, if it is there. Unlike `ru_maxrss`, it does not start from the parent's peak."""
    try:
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes())
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    matches = (tflops * 1e12 for model, tflops in _BFLOAT16_TFLOPS.items() if re.search(rf"\b{model}\b", name))
    return None if "MIG" in name else next(matches, None)
