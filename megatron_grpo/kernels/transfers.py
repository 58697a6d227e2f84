"""Move tensors between the host and the device without waiting, and give their memory back for a while."""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from megatron_grpo.errors import RunError

_ALIGNMENT = 64


def upload(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory. From pageable memory, even a non-blocking copy may wait for the device's queue."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def host_buffers(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return contiguous zeros on the host like each tensor. Keep them, as pinning is slow."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    memory = host_memory(sum(sizes) or 1, any(tensor.is_cuda for tensor in tensors))
    parts = memory[: sum(sizes)].split(sizes) if sizes else ()
    return [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in zip(parts, tensors, strict=True)]


def host_memory(size: int, pinned: bool) -> torch.Tensor:
    """Return so many bytes of zeros, which go back to the system with their last view."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if pinned:
        pages.madvise(mmap.MADV_DONTFORK)  # a fork, as in a user's reward, would copy all pinned pages at once
        # Torch's own pinned allocator rounds each size up to a power of two, which can double tens of GB.
        runtime = torch.cuda.cudart()
        try:
            torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        except torch.cuda.CudaError as error:
            raise RunError(
                f"could not pin {size / 2**20:,.0f} MiB more of the host's memory for offloading: {error}. "
                "`megatron-grpo check` says how much a rank needs"
            ) from error
        # The finalizer holds `pages`, so they are still mapped when it runs.
        address = memory.data_ptr()
        weakref.finalize(memory.untyped_storage(), lambda _: runtime.cudaHostUnregister(address), pages)
    return memory


def storages_of(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))


@contextmanager
def freed(storages: list[torch.UntypedStorage]) -> Iterator[None]:
    """Free the storages inside the block, in place, so that Megatron's views survive. Their contents are lost."""
    sizes = [storage.nbytes() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    yield  # after a failure there may be no room for them, and the run is over anyway
    for storage, size in zip(storages, sizes, strict=True):
        storage.resize_(size)
