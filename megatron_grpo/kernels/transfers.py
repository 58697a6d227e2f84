"""Copies between the host and the device that keep neither waiting."""

import mmap
import weakref
from collections.abc import Sequence

import torch

_ALIGNMENT = 64


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory. From pageable memory, even a non-blocking copy may wait for the device's queue."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def host_buffers(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return contiguous zeros on the host like each tensor. Keep them, as pinning is slow."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    pages = mmap.mmap(-1, sum(sizes) or 1, mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if any(tensor.is_cuda for tensor in tensors):
        # Torch's own pinned allocator rounds each size up to a power of two, which can double tens of GB.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), len(memory), 0))
        # The finalizer holds `pages`, so they are still mapped when it runs.
        address = memory.data_ptr()
        weakref.finalize(memory.untyped_storage(), lambda _: runtime.cudaHostUnregister(address), pages)
    parts = memory[: sum(sizes)].split(sizes) if sizes else ()
    return [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in zip(parts, tensors, strict=True)]
