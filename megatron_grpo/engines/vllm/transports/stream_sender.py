"""A sender to our plug-in. It waits for no reply, and one bucket travels while the next is gathered.

Each worker either reads the sender's shared buffer or is in its process group. Colocation needs both at once: NCCL
refuses two ranks on one GPU, and an IPC handle opens only where its GPU is visible.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_grpo.engines.base import Sender, SenderFactory, SyncInterruptedError
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.board import Board, SyncFailed
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.environment import is_loopback
from megatron_grpo.sync.buckets import Bucket

logger = logging.getLogger(__name__)

_DIAGNOSIS_SECONDS = 10.0  # for the first rank to find out which server went down


@dataclass(frozen=True)
class ServerWorker:
    server: str
    device_type: str
    device: str | None  # as `channels.device_identity` gives it
    nccl_settings: dict[str, str]


@dataclass(frozen=True)
class StreamSenderFactory(SenderFactory):
    host: str  # of the notice board
    port: int
    timeout: float
    mode: str  # vllm.transport
    workers: tuple[ServerWorker, ...]
    network: str  # the first rank's `channels.network_identity`

    def can_send_from(self, device: torch.device) -> bool:
        reaches_board = not is_loopback(self.host) or channels.network_identity() == self.network
        return reaches_board and not self.why_unreachable(device)

    def open(self, index: int, device: torch.device) -> Sender:
        return _StreamSender(self, index, device)

    def shares(self, device: torch.device) -> list[bool]:
        """For each worker, whether it would read the buffer of a sender on this device."""
        return [same and self.mode != "broadcast" for same in self._on_same_device(device)]

    def why_unreachable(self, device: torch.device) -> str | None:
        """Why a sender on this device cannot reach every worker."""
        for worker, same in zip(self.workers, self._on_same_device(device), strict=True):
            if self.mode == "shared" and not same:
                return f"vllm.transport is shared, but {worker.server} has a worker on another device; use auto"
            if same and device.type == "cuda":
                if self.mode == "broadcast":
                    return (
                        f"vllm.transport is broadcast, but {worker.server} is on this GPU, which NCCL refuses; use auto"
                    )
                if torch.cuda.get_allocator_backend() != "native":
                    return (
                        f"{worker.server} is on this GPU, and torch cannot share memory from its cudaMallocAsync "
                        "backend; take that out of PYTORCH_ALLOC_CONF, or set vllm.transport=folder"
                    )
        return None

    def group_device(self, device: torch.device) -> torch.device:
        """Return the device to broadcast from. NCCL needs GPUs all round and equal settings; otherwise gloo is used."""
        members = [worker for worker, shared in zip(self.workers, self.shares(device), strict=True) if not shared]
        if device.type != "cuda" or any(worker.device_type != "cuda" for worker in members):
            return torch.device("cpu")
        if other := next((worker for worker in members if worker.nccl_settings != channels.nccl_settings()), None):
            logger.warning(
                "%s has the NCCL settings %s and the trainer %s, which would hang, so weights go by the slower gloo. "
                "Give both the same. A batch-invariant server needs NCCL 2.29.7 to keep its own apart",
                other.server,
                other.nccl_settings,
                channels.nccl_settings(),
            )
            return torch.device("cpu")
        return device

    def _on_same_device(self, device: torch.device) -> list[bool]:
        return [
            worker.device is not None and worker.device == channels.device_identity(device) for worker in self.workers
        ]


class _StreamSender(Sender):
    def __init__(self, factory: StreamSenderFactory, index: int, device: torch.device) -> None:
        self._index, self._device, self._address = index, device, channels.local_address(factory.host)
        self._shares, self._group_device = factory.shares(device), factory.group_device(device)
        self._board = Board.connect(factory.host, factory.port, factory.timeout)
        self._group: Any = None
        self._members: list[int] = []  # the workers in the group
        self._readers: list[int] = []  # those that read the buffer
        self._buffer: channels.SharedBuffer | None = None
        self._reads_due = 0  # one for each worker that shares, and each bucket so far

    def send(self, buckets: Iterable[Bucket], version: int) -> None:
        with self._explaining_failures():
            self._enlist_workers()
        last = None
        for bucket in buckets:
            with self._explaining_failures():
                # The next is announced before the last has arrived, so that workers can take it in while they load.
                broadcast = self._start(bucket)
                if last:
                    self._board.wait_for_work(last)
            last = broadcast
            heartbeat.beat()
        with self._explaining_failures():
            if last:
                self._board.wait_for_work(last)
            self._wait_for_readers()
        if self._device.type == "cuda":  # training needs the memory
            self._drop_buffer()

    def close(self) -> None:
        self._leave_group()
        self._drop_buffer()

    def _enlist_workers(self) -> None:
        """Leave out the workers of lost servers, which needs a new process group."""
        absent = self._board.read_absent()
        present = [worker for worker in range(len(self._shares)) if worker not in absent]
        self._readers = [worker for worker in present if self._shares[worker]]
        if (members := [worker for worker in present if not self._shares[worker]]) != self._members:
            self._leave_group()
            if members:
                self._form_group(members)

    def _form_group(self, members: list[int]) -> None:
        size = len(members) + 1
        ranks = [members.index(worker) + 1 if worker in members else None for worker in range(len(self._shares))]
        self._post("join", ranks=ranks, size=size, device_type=self._group_device.type)
        self._group = self._board.join_group(self._index, 0, size, self._address, self._group_device)
        self._members = members

    def _leave_group(self) -> None:
        groups, self._group, self._members = [self._group], None, []
        if groups[0] is not None:
            channels.leave_groups(groups)

    def _start(self, bucket: Bucket) -> dist.Work | None:
        data = bucket.data.view(torch.uint8)
        buffer = self._fill_buffer(data) if self._readers else None
        if self._device.type == "cuda":  # once announced, a bucket holds up all senders until it has gone
            torch.cuda.current_stream(self._device).synchronize()
        if self._group is not None:
            data = data.to(self._group_device)
        handles = [
            buffer.export() if buffer and worker in self._readers else None for worker in range(len(self._shares))
        ]
        self._post("bucket", shapes=dict(bucket.shapes), dtype=str(bucket.data.dtype), handles=handles)
        return None if self._group is None else channels.broadcast(self._group, data)

    def _fill_buffer(self, data: torch.Tensor) -> channels.SharedBuffer | None:
        """Copy a bucket into the shared buffer, and return the buffer if the workers have to open it."""
        self._wait_for_readers()
        is_new = False
        if self._buffer is None or len(self._buffer.data) < len(data):
            self._drop_buffer()
            # The headroom saves growing it for each bucket that is a little fuller than the last.
            self._buffer, is_new = channels.SharedBuffer(len(data) * 9 // 8, self._device), True
        self._buffer.data[: len(data)].copy_(data)
        self._reads_due += len(self._readers)
        return self._buffer if is_new or self._device.type == "cuda" else None

    def _wait_for_readers(self) -> None:
        self._board.wait(lambda: self._board.count_reads(self._index) == self._reads_due)

    def _drop_buffer(self) -> None:
        if self._buffer is not None:
            self._buffer.close()
            self._buffer = None

    def _post(self, kind: str, **fields: Any) -> None:
        self._board.post({"kind": kind, "sender": self._index, **fields})

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except SyncFailed as failure:
            raise SyncInterruptedError(str(failure)) from None
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TimeoutError) as error:  # a broken connection is a symptom, so wait for its cause
            cause = self._board.wait_for_failure(_DIAGNOSIS_SECONDS) or f"the weight sync to vLLM failed: {error}"
            self._board.report_failure(cause)
            raise SyncInterruptedError(cause) from None
