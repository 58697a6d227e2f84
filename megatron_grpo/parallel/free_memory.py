"""How much memory a rank may take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

USABLE_SHARE = 0.85  # of a GPU; the rest is for the CUDA context, NCCL, temporaries and fragmentation
_SPARE_SHARE = 0.06  # of a GPU, beyond what is taken at the time
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_bytes(gpu: torch.device) -> int:
    """For all that this process holds on it. Other processes, such as a reward model's, may have taken some."""
    free, total = torch.cuda.mem_get_info(gpu)
    return int(min(USABLE_SHARE * total, free + torch.cuda.memory_reserved(gpu) - _SPARE_SHARE * total))


def free_bytes(gpu: torch.device) -> int:
    """For new tensors, now. Torch gives its idle blocks back when it needs to, except the gaps between live tensors."""
    (free, total), held = torch.cuda.mem_get_info(gpu), torch.cuda.memory_stats(gpu)
    idle = held["reserved_bytes.all.current"] - held["active_bytes.all.current"]
    return int(free + idle - held["inactive_split_bytes.all.current"] - _SPARE_SHARE * total)


def host_share() -> int:
    """A quarter of the machine's memory or half of what is free, over its ranks.

    It is rounded down to a power of two, so that it is the same from one run to the next.
    """
    memory = psutil.virtual_memory()
    total = min([memory.total, *cgroup_limits()])
    share = min(total // 4, memory.available // 2) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 1 << share.bit_length() >> 1


def cgroup_limits() -> list[int]:
    """A container or a SLURM job may be allowed far less than its machine has."""
    if not _OWN_CGROUPS.exists():
        return []
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # versions 2 and 1
            for folder in (cgroup := Path(group.lstrip("/")), *cgroup.parents):
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int((_CGROUPS / controller / folder / name).read_text()))
    return limits
