"""One episode of a user's agent, as the endpoint sees it: its retries, its silences and its end."""

import asyncio
import secrets
import time
from collections import Counter
from typing import Any

from megatron_grpo.agents.conversation.context import Context
from megatron_grpo.agents.conversation.dialogue import ConversationError, Dialogue, Turn
from megatron_grpo.agents.conversation.fitting import fit_roles, with_role_renamed
from megatron_grpo.agents.conversation.history import TooLongError
from megatron_grpo.agents.endpoint.api import Api, Json
from megatron_grpo.agents.endpoint.request import ChatRequest
from megatron_grpo.agents.limits import LimitError
from megatron_grpo.agents.processes.host import AgentError
from megatron_grpo.chat.image_parts import images_in
from megatron_grpo.records import Message

_SPARE_ATTEMPTS = 8  # beyond the calls that may be running at once


class Caller:
    def __init__(self, dialogue: Dialogue, model: str) -> None:
        self.dialogue, self._model = dialogue, model
        self._apis: dict[type[Api], Api] = {}
        self._running: set[asyncio.Task[Any]] = set()
        self._answers: dict[int, Json] = {}  # the latest, by the hash of the request
        self._refused: set[int] = set()  # for a limit
        self._abandoned: Counter[int] = Counter()
        self._abandoned_in_a_row = 0
        self._silent_since, self._silence = time.monotonic(), 0.0
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._has_ended = False

    def api(self, kind: type[Api]) -> Api:
        if kind not in self._apis:
            self._apis[kind] = kind()
        return self._apis[kind]

    async def complete(self, api: Api, request: ChatRequest, body: bytes, is_retry: bool) -> Json:
        """A client that gives up closes its connection, which cancels this. If we had answered just before, its retry
        gets that answer again."""
        key, task = hash((api, body)), asyncio.current_task()
        assert task
        if self._has_ended:
            raise ConversationError("the episode has ended")
        if not is_retry:
            del self._abandoned[key]
        elif self._abandoned[key]:
            self._abandoned[key] -= 1
        elif key in self._answers:
            return self._answers[key]
        if not self._running:
            self._silence += time.monotonic() - self._silent_since
        self._running.add(task)
        was_refused, reply_id = key in self._refused, api.id_prefix + secrets.token_hex(12)
        try:
            turns = await self._call(request, reply_id)
            self._silence = self._abandoned_in_a_row = 0
        except asyncio.CancelledError:
            self._note_abandoned(key)
            raise
        except LimitError as error:
            self._refused.add(key)
            if was_refused:  # its client retries every error, and would go on until the timeout
                self.fail(error)
            raise
        finally:
            self._running.remove(task)
            self._silent_since = time.monotonic()
        self._answers[key] = api.answer(request, turns, reply_id)
        return self._answers[key]

    async def count_tokens(self, request: ChatRequest) -> int:
        """With every reply tokenized anew, and at no cost in turns."""
        chat = self.dialogue.chat
        await self.dialogue.add_images(images_in(request.conversation))
        try:
            context = Context(chat.history, chat.max_tokens, self.dialogue.album)
            return len(context.encode([*fit_roles(self._messages(request), chat.history)], request.tools))
        except ValueError as error:
            raise ConversationError(str(error)) from error
        except TooLongError:
            raise self.dialogue.refuse_length("far more") from None

    async def watch(self, seconds: float) -> None:
        """Return once the agent has spent `seconds` since its last answer, or raise what has ended the episode.

        Its waits for the model do not count, so a busy engine fails no episode.
        """
        while not self._failure.done():
            left = seconds - self._silence - (0 if self._running else time.monotonic() - self._silent_since)
            if left <= 0:
                return
            await asyncio.wait([self._failure], timeout=max(left, 0.05))
        raise self._failure.result()

    def fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def hang_up(self) -> None:
        """Cancel the calls that are still running. The agent never saw their answers, so they are not trained on."""
        self._has_ended = True
        for task in self._running:
            task.cancel()

    def _note_abandoned(self, key: int) -> None:
        """Such calls cost neither turns nor time, so nothing else would end an agent that gives up on every one."""
        self._abandoned[key] += 1
        self._abandoned_in_a_row += 1
        if (count := self._abandoned_in_a_row) >= self.dialogue.chat.max_turns + _SPARE_ATTEMPTS:
            self.fail(AgentError(f"it abandoned {count} calls in a row; give its client a longer timeout"))

    def _messages(self, request: ChatRequest) -> list[Message]:
        chat, messages, tools = self.dialogue.chat, request.conversation, request.tools
        if "developer" not in chat.codec.template.source(tools):  # OpenAI's clients send it in place of `system`
            messages = with_role_renamed(messages, "developer", "system")
        if tools:
            if not chat.history.shows_tools:
                raise ConversationError("the model's chat template leaves the tools out; describe them in a message")
            chat.check_tool_use(tools)
        return request.with_format(chat.codec.template.messages(messages))

    async def _call(self, request: ChatRequest, reply_id: str) -> list[Turn]:
        return await self.dialogue.call(
            self._messages(request),
            request.tools,
            callable_tools=request.tools if request.may_call_tools else None,
            samples=request.n or 1,
            max_new_tokens=request.max_completion_tokens or request.max_tokens,
            stop=request.stops,
            role=request.role(self._model),
            reply_id=reply_id,
        )
