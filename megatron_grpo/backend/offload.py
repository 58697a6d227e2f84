"""Make room on the device for an engine that takes turns with training, moving no more than it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.backend.policy import Policy
from megatron_grpo.kernels.layers.accumulation import gradient_buffer
from megatron_grpo.kernels.transfers import freed, host_buffers, storages_of


class Offloader:
    def __init__(self, policy: Policy, others: Sequence[Network]) -> None:
        self._policy, self._networks = policy, [policy, *others]
        self._buffers: list[torch.Tensor] = []

    def gradient_storages(self) -> list[torch.UntypedStorage]:
        return storages_of(map(gradient_buffer, self._policy.parameters.values()))

    def state_storages(self) -> list[torch.UntypedStorage]:
        """Return the storages that training keeps on the device between steps, apart from the gradients'."""
        weights = [weight for network in self._networks for weight in (network.base | network.factors).values()]
        initial = [factor for layer in self._policy.layers for factor in layer.initial_factors.values()]
        return storages_of([*weights, *initial, *self._policy.optimizer.device_tensors()])

    def without_gradients(self) -> AbstractContextManager[None]:
        return freed(self.gradient_storages())  # the next backward pass starts by zeroing them

    @contextmanager
    def making_room(self, enough: Callable[[], bool]) -> Iterator[None]:
        """Until there is `enough`, free the gradients, and then park the rest on the host."""
        with ExitStack() as room:
            if not enough():
                room.enter_context(self.without_gradients())
                if not enough():
                    room.enter_context(self._moved_to_host(self.state_storages()))
            yield

    @contextmanager
    def _moved_to_host(self, storages: list[torch.UntypedStorage]) -> Iterator[None]:
        tensors = [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in storages]
        if list(map(len, self._buffers)) != list(map(len, tensors)):  # Adam's moments appear with the first update
            self._buffers.clear()
            self._buffers = host_buffers(tensors)
        for tensor, buffer in zip(tensors, self._buffers, strict=True):
            buffer.copy_(tensor)
        with freed(storages):
            torch.cuda.empty_cache()
            yield
        for tensor, buffer in zip(tensors, self._buffers, strict=True):
            tensor.copy_(buffer)


def has_room(device: torch.device, share: float) -> bool:
    """Whether this share of the device is free. A CPU's memory is the host's, so there moving would gain nothing."""
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free >= share * total
