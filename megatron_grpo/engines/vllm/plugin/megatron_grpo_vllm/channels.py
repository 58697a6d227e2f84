"""Both ends of the two ways in which a bucket's bytes reach a worker: a process group and a shared buffer."""

import ctypes
import mmap
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LEAVING_SECONDS = 1.0
_MEMORY_NAME = "megatron-grpo-weights"
# NCCL hangs if the ranks of a group differ in these. A batch-invariant server sets them all.
_NCCL_SETTINGS = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_NTHREADS")


def local_address(peer: str) -> str:
    """This machine's address on the route to `peer`. Connecting a datagram socket sends nothing."""
    routes = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)
    family, *_, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def join_group(store: dist.Store, rank: int, size: int, address: str, device: torch.device, timeout: float) -> Any:
    """Join a group that stands apart from torch's default one, and return when all ranks have. Rank 0 sends."""
    group: Any
    options: Any
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        # Otherwise torch starts a watchdog, which ends this whole process when a peer dies in a broadcast.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            group = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=timeout)
        # Left to itself, gloo listens on the address of the host's name, even when all peers are local.
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
        group = dist.ProcessGroupGloo(store, rank, size, options)
    broadcast(group, torch.zeros(1, device=device)).wait()  # NCCL connects on first use
    return group


def leave_groups(groups: list[Any]) -> None:
    """Abort the groups, and empty the list, which must hold the only references to them.

    Gloo's destructor waits for a broadcast that a dead peer has stalled, until its timeout. So it runs on a thread.
    """
    for index in range(len(groups)):
        groups[index].abort()
    (leaving := threading.Thread(target=groups.clear, daemon=True)).start()
    leaving.join(_LEAVING_SECONDS)


def broadcast(group: Any, data: torch.Tensor) -> dist.Work:
    options = dist.BroadcastOptions()
    options.rootRank = 0
    return group.broadcast([data], options)


def nccl_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _NCCL_SETTINGS if name in os.environ}


def network_identity() -> str:
    """Return a text that is equal in two processes that have the same loopback interface."""
    try:
        return f"{_BOOT_ID.read_text().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def device_identity(device: torch.device) -> str | None:
    """Return a text that is equal in two processes exactly when one can open the other's `SharedBuffer` here."""
    try:
        machine = _BOOT_ID.read_text().strip()
        if device.type == "cuda":
            return f"{machine} {torch.cuda.get_device_properties(device).uuid}"
        return f"{machine} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


class SharedBuffer:
    """Bytes that other processes on the same device can read: a CUDA allocation, or an anonymous memory file.

    Unlike a file in /dev/shm, the memory file vanishes with a killed process, and ignores a container's shm limit.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._file = None
        if device.type == "cuda":
            with plain_segments():
                self.data = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            self._file = os.fdopen(_create_memory_file(), "r+b")
            self._file.truncate(size)
            self.data = _map(self._file.fileno())

    def export(self) -> dict[str, Any]:
        """A JSON handle for one reader. CUDA counts references by handle, so each reader needs its own."""
        if self._file:
            return {"pid": os.getpid(), "descriptor": self._file.fileno()}
        _, *fields = self.data.untyped_storage()._share_cuda_()
        return {"cuda": [field.hex() if isinstance(field, bytes) else field for field in fields]}

    def close(self) -> None:
        del self.data
        if self._file:
            self._file.close()
        else:
            torch.cuda.ipc_collect()


@contextmanager
def plain_segments() -> Iterator[None]:
    """Turn torch's expandable segments off. Opening one elsewhere takes a right to trace us, which few have."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        settings = read()
    else:
        settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    compact = settings.replace(" ", "")
    if "expandable_segments:True" not in compact:
        yield
        return
    # Torch resets the settings that a string leaves out.
    torch._C._accelerator_setAllocatorSettings(compact.replace("expandable_segments:True", "expandable_segments:False"))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def open_shared(handle: dict[str, Any], device: torch.device) -> torch.Tensor:
    """The bytes behind `SharedBuffer.export`."""
    if device.type == "cuda":
        fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in handle["cuda"]]
        # The same GPU may have another index in this process.
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *fields)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    path = f"/proc/{int(handle['pid'])}/fd/{int(handle['descriptor'])}"
    if not os.readlink(path).startswith(f"/memfd:{_MEMORY_NAME}"):
        raise ValueError(f"{path} is not a weight buffer")
    with open(path, "r+b") as file:
        return _map(file.fileno())


def _create_memory_file() -> int:
    """Call memfd_create through libc, because conda's builds of Python lack `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(_MEMORY_NAME.encode(), close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(descriptor: int) -> torch.Tensor:
    # Mapping all pages at once is several times faster than faulting them in one by one.
    return torch.frombuffer(mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE), dtype=torch.uint8)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
