"""One server as seen over HTTP. Every failure becomes an error that names it and shows the end of its log."""

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from megatron_grpo.engines.vllm.loop import first
from megatron_grpo.engines.vllm.process import ServerProcess, log_tail
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat

logger = logging.getLogger(__name__)

Progress = Callable[[], int]
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
_PROBE_SECONDS = 1.0
_PROBES_TO_BE_DOWN = 5  # in a row


class Server:
    def __init__(self, url: str, timeout: float, log: Path | None = None, process: ServerProcess | None = None) -> None:
        self.url, self.timeout = url, timeout
        self.log, self._process = log, process
        self._tls = httpx.create_ssl_context()  # slow to make, so the clients share one
        self._idle: list[httpx.AsyncClient] = []

    def __str__(self) -> str:
        return f"the vLLM server at {self.url}"

    async def send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        """One try, with no time limit."""
        async with self._client() as client:
            return await client.request(method, path, json=body)

    async def ask(self, method: str, path: str, body: Any = None, progress: Progress = lambda: 0) -> httpx.Response:
        """One try. The timeout starts anew whenever `progress` changes. The response may have any status."""
        try:
            async with asyncio.timeout(self.timeout) as limit:
                watchers = (self._wait_until_down(), self._extend(limit, progress))
                response = await first([self.send(method, path, body), *watchers])
        except TimeoutError:
            raise await self.failure(f"did not answer {path} within {self.timeout:g} s (vllm.timeout)") from None
        except httpx.RequestError as error:
            raise await self.failure(f"did not answer {path} ({describe(error)})") from None
        if response is None:
            raise await self.failure(f"went down before it answered {path}")
        return response

    async def call(self, path: str, body: Any = None, progress: Progress = lambda: 0) -> Any:
        """A POST that must succeed."""
        response = await self.ask("POST", path, body, progress)
        if response.is_success:
            with suppress(ValueError):
                return response.json() if response.content else None
        raise await self.failure(f"answered {path} with {describe(response)}")

    async def call_plugin(self, call: str, progress: Progress = lambda: 0, **arguments: Any) -> list[dict[str, Any]]:
        """Call the plug-in on each worker, and return their replies."""
        body = {"method": "megatron_grpo", "args": [call, json.dumps(arguments)]}
        replies = (await self.call("/collective_rpc", body, progress))["results"]
        for reply in replies:
            if "error" in reply:
                raise await self.failure(f"failed in the weight sync ({call}): {reply['error']}")
        return replies

    async def wait_until_healthy(self, timeout: float) -> None:
        deadline, warned = time.monotonic() + timeout, False
        while not (response := await self._probe("/health", min(timeout, 5))) or not response.is_success:
            if response and not response.is_server_error:
                raise InputError(f"{self.url} does not look like vLLM: it answered /health with {describe(response)}")
            if self._process and not self._process.running:
                raise await self.failure("never became ready")
            if time.monotonic() > deadline:
                limit = "vllm.start_timeout" if self._process else "check vllm.urls, or raise vllm.start_timeout"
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

    async def failure(self, what: str) -> RunError:
        if self._process:
            for _ in range(10):  # a dying server drops its connections before it has logged why
                if not self._process.running:
                    what = f"has ended: it {what}"
                    break
                await asyncio.sleep(0.1)
        return RunError(f"{self} {what}{log_tail(self.log) if self.log else ''}")

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _wait_until_down(self) -> None:
        """When its engine dies, vLLM stops listening, but holds a control request open for ever."""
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

    async def _probe(self, path: str, timeout: float) -> httpx.Response | None:
        with suppress(TimeoutError, httpx.RequestError):
            async with asyncio.timeout(timeout):
                return await self.send("GET", path)
        return None

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[httpx.AsyncClient]:
        # One client for each request in flight: the work of httpx's own pool grows with the square of its size.
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            yield client
        finally:
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        key = os.environ.get("VLLM_API_KEY")
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            verify=self._tls,
            trust_env=False,  # a cluster's HTTP proxy cannot reach the servers
            limits=httpx.Limits(keepalive_expiry=2),  # well before vLLM closes an idle connection, at 5 s
        )


def describe(outcome: httpx.Response | Exception) -> str:
    if isinstance(outcome, Exception):
        return f"{type(outcome).__name__}: {outcome}".removesuffix(": ")
    return f"HTTP {outcome.status_code}: {outcome.text[:500]}".removesuffix(": ")
