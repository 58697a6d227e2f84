"""The section for the prompts."""

import re
import string
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from megatron_grpo.config.base import Location, Section

Sources = str | tuple[str, ...]


class DataConfig(Section):
    """The prompts. docs/data.md has the formats."""

    train: Annotated[Sources | None, Location.SOURCE] = None
    """A file, a folder, a glob, `hub:NAME:SPLIT` or `generated:NAME`, or a list of them."""
    eval: Annotated[Sources | dict[str, Sources] | None, Location.SOURCE] = None
    """One evaluation set, written like `train`, or several as `name: source`."""
    eval_split: int = Field(0, ge=0)
    """Hold this many rows of `train` out for evaluation, chosen by `seed`."""
    stage: int = Field(1, ge=1)
    """Raise it to resume on other training prompts, as in a curriculum. They are drawn from their start."""
    prompt_key: str = Field("prompt", min_length=1)
    """The column with the prompt: a string, or a list of chat messages."""
    prompt_template: str | None = None
    """Build the prompt from columns instead, as in `Solve: {question}`. Double a brace to keep it."""
    system_prompt: str | None = None
    """A system message for prompts that have none. It turns the chat template on."""
    assistant_prefix: str | None = None
    """Text that opens the model's answer. It is part of the prompt, so it is neither trained on nor scored."""
    chat_template: bool = False
    """Make a string prompt a user message in the model's chat template. Message lists always use it."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking: false`."""
    tools_key: str | None = Field("tools", min_length=1)
    """The column whose tool schemas go to the chat template. null: no column does."""
    shuffle: bool = True
    """Draw the prompts in a new order each epoch."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt. null: what the model's context leaves beside a completion."""
    drop_overlong: bool = False
    """Drop longer prompts, instead of stopping before step 1. Prompts are never cut."""

    @field_validator("prompt_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is None:
            return None
        try:
            specs = [spec or "" for _, name, spec, _ in string.Formatter().parse(template) if name]
        except ValueError as error:
            raise ValueError(f"{error}; double a brace to keep it") from None
        if not specs:
            raise ValueError("names no column, so every prompt would be the same; write one as {question}")
        if any(re.search(r"\d{5}", spec) for spec in specs):
            raise ValueError("pads a column to over 9,999 characters; double a brace to keep it")
        return template

    @model_validator(mode="after")
    def _check_split_name(self) -> Self:
        if self.eval_split and isinstance(self.eval, dict) and "held_out" in self.eval:
            raise ValueError("eval_split makes a set named held_out; give the one under eval another name")
        return self
