"""Call one reward function on one group, in TRL's way or verl's, and check what it returns."""

import asyncio
import inspect
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from megatron_grpo.chat.image_parts import (
    MARK,
    WRITTEN_MARK,
    with_image_parts,
    with_images,
    with_pictures,
    with_written_marks,
)
from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.records import MAX_REWARD, Message, as_messages
from megatron_grpo.rewards.gold import GOLD_COLUMNS
from megatron_grpo.rewards.registry import BUILT_INS
from megatron_grpo.rewards.workers.calls import GroupInput, Outcome, Rating, RewardTraits, RunContext, failed
from megatron_grpo.rewards.workers.factories import make_function
from megatron_grpo.rewards.workers.logbook import Logbook
from megatron_grpo.rewards.workers.snapshots import Environments, with_results
from megatron_grpo.usercode.failures import FAILURES, MisuseError, describe_error
from megatron_grpo.usercode.importing import Signature
from megatron_grpo.usercode.keeper import ending_forked_children

_VERL_COLUMNS = ("data_source", "ground_truth", "extra_info")
_LARGE_BYTES = 16 << 10
# Python's messages for two common mistakes.
_TEXT_FOR_MESSAGES = re.compile("string indices must be|'str' object has no attribute 'get'")
_OBJECT_FOR_A_COLUMN = re.compile("TrainerState|keyword argument '(trainer_state|log_metric|log_extra)'")


