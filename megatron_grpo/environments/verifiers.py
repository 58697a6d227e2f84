"""The tasks of a `verifiers` taskset as rows, and an agent function that plays one in its environment."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any
from urllib.parse import parse_qsl

import verifiers.v1 as vf
import yaml
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, load_taskset, resolve_env_config, taskset_class

from megatron_grpo.environments.results import as_metrics
from megatron_grpo.environments.verifiers_local import keep_local
from megatron_grpo.errors import InputError

_KEY_VARIABLE = "MEGATRON_GRPO_EPISODE_API_KEY"  # verifiers reads a key only from a variable


def tasks(source: str) -> Iterator[dict[str, Any]]:
    """The rows of `TASKSET?SETTING=VALUE&...`. `limit` takes the first tasks. Any other is the taskset's."""
    name, _, query = source.partition("?")
    try:
        settings = {key: yaml.safe_load(value) for key, value in parse_qsl(query, strict_parsing=True)} | {"id": name}
        limit = settings.pop("limit", None)
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ValueError(f"limit must be a positive integer, not {limit!r}")
        taskset = load_taskset(resolve_env_config({"taskset": settings}).taskset)
        if limit is None and not taskset.bounded:
            raise ValueError(f"its tasks never end, so add a limit, as in {name}?limit=1000")
        loaded = list(taskset if limit is None else taskset.take(limit))
    except Exception as error:
        raise InputError(f"the verifiers taskset {source}: {type(error).__name__}: {error}") from error
    seen = set()
    for task in loaded:
        # A game's tasks share their prompt, and a row with the prompt of a held-out one would be dropped.
        prompt = task.data.prompt_text or name
        yield {
            "prompt": f"{prompt} (task {task.data.idx})" if prompt in seen else prompt,
            "task": task.data.model_dump_json(),
            "taskset": json.dumps(settings, default=str),
        }
        seen.add(prompt)


async def play(
    base_url: str, api_key: str, model: str, task: str, taskset: str, env: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`task` and `taskset` are columns of a row. `env` is verifiers' own block of that name."""
    os.environ[_KEY_VARIABLE] = api_key
    # A judge that a task makes in its own code would call a hosted service. Ours refuses it, as it has no key.
    os.environ.setdefault("PRIME_INFERENCE_URL", base_url)
    given = (env or {}) | {"taskset": (env or {}).get("taskset", {}) | json.loads(taskset)}
    config = resolve_env_config(json.loads(json.dumps(given)))  # a copy, which it changes
    task_type = taskset_class(config.taskset.id).task_type()
    loaded = task_type(task_type.data_type().model_validate_json(task), config.taskset.task)
    config = keep_local(config, given, loaded)

    seats = agent_config_fields(config)
    ours = [name for name, seat in seats.items() if seat.client is None]
    models = {name: f"{model}:{name}" if len(seats) > 1 else model for name in ours}
    config = config.model_copy(update={name: seats[name].model_copy(update={"model": models[name]}) for name in ours})
    environment = load_environment(config)
    context = vf.ModelContext(model, vf.EvalClientConfig(base_url=base_url, api_key_var=_KEY_VARIABLE))
    async with environment.serving():
        episode = await environment.run_episode(loaded, context)
    if not environment.complete(episode):
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors) or "the episode failed")
    return _result([trace for trace in episode.traces if trace.agent.name in ours], has_roles=len(seats) > 1)


def _result(traces: list[Any], has_roles: bool) -> dict[str, Any]:
    """An agent that ran several times in the episode gets its mean."""
    rewards, figures = defaultdict(list), defaultdict(list)
    for trace in traces:
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward}
        if parts and trace.agent.trainable:
            rewards[trace.agent.name].append(trace.reward)
        for name, value in as_metrics(trace.metrics | parts).items():
            figures[f"{trace.agent.name}_{name}" if has_roles else name].append(value)
    result: dict[str, Any] = {name: fmean(values) for name, values in figures.items()}
    if has_roles:
        return result | {"roles": {name: fmean(values) for name, values in rewards.items()}}
    return result | {"score": next(map(fmean, rewards.values()), None)}
