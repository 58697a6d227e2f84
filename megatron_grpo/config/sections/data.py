"""The section for the prompts."""

import re
import string
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.config.sections.base import MAX_NEW_TOKENS, MAX_SAMPLES, Location, Section

Sources = str | tuple[str, ...]


def _check_template(template: str) -> str:
    try:
        specs = [spec or "" for _, name, spec, _ in string.Formatter().parse(template) if name]
    except ValueError as error:
        raise ValueError(f"{error}; double a brace to keep it") from None
    if not specs:
        raise ValueError("names no column, so every prompt would be the same; write one as {question}")
    if any(re.search(r"\d{5}", spec) for spec in specs):
        raise ValueError("pads a column to over 9,999 characters; double a brace to keep it")
    return template


_Template = Annotated[str, AfterValidator(_check_template)]


class SourceConfig(Section):
    """One named source of a mixture. An evaluation set of the same name has its prompts built in the same way."""

    path: Annotated[Sources, Location.SOURCE] = Field(min_length=1)
    """Written like `data.train`."""
    weight: float = Field(1.0, ge=0)
    """Its share of the draws is this over the sum of the weights, whatever its size. 0 leaves it out."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column with its prompts, in place of `data.prompt_key` and `data.prompt_template`."""
    prompt_template: _Template | None = None
    """Or its own template."""
    agent: AgentConfig | None = None
    """In place of the run's whole `agent` section. `{}` gives the source no agent."""


class EvalSetConfig(Section):
    """An evaluation set with settings of its own. A key that is null is as in `data` or `eval`."""

    path: Annotated[Sources, Location.SOURCE] = Field(min_length=1)
    """Written like `data.train`."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column with its prompts."""
    prompt_template: _Template | None = None
    """Or its own template."""
    samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    """Completions for each prompt."""
    temperature: float | None = Field(None, ge=0)
    """0 is greedy, and takes one sample whatever `eval` says."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Nucleus sampling."""
    top_k: int | None = Field(None, ge=1)
    """Sample from this many tokens at most."""
    max_new_tokens: int | None = Field(None, ge=1, le=MAX_NEW_TOKENS)
    """The longest completion."""


_EVAL_SETS = TypeAdapter(dict[str, EvalSetConfig], config=ConfigDict(defer_build=True))


class DataConfig(Section):
    """The prompts. docs/data.md has the formats."""

    train: Annotated[Sources | None, Location.SOURCE] = None
    """A file, a folder, a glob, `hub:NAME:SPLIT` or `generated:NAME`, or a list of them."""
    mixture: dict[str, SourceConfig] = Field(default_factory=dict)
    """In place of `train`: several sources by name, each with a weight and metrics of its own."""
    eval: Annotated[Sources | dict[str, Sources | EvalSetConfig] | None, Location.SOURCE] = None
    """One evaluation set, written like `train`, or several as `name: source` or `name: {path: source, ...}`."""
    eval_split: int = Field(0, ge=0)
    """Hold this many rows of `train`, or of each source of `mixture`, out for evaluation."""
    split_seed: int | None = Field(None, ge=0)
    """Chooses those rows. null: `seed` does, so runs with different seeds are evaluated on different rows."""
    stage: int = Field(1, ge=1)
    """Raise it to resume on other training prompts, as in a curriculum. They are drawn from their start."""
    cut_stage_short: bool = False
    """Begin this `stage` even if the one before is not finished."""
    prompt_key: str = Field("prompt", min_length=1)
    """The column with the prompt: a string, or a list of chat messages."""
    prompt_template: _Template | None = None
    """Build the prompt from columns instead, as in `Solve: {question}`. Double a brace to keep it."""
    completion_key: str = Field("completion", min_length=1)
    """For SFT, the column with the text or the messages that follow the prompt. Without it, `messages` has both."""
    system_prompt: str | None = None
    """A system message for prompts that have none. It turns the chat template on."""
    assistant_prefix: str | None = None
    """Text that opens the model's answer. It is part of the prompt, so it is neither trained on nor scored."""
    chat_template: bool = False
    """Make a string prompt a user message in the model's chat template. Message lists always use it."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking: false`."""
    image_key: str | None = Field(None, min_length=1)
    """The column with a row's image, or its list of images. null: `image` or `images`. See docs/images.md."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """For the model's image processor, such as `max_pixels` or `do_image_splitting`."""
    tools_key: str | None = Field("tools", min_length=1)
    """The column whose tool schemas go to the chat template. null: no column does."""
    unseen_columns: tuple[str, ...] = ()
    """Columns with images, video or audio that are only for rewards or tools. The model never sees them."""
    shuffle: bool = True
    """Draw the prompts in a new order each epoch."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt. null: what the model's context leaves beside a completion. For SFT, the longest row."""
    drop_overlong: bool = False
    """Drop longer prompts, instead of stopping before step 1. Prompts are never cut."""

    @field_validator("eval", mode="before")
    @classmethod
    def _read_sets(cls, sets: Any) -> Any:
        """Give one message for a mistake in a set, in place of one for each type that `eval` may have."""
        if not isinstance(sets, dict):
            return sets
        if "path" in sets and len(sets) > 1 and sets.keys() <= EvalSetConfig.model_fields.keys():
            raise ValueError("a set with settings of its own needs a name, as in `eval: {NAME: {path: ...}}`")
        return sets | _EVAL_SETS.validate_python({name: each for name, each in sets.items() if isinstance(each, dict)})

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.eval_split and isinstance(self.eval, dict) and "held_out" in self.eval:
            raise ValueError("eval_split makes a set named held_out; give the one under eval another name")
        if self.train and self.mixture:
            raise ValueError("train and mixture are two ways to give the training prompts; set data.train=null")
        if self.mixture and not self.weights:
            raise ValueError("every source of mixture has the weight 0")
        if bad := [name for name in self.mixture if not re.fullmatch(r"\w[\w.-]*", name)]:
            raise ValueError(f"the source {bad[0]!r} of mixture names metrics, so use letters, digits, _, - and .")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each source of the mixture that is drawn from, in the order of their names."""
        return {name: source.weight for name, source in sorted(self.mixture.items()) if source.weight}

    @property
    def evaluated(self) -> list[str]:
        """The names of all the evaluation sets."""
        return [*self.eval_sets, *["held_out"] * bool(self.eval_split)]

    @property
    def source_names(self) -> list[str | None]:
        """Each `Prompt.source` that the run's rows have."""
        return list(dict.fromkeys([*self.weights, *self.eval_sets])) if self.mixture else [None]

    @property
    def eval_sets(self) -> dict[str, EvalSetConfig]:
        """Each evaluation set, apart from the one that `eval_split` makes."""
        named = self.eval if isinstance(self.eval, dict) else {"eval": self.eval}
        return {
            name: each if isinstance(each, EvalSetConfig) else EvalSetConfig(path=each)
            for name, each in named.items()
            if each
        }

    def named_sources(self) -> Iterator[tuple[str, str]]:
        """Each file, glob or other source that a run reads, after its key."""
        mixed = [(f"data.mixture.{name}", self.mixture[name].path) for name in self.weights]
        evaluated = [("data.eval", each.path) for each in self.eval_sets.values()]
        for key, sources in [("data.train", self.train), *mixed, *evaluated]:
            yield from ((key, name) for name in ([sources] if isinstance(sources, str) else sources or ()))
