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
    """Return how much this process may hold on the GPU in all. Others, such as a reward model, may have taken some."""
    free, total = torch.cuda.mem_get_info(gpu)
    return int(min(USABLE_SHARE * total, free + torch.cuda.memory_reserved(gpu) - _SPARE_SHARE * total))


def free_bytes(gpu: torch.device) -> int:
    """Return the room for new tensors now. Torch can release its idle blocks, but not the gaps between live tensors."""
    (free, total), held = torch.cuda.mem_get_info(gpu), torch.cuda.memory_stats(gpu)
    idle = held["reserved_bytes.all.current"] - held["active_bytes.all.current"]
    return int(free + idle - held["inactive_split_bytes.all.current"] - _SPARE_SHARE * total)


def host_share() -> int:
    """Return this rank's share of a quarter of the machine's memory, or of half of what is free if that is less.

    It is rounded down to a power of two, so that it is the same from one run to the next.
    """
    share = min(host_total() // 4, psutil.virtual_memory().available // 2) // _local_ranks()
    return 1 << share.bit_length() >> 1


def host_total() -> int:
    """Return the memory that this machine allows the job."""
    return min([psutil.virtual_memory().total, *cgroup_limits()])


def host_total_of_a_rank() -> int:
    return host_total() // _local_ranks()


def cgroup_limits() -> list[int]:
    """Return the cgroups' memory limits: a container or a SLURM job may be allowed far less than its machine has."""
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


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
