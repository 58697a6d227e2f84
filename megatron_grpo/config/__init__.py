"""The typed config and its loading. Nothing here imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_grpo.config.loading import dump_config, load_config, parse_config, shipped_configs
    from megatron_grpo.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "parse_config", "shipped_configs"]


def __getattr__(name: str) -> Any:
    # Lazy, as a reward worker needs only its own section, and the rest would take a third of its start.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.{'schema' if name == 'Config' else 'loading'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
