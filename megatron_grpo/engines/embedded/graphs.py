"""Run a function of a few small arrays as one CUDA graph, and fetch its results without waiting for later work."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.transfers import upload

Function = Callable[..., Sequence[torch.Tensor]]

_CAPTURE_BYTES = 1 << 31  # free bytes that a capture wants, as torch cannot release idle blocks during one


class Download:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]  # into pinned memory
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def result(self) -> list[list[Any]]:
        if self._done:
            self._done.synchronize()
        return [tensor.tolist() for tensor in self._tensors]


class _Captured(NamedTuple):
    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    outputs: Sequence[torch.Tensor]


class CudaCapture:
    """Captures graphs that share one pool of memory, so each one's results are fetched before the next one runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # it keeps the pool alive for the next phase of sampling

    def __call__(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Capture by hand: `torch.cuda.graph` would wait for the device, and empty a cache that training refills."""
        if torch.cuda.mem_get_info(self._device)[0] < _CAPTURE_BYTES:
            torch.cuda.empty_cache()
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            # NCCL's watchdog and a checkpoint's writer go on meanwhile.
            graph.capture_begin(pool=self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)
        self._first = self._first or graph
        return graph.replay, outputs


class Graphs:
    """Captures a function's second call with the same shapes, and replays that. Without `capture`, it just runs."""

    def __init__(self, device: torch.device, capture: Callable[..., tuple[Callable[[], None], Any]] | None) -> None:
        self._device, self._capture = device, capture
        self._captured: dict[Hashable, _Captured] = {}
        self._warm: set[Hashable] = set()
        # Another thread that waits for the whole device would break a capture. While it holds this, none begins.
        self.capturing = threading.Lock()

    @property
    def captures(self) -> bool:
        return self._capture is not None

    def run(self, function: Function, constant: Hashable, arrays: Sequence[np.ndarray]) -> Download:
        """Call `function(constant, *tensors)`. Any other tensor that it uses must keep its address until `clear`."""
        key, given = (constant, *(array.shape for array in arrays)), list(map(torch.from_numpy, arrays))
        if captured := self._captured.get(key):
            for tensor, values in zip(captured.inputs, given, strict=True):
                tensor.copy_(values.pin_memory() if tensor.is_cuda else values, non_blocking=True)
        else:
            inputs = [upload(values, self._device) for values in given]
            # The first run compiles kernels and tries products, which a capture cannot.
            if not (self._capture and key in self._warm and self.capturing.acquire(blocking=False)):
                if self._capture:
                    self._warm.add(key)
                return Download(function(constant, *inputs))
            try:
                replay, outputs = self._capture(lambda: function(constant, *inputs))
            finally:
                self.capturing.release()
            captured = self._captured[key] = _Captured(replay, inputs, outputs)
        captured.replay()
        return Download(captured.outputs)

    def clear(self) -> None:
        self._captured.clear()
