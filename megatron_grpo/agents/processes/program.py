"""The user's tools, environment or agent function, as its own process calls them. Results are plain data."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from megatron_grpo.agents.limits import Unfinished, blame_policy
from megatron_grpo.agents.processes.generators import Generators
from megatron_grpo.agents.processes.observations import to_content, to_messages
from megatron_grpo.agents.results import Result, numbers_in, read_result
from megatron_grpo.chat.image_parts import (
    IMAGES,
    joined,
    openai_part,
    with_image_parts,
    with_images,
    with_parts,
    with_pictures,
)
from megatron_grpo.config.secrets import with_secrets
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.records import Message, Occasion, Prompt, as_messages
from megatron_grpo.rewards.workers.snapshots import pickled_copy, take_snapshot
from megatron_grpo.usercode.failures import FAILURES, MisuseError, hide_secrets
from megatron_grpo.usercode.importing import Signature, load_function
from megatron_grpo.usercode.keeper import ending_forked_children


@dataclass(frozen=True)
class Description:
    tools: list[dict[str, Any]]  # their schemas
    gives_reward: bool
    reads_text: bool  # SkyRL-gym's environments take each reply as it is
    columns: list[str]  # that it cannot do without


class ToolResult(NamedTuple):
    text: str  # or what the tool raised
    has_failed: bool = False
    items: bytes | None = None  # a list, pickled: TRL gives rewards that, and not its text
    images: tuple[Image, ...] = ()  # one for each mark in `text`


class _Settings(dict[str, Any]):
    """SkyRL-gym's environments read their config both by key and by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"agent.environment_kwargs has no {name!r}")
        return _Settings(self[name]) if isinstance(self[name], dict) else self[name]


