"""Serve single requests from one batch, which a thread of its own computes.

Requests reach the batch only from the event loop, between steps. So those that arrive in one iteration of the loop
join together, however the threads are timed.
"""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import torch

from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.engines.base import Engine, EngineContext
from megatron_grpo.engines.embedded.batch import Batch
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.draft import Draft
from megatron_grpo.engines.embedded.openmp import dismiss_workers
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.errors import RunError
from megatron_grpo.models import Architecture
from megatron_grpo.records import Completion, Request
from megatron_grpo.sync.buckets import Bucket, checked


class EmbeddedEngine(Engine):
    def __init__(
        self, model: Architecture, context: EngineContext, max_sequences: int, float32_logits: bool = False
    ) -> None:
        self._decoder = Decoder(model, context.dtype, context.device, float32_logits)
        self._shapes = context.shapes
        self._tokenizer = cache(partial(load_tokenizer, context.model_folder))
        self._version: int | None = None
        self._is_paused = False
        self._closed = threading.Event()
        # Only the compute thread touches the batch.
        self._batch = Batch(self._decoder, max_sequences, self._closed, keeps_routing=context.routed is not None)
        self._compute = ThreadPoolExecutor(1, "decoding", _use_device, (self._decoder.device,))
        # Only the event loop uses the attributes below.
        self.loop = BackgroundLoop()
        self._answers: dict[Draft, asyncio.Future[Completion]] = {}  # until the batch is rid of the draft
        self._arrived: list[Draft] = []
        self._cancelled: set[Draft] = set()
        self._turn = asyncio.Lock()  # held for a step, or for a pause
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Completion:
        if not request.prompt_ids:
            raise RunError(f"the prompt of {request.label} has no tokens")
        draft = Draft(request, self._tokenizer)
        answer = self._answers[draft] = asyncio.get_running_loop().create_future()
        self._arrived.append(draft)
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await answer
        except asyncio.CancelledError:
            self._cancelled.add(draft)
            raise

    def rest(self) -> None:
        if not self._closed.is_set():
            self._compute.submit(self._batch.forget)
            self._compute.submit(dismiss_workers)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        self.loop.run(self._turn.acquire())
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            if not self._closed.is_set():
                self.loop.run(self._give_up_turn())

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        with self.paused():
            self._version = None
            self._compute.submit(self._batch.forget).result()
            self._decoder.load(bucket.tensors() for bucket in checked(buckets, self._shapes))
            self._version = version
            dismiss_workers()

    def release(self) -> None:
        with self.paused():
            self._version = None
            self._compute.submit(self._batch.forget).result()
            self._decoder.tensors.clear()

    def close(self) -> None:
        self._closed.set()
        self.loop.close(partial(asyncio.sleep, 0))
        self._compute.shutdown()
        self._batch.abandon()

    async def _give_up_turn(self) -> None:
        self._turn.release()

    async def _drive(self) -> None:
        while self._answers:
            async with self._turn:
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
        """A step that failed may have left the batch in any state."""
        self._compute.submit(self._batch.abandon)
        for answer in self._answers.values():
            if not answer.cancelled():
                answer.set_exception(error)
        self._answers, self._arrived, self._cancelled = {}, [], set()


def _use_device(device: torch.device) -> None:
    if device.type == "cuda":  # each thread has its own current device
        torch.cuda.set_device(device)
