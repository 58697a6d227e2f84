"""Give a tensor's memory back for a while. Storages are emptied in place, so Megatron's views of them survive."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


def storages_of(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))


@contextmanager
def freed(storages: list[torch.UntypedStorage]) -> Iterator[None]:
    """Free the storages for the length of the block. Their contents are lost."""
    sizes = [storage.nbytes() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    yield  # after a failure there may be no room for them, and the run is over anyway
    for storage, size in zip(storages, sizes, strict=True):
        storage.resize_(size)
