"""GRPO on Megatron-Core, with the same update at any batching and parallel layout."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_grpo.launcher import evaluate, train

__all__ = ["evaluate", "train"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reward workers and the vLLM plug-in import only what they use.
    if name in __all__:
        return getattr(importlib.import_module("megatron_grpo.launcher"), name)
    if name in ("kernels", "rewards"):
        return importlib.import_module(f"megatron_grpo.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
