"""An environment's own figures, as metrics in an agent's result."""

from collections.abc import Mapping
from typing import Any

from megatron_grpo.agents.results import numbers_in

_RESERVED = ("score", "turns", "roles")


def as_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among the values. A name that means something else in a result gets a prefix."""
    return {f"environment_{name}" if name in _RESERVED else name: each for name, each in numbers_in(values).items()}
