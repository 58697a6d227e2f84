"""See each request through: hold it during a sync, ask again after a fault, and move it off a server that is lost."""

import asyncio
import time
from collections import Counter
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from megatron_grpo.engines.base import SampleError
from megatron_grpo.engines.loop import together
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.images import Features, ImageSender
from megatron_grpo.engines.vllm.protocol import ROUTE, UnusableError, WeightVersion, read_completion, request_body
from megatron_grpo.engines.vllm.server import HttpReply, NoReplyError, Server, ServerLostError
from megatron_grpo.engines.vllm.slots import RequestSlots
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.images import token_keys
from megatron_grpo.models import Architecture
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Completion, Request

RETRY_DELAYS = (0.5, 2.0, 5.0)
_SERVERS_TRIED = 2  # a request may be what brings its server down, so it does not go round them all


class _RequestFailedError(ServerLostError):
    """The server fails one request, and answers others."""


class Generation:
    """Samples from a fleet. Apart from `weights`, it is used only on the engine's loop."""

    def __init__(
        self,
        fleet: Fleet,
        slots: RequestSlots,
        routed: Architecture | None,
        adapter: str | None,
        images: ImageSender | None,
    ) -> None:
        self.weights: WeightVersion | None = None  # None while the servers hold nothing to sample from
        self._fleet, self._slots, self._routed, self._adapter = fleet, slots, routed, adapter
        self._images = images
        self._running = asyncio.Event()
        self._running.set()
        self._pauses = 0
        self._in_flight: Counter[Server] = Counter()
        self._answered: Counter[Server] = Counter()
        self._last_progress: dict[Server, float] = {}

    async def sample(self, request: Request) -> Completion:
        tried, keys = 0, request.prompt_ids
        if request.images:
            keys = abs(token_keys(keys, request.images)).tolist()
        while tried < _SERVERS_TRIED:
            await self._fleet.is_serving.wait()
            async with self._slots.take(keys) as server:
                if server:
                    tried += 1
                    try:
                        return await server.unless_lost(self.complete(server, request))
                    except _RequestFailedError as error:
                        raise SampleError(str(error).splitlines()[0]) from None
                    except ServerLostError as error:
                        self._fleet.lose(server, cause := str(error))
                self._fleet.require_one()
        raise SampleError(f"{request.label} was on {_SERVERS_TRIED} servers that were lost: {cause.splitlines()[0]}")

    async def complete(self, server: Server, request: Request) -> Completion:
        """Sample from this server, without waiting for a slot."""
        if not self._in_flight[server]:
            self._last_progress[server] = time.monotonic()
        self._in_flight[server] += 1
        try:
            completion = await self._ask_until_usable(server, request)
        finally:
            self._in_flight[server] -= 1
        self._answered[server] += 1
        self._note_progress(server)
        return completion

    async def pause(self) -> None:
        self._running.clear()
        self._pauses += 1
        if self._images:
            self._images.forget()

    async def unpause(self) -> None:
        self._last_progress = dict.fromkeys(self._last_progress, time.monotonic())
        self._running.set()

    async def watch(self) -> None:
        """Lose each server that stalls. A limit on each request would have to guess how long a completion can take."""
        await together(map(self._watch, self._fleet.servers))

    async def _ask_until_usable(self, server: Server, request: Request) -> Completion:
        delays, answered = list(RETRY_DELAYS), None
        while True:
            try:
                return await self._ask(server, request, is_retry=answered is not None)
            except (UnusableError, NoReplyError) as cause:
                answered = self._answered[server] if answered is None else answered
                if not delays:
                    is_alone = isinstance(cause, UnusableError) and self._answered[server] > answered
                    what = f"failed {request.label} in {len(RETRY_DELAYS) + 1} tries: {cause}"
                    raise await server.failure(what, _RequestFailedError if is_alone else ServerLostError) from None
                await asyncio.sleep(delays.pop(0))

    async def _ask(self, server: Server, request: Request, is_retry: bool) -> Completion:
        body = request_body(request, self._adapter)
        if request.images:
            body["features"] = await self._image_features(server, request, is_retry)
        reply, weights = await self._send(server, body)
        return read_completion(reply, request, weights, str(server), self._routed)

    async def _image_features(self, server: Server, request: Request, is_retry: bool) -> Features:
        if not self._images:
            raise InputError(f"{request.label} has an image, and vLLM's servers have no tower; set vllm.images=true")
        if is_retry:
            return await self._images.with_pixels(request)
        # This also leaves the prompt in the server's prefix cache, for the whole group.
        one_token = request_body(replace(request, sampling=replace(request.sampling, max_new_tokens=1)), self._adapter)
        return await self._images.by_name(
            server, request, lambda new: self._send(server, one_token | {"features": new})
        )

    async def _send(self, server: Server, body: dict[str, Any]) -> tuple[HttpReply, WeightVersion]:
        """Return the reply, and the weights that the servers held when the request went out."""
        while True:
            while not self._running.is_set():  # the next pause may have begun before this task woke
                await self._running.wait()
            weights, pauses = self.weights, self._pauses
            if weights is None:
                raise RunError("vLLM cannot generate before a complete load_weights, nor between release and resume")
            reply = await server.send("POST", ROUTE, body)
            raced_a_pause = reply.status == HTTPStatus.SERVICE_UNAVAILABLE and self._pauses != pauses
            if not raced_a_pause:  # such a refusal is no fault, so it uses up no retry
                return reply, weights

    async def _watch(self, server: Server) -> None:
        tokens = None
        while True:
            interval = min(server.timeout / 4, 5.0)
            await asyncio.sleep(max(0.0, min(interval, server.timeout - self._stalled_for(server))))
            if self._stalled_for(server) < interval:
                tokens = None
                continue
            count = await server.tokens_processed(interval)
            if count is not None:
                if tokens is not None and count != tokens:
                    self._note_progress(server)
                tokens = count
            if self._stalled_for(server) >= server.timeout:
                failure = await server.failure(f"produced no token for {server.timeout:g} s (vllm.timeout)")
                self._fleet.lose(server, str(failure))

    def _stalled_for(self, server: Server) -> float:
        is_expected_to_work = self._in_flight[server] and not server.lost_because and self._running.is_set()
        return time.monotonic() - self._last_progress[server] if is_expected_to_work else 0.0

    def _note_progress(self, server: Server) -> None:
        heartbeat.beat()
        self._last_progress[server] = time.monotonic()
