"""The section for what a run saves."""

from typing import Literal, Self

from pydantic import Field, model_validator

from megatron_grpo.config.sections.base import Section


class CheckpointConfig(Section):
    """Resumable state under `checkpoints/`, and models under `exports/`."""

    every: int | None = Field(50, ge=1)
    """Steps between saves. null saves none, not even at the end or on a stop."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""
    background: bool = True
    """Write while training goes on, from a copy in host memory: 12 bytes for each parameter with adamw."""
    best: str | None = Field(None, min_length=1)
    """Also keep the checkpoint whose evaluation is best by this metric, such as `eval/held_out/pass@1`."""
    best_mode: Literal["max", "min"] | None = None
    """Whether the highest or the lowest value of `best` is the best. null: as the metric says; the highest for one
    that a reward logs."""
    export_every: int | None = Field(None, ge=1)
    """Steps between Hugging Face folders under `exports/`, which are all kept. With LoRA, they are PEFT adapters."""

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if self.best and self.every is None:
            raise ValueError("best needs checkpoints, and `every: null` saves none; a large number saves few others")
        return self
