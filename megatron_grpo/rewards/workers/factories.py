"""Make a reward's function, where the config names a factory or a class and not the function itself."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megatron_grpo.config.secrets import with_secrets
from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.config.sections.rewards import SETTINGS, RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.registry import BUILT_INS, load_reward
from megatron_grpo.rewards.workers.calls import Requirement, RunContext
from megatron_grpo.usercode.failures import FAILURES, describe_error
from megatron_grpo.usercode.importing import Signature
from megatron_grpo.usercode.keeper import ending_forked_children

# A function that names one of these is a reward itself.
_REWARD_ARGUMENTS = {
    *("prompts", "rendered_prompts", "completions", "completion_ids", "finish_reasons", "environments"),
    *("trainer_state", "log_metric", "log_extra", "solution_str", "solution_strs"),
}


class Made(NamedTuple):
    function: Callable[..., Any]
    kwargs: Mapping[str, Any]  # for each call of it
    requirements: tuple[Requirement, ...] = ()


def make_function(config: RewardConfig, context: RunContext) -> Made:
    named, config = load_reward(config.function), config.model_copy(update={"kwargs": with_secrets(config.kwargs)})
    if settings := SETTINGS.get(config.function):
        function = named(settings.model_validate(config.kwargs), context)
        return Made(function, {}, function.requirements)
    if config.function not in BUILT_INS and (code := sys.modules.get("megatron_grpo.rewards.code.reward")):
        code.require_sandbox()  # a function that wraps `unit_tests` is refused as early as the built-in
    signature = Signature(named)
    for key in config.kwargs:
        if key not in signature.named and not signature.takes_any:
            raise InputError(f"{config.function} takes no argument {key!r}{did_you_mean(key, signature.named)}")
    if config.factory or inspect.isclass(named):
        return Made(_call_factory(named, signature, config), {})
    is_reward = signature.takes_any or signature.is_async or _REWARD_ARGUMENTS & set(map(str.lower, signature.named))
    return Made(named, config.kwargs) if is_reward else _try_as_factory(named, signature, config)


def _try_as_factory(named: Callable[..., Any], signature: Signature, config: RewardConfig) -> Made:
    """It sees no completion, so it is a factory, or else a reward that reads only columns."""
    columns = frozenset(name.lower() for name in signature.named if name not in config.kwargs)
    try:
        made = _call(named, signature, config)
    except InputError as error:
        return Made(named, config.kwargs, (Requirement(columns, str(error)),))
    if made is None:
        return Made(named, config.kwargs, (Requirement(columns, _not_callable(config, made)),))
    return Made(made, {}) if callable(made) else Made(named, config.kwargs)


def _call_factory(factory: Callable[..., Any], signature: Signature, config: RewardConfig) -> Callable[..., Any]:
    if not callable(made := _call(factory, signature, config)):
        raise InputError(_not_callable(config, made))
    return made


def _call(factory: Callable[..., Any], signature: Signature, config: RewardConfig) -> Any:
    if missing := [name for name in signature.required if name not in config.kwargs]:
        hint = did_you_mean(missing[0], _REWARD_ARGUMENTS)
        raise InputError(f"{config.function} needs {' and '.join(map(repr, missing))} under kwargs{hint}")
    try:
        with ending_forked_children():
            return factory(**config.kwargs)
    except FAILURES as error:
        raise InputError(f"{config.function} failed with these kwargs: {describe_error(error)}") from error


def _not_callable(config: RewardConfig, made: Any) -> str:
    return f"{config.function} made {made!r:.60}, which cannot be called as a reward function"
