"""A copy of a rank's state in host memory, from which a checkpoint is written while training changes the original."""

import logging
import socket
from collections.abc import Sequence
from contextlib import nullcontext

import psutil
import torch

from megatron_grpo.kernels.transfers import host_buffers
from megatron_grpo.parallel.free_memory import cgroup_limits
from megatron_grpo.parallel.ranks import Ranks

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.5  # of a node's free memory; a later step may need more than the ones so far


class Staging:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._buffers: list[torch.Tensor] | None = None

    def allocate(self, tensors: Sequence[torch.Tensor]) -> None:
        """Safe on any thread. Pinning pages, or touching them for the first time, takes far longer than a copy does."""
        device = self._ranks.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a new thread starts on GPU 0
            self._buffers = [buffer.zero_() for buffer in host_buffers(tensors)]

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Each call overwrites the last one's copies. None if nothing was allocated."""
        if self._buffers is not None:
            for buffer, tensor in zip(self._buffers, tensors, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            if self._ranks.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        return self._buffers

    def check_room_on_all_nodes(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether every node has the host memory for a copy of its ranks' tensors. Collective."""
        host, size = socket.gethostname(), sum(tensor.nbytes for tensor in tensors)
        everyone = self._ranks.gather((host, size, psutil.Process().memory_info().rss))
        needed = sum(size for other, size, _ in everyone if other == host)
        resident = sum(resident for other, _, resident in everyone if other == host)
        free = min([psutil.virtual_memory().available, *(limit - resident for limit in cgroup_limits())])
        shortage = f"{host} has {max(free, 0) / 2**30:.1f} GiB free, and a copy of the state takes {needed / 2**30:.1f}"
        shortages = [*filter(None, self._ranks.gather(shortage if needed > free * _USABLE_SHARE else None))]
        if shortages and self._ranks.is_first:
            logger.warning("training will wait for each checkpoint: %s", shortages[0])
        return not shortages
