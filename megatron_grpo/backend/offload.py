"""Make room on the device for a colocated engine, moving no more than it takes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from megatron_grpo.backend.accumulation import gradient_buffer
from megatron_grpo.backend.network import Network
from megatron_grpo.backend.policy import Policy
from megatron_grpo.kernels.host_memory import host_buffers


class Offloader:
    """Storages are emptied in place, so Megatron's views of them survive."""

    def __init__(self, policy: Policy, reference: Network | None) -> None:
        self._policy, self._reference = policy, reference
        self._buffers: list[torch.Tensor] = []

    def gradient_storages(self) -> list[torch.UntypedStorage]:
        return _storages(map(gradient_buffer, self._policy.parameters.values()))

    def state_storages(self) -> list[torch.UntypedStorage]:
        """All else that training keeps on the device between steps."""
        frozen = self._reference.parameters.values() if self._reference else ()
        return _storages([*self._policy.parameters.values(), *self._policy.optimizer.device_tensors(), *frozen])

    @contextmanager
    def making_room(self, enough: Callable[[], bool]) -> Iterator[None]:
        """Until there is `enough`, free the gradients, and then park the rest on the host."""
        restore = ExitStack()
        if not enough():
            _free(self.gradient_storages(), restore)  # the next backward pass starts by zeroing them
            if not enough():
                self._park(self.state_storages(), restore)
        yield  # after a failure the engine may still hold the memory, and the run is over anyway
        restore.close()

    def _park(self, storages: list[torch.UntypedStorage], restore: ExitStack) -> None:
        tensors = [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in storages]
        if list(map(len, self._buffers)) != list(map(len, tensors)):  # Adam's moments appear with the first update
            self._buffers.clear()
            self._buffers = host_buffers(tensors)
        for tensor, buffer in zip(tensors, self._buffers, strict=True):
            buffer.copy_(tensor)
            restore.callback(tensor.copy_, buffer)
        _free(storages, restore)


def has_room(device: torch.device, share: float) -> bool:
    """Whether this share of the device is free. A CPU's memory is the host's, so there moving would gain nothing."""
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free >= share * total


def _free(storages: list[torch.UntypedStorage], restore: ExitStack) -> None:
    for storage in storages:
        restore.callback(storage.resize_, storage.nbytes())
        storage.resize_(0)
    torch.cuda.empty_cache()


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))
