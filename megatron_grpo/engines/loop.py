"""An event loop on its own thread, so that requests stay in flight while the main thread trains."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from megatron_grpo.errors import RunError

T = TypeVar("T")
_CLOSED = "the engine was closed"


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._closed = False

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise RunError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        except CancelledError:
            raise RunError(_CLOSED) from None
        finally:
            future.cancel()  # on KeyboardInterrupt

    def close(self, last: Callable[[], Awaitable[Any]] | None = None) -> None:
        """Cancel all work, which fails any `run` on another thread, and then await `last`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True

        async def finish() -> None:
            await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
            if last:
                await last()

        try:
            asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def first(works: Iterable[Awaitable[T]]) -> T:
    """Return the outcome of the work that ends first, or of the earlier in a tie, and cancel the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[Any]) -> None:
    pending = {task for task in tasks if not task.done()}
    while pending:  # a task may swallow a cancellation, as clients do while they connect
        for task in pending:
            task.cancel()
        done, pending = await asyncio.wait(pending, timeout=0.2)
        for task in done:
            if not task.cancelled():
                task.exception()  # a later failure adds nothing to the first
