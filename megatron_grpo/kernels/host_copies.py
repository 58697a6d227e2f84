"""Keep tensors in the host's memory for a while. On a GPU they travel on a stream of their own, beside the compute."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from megatron_grpo.kernels.transfers import host_memory

BLOCK_BYTES = 1 << 24  # a copy takes whole blocks, so that tensors of any size reuse each other's memory
_MOST_LEAVING = 2  # tensors that stay on the device only because their copies may be unfinished


class HostPool:
    """Pinned memory for `HostCopy`s. Pinning is slow, so it grows to the most that is held at once, and stays.

    The host never waits. One stream makes all copies in order, so a block can be given out again at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._runtime = device, torch.get_device_module(device)
        self._stream = self._runtime.Stream()
        self._free: list[torch.Tensor] = []
        self._leaving: deque[tuple[torch.Tensor, Any]] = deque()  # each with the event that ends its copy
        self.size = 0  # bytes

    def store(self, tensor: torch.Tensor) -> "HostCopy":
        """Start a copy. The tensor stays alive, and must not change, until `settle`."""
        tensor = tensor.detach().contiguous()
        blocks = self._take(-(-tensor.nbytes // BLOCK_BYTES))
        self._leaving.append((tensor, self.transfer(tensor, blocks, to_host=True)))
        self.settle(but=_MOST_LEAVING)
        copy = HostCopy(self, blocks, tensor.shape, tensor.dtype)
        weakref.finalize(copy, self._free.extend, blocks)
        return copy

    def settle(self, but: int = 0) -> None:
        """Make later compute wait for the copies that `store` began, and let go of their tensors.

        `record_stream` would instead keep each tensor's memory for as long as the host runs ahead of the device.
        """
        while len(self._leaving) > but:
            self.wait_for(self._leaving[0][1])
            self._leaving.popleft()

    def transfer(self, tensor: torch.Tensor, blocks: list[torch.Tensor], to_host: bool) -> Any:
        """Copy once the compute so far is done, and return the event that marks the end."""
        self._stream.wait_stream(self._runtime.current_stream(self.device))
        with self._runtime.stream(self._stream):
            for part, block in _pairs(tensor, blocks):
                target, source = (block, part) if to_host else (part, block)
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        self._runtime.current_stream(self.device).wait_event(event)

    def _take(self, count: int) -> list[torch.Tensor]:
        if (missing := count - len(self._free)) > 0:
            self._free += host_memory(missing * BLOCK_BYTES, self.device.type == "cuda").split(BLOCK_BYTES)
            self.size += missing * BLOCK_BYTES
        return [self._free.pop() for _ in range(count)]


class HostCopy:
    """A tensor on the host. Its memory goes back to the pool when it is dropped."""

    def __init__(self, pool: HostPool, blocks: list[torch.Tensor], shape: torch.Size, dtype: torch.dtype) -> None:
        self._pool, self._blocks, self.shape, self.dtype = pool, blocks, shape, dtype
        self._arriving: tuple[torch.Tensor, Any] | None = None

    def prefetch(self) -> None:
        """Start to bring it to the device, for the next `fetch`."""
        if self._arriving is None:
            tensor = torch.empty(self.shape, dtype=self.dtype, device=self._pool.device)
            self._arriving = tensor, self._pool.transfer(tensor, self._blocks, to_host=False)

    def fetch(self) -> torch.Tensor:
        """Return it as a new tensor on the device. The host's copy stays."""
        self.prefetch()
        assert self._arriving
        (tensor, event), self._arriving = self._arriving, None
        self._pool.wait_for(event)
        return tensor

    def __del__(self) -> None:
        if self._arriving:  # or the copy could land in memory that has become another tensor's
            self._pool.wait_for(self._arriving[1])


def _pairs(tensor: torch.Tensor, blocks: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the bytes of a contiguous tensor in parts, each with its place on the host."""
    parts = tensor.view(-1).view(torch.uint8).split(BLOCK_BYTES) if blocks else ()
    return ((part, block[: len(part)]) for part, block in zip(parts, blocks, strict=True))
