"""Play one session of an OpenEnv server: with tool calls if it has MCP tools, and otherwise with replies as actions."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import httpx
import openai
from openenv.core.generic_client import GenericEnvClient

from megatron_grpo.agents.limits import UnfinishedError, blame_policy
from megatron_grpo.chat.image_parts import is_encoded
from megatron_grpo.environments.results import as_metrics
from megatron_grpo.records import Message

Content = str | list[Message]  # a list of parts, if it has images

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the classes for which a server takes MCP's actions
_REJECTIONS = ("(code: VALIDATION_ERROR)", "(code: EXECUTION_ERROR)")  # the client's errors have only their text
_LONGEST_PAUSE = 2.0  # seconds between two tries at a full server


def play(
    base_url: str,
    api_key: str,
    model: str,
    prompt: str | list[Message],
    seed: int,
    url: str,
    task_seed: int | None = None,
    reset: dict[str, Any] | None = None,
    fields: list[str] | None = None,
    headers: dict[str, str] | None = None,
    show_images: bool = False,
) -> dict[str, Any]:
    """`reset` has arguments for the server's `reset`, and `fields` are those of an observation that the model sees."""
    try:
        schema = (
            httpx.get(f"{url.rstrip('/')}/schema", headers=headers, timeout=None).raise_for_status().json()["action"]
        )
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise ConnectionError(f"no OpenEnv server answers at {url}: {error}") from None
    arguments = {"seed": seed if task_seed is None else task_seed} | (reset or {})
    with (
        _session(url, headers, arguments) as (session, first),
        openai.OpenAI(base_url=base_url, api_key=api_key, timeout=None) as client,
    ):
        messages = [] if task_seed is not None else [_from_user(prompt)] if isinstance(prompt, str) else prompt
        episode = _Episode(client, model, session, fields, show_images, list(messages))
        try:
            if schema.get("title") in _MCP_ACTIONS:
                episode.call_tools(first)
            else:
                episode.take_actions(first, schema)
        except openai.APIStatusError as error:
            if not blame_policy(error):  # at a limit, the steps so far still count
                raise
    # Many games give 0 until the end. Were that the score, stalling would beat a loss.
    if not any(episode.rewards.values()) and not episode.is_done:
        raise UnfinishedError("the model stopped before the environment gave a reward")
    metrics = as_metrics(episode.metadata | {"done": episode.is_done, "rejected_actions": episode.rejected})
    return metrics | {"score": 0.0, "turns": episode.rewards}


class _Session(GenericEnvClient):
    async def _ensure_connected(self) -> None:
        """OpenEnv would replace a lost connection, and so go on in a new session that was never reset."""


