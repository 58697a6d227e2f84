"""The OpenAI-compatible server that a user's agent talks to. It runs on the engine's loop, and binds to loopback."""

import asyncio
import logging
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from aiohttp import web

from megatron_grpo.agents.conversation.dialogue import ConversationError
from megatron_grpo.agents.endpoint.caller import Caller
from megatron_grpo.agents.endpoint.openai_format import RequestError, events
from megatron_grpo.agents.limits import LimitError

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 << 20
MAX_BRACKETS = 500_000  # each may open a value, and millions of those would hold up the other episodes for seconds


class Endpoint:
    def __init__(self, model_path: str, warns: bool) -> None:
        # Clients take what comes before a slash or a colon for a provider.
        self._model = re.sub(r"[^\w.-]", "-", PurePath(model_path).name, flags=re.ASCII) or "model"
        self._warns = warns
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._server: asyncio.Task[None] | None = None
        self._callers: dict[str, Caller] = {}  # by key
        self._overridden: set[str] = set()

    @contextmanager
    def admitting(self, caller: Caller) -> Iterator[dict[str, str]]:
        """Yields the arguments with which an agent reaches the endpoint. Their key is valid only in the block."""
        self._server = self._server or asyncio.create_task(self._serve())
        key = f"sk-{secrets.token_hex(24)}"
        self._callers[key] = caller
        try:
            base_url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
            yield {"base_url": base_url, "api_key": key, "model": self._model}
        finally:
            del self._callers[key]
            caller.hang_up()

    def close(self) -> None:
        """Call it after closing the engine, which cancels the server along with the rest of its loop."""
        self._listener.close()

    async def _serve(self) -> None:
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener, backlog=4096).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self._route(request)
        response.force_close()  # agents seldom close their clients, and each open connection holds a descriptor
        return response

    async def _route(self, request: web.Request) -> web.Response:
        caller = self._callers.get(request.headers.get("Authorization", "").rpartition(" ")[2])
        if not caller:
            return _error(401, "invalid_api_key", "the API key is not that of a running episode")
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": self._model, "object": "model", "created": 0, "owned_by": "megatron-grpo"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _error(404, "unknown_url", "only POST /v1/chat/completions and GET /v1/models are served")
        try:
            return await self._complete(caller, request)
        except web.HTTPRequestEntityTooLarge:  # the policy may have had a tool print that much
            refusal = caller.dialogue.refuse_length(f"far more, as a request may have {MAX_REQUEST_BYTES >> 20} MiB")
            return _error(413, "request_too_large", str(refusal))
        except RequestError as error:
            return _error(400, "invalid_value", str(error), error.field)
        except ConversationError as error:
            return _error(400, "invalid_value", str(error), "messages")
        except LimitError as error:
            return _error(400, error.code, str(error), "messages")
        except Exception as error:
            caller.fail(error)
            return _error(500, "server_error", f"the episode cannot go on: {error}")

    async def _complete(self, caller: Caller, http: web.Request) -> web.Response:
        body = await http.read()
        if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
            raise caller.dialogue.refuse_length(f"far more, as a request may have {MAX_BRACKETS:,} opening brackets")
        request = caller.reader.read(body)
        self._say_once(request.overridden(caller.dialogue.opening.sampling))
        answer = await caller.complete(request, body, is_retry=http.headers.get("X-Stainless-Retry-Count", "0") != "0")
        if request.stream:
            return web.Response(text="".join(events(request, answer)), content_type="text/event-stream")
        return web.json_response(answer)

    def _say_once(self, overridden: set[str]) -> None:
        if self._warns and (new := sorted(overridden - self._overridden)):
            logger.warning(
                "the agent's %s: overridden, as the update is unbiased only for samples drawn with the run's settings",
                ", ".join(f"{name:.40}" for name in new),
            )
        self._overridden |= overridden


def _error(status: int, code: str, message: str, field: str | None = None) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": field, "code": code}}
    return web.json_response(body, status=status, headers={"X-Should-Retry": "false"})
