"""Run a write, or what prepares for one, on a thread of its own, and hand its failure to the main thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


class Background:
    """One piece of work at a time. An executor's thread would keep a failed process alive, waiting for its peers."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.latest: Future[None] = Future()
        self.latest.set_result(None)

    def start(self, work: Callable[[], None]) -> None:
        """Wait for the earlier work, and then begin this."""
        self.wait()
        self.follow_with(work)

    def follow_with(self, work: Callable[[], None]) -> None:
        """Returns at once. If the work before fails, this is not done, and has the same error."""

        def run() -> None:
            try:
                earlier.result()
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        earlier = self.latest
        outcome = self.latest = Future()
        threading.Thread(target=run, name=self._name, daemon=True).start()

    def raise_if_failed(self) -> None:
        if self.latest.done():
            self.latest.result()

    def join(self) -> None:
        wait([self.latest])

    def wait(self) -> None:
        self.latest.result()
