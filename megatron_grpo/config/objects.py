"""Take the data sets and functions out of a mapping that was passed to `train`, and leave a name for each."""

import functools
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle

from megatron_grpo.config.tree import MAX_DEPTH
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.digests import digest
from megatron_grpo.usercode.passed_objects import PassedObject, import_path, is_importable, object_name

_FUNCTION_KEY = re.compile(
    r"rewards\.\d+\.function|algorithm\.(objective|advantage)"
    r"|(data\.mixture\..+\.)?agent\.(tools\.\d+|environment|function)"
)
_DATA_KEY = re.compile(r"(?s)data\.(train(\.\d+)?|eval(\..+)?|mixture\..+\.path(\.\d+)?)")


def extract_objects(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, PassedObject]]:
    """The mapping with names in their place, and the objects by key. What can be imported gets its import path."""
    objects: dict[str, PassedObject] = {}

    def named(value: Any, key: str, depth: int) -> Any:
        if _FUNCTION_KEY.fullmatch(key) and callable(value):
            if hasattr(value, "save_pretrained"):
                raise InputError(f"{key} is a model; save it, and give its path to the built-in reward_model")
            if path := import_path(value):
                return path
            objects[key] = PassedObject(_pickled(value, key), digest(value))
            return f"{object_name(key)}:{_name(value)}"
        if _DATA_KEY.fullmatch(key) and _is_data(value, key):
            objects[key] = PassedObject(_pickled(value, key))
            return object_name(key)
        if key == "rewards":
            value = _as_sections(value)
        if isinstance(value, Mapping) and depth < MAX_DEPTH:
            return {name: named(item, f"{key}.{name}", depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple) and depth < MAX_DEPTH:
            return [named(item, f"{key}.{index}", depth + 1) for index, item in enumerate(value)]
        return value

    return {key: named(value, str(key), 0) for key, value in values.items()}, objects


def _as_sections(rewards: Any) -> Any:
    """As in TRL, a reward may be just its function, and a list of one just that."""
    rewards = [rewards] if callable(rewards) else rewards
    if not isinstance(rewards, list | tuple):
        return rewards
    return [{"function": each} if callable(each) or isinstance(each, str) else each for each in rewards]


def _is_data(value: Any, key: str) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}  # by name, as neither library need be installed
    if "DatasetDict" in kinds and key != "data.eval":
        raise InputError(f"{key} has the splits {', '.join(map(str, value))}; pass one, as in dataset['train']")
    if "IterableDataset" in kinds:
        raise InputError(f"{key} is a stream, and a run needs all its rows at the start; pass list(dataset.take(N))")
    if "DataFrame" in kinds:
        raise InputError(f"{key} is a DataFrame; pass its rows, as in frame.to_dict('records')")
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return "Dataset" in kinds


def _pickled(value: Any, key: str) -> bytes:
    with ExitStack() as stack:
        module = sys.modules.get(getattr(_unwrapped(value), "__module__", ""))
        if module and not is_importable(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:
            hint = "; open a connection, a lock or a file inside the function" if callable(value) else ""
            raise InputError(f"{key} cannot be copied to the run's other processes: {error}{hint}") from error


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _name(function: Any) -> str:
    function_name = getattr(function, "__name__", None) or getattr(
        _unwrapped(function), "__name__", type(function).__name__
    )
    return re.sub(r"\W", "", function_name) or "function"  # <lambda>
