"""Join the processes of a job, however they were started."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_grpo.errors import RunError
from megatron_grpo.lifetime import die_with_parent
from megatron_grpo.parallel.device import claim_device
from megatron_grpo.parallel.environment import (
    COLLECTIVE_TIMEOUT,
    PARENT_VARIABLE,
    STORE_VARIABLE,
    default_variable,
    is_rank,
    startup_timeout,
)
from megatron_grpo.parallel.monitor import Monitor


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    monitor: Monitor


@contextmanager
def join_world(timeout: float | None = None) -> Iterator[World]:
    """Yields this rank. An exception that leaves the block ends the other ranks too, as does a hang of `timeout`."""
    borrowed = dist.is_initialized()  # the user's program set the default group up, and keeps it
    # With one queue to the device, a collective starts before the GEMM that should hide it. CUDA reads it once.
    with (
        default_variable("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        _loopback_if_local(),
        _rendezvous(timeout) as (store, rank, size),
    ):
        # One process may run several jobs in turn, and torchrun keeps its store over restarts.
        prefix = f"megatron_grpo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        prefix += f"/{store.add(f'{prefix}/jobs/{rank}', 1)}"
        with Monitor(dist.PrefixStore(f"{prefix}/monitor", store), rank, size, timeout) as monitor:
            device = claim_device()
            if not borrowed:
                backend = "nccl" if device.type == "cuda" else "gloo"
                groups = dist.PrefixStore(f"{prefix}/groups", store)
                dist.init_process_group(backend, store=groups, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
            try:
                yield World(rank, size, device, monitor)
            except BaseException:
                if size == 1 and not borrowed:  # with peers it may block, and the process is about to end
                    dist.destroy_process_group()
                raise
        if not borrowed:
            dist.destroy_process_group()


@contextmanager
def _rendezvous(timeout: float | None) -> Iterator[tuple[dist.Store, int, int]]:
    store, rank, size = _find_store(timeout)
    # NCCL makes a communicator at its first use, and ranks then wait in the store for one that may still be loading.
    earlier = store.timeout  # type: ignore[attr-defined]
    store.set_timeout(COLLECTIVE_TIMEOUT)
    try:
        yield store, rank, size
    finally:
        store.set_timeout(earlier)  # it may be the user's


def _find_store(timeout: float | None) -> tuple[dist.Store, int, int]:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if not is_rank():
        return dist.HashStore(), 0, 1
    die_with_parent(int(os.environ.get(PARENT_VARIABLE, 0)))
    if STORE_VARIABLE in os.environ:
        return dist.FileStore(os.environ[STORE_VARIABLE], -1), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        return next(dist.rendezvous("env://", timeout=startup_timeout(timeout)))
    except dist.DistError as error:
        address, cause = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", str(error).partition("\n")[0]
        raise RunError(f"the ranks did not meet at {address}, where they wait for train.timeout: {cause}") from error


def _loopback_if_local() -> AbstractContextManager[None]:
    """A job on one machine listens on loopback only, and needs no host name that resolves."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE", "1")
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    return default_variable("GLOO_SOCKET_IFNAME", loopback) if local and loopback else nullcontext()
