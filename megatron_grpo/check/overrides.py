"""Changes to a config, and how to write them on a command line."""

import json
import shlex
from functools import reduce
from operator import getitem
from typing import Any

from megatron_grpo.config import Config

Changes = dict[str, Any]  # by dotted key


def with_changes(config: Config, changes: Changes) -> Config:
    """It raises ValueError if the schema refuses them."""
    values = config.model_dump()
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, values)[name] = value
    return Config.model_validate(values)


def as_overrides(config: Config, changes: Changes) -> str:
    """Write those that differ from the config, for a shell."""
    values, words = config.model_dump(mode="json"), []
    for key, value in changes.items():
        *sections, name = key.split(".")
        if reduce(getitem, sections, values).get(name) != value:
            text = json.dumps(value, separators=(",", ":")).replace('"', "")
            words.append(shlex.quote(f"{key}={text}"))
    return " ".join(words)
