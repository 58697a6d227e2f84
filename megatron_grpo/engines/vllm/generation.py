"""Spread groups over servers, and accept only finished completions from the current weights."""

import asyncio
import math
import resource
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from megatron_grpo.engines.vllm.loop import together
from megatron_grpo.engines.vllm.server import Server, describe
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Completion, Request, Sampling

ROUTE = "/inference/v1/generate"
RETRY_DELAYS = (0.5, 2.0, 5.0)
_NOT_FINITE = -9999.0  # vLLM's stand-in for NaN and −inf
_MIN_TEMPERATURE = 0.01  # vLLM raises lower ones to this, with only a warning


@dataclass(frozen=True)
class Weights:
    version: int
    run: str  # tells this run's weights from those of another, or of an earlier start, with the same version

    @property
    def label(self) -> str:
        return f"{self.version}-{self.run}"


class _UnusableError(Exception):
    """This try failed, and another may not."""


class _Lane:
    """A server's share of one generation."""

    def __init__(self, server: Server, limit: int) -> None:
        self.server = server
        self.slots = asyncio.Semaphore(limit)
        self.assigned = 0  # completions that are in flight or wait for a slot
        self.last_progress = time.monotonic()


class Generation:
    """One call of `Engine.generate`.

    Each completion is a request of its own, because vLLM cannot take a seed for each. A group stays on one server,
    whose prefix cache then shares its prompt. The next group goes to the least busy server as soon as one has room,
    so a slow server gets fewer.
    """

    def __init__(self, servers: Sequence[Server], limit: int, sampling: Sampling, weights: Weights) -> None:
        check_temperature(sampling.temperature)
        self._lanes = [_Lane(server, limit) for server in servers]
        self._limit, self._sampling, self._weights = limit, sampling, weights
        self._room = asyncio.Event()
        self._turn = asyncio.Lock()  # groups pick their servers in order

    async def run(self, requests: Sequence[Request]) -> list[list[Completion]]:
        finished = asyncio.Event()

        async def complete_all() -> list[list[Completion]]:
            groups = await together(map(self._complete_group, requests))
            finished.set()
            return groups

        work: list[Any] = [complete_all(), *(self._watch(lane, finished) for lane in self._lanes)]
        return (await together(work))[0]

    async def _complete_group(self, request: Request) -> list[Completion]:
        async with self._turn:
            while (lane := min(self._lanes, key=lambda lane: lane.assigned)).assigned >= self._limit:
                self._room.clear()
                await self._room.wait()
            lane.assigned += len(request.seeds)
        return await together(self._complete(lane, request, index) for index in range(len(request.seeds)))

    async def _complete(self, lane: _Lane, request: Request, index: int) -> Completion:
        sample = f"sample {index} of {request.label}"
        body = {"token_ids": request.prompt_ids, "sampling_params": _parameters(self._sampling, request.seeds[index])}
        async with lane.slots:
            for delay in (*RETRY_DELAYS, None):
                try:
                    completion = await self._try(lane.server, body, sample)
                    break
                except _UnusableError as cause:
                    if delay is None:
                        tries = len(RETRY_DELAYS) + 1
                        raise await lane.server.failure(f"failed {sample} in {tries} tries: {cause}") from None
                    await asyncio.sleep(delay)
        heartbeat.beat()
        lane.assigned -= 1
        lane.last_progress = time.monotonic()
        self._room.set()
        return completion

    async def _try(self, server: Server, body: dict[str, Any], sample: str) -> Completion:
        try:
            response = await server.send("POST", ROUTE, body)
        except httpx.RequestError as error:
            raise _UnusableError(describe(error)) from None
        if response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise _UnusableError(describe(response))
        if not response.is_success:
            raise RunError(f"{server} refused {sample}: {describe(response)}")
        try:
            return self._read(response.json()["choices"][0], f"{server}, for {sample},")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _UnusableError(f"the answer is not a completion ({describe(response)})") from None

    def _read(self, choice: dict[str, Any], source: str) -> Completion:
        ids, reason = choice["token_ids"], choice["finish_reason"]
        if reason not in ("stop", "length"):
            raise _UnusableError(f"its finish reason was {reason}")
        labels = sorted({span["version"] for span in choice.get("weight_versions") or ()})
        if labels != [self._weights.label]:
            raise _UnusableError(
                f"it sampled from weights {labels}, not {self._weights.label}; "
                "was it restarted, or is another run using it?"
            )
        finished = ids[-1] in self._sampling.stop_ids if reason == "stop" else len(ids) == self._sampling.max_new_tokens
        if not finished:
            raise RunError(f"{source} ended early: {len(ids)} tokens and no stop token, with finish reason {reason}")
        logprobs = [entry and entry.get("logprob") for entry in (choice.get("logprobs") or {}).get("content") or ()]
        if len(logprobs) != len(ids):
            raise RunError(f"{source} gave {len(logprobs)} log-probs for {len(ids)} tokens")
        for position, value in enumerate(logprobs):
            if value is None or not math.isfinite(value) or value <= _NOT_FINITE:
                raise RunError(f"{source} gave no finite log-prob for token {position}; have the weights diverged?")
        return Completion(ids, logprobs, reason, self._weights.version)

    async def _watch(self, lane: _Lane, finished: asyncio.Event) -> None:
        """Raise if the server stalls. A limit on each request would have to guess how long a completion can take."""
        server, tokens = lane.server, None
        interval = min(server.timeout / 4, 5.0)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await finished.wait()
                return
            if not lane.assigned:
                lane.last_progress = time.monotonic()
            elif time.monotonic() - lane.last_progress > interval:
                count = await server.tokens_processed(interval)
                if count is not None:
                    if tokens is not None and count != tokens:
                        heartbeat.beat()
                        lane.last_progress = time.monotonic()
                    tokens = count
                if time.monotonic() - lane.last_progress > server.timeout:
                    raise await server.failure(f"produced no token for {server.timeout:g} s (vllm.timeout)")


def check_temperature(temperature: float) -> None:
    if 0 < temperature < _MIN_TEMPERATURE:
        raise InputError(f"vLLM cannot sample at temperature {temperature:g}; its least is {_MIN_TEMPERATURE}")


def allow_connections(count: int) -> None:
    """Each request in flight holds a socket, and the usual soft limit on open files is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + 512  # the rest of the process has files too
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise InputError(
            f"{count} requests in flight need more than the {hard} open files allowed; lower vllm.max_requests"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _parameters(sampling: Sampling, seed: int) -> dict[str, Any]:
    # Everything that a generation_config.json can set is spelled out, so an attached server's defaults never apply.
    return {
        "seed": seed,
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,  # stop on our ids alone
        "stop_token_ids": sorted(sampling.stop_ids),
        "logprobs": 0,  # of the sampled token only
        "detokenize": False,
    }
