"""Serve single requests from one batch, which a thread of its own computes.

Requests reach the batch only from the event loop, between steps. So those that arrive in one iteration of the loop
join together, however the threads are timed.
"""

import asyncio
import ctypes
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import torch

from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.config.sections.training import KernelName, RolloutConfig
from megatron_grpo.engines.base import Engine, EngineContext
from megatron_grpo.engines.embedded.batch import Batch
from megatron_grpo.engines.embedded.cache import Cache
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.draft import Draft
from megatron_grpo.engines.embedded.graphs import CudaCapture, Graphs
from megatron_grpo.engines.embedded.memory_budget import MemoryBudget
from megatron_grpo.engines.embedded.step import StepLauncher
from megatron_grpo.engines.embedded.stop_texts import StopTokens
from megatron_grpo.engines.embedded.weights import EngineWeights
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.errors import RunError
from megatron_grpo.kernels.choice import Kernels, choose_kernels
from megatron_grpo.models import Architecture
from megatron_grpo.records import Completion, Request
from megatron_grpo.sync.buckets import Bucket, Form, WholeWeights, checked

_OMP_PAUSE_SOFT = 1


class EmbeddedEngine(Engine):
    def __init__(
        self,
        model: Architecture,
        context: EngineContext,
        config: RolloutConfig,
        kernels: KernelName = "auto",
        float32_logits: bool = False,
    ) -> None:
        device = torch.empty(0, device=context.device).device  # with its index, for other threads
        self._weights = EngineWeights(model, context.adapter, context.tower, context.dtype, device)
        self._shapes, self._quantized, self.max_tokens = context.shapes, context.quantized, context.max_tokens
        self._budget = MemoryBudget(model, config, device, context.max_tokens)
        self._stop_tokens = cache(
            partial(StopTokens, cache(partial(load_tokenizer, context.described_in or context.model_folder)))
        )
        self._has_base = False
        self._version: int | None = None
        self._is_paused = False
        self._closed = threading.Event()
        # Only the compute thread touches the batch.
        storage = Cache(model, context.dtype, device, keeps_routing=context.routed is not None)
        decoder = Decoder(self._weights, storage, choose_kernels(kernels, device.type, context.dtype), float32_logits)
        graphs, steps_ahead = _pace(device, decoder.kernels)
        self._capturing = graphs.capturing
        self._batch = Batch(decoder, StepLauncher(decoder, graphs), self._budget, steps_ahead, self._closed)
        self._compute = ThreadPoolExecutor(1, "decoding")
        self._compute.submit(_use_device, device, context.dtype).result()
        # Only the event loop uses the attributes below.
        self.loop = BackgroundLoop()
        self._answers: dict[Draft, asyncio.Future[Completion]] = {}  # until the batch is rid of the draft
        self._arrived: list[Draft] = []
        self._cancelled: set[Draft] = set()
        self._batch_lock = asyncio.Lock()  # held for a step, or for a pause
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Completion:
        if not request.prompt_ids:
            raise RunError(f"the prompt of {request.label} has no tokens")
        texts = request.sampling.stop_texts
        draft = Draft(request, self._stop_tokens(texts) if texts else None)
        answer = self._answers[draft] = asyncio.get_running_loop().create_future()
        self._arrived.append(draft)
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await answer
        except asyncio.CancelledError:
            self._cancelled.add(draft)
            raise

    def forget_prefixes(self) -> None:
        if not self._closed.is_set():
            self._compute.submit(self._batch.forget)  # the cache's memory stays, and so its graphs
            self._compute.submit(end_openmp_workers)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        self.loop.run(self._batch_lock.acquire())
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            if not self._closed.is_set():
                self.loop.run(self._unlock_batch())

    def use_weights(self, whole: WholeWeights, version: int, copies: bool) -> None:
        """Take the trainer's tensors in place of a stream. Without `copies`, `release` before they change."""
        with self._replacing_weights(version):
            self._weights.use(whole, copies)

    def wanted_forms(self) -> Sequence[Form]:
        if not self._weights.adapter:
            return ["merged"]
        return ["adapter"] if self._has_base or self._quantized else ["base", "adapter"]

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        with self._replacing_weights(None if self._weights.adapter else version):
            self._weights.load(checked(buckets, self._shapes))
            self._has_base = True

    def load_adapter(self, buckets: Iterable[Bucket], version: int) -> None:
        assert self._weights.adapter
        with self._replacing_weights(version):
            self._weights.load(checked(buckets, self._weights.adapter.shapes))
            if self._quantized and not self._has_base:
                self._weights.read_base(self._quantized)
                self._has_base = True

    def run_beside_training(self, reserved: int) -> None:
        """From now on, leave `reserved` bytes to training, and capture graphs only inside `allowing_captures`."""
        self._budget.reserved = reserved
        self._capturing.acquire()

    @contextmanager
    def allowing_captures(self) -> Iterator[None]:
        """After `run_beside_training`, let the engine capture graphs. The caller leaves the device alone inside."""
        self._capturing.release()
        try:
            yield
        finally:
            self._capturing.acquire()

    def free_cache(self) -> None:
        """Give the cache's memory back. The next request measures the free memory again."""
        with self.paused():
            self._compute.submit(self._batch.free).result()

    def release(self) -> None:
        with self.paused():
            self._version, self._has_base = None, False
            self.free_cache()
            self._weights.clear()

    def close(self) -> None:
        self._closed.set()
        self.loop.close(partial(asyncio.sleep, 0))
        self._compute.shutdown()
        self._batch.abandon()

    @contextmanager
    def _replacing_weights(self, version: int | None) -> Iterator[None]:
        with self.paused():
            self._version = None
            self._compute.submit(self._batch.forget).result()
            yield
            self._version = version
            end_openmp_workers()

    async def _unlock_batch(self) -> None:
        self._batch_lock.release()

    async def _drive(self) -> None:
        while self._answers:
            async with self._batch_lock:
                try:
                    await self._step()
                except Exception as error:
                    self._fail_all(error)

    async def _step(self) -> None:
        if self._version is None:
            raise RunError("the engine has no complete set of weights")
        arrived, self._arrived = self._arrived, []
        cancelled, self._cancelled = self._cancelled, set()
        for draft in cancelled:
            self._answers.pop(draft, None)
        ended = await asyncio.wrap_future(self._compute.submit(self._batch.step, arrived, cancelled, self._version))
        for draft, completion in ended.items():
            if not (answer := self._answers.pop(draft)).cancelled():
                answer.set_result(completion)

    def _fail_all(self, error: Exception) -> None:
        """Fail every request, as a step that failed may have left the batch in any state."""
        self._compute.submit(self._batch.abandon)
        for answer in self._answers.values():
            if not answer.cancelled():
                answer.set_exception(error)
        self._answers, self._arrived, self._cancelled = {}, [], set()


def _pace(device: torch.device, kernels: Kernels) -> tuple[Graphs, int]:
    """Return the graph runner, and the steps to run ahead: none on a CPU, which would only compute past each stop."""
    on_gpu = device.type == "cuda"
    return Graphs(device, CudaCapture(device) if on_gpu and kernels.is_triton else None), int(on_gpu)


def _use_device(device: torch.device, dtype: torch.dtype) -> None:
    """Set this thread's current device, and make its workspaces for cuBLAS now.

    Those are never freed. Made later, they could land in the gradients' freed block, which would then be lost.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
        square = torch.zeros(16, 16, dtype=dtype, device=device)
        for bias in (None, square[0]):
            torch.nn.functional.linear(square, square, bias)


def end_openmp_workers() -> None:
    """End the calling thread's OpenMP workers. Its next parallel operation starts new ones.

    Each thread that runs torch gets workers of its own. Once all of them together outnumber the cores, they sleep
    between operations, even if only one thread has work. Waking them doubles the time of a small operation.
    """
    if torch.backends.openmp.is_available() and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)
