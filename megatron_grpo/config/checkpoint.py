"""The section for what a run saves."""

from pydantic import Field

from megatron_grpo.config.base import Section


class CheckpointConfig(Section):
    """Resumable state under `checkpoints/`."""

    every: int | None = Field(50, ge=1)
    """Steps between saves. null saves none, not even at the end or on a stop."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""
    background: bool = True
    """Write while training goes on, from a copy in host memory: 12 bytes for each parameter with adamw."""
