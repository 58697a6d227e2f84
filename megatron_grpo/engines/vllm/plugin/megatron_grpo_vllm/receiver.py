"""A worker's end of the weight stream. It needs no vLLM."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from . import channels
from .board import Board

Load = Callable[[dict[str, torch.Tensor]], None]
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}


@dataclass
class _Arrival:
    """A bucket that is on its way, or in a shared buffer if there is no `broadcast`."""

    sender: int
    tensors: dict[str, torch.Tensor]
    broadcast: dist.Work | None


class Receiver:
    """Takes three kinds of message. Their `ranks` and `handles` are lists, with an item for each worker of the run.

    join     a sender forms its group, in place of any earlier one. A worker with no rank reads its shared buffer
    bucket   is being broadcast, and lies in the shared buffer. A handle replaces that buffer
    end      all senders are done, and the trainer has checked that they sent everything
    """

    def __init__(
        self,
        board: Board,
        address: str,
        worker: int,
        device: torch.device,
        while_joining: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.board = board
        self._address, self._worker, self._device, self._while_joining = address, worker, device, while_joining
        self._groups: dict[int, tuple[Any, torch.device]] = {}  # by sender
        self._shared: dict[int, torch.Tensor] = {}
        self._buffers = [torch.empty(0, dtype=torch.uint8)] * 2  # one fills while the other is loaded

    def receive(self, start: int, load: Load) -> None:
        """Pass each bucket from message `start` on to `load`, which must not keep its memory."""
        arrived: _Arrival | None = None
        for number in itertools.count(start):
            if arrived and not self.board.has(number):  # its sender may be waiting for the buffer
                self._unload(arrived, load)
                arrived = None
            message = self.board.read(number)
            coming = self._begin(message) if message["kind"] == "bucket" else None
            if arrived:
                self._unload(arrived, load)
            if message["kind"] == "end":
                break
            if message["kind"] == "join":
                self._join(message)
            if coming and coming.broadcast:
                self.board.wait_for_work(coming.broadcast)
            arrived = coming
        if self._device.type == "cuda":  # a host's buffers stay, as fresh pages cost more than the copy
            self._free_buffers()

    def close(self) -> None:
        channels.leave_groups([self._groups.pop(sender)[0] for sender in list(self._groups)])
        self._free_buffers()

    def _join(self, message: dict[str, Any]) -> None:
        sender, rank = message["sender"], message["ranks"][self._worker]
        if sender in self._groups:
            channels.leave_groups([self._groups.pop(sender)[0]])
        if rank is not None:
            device = self._device if message["device_type"] == "cuda" else torch.device("cpu")
            with self._while_joining():
                self._groups[sender] = (
                    self.board.join_group(sender, rank, message["size"], self._address, device),
                    device,
                )

    def _begin(self, message: dict[str, Any]) -> _Arrival:
        sender, shapes, dtype = message["sender"], message["shapes"], _DTYPES[message["dtype"]]
        sizes = [math.prod(shape) for shape in shapes.values()]
        size, broadcast = sum(sizes) * dtype.itemsize, None
        if handle := message["handles"][self._worker]:
            self._shared[sender] = channels.open_shared(handle, self._device)
        if sender in self._groups:
            group, device = self._groups[sender]
            data = self._spare_buffer(size, device)
            broadcast = channels.broadcast(group, data)
        elif sender in self._shared:
            data = self._shared[sender][:size]
        else:
            raise RuntimeError("a bucket came from an unknown sender; is another run using this server?")
        parts = zip(shapes.items(), data.view(dtype).split(sizes), strict=True)
        return _Arrival(sender, {name: part.view(shape) for (name, shape), part in parts}, broadcast)

    def _spare_buffer(self, size: int, device: torch.device) -> torch.Tensor:
        self._buffers.reverse()
        if len(self._buffers[0]) < size or self._buffers[0].device != device:
            del self._buffers[0]  # free the old one first
            self._buffers.insert(0, torch.empty(size, dtype=torch.uint8, device=device))
        return self._buffers[0][:size]

    def _unload(self, bucket: _Arrival, load: Load) -> None:
        load(bucket.tensors)
        bucket.tensors.clear()
        if bucket.broadcast is None:
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
                del self._shared[bucket.sender]  # the sender can free it only after every reader has
            self.board.mark_read(bucket.sender)

    def _free_buffers(self) -> None:
        self._shared.clear()
        self._buffers = [torch.empty(0, dtype=torch.uint8)] * 2
