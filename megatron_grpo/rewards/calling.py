"""Call one reward function on one group, in TRL's way or verl's, and check what it returns."""

import asyncio
import inspect
import math
import pickle
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_grpo.config.base import did_you_mean
from megatron_grpo.config.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import MAX_REWARD, Message, Prompt
from megatron_grpo.rewards.gold import GOLD_COLUMNS
from megatron_grpo.rewards.registry import BUILT_INS, load_reward
from megatron_grpo.rewards.snapshots import Environments
from megatron_grpo.user_code import FAILURES, MisuseError, describe_error, ending_forked_children

Outcome = float | str | None  # a score, the cause of a failure, or no opinion

_VERL_COLUMNS = ("data_source", "ground_truth", "extra_info")
_LARGE_BYTES = 16 << 10


@dataclass(frozen=True)
class GroupInput:
    prompt: Prompt
    texts: list[str]
    completion_ids: list[list[int]]
    finish_reasons: list[str]
    # Only with an agent:
    messages: list[list[Message]] | None = None
    environments: list[bytes] | None = None  # snapshots


class Traits(NamedTuple):
    columns: frozenset[str] | None  # those that the function can read, in lower case; None for all
    is_async: bool

    def reads(self, name: str) -> bool:
        return self.columns is None or name.lower() in self.columns


def timed_out(seconds: float) -> str:
    return f"timed out after {seconds:g} s (scoring.timeout)"


class Reward:
    def __init__(self, config: RewardConfig, loop: asyncio.Runner) -> None:
        self._function, self._kwargs, self._loop = load_reward(config.function), config.kwargs, loop
        if inspect.isclass(self._function):
            raise InputError(f"{config.function} is a class; name a function, or an instance that can be called")
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        for key in self._kwargs:
            if key not in self._named and not self._takes_any:
                raise InputError(f"{config.function} takes no argument {key!r}{did_you_mean(key, self._named)}")
        self._is_verl = "solution_str" in self._named
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self._edits_columns = False
        self.columns: frozenset[str] | None = None
        if config.function in BUILT_INS:
            self.columns = frozenset([*self._named, *GOLD_COLUMNS])
        elif self._is_verl or not self._takes_any:
            self.columns = frozenset(
                name.lower() for name in (*self._named, *(_VERL_COLUMNS + GOLD_COLUMNS) * self._is_verl)
            )

    def score_now(self, group: GroupInput) -> list[Outcome]:
        """For a plain function, which may start an event loop of its own and so must not run inside one."""
        try:
            self.score(group).send(None)
        except StopIteration as end:
            return list(end.value)
        raise AssertionError("only an async function suspends")

    async def score(self, group: GroupInput) -> list[Outcome]:
        """A function may edit its arguments, so each completion has its own. A large one is shared until it does."""
        size, values = len(group.texts), {**group.prompt.columns, "prompts": group.prompt.content}
        packed = {key: pickle.dumps(value) for key, value in values.items()}
        shared = [key for key in packed if len(packed[key]) > _LARGE_BYTES and not self._edits_columns]

        async def score() -> list[Outcome]:
            lists = {
                key: [values[key] if key in shared else pickle.loads(packed[key]) for _ in range(size)]
                for key in values
            }
            return await (self._call_verl if self._is_verl else self._call_trl)(group, lists)

        outcomes = await score()
        if any(pickle.dumps(values[key]) != packed[key] for key in shared):
            self._edits_columns, shared = True, []
            outcomes = await score()
        return outcomes

    async def _call_trl(self, group: GroupInput, lists: dict[str, list[Any]]) -> list[Outcome]:
        chat, size = not isinstance(group.prompt.content, str), len(group.texts)
        replies = [[{"role": "assistant", "content": text}] if chat else text for text in group.texts]
        arguments: dict[str, Any] = lists | {
            "completions": deepcopy(group.messages) or replies,
            "completion_ids": [list(ids) for ids in group.completion_ids],
            "finish_reasons": list(group.finish_reasons),
        }
        if "rendered_prompts" in self._named and group.prompt.rendered is not None:
            arguments["rendered_prompts"] = [group.prompt.rendered] * size
        if group.environments:
            arguments["environments"] = Environments(group.environments)
        try:
            return _outcomes(await self._call(arguments, group.prompt.columns), size)
        except FAILURES as error:
            return [describe_error(error)] * size

    async def _call_verl(self, group: GroupInput, lists: dict[str, list[Any]]) -> list[Outcome]:
        outcomes = []
        for index, text in enumerate(group.texts):
            row = {key: lists[key][index] for key in group.prompt.columns if key in {*self._named, *_VERL_COLUMNS}}
            arguments = {"data_source": None, **row, "extra_info": row.get("extra_info") or {}, "solution_str": text}
            if golds := [lists[key][index] for key in ("ground_truth", "answer", "solution") if key in lists]:
                arguments["ground_truth"] = next((gold for gold in golds if gold is not None), None)
            try:
                result = await self._call(arguments, group.prompt.columns)
                is_record = isinstance(result, Mapping) and "score" in result
                outcomes.append(to_outcome(result["score"] if is_record else result))
            except FAILURES as error:
                outcomes.append(describe_error(error))
        return outcomes

    async def _call(self, arguments: dict[str, Any], columns: Mapping[str, Any]) -> Any:
        arguments = arguments | self._kwargs
        for name, parameter in self._named.items():
            if name not in arguments and name.lower() in arguments:
                arguments[name] = arguments[name.lower()]
            if name not in arguments and parameter.default is parameter.empty:
                raise MisuseError(
                    f"needs the column {name!r}, or a value for it under kwargs; the data has "
                    f"{', '.join(columns) or 'only prompts'}{did_you_mean(name, columns)}"
                )
        if self.is_async and (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # the group ran out of time at an earlier completion
        with ending_forked_children():
            result = self._function(**{k: v for k, v in arguments.items() if self._takes_any or k in self._named})
            if inspect.isawaitable(result):
                result = await result if self.is_async else self._loop.run(_wait(result))
            return list(result) if inspect.isgenerator(result) else result


async def _wait(awaitable: Any) -> Any:
    return await awaitable


def _outcomes(result: Any, size: int) -> list[Outcome]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise MisuseError(f"returned {result!r:.60}, not a list with one score for each completion")
    if len(values) != size:
        raise MisuseError(f"returned {len(values)} scores for {size} completions")
    return [to_outcome(value) for value in values]


def to_outcome(value: Any) -> Outcome:
    if value is None:
        return None
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        score = math.nan
    return score if abs(score) <= MAX_REWARD else f"returned {value!r:.60}, which is not a number within ±{MAX_REWARD}"
