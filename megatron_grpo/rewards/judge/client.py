"""Ask an OpenAI-compatible server for one reply, with retries and a limit on the requests in flight."""

import asyncio
import json
import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property

import aiohttp

from megatron_grpo.config.sections.rewards import JudgeSettings
from megatron_grpo.errors import InputError
from megatron_grpo.records import Message
from megatron_grpo.usercode.failures import MisuseError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds
_PASSING_STATUSES = (408, 409, 429)  # and 500 or above
_WHOLE_ENDINGS = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence")  # of `finish_reason`
_PASSING_ENDINGS = ("abort", "aborted", "error")
_OUTAGE = 3  # requests in a row that used up their retries


class _PassingError(Exception):
    """Another try may work."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class JudgeClient:
    def __init__(self, settings: JudgeSettings, max_requests: int) -> None:
        self._settings, self._slots = settings, asyncio.Semaphore(max_requests)
        self._url = settings.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = _read_key(settings.api_key_env) if settings.api_key_env else None
        self._given_up: list[tuple[float, str]] = []  # when and why, since the last answer

    async def ask(self, messages: list[Message]) -> str:
        """Raises MisuseError with the cause. A request keeps its slot while it pauses, to slow the others too."""
        queued = time.monotonic()
        async with self._slots:
            # Or a server that hangs would hold a step for as long as every queued request takes to time out.
            if len(self._given_up) >= _OUTAGE and self._given_up[-1][0] > queued:
                raise MisuseError(self._given_up[-1][1])
            tries = 0
            while True:
                tries += 1
                try:
                    reply = await self._post(messages)
                except _PassingError as error:
                    if tries > self._settings.retries:
                        cause = f"{error}, on the last of {tries} tries" if tries > 1 else str(error)
                        self._given_up = [*self._given_up[-_OUTAGE:], (time.monotonic(), cause)]
                        raise MisuseError(cause) from None
                    pause = _FIRST_PAUSE * 2 ** (tries - 1) * random.uniform(1, 1.5)
                    await asyncio.sleep(min(max(pause, error.pause), _LONGEST_PAUSE))
                else:
                    self._given_up = []
                    return reply

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at first use, as it needs the running loop. It ends with the worker."""
        return aiohttp.ClientSession(
            # The loop rests between steps, so it would not see a server close a connection that was kept open.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(total=self._settings.timeout),
            trust_env=True,  # for a cluster's proxy
        )

    async def _post(self, messages: list[Message]) -> str:
        fields = {"temperature": 0, **self._settings.request, "model": self._settings.model, "messages": messages}
        body = {name: value for name, value in fields.items() if value is not None}
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise _PassingError(f"{self._url} did not answer in {self._settings.timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise _PassingError(f"cannot reach {self._url}: {self._without_key(str(error))}") from None
        answer = f"{self._url} answered {response.status}: {' '.join(self._without_key(text).split()):.300}"
        if response.status in _PASSING_STATUSES or response.status >= 500:
            raise _PassingError(answer, _asked_pause(response.headers))
        if response.status == 401 and not self._key:
            raise MisuseError(f"{answer}; name the variable that holds its key as api_key_env")
        if response.status != 200:
            raise MisuseError(answer)
        return self._without_key(_read_reply(text, answer, _asked_pause(response.headers)))

    def _without_key(self, text: str) -> str:
        """A server may repeat a key that it refuses. A short one, such as `x`, is a placeholder and no secret."""
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= 8 else text


def _read_reply(text: str, answer: str, pause: float) -> str:
    """`answer` describes the response. A score that an unfinished reply has named need not be its last word."""
    try:
        body = json.loads(text)
        if body.get("error") or body.get("object") == "error" or (choice := body["choices"][0]).get("error"):
            raise _PassingError(answer, pause)
        if (ending := (choice.get("finish_reason") or "").lower()) in _PASSING_ENDINGS:
            raise _PassingError(f"the judge's reply ended with {ending!r}", pause)
        if ending == "length":
            raise MisuseError("the judge's reply was cut off; raise max_tokens under request")
        if ending not in _WHOLE_ENDINGS or choice["message"].get("refusal"):
            raise MisuseError(f"the judge did not give a whole reply: {answer}")
        content = choice["message"].get("content") or ""
        parts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
        return "".join(parts)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise MisuseError(f"{answer}, which is no chat completion") from None


def _asked_pause(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks us to wait. `Retry-After` is a number of them, or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["Retry-After-Ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["Retry-After"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time()
    return 0.0


def _read_key(variable: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"the judge's key is to come from the environment variable {variable}, which is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the environment variable {variable} holds characters that no key has")
    return key