@contextmanager
def _session(url: str, headers: dict[str, str] | None, arguments: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The session and its first observation, once the server has room. Only `agent.timeout` limits a wait."""
    pause = 0.05
    while True:
        with _Session(url, headers=headers, message_timeout_s=None).sync() as session:
            try:
                first = session.reset(**arguments)
            except RuntimeError as error:
                if "(code: CAPACITY_REACHED)" not in str(error):
                    raise
            else:
                yield session, first.observation
                return
        _wait_for_a_free_session(pause := min(2 * pause, _LONGEST_PAUSE))


def _wait_for_a_free_session(most_seconds: float) -> None:
    """A timeout names the function in which the episode stood."""
    time.sleep(random.uniform(0, most_seconds))


@dataclass
class _Episode:
    client: openai.OpenAI
    model: str
    session: Any
    fields: list[str] | None
    shows_images: bool
    messages: list[Any]
    rewards: dict[str, float] = field(default_factory=dict)  # by the id of a reply
    metadata: dict[str, Any] = field(default_factory=dict)  # the latest value under each name
    rejected: int = 0
    is_done: bool = False

    def take_actions(self, first: dict[str, Any], schema: dict[str, Any]) -> None:
        properties = {name: value for name, value in schema.get("properties", {}).items() if name != "metadata"}
        names = schema.get("required") or list(properties)
        only = properties[names[0]] if len(names) == 1 else {}
        text_field = names[0] if only.get("type") == "string" and "enum" not in only else None  # choices must be shown
        shown = json.dumps(schema | {"properties": properties}, ensure_ascii=False)
        self._begin(self._shown(first), "" if text_field else f"Reply with one action, as JSON of this schema: {shown}")
        while not self.is_done:
            reply = self.client.chat.completions.create(model=self.model, messages=self.messages)
            (choice,) = reply.choices
            text = (choice.message.content or "").rpartition("</think>")[2].strip()
            action = {text_field: text} if text_field else _json_object_in(text)
            answer = self._reject("the reply has no JSON object") if action is None else self._step(action, reply.id)
            if choice.finish_reason == "length":
                return
            self.messages += [choice.message, _from_user(answer)]

    def call_tools(self, first: dict[str, Any]) -> None:
        listed = self.session.step({"type": "list_tools"}).observation
        if not listed.get("tools"):
            raise RuntimeError(f"the OpenEnv server lists no tools: {listed}")
        tools: list[Any] = [
            {
                "type": "function",
                "function": {
                    "name": tool["name"],
                    "description": tool["description"],
                    "parameters": tool["input_schema"],
                },
            }
            for tool in listed["tools"]
        ]
        self._begin(self._shown(first))
        while True:
            reply = self.client.chat.completions.create(model=self.model, messages=self.messages, tools=tools)
            self.messages.append(reply.choices[0].message)
            if not (calls := self.messages[-1].tool_calls):
                return
            for call in calls:
                arguments = json.loads(call.function.arguments)
                answer = self._step(
                    {"type": "call_tool", "tool_name": call.function.name, "arguments": arguments}, reply.id
                )
                if self.is_done:
                    return
                self.messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})

    def _begin(self, *contents: Content) -> None:
        """They join the prompt's last message, as some templates refuse two of a user's in a row."""
        if self.messages and self.messages[-1]["role"] == "user":
            contents = self.messages.pop()["content"], *contents
        self.messages.append(_from_user(_joined(list(filter(None, contents)), "\n\n")))

    def _step(self, action: dict[str, Any], reply_id: str) -> Content:
        """What the model is told of its action."""
        try:
            result = self.session.step(action)
        except RuntimeError as error:
            if not str(error).endswith(_REJECTIONS):
                raise
            return self._reject(str(error))
        if result.reward is not None:
            self.rewards[reply_id] = self.rewards.get(reply_id, 0.0) + result.reward
        self.is_done = result.done
        self.metadata |= result.metadata or result.observation.get("metadata") or {}
        if not result.observation.keys() >= {"tool_name", "result", "error"}:
            return self._shown(result.observation)
        if failure := result.observation["error"]:
            return self._reject(failure["message"])
        return self._tool_result(result.observation["result"])

    def _reject(self, cause: str) -> str:
        self.rejected += 1
        return f"Error: {cause:.2000}"

    def _shown(self, observation: dict[str, Any]) -> Content:
        """`metadata` may give the answer away, so it is shown only where it is all that there is."""
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        shown = shown or observation.get("metadata") or {}
        if self.fields:
            if missing := set(self.fields) - observation.keys():
                raise ValueError(f"fields: an observation has {', '.join(observation)}, but no {', '.join(missing)}")
            shown = {name: observation[name] for name in self.fields}
        images = {name: _image(value) for name, value in shown.items() if self.shows_images and is_encoded(value)}
        shown = {name: value for name, value in shown.items() if name not in images}
        is_plain = len(shown) < 2 and all(isinstance(value, str) for value in shown.values())
        return _joined([*images.values(), "".join(shown.values()) if is_plain else _as_text(shown)], "")

    def _tool_result(self, result: Any) -> Content:
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return _as_text(result)
        contents = [
            _image(part["data"])
            if self.shows_images and part.get("type") == "image"
            else part.get("text", f"[{part.get('type')}]")
            for part in result["content"]
        ]
        return _joined(contents, "\n")


def _from_user(content: Content) -> Message:
    return {"role": "user", "content": content}


def _image(encoded: str) -> Content:
    url = encoded if encoded.startswith("data:") else f"data:image/*;base64,{encoded}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def _joined(contents: list[Content], separator: str) -> Content:
    pieces = [piece for content in contents for piece in (separator, content)][1:]
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    parts = ([{"type": "text", "text": piece}] if isinstance(piece, str) else piece for piece in pieces)
    return list(chain.from_iterable(parts))


def _json_object_in(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
    except (ValueError, RecursionError):
        return None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
