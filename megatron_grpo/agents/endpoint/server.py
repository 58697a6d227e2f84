"""The server that a user's agent talks to. It runs on the engine's loop, and binds to loopback."""

import asyncio
import logging
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from aiohttp import web

from megatron_grpo.agents.conversation.dialogue import ConversationError
from megatron_grpo.agents.endpoint.anthropic_messages import AnthropicMessages, refuse_prefill
from megatron_grpo.agents.endpoint.api import Api
from megatron_grpo.agents.endpoint.caller import Caller
from megatron_grpo.agents.endpoint.chat_completions import ChatCompletions
from megatron_grpo.agents.endpoint.request import RequestError
from megatron_grpo.agents.endpoint.responses import Responses
from megatron_grpo.agents.limits import LimitError

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 << 20
MAX_BYTES_WITH_IMAGES = 128 << 20  # each request repeats those of the earlier turns
MAX_BRACKETS = 500_000  # each may open a value, and millions of those would hold up the other episodes for seconds
_COUNT_TOKENS = "/v1/messages/count_tokens"
_APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
    _COUNT_TOKENS: AnthropicMessages,
}


class Endpoint:
    def __init__(self, model_path: str, warns: bool, takes_images: bool = False) -> None:
        # Clients take what comes before a slash or a colon for a provider.
        self.model = re.sub(r"[^\w.-]", "-", PurePath(model_path).name, flags=re.ASCII) or "model"
        self._warns, self._max_bytes = warns, MAX_BYTES_WITH_IMAGES if takes_images else MAX_REQUEST_BYTES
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
            yield {"base_url": base_url, "api_key": key, "model": self.model}
        finally:
            del self._callers[key]
            caller.hang_up()

    def close(self) -> None:
        """Call it after closing the engine, which cancels the server along with the rest of its loop."""
        self._listener.close()

    async def _serve(self) -> None:
        application = web.Application(client_max_size=self._max_bytes)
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

    async def _route(self, http: web.Request) -> web.Response:
        path = re.sub(r"^/v1/v1/", "/v1/", http.path)  # Anthropic's client adds one to the base URL
        api = _APIS.get(path) or (AnthropicMessages if "anthropic-version" in http.headers else ChatCompletions)
        keys = http.headers.get("X-Api-Key", ""), http.headers.get("Authorization", "").rpartition(" ")[2]
        if not (caller := self._callers.get(keys[0]) or self._callers.get(keys[1])):
            return _error(api, 401, "invalid_api_key", "the API key is not that of a running episode")
        if (http.method, path) == ("GET", "/v1/models"):
            model = {"id": self.model, "object": "model", "created": 0, "owned_by": "megatron-grpo"}
            return web.json_response({"object": "list", "data": [model], "has_more": False})
        if http.method != "POST" or path not in _APIS:
            return _error(api, 404, "unknown_url", f"only POST {', '.join(_APIS)} and GET /v1/models are served")
        try:
            return await self._complete(caller, caller.api(api), http, only_counts=path == _COUNT_TOKENS)
        except web.HTTPRequestEntityTooLarge:  # the policy may have had a tool print that much
            refusal = caller.dialogue.refuse_length(f"far more, as a request may have {self._max_bytes >> 20} MiB")
            return _error(api, 413, "request_too_large", str(refusal))
        except RequestError as error:
            return _error(api, 400, "invalid_value", str(error), error.field)
        except ConversationError as error:
            return _error(api, 400, "invalid_value", str(error), api.messages_field)
        except LimitError as error:
            return _error(api, 400, error.code, str(error), api.messages_field)
        except Exception as error:
            caller.fail(error)
            return _error(api, 500, "server_error", f"the episode cannot go on: {error}")

    async def _complete(self, caller: Caller, api: Api, http: web.Request, only_counts: bool) -> web.Response:
        body = await http.read()
        if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
            raise caller.dialogue.refuse_length(f"far more, as a request may have {MAX_BRACKETS:,} opening brackets")
        request = api.read(body)
        if only_counts:
            return web.json_response({"input_tokens": await caller.count_tokens(request)})
        if isinstance(api, AnthropicMessages):
            refuse_prefill(request)
        self._say_once(request.overridden(caller.dialogue.opening.sampling))
        is_retry = http.headers.get("X-Stainless-Retry-Count", "0") != "0"
        answer = await caller.complete(api, request, body, is_retry)
        if request.stream:
            return web.Response(text="".join(api.events(request, answer)), content_type="text/event-stream")
        return web.json_response(answer)

    def _say_once(self, overridden: set[str]) -> None:
        if self._warns and (new := sorted(overridden - self._overridden)):
            logger.warning(
                "the agent's %s: overridden, as the update is unbiased only for samples drawn with the run's settings",
                ", ".join(f"{name:.40}" for name in new),
            )
        self._overridden |= overridden


def _error(api: type[Api], status: int, code: str, message: str, field: str | None = None) -> web.Response:
    body = api.error(status, code, message, field)
    return web.json_response(body, status=status, headers={"X-Should-Retry": "false"})
