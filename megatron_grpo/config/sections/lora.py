"""The section for training an adapter in place of the weights."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from megatron_grpo.config.sections.base import Location, Section

ALL_LINEAR = "all-linear"
MAX_RANK = 4096


class LoraConfig(Section):
    """Train a low-rank adapter, and leave the weights frozen. `rank` or `path` turns it on; see docs/lora.md."""

    rank: int | None = Field(None, ge=1, le=MAX_RANK)
    """The rank of a new adapter."""
    alpha: float | None = Field(None, gt=0)
    """A projection's weight gains alpha ÷ rank × B·A. null: the rank."""
    targets: str | tuple[str, ...] = Field(ALL_LINEAR, min_length=1)
    """Names of projections, such as [q_proj, v_proj]. all-linear: all in the layers, experts included, but routers."""
    path: Annotated[str | None, Location.PATH_OR_NAME] = Field(None, min_length=1)
    """A PEFT adapter to start from, as a Hugging Face name or folder. It brings its own rank, alpha and targets."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    @model_validator(mode="after")
    def _check_is_on(self) -> Self:
        if not self.is_on and (self.alpha or self.targets != ALL_LINEAR):
            raise ValueError("alpha and targets need rank; without it, all the weights would be trained")
        return self
