"""One module for each family, named after its `model_type`, with `describe(config) -> Architecture`."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.storage.files import read_json

# transformers has no class for these, whose folders bring a copy of another family's code.
BORROWED = {"kimi_k2": "deepseek_v3"}


def find_family(model_type: object) -> Callable[[Any], Architecture]:
    known = sorted([*(module.name for module in pkgutil.iter_modules(__path__)), *BORROWED])
    if not isinstance(model_type, str) or model_type not in known:
        raise InputError(f"model_type {model_type!r} is not supported; these are: {', '.join(known)}")
    return importlib.import_module(f"{__name__}.{BORROWED.get(model_type, model_type)}").describe


def load_config(folder: Path) -> Any:
    """Read the config as transformers does, but never run the folder's own code."""
    from transformers import AutoConfig  # takes seconds, so only when it is needed

    fields = read_json(folder / "config.json")
    if borrowed := BORROWED.get(str(fields.pop("model_type", None))):
        return AutoConfig.for_model(borrowed, **fields)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)
