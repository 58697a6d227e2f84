"""One server as seen over HTTP. Every failure becomes an error that names it and shows the end of its log."""

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from megatron_grpo.engines.loop import first
from megatron_grpo.engines.vllm.launch.process import ServerProcess, log_tail
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat

logger = logging.getLogger(__name__)

T = TypeVar("T")
Progress = Callable[[], int]
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
_PROBE_SECONDS = 1.0
_PROBES_TO_BE_DOWN = 5  # in a row


class NoReplyError(Exception):
    """The connection failed."""


class ServerLostError(RunError):
    """The server has died or hangs. A run that has others can go on."""


@dataclass(frozen=True)
class HttpReply:
    status: int
    content: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_server_error(self) -> bool:
        return self.status >= 500

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.text[:500]}".removesuffix(": ")


class Server:
    def __init__(self, url: str, timeout: float, log: Path | None = None, process: ServerProcess | None = None) -> None:
        self.url, self.timeout = url, timeout
        self.log, self._process = log, process
        self.lost_because: str | None = None  # why the run has given it up
        self._given_up = asyncio.Event()
        self._session: aiohttp.ClientSession | None = None

    def __str__(self) -> str:
        return f"the vLLM server at {self.url}"

    async def send(self, method: str, path: str, body: Any = None) -> HttpReply:
        """Try once, with no time limit. Cancelling it drops the connection, on which vLLM aborts the request."""
        self._session = self._session or _open_session()
        try:
            async with self._session.request(method, self.url + path, json=body, allow_redirects=False) as response:
                return HttpReply(response.status, await response.read())
        except aiohttp.ClientError as error:
            raise NoReplyError(f"{type(error).__name__}: {error}".removesuffix(": ")) from None

    async def ask(self, method: str, path: str, body: Any = None, progress: Progress = lambda: 0) -> HttpReply:
        """Try once, and return a healthy server's reply of any status. The timeout restarts when `progress` changes."""
        try:
            async with asyncio.timeout(self.timeout) as limit:
                watchers = (self._wait_until_down(), self._extend(limit, progress))
                reply = await first([self.send(method, path, body), *watchers])
        except TimeoutError:
            what = f"did not answer {path} within {self.timeout:g} s (vllm.timeout)"
        except NoReplyError as error:
            what = f"did not answer {path} ({error})"
        else:
            if reply and (not reply.is_server_error or await self.is_healthy(self.timeout)):
                return reply
            what = f"answered {path} with {reply}" if reply else f"went down before it answered {path}"
        raise await self.failure(what, ServerLostError)

    async def call(self, path: str, body: Any = None, progress: Progress = lambda: 0) -> Any:
        """Send a POST that must succeed, and return its JSON."""
        reply = await self.ask("POST", path, body, progress)
        if reply.is_success:
            with suppress(ValueError):
                return json.loads(reply.content) if reply.content else None
        raise await self.failure(f"answered {path} with {reply}")

    async def call_plugin(self, call: str, progress: Progress = lambda: 0, **arguments: Any) -> list[dict[str, Any]]:
        """Call the plug-in on each worker, and return their replies."""
        body = {"method": "megatron_grpo", "args": [call, json.dumps(arguments)]}
        replies = (await self.call("/collective_rpc", body, progress))["results"]
        for reply in replies:
            if "error" in reply:
                raise await self.failure(f"failed in the weight sync ({call}): {reply['error']}")
        return replies

    async def wait_until_healthy(self, timeout: float, key: str = "vllm.urls") -> None:
        deadline, warned = time.monotonic() + timeout, False
        while not (response := await self._probe("/health", min(timeout, 5))) or not response.is_success:
            if response and not response.is_server_error:
                raise InputError(f"{self.url} does not look like vLLM: it answered /health with {response}")
            if self._process and not self._process.running:
                raise await self.failure("never became ready")
            if time.monotonic() > deadline:
                limit = "vllm.start_timeout" if self._process else f"check {key}, or raise vllm.start_timeout"
                raise await self.failure(f"was not ready within {timeout:g} s ({limit})")
            if not self._process and not warned:
                logger.warning("No vLLM server is ready at %s; waiting for up to %g s", self.url, timeout)
                warned = True
            heartbeat.beat()  # this wait has a limit of its own
            await asyncio.sleep(0.2)

    async def is_healthy(self, timeout: float) -> bool:
        response = await self._probe("/health", timeout)
        return response is not None and response.is_success

    async def tokens_processed(self, timeout: float) -> float | None:
        """A count that moves while the engine works. /health stays green when it hangs."""
        response = await self._probe("/metrics", timeout)
        if response is None or not response.is_success:
            return None
        return sum(map(float, _TOKEN_COUNTERS.findall(response.text)))

    async def failure(self, what: str, kind: type[RunError] = RunError) -> RunError:
        if self._process:
            for _ in range(10):  # a dying server drops its connections before it has logged why
                if not self._process.running:
                    what = f"has ended: it {what}"
                    break
                await asyncio.sleep(0.1)
        return kind(f"{self} {what}{log_tail(self.log) if self.log else ''}")

    def give_up(self, reason: str) -> None:
        self.lost_because = reason
        self._given_up.set()
        if self._process:  # one that hangs would keep its devices' memory
            self._process.ask_to_stop()

    def take_back(self) -> None:
        self.lost_because, self._given_up = None, asyncio.Event()

    async def unless_lost(self, work: Awaitable[T]) -> T:
        """Cancel the work, and raise `ServerLostError`, as soon as the server is given up."""
        task = asyncio.ensure_future(work)
        racers: list[Awaitable[Any]] = [task, self._given_up.wait()]
        await first(racers)
        if task.cancelled():
            raise ServerLostError(self.lost_because)
        return task.result()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _wait_until_down(self) -> None:
        """Return once probes fail. When its engine dies, vLLM stops listening, but holds a control request open."""
        refusals = 0
        while refusals < _PROBES_TO_BE_DOWN:
            await asyncio.sleep(_PROBE_SECONDS)
            response = await self._probe("/health", self.timeout)
            refusals = refusals + 1 if response is None or response.is_server_error else 0

    async def _extend(self, limit: asyncio.Timeout, progress: Progress) -> None:
        seen = progress()
        while True:
            await asyncio.sleep(min(_PROBE_SECONDS, self.timeout / 4))
            if (now := progress()) != seen and not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + self.timeout)
            seen = now

    async def _probe(self, path: str, timeout: float) -> HttpReply | None:
        with suppress(TimeoutError, NoReplyError):
            async with asyncio.timeout(timeout):
                return await self.send("GET", path)
        return None


def _open_session() -> aiohttp.ClientSession:
    """Call it on the loop that will use the session."""
    key = os.environ.get("VLLM_API_KEY")
    return aiohttp.ClientSession(
        # The slots limit the requests. An idle connection ends well before vLLM closes it, at 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(total=None),
        trust_env=False,  # a cluster's HTTP proxy cannot reach the servers
    )