class Program:
    """The methods without an underscore are those that the trainer asks for."""

    def __init__(self, config: AgentConfig, generators: Generators) -> None:
        self._config, self._generators = config, generators
        with generators.finding():
            loaded = {key: _load(key, path) for key, path in config.import_paths.items()}
        self._function, self._factory = loaded.pop("agent.function", None), loaded.pop("agent.environment", None)
        self._functions = list(loaded.values())
        methods = {name for name in ("init", "step", "reset") if hasattr(self._factory, name)}
        self._reads_text = methods == {"init", "step"}
        self._environment: Any = None
        self._step_rewards: list[Any] = []
        self._loop = asyncio.Runner()  # one for all calls: async clients are bound to theirs

    def describe(self) -> Description:
        if self._function:
            kwargs, signature = with_secrets(self._config.function_kwargs), Signature(self._function)
            if not signature.takes_any and (unknown := [name for name in kwargs if name not in signature.named]):
                raise MisuseError(f"agent.function_kwargs has {unknown[0]!r}, which the function does not take")
            given = ("base_url", "api_key", "model", *Occasion._fields, *kwargs)
            return Description([], True, False, _required(self._function, *given))
        if self._reads_text:
            if self._functions:
                raise MisuseError("a SkyRL-gym environment runs its own tools; remove agent.tools")
            return Description([], True, True, [])
        columns = []
        if self._factory:
            self._environment = self._factory(**self._kwargs())
            if not callable(getattr(self._environment, "reset", None)):
                raise MisuseError(
                    "agent.environment needs the method reset, as in TRL, or init and step, as in SkyRL-gym"
                )
            columns = _required(self._environment.reset, *Occasion._fields)
        schemas = list(map(_schema, self._tools().values()))
        return Description(schemas, hasattr(self._environment, "get_reward"), False, columns)

    def run(self, seed: int, occasion: Occasion, prompt: Prompt, endpoint: dict[str, str]) -> Result | str | Unfinished:
        assert self._function
        self._generators.seed(seed)
        arguments = _arguments(self._function, occasion, prompt, partial(with_parts, part_for=openai_part))
        arguments |= with_secrets(self._config.function_kwargs)
        try:
            return read_result(self._call_with_named(self._function, arguments | endpoint))
        except Exception as error:
            if unfinished := blame_policy(error):
                return unfinished
            raise

    def begin(self, seed: int, occasion: Occasion, prompt: Prompt, messages: list[Message]) -> list[Message]:
        """The messages that the model first sees. All the environments of a group draw the same task."""
        self._generators.seed(occasion.seed if self._factory else seed)
        self._environment, self._step_rewards = None, []
        if not self._factory:
            return messages
        if self._reads_text:
            usual = {"max_turns": self._config.max_turns, "seed": occasion.seed}
            extras = dict(with_pictures(prompt.columns)) | {
                key: each for key, each in usual.items() if prompt.columns.get(key) is None
            }
            arguments = {"env_config": _Settings(self._kwargs()), "extras": extras}
            self._environment = self._call_with_named(self._factory, arguments)
            shown = with_pictures(list(map(with_image_parts, messages)))
            return to_messages(self._call(self._environment.init, shown)[0], "init")
        self._environment = self._factory(**self._kwargs())
        reset = self._environment.reset
        if (
            observation := self._call_with_named(reset, _arguments(reset, occasion, prompt, with_image_parts))
        ) is not None:
            users = [message for message in messages if message["role"] == "user"] or messages
            users[-1] |= joined([users[-1], to_content(observation)])
        return messages

    def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            with ending_forked_children():
                result = self._call(self._tools()[name], **arguments)
                shown = to_content(result)
        except FAILURES as error:
            return ToolResult(f"{type(error).__name__}: {hide_secrets(str(error)):.2000}", has_failed=True)
        items = pickled_copy(result) if isinstance(result, list) and IMAGES not in shown else None
        return ToolResult(shown["content"], items=items, images=shown.get(IMAGES, ()))

    def step(self, text: str) -> tuple[str, list[Message], bool]:
        """The reply as the environment wants it kept, what it answers, and whether the episode is over."""
        result = self._call(self._environment.step, text)
        if not isinstance(result, Mapping) or not result.keys() >= {"observations", "reward", "done"}:
            raise MisuseError(f"step returned {result!r:.60}, not a mapping with observations, reward and done")
        self._step_rewards.append(result["reward"])
        kept = result.get("postprocessed_action")
        return text if kept is None else str(kept), to_messages(result["observations"], "step"), bool(result["done"])

    def finish(self, wants_snapshot: bool) -> tuple[Result | str, bytes | None]:
        environment = self._environment
        if not self._reads_text:
            result = read_result(self._call(environment.get_reward) if hasattr(environment, "get_reward") else None)
        elif isinstance(result := read_result({"turns": self._step_rewards}), Result):
            result = replace(result, metrics=numbers_in(self._call(getattr(environment, "get_metrics", dict))))
        return result, take_snapshot(environment) if wants_snapshot and self._factory else None

    def close(self) -> None:
        """Close the environment, however the episode ended."""
        environment, self._environment = self._environment, None
        if _is_closer(getattr(environment, "close", None)):
            self._call(environment.close)

    def _kwargs(self) -> dict[str, Any]:
        return with_secrets(self._config.environment_kwargs)  # a new copy each time

    def _tools(self) -> dict[str, Callable[..., Any]]:
        # From the class, as looking at the instance would evaluate its properties.
        members = inspect.getmembers(type(self._environment), inspect.isfunction)
        names = [name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        names = [name for name in names if name != "close" or not _is_closer(self._environment.close)]
        tools: dict[str, Callable[..., Any]] = {}
        for tool in (*self._functions, *(getattr(self._environment, name) for name in names)):
            if not hasattr(tool, "__name__") or inspect.isclass(tool):
                raise MisuseError(f"a tool must be a function, unlike {tool!r:.80}")
            if tool.__name__ in tools:
                raise MisuseError(f"two tools are named {tool.__name__}")
            tools[tool.__name__] = tool
        return tools

    def _call_with_named(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if not (signature := Signature(function)).takes_any:
            arguments = {name: value for name, value in arguments.items() if name in signature.named}
        return self._call(function, **arguments)

    def _call(self, function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> Any:
        """A plain function may start an event loop of its own, and so must not run inside one."""
        result = function(*positional, **keywords)
        if not inspect.isawaitable(result):
            return result
        loop = self._loop.get_loop()
        task = asyncio.ensure_future(result, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # if it was interrupted


def _load(key: str, path: str) -> Callable[..., Any]:
    try:
        return load_function(path)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # here, so that only one process has the memory that it takes

    try:
        return dict(json.loads(json.dumps(get_json_schema(tool))))
    except Exception as error:
        raise MisuseError(f"the tool {tool.__name__} needs type hints and a docstring with Args: {error}") from None


def _required(function: Callable[..., Any], *given: str) -> list[str]:
    return [name for name in Signature(function).required if name not in ("prompt", *given)]


def _arguments(
    function: Callable[..., Any], occasion: Occasion, prompt: Prompt, to_parts: Callable[[Message], Message]
) -> dict[str, Any]:
    """The row, and what the function names of the occasion. A column of such a name comes first.

    A prompt with images is always a list of messages, each of which `to_parts` has been given.
    """
    named = Signature(function).named
    facts = {name: each for name, each in occasion._asdict().items() if name in named}
    unclaimed = {name: each for name, each in facts.items() if prompt.columns.get(name) is None}
    arguments = {**prompt.columns, **unclaimed, "prompt": prompt.content}
    if not prompt.images:
        return arguments
    messages = with_images(as_messages(prompt.content), prompt.images)
    return dict(with_pictures(arguments | {"prompt": list(map(to_parts, messages))}))


def _is_closer(close: Any) -> bool:
    """Whether `close` ends the environment. One that needs an argument, as in `close(door)`, is a tool."""
    return callable(close) and not (inspect.ismethod(close) and _required(close))
