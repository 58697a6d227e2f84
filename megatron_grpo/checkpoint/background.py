"""Run a save, or what prepares for one, on a thread of its own, and hand its failure to the main thread."""

import threading
from collections.abc import Callable


class Background:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def wait(self) -> None:
        self.join()
        self.raise_if_failed()