class Reward:
    def __init__(self, config: RewardConfig, context: RunContext, loop: asyncio.Runner) -> None:
        self._config, self._loop = config, loop
        self._function, self._kwargs, requirements = make_function(config, context)
        self._signature = signature = Signature(self._function)
        named = signature.named
        self._score_lists = self._call_trl
        if "solution_str" in named:
            self._score_lists = self._call_verl
        elif "solution_strs" in named and "completions" not in named:
            self._score_lists = self._call_verl_batch
        self._edits_columns = False
        self.has_own_time_limit = config.function in ("judge", "unit_tests")  # their calls wait in a queue
        columns: Sequence[str] | None = None if signature.takes_any else list(named)
        if config.function in BUILT_INS:
            columns = [*named, *GOLD_COLUMNS, *(name for each in requirements for name in each.columns)]
            columns += getattr(self._function, "columns", ())
        elif self._score_lists != self._call_trl:
            columns = [*named, *_VERL_COLUMNS, *GOLD_COLUMNS]
        lowered = None if columns is None else frozenset(map(str.lower, columns))
        self.traits = RewardTraits(lowered, signature.is_async, requirements)

    def score_now(self, group: GroupInput) -> list[Rating]:
        """Call a plain function. It may start an event loop of its own, and so must not run inside one."""
        try:
            self.score(group).send(None)
        except StopIteration as end:
            return list(end.value)
        raise AssertionError("only an async function suspends")

    async def score(self, group: GroupInput) -> list[Rating]:
        """A function may edit its arguments, so each completion has its own. A large one is shared until it does."""
        size, values = len(group.texts), {**group.prompt.columns, "prompts": self._prompt(group)}
        if group.prompt.images:
            values = with_pictures(values)
        packed = {key: pickle.dumps(value) for key, value in values.items()}
        shared = [key for key in packed if len(packed[key]) > _LARGE_BYTES and not self._edits_columns]

        async def score() -> list[Rating]:
            lists = {
                key: [values[key] if key in shared else pickle.loads(packed[key]) for _ in range(size)]
                for key in values
            }
            try:
                return await self._score_lists(group, lists)
            except FAILURES as error:
                return failed(describe_error(error), group)

        ratings = await score()
        if any(pickle.dumps(values[key]) != packed[key] for key in shared):
            self._edits_columns, shared = True, []
            ratings = await score()
        return ratings

    def _prompt(self, group: GroupInput) -> str | list[Message]:
        content, images = group.prompt.content, group.prompt.images
        if group.conversation and (self._config.as_messages or self._config.function == "reward_model"):
            content = group.conversation
        elif self._config.as_messages:
            content = as_messages(content)
        if isinstance(content, str):
            return content.replace(MARK, WRITTEN_MARK) if images else content
        wants_pictures = self._config.function not in BUILT_INS and self.traits.reads("prompts")
        return list(map(with_image_parts if wants_pictures else with_written_marks, with_images(content, images)))

    async def _call_trl(self, group: GroupInput, lists: dict[str, list[Any]]) -> list[Rating]:
        chat, size, logbook = not isinstance(lists["prompts"][0], str), len(group.texts), Logbook()
        replies = [[{"role": "assistant", "content": text}] if chat else text for text in group.texts]
        is_users = self._config.function not in BUILT_INS
        arguments: dict[str, Any] = {
            **_trl_objects(group, logbook),
            **lists,
            "completions": [with_results(each, is_users) for each in group.messages or ()] or replies,
            "completion_ids": [list(ids) for ids in group.completion_ids],
            "finish_reasons": list(group.finish_reasons),
        }
        if "rendered_prompts" in self._signature.named and group.prompt.rendered is not None:
            arguments["rendered_prompts"] = [group.prompt.rendered] * size
        if group.environments:
            arguments["environments"] = Environments(group.environments)
        try:
            result = await self._call(arguments, group.prompt.columns)
        except (TypeError, AttributeError) as error:
            if _OBJECT_FOR_A_COLUMN.search(str(error)) and self._signature.takes_any:
                advice = "**kwargs also holds trainer_state, log_metric and log_extra, which are no columns"
            elif _TEXT_FOR_MESSAGES.match(str(error)) and not chat:
                advice = "if it expects messages, set as_messages: true"
            else:
                raise
            raise MisuseError(f"{describe_error(error)}; {advice}") from error
        return _ratings(_one_for_each(result, size), logbook)

    async def _call_verl(self, group: GroupInput, lists: dict[str, list[Any]]) -> list[Rating]:
        ratings = []
        for index in range(len(group.texts)):
            logbook = Logbook()
            arguments = self._named_only(_trl_objects(group, logbook)) | self._verl_row(group, lists, index)
            try:
                ratings += _ratings([await self._call(arguments, group.prompt.columns)], logbook)
            except FAILURES as error:
                ratings.append(Rating(describe_error(error)))
        return ratings

    async def _call_verl_batch(self, group: GroupInput, lists: dict[str, list[Any]]) -> list[Rating]:
        rows, logbook = [self._verl_row(group, lists, index) for index in range(len(group.texts))], Logbook()
        arguments = self._named_only(_trl_objects(group, logbook) | lists)
        arguments |= {
            f"{key}s": [row[key] for row in rows] for key in ("solution_str", *_VERL_COLUMNS) if key in rows[0]
        }
        return _ratings(_one_for_each(await self._call(arguments, group.prompt.columns), len(rows)), logbook)

    def _verl_row(self, group: GroupInput, lists: dict[str, list[Any]], index: int) -> dict[str, Any]:
        row = {
            key: lists[key][index] for key in group.prompt.columns if key in {*self._signature.named, *_VERL_COLUMNS}
        }
        row = {
            "data_source": None,
            **row,
            "extra_info": row.get("extra_info") or {},
            "solution_str": group.texts[index],
        }
        if golds := [lists[key][index] for key in ("ground_truth", "answer", "solution") if key in lists]:
            row["ground_truth"] = next((gold for gold in golds if gold is not None), None)
        return row

    def _named_only(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if key in self._signature.named}

    async def _call(self, arguments: dict[str, Any], columns: Mapping[str, Any]) -> Any:
        arguments, signature = {**arguments, **deepcopy(self._kwargs)}, self._signature
        for name in signature.named:
            if name not in arguments and name.lower() in arguments:
                arguments[name] = arguments[name.lower()]
            if name not in arguments and name in signature.required:
                raise MisuseError(
                    f"needs the column {name!r}, or a value for it under kwargs; the data has "
                    f"{', '.join(columns) or 'only prompts'}{did_you_mean(name, columns)}"
                )
        if signature.is_async and (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # the group ran out of time at an earlier completion
        with ending_forked_children():
            result = self._function(**(arguments if signature.takes_any else self._named_only(arguments)))
            if inspect.isawaitable(result):
                result = await result if signature.is_async else self._loop.run(_wait(result))
            if callable(result):
                raise MisuseError("returned a function; to have it made once, from kwargs alone, set factory: true")
            return list(result) if inspect.isgenerator(result) else result


def _trl_objects(group: GroupInput, logbook: Logbook) -> dict[str, Any]:
    return {"trainer_state": group.state, "log_metric": logbook.log_metric, "log_extra": logbook.log_extra}


async def _wait(awaitable: Any) -> Any:
    return await awaitable


def _one_for_each(result: Any, size: int) -> Sequence[Any]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise MisuseError(f"returned {result!r:.60}, not a list with one score for each completion")
    if len(values) != size:
        raise MisuseError(f"returned {len(values)} scores for {size} completions")
    return values


def _ratings(results: Sequence[Any], logbook: Logbook) -> list[Rating]:
    records = [dict(each) if isinstance(each, Mapping) and "score" in each else {"score": each} for each in results]
    outcomes = [to_outcome(record.pop("score")) for record in records]
    return logbook.ratings(outcomes, records)


def to_outcome(value: Any) -> Outcome:
    if value is None:
        return None
    if isinstance(value, MisuseError):  # how a built-in fails one completion and not its group
        return str(value)
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        score = math.nan
    return score if abs(score) <= MAX_REWARD else f"returned {value!r:.60}, which is not a number within ±{MAX_REWARD}"
