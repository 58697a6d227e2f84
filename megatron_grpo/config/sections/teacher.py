"""The section for on-policy distillation."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from megatron_grpo.config.sections.base import Location, Section
from megatron_grpo.config.sections.vllm import Urls


class TeacherConfig(Section):
    """Distil from a model with the same vocabulary. `path` or `urls` turns it on; see docs/distillation.md."""

    path: Annotated[str | None, Location.PATH_OR_NAME] = Field(None, min_length=1)
    """A Hugging Face name or folder. It is sharded over the trainer's ranks."""
    urls: Urls = ()
    """Running vLLM servers that hold the teacher, in place of `path`."""
    coef: float = Field(1.0, ge=0)
    """Each loss token's advantage gains this times (the teacher's log-prob − the policy's). With 0 it is a metric."""

    @property
    def is_on(self) -> bool:
        return bool(self.path or self.urls)

    @model_validator(mode="after")
    def _check_one_teacher(self) -> Self:
        if self.path and self.urls:
            raise ValueError("path and urls are two ways to have a teacher; set only one")
        if not self.is_on and self.coef not in (0, 1):
            raise ValueError("coef needs path or urls")
        return self
