"""`verifiers` calls hosted services by default. Here an environment uses only those that the user's config names."""

import sys
from typing import Any

from pydantic import BaseModel
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig
from verifiers.v1.harnesses.null import NullHarnessConfig
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import (
    DockerConfig,
    E2BConfig,
    ModalConfig,
    PrimeConfig,
    Runtime,
    SubprocessConfig,
    SubprocessRuntime,
)
from verifiers.v1.utils.loaders import harness_class

_HOSTED_RUNTIMES = (PrimeConfig, ModalConfig, E2BConfig)


def keep_local(config: Any, given: dict[str, Any], task: Any) -> Any:
    """The config with a local runtime for each agent. Raises ValueError for any other service that `given` lacks."""
    SubprocessRuntime.prepare_uv_script = _prepare_script
    needs_container = task.NEEDS_CONTAINER or task.data.image is not None
    seats, harnesses = {}, config.agent_harnesses()
    for name, seat in agent_config_fields(config).items():
        if isinstance(seat.runtime, _HOSTED_RUNTIMES) and not _part(_part(_part(given, name), "runtime"), "type"):
            harness = harnesses[name]
            if seat.harness is None and harness.id == "bash" and not needs_container:
                harness = NullHarnessConfig(id="null")  # verifiers would give the model a shell for any task
            kind = harness_class(harness.id)
            runtime = (
                DockerConfig if needs_container or kind.EXECUTES_CODE or kind.NEEDS_CONTAINER else SubprocessConfig
            )
            seats[name] = seat.model_copy(update={"harness": harness, "runtime": runtime()})
    config = config.model_copy(update=seats)
    _refuse_unnamed_services(config, given, "env")
    return config


def _refuse_unnamed_services(value: Any, given: Any, place: str) -> None:
    for kinds, key in ((BaseClientConfig, "base_url"), (_HOSTED_RUNTIMES, "type")):
        if isinstance(value, kinds) and not _part(given, key):
            raise ValueError(f"{place} would use a hosted service by default; set its {key} in agent.function_kwargs")
    children: Any = ()
    if isinstance(value, BaseModel | dict):
        children = dict(value).items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    for key, child in children:
        _refuse_unnamed_services(child, _part(given, key), f"{place}.{key}")


def _part(given: Any, key: str | int) -> Any:
    return (dict(enumerate(given)) if isinstance(given, list) else given if isinstance(given, dict) else {}).get(key)


async def _prepare_script(runtime: Any, script: str | bytes, *arguments: Any, **keywords: Any) -> list[str]:
    """verifiers would download uv and packages for its chat program, which needs only verifiers' own dependencies."""
    if script == CHAT_PROGRAM_SOURCE:
        return [sys.executable, "-P", "-c", CHAT_PROGRAM_SOURCE]
    return list(await Runtime.prepare_uv_script(runtime, script, *arguments, **keywords))
