"""Sections for the reward functions, and the processes that run them."""

import re
import string
from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator

from megatron_grpo.config.sections.base import Location, Section


class RewardModelSettings(Section):
    """The kwargs of the built-in `reward_model`. docs/rewards.md explains each."""

    path: Annotated[str, Location.PATH_OR_NAME]
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    max_tokens: int | None = Field(None, ge=1)
    truncate: bool = False
    add_special_tokens: bool = False

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"should be auto, cpu, cuda or cuda:N, not {device!r}")
        return device


class JudgeSettings(Section):
    """The kwargs of the built-in `judge`. docs/rewards.md explains each."""

    url: str
    model: str = Field(min_length=1)
    prompt: str
    system_prompt: str | None = None
    api_key_env: str | None = None
    request: dict[str, Any] = Field(default_factory=dict)
    pattern: str | None = None
    verdicts: dict[str, float] = Field(default_factory=dict)
    range: tuple[float, float] | None = None
    max_requests: int = Field(32, ge=1, le=65_536)
    retries: int = Field(4, ge=0, le=100)
    timeout: float = Field(120.0, gt=0)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be a base URL, such as http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("cannot have a password or a query, as it is saved and shown; give a key by api_key_env")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be the name of an environment variable in capitals, and never the key itself")
        return name

    @field_validator("prompt")
    @classmethod
    def _check_prompt(cls, prompt: str) -> str:
        try:
            fields = [field for _, *field in string.Formatter().parse(prompt) if any(field)]
        except ValueError as error:
            raise ValueError(f"{error}; double a brace to keep it") from None
        for name, spec, conversion in fields:
            if spec or conversion or not re.fullmatch(r"\w[\w -]*", name or ""):
                raise ValueError(f"the braces at {name!r} hold more than a column's name; double a brace to keep it")
        if not any(name == "completion" for name, *_ in fields):
            raise ValueError("has no {completion}, so the judge would never see one")
        return prompt

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError("needs one (group), around the score")
        except re.error as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern

    @field_validator("range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("should be [lowest, highest]")
        return bounds

    @property
    def columns(self) -> list[str]:
        """The data's columns that the prompt names, in lower case."""
        names = dict.fromkeys(name.lower() for _, name, _, _ in string.Formatter().parse(self.prompt) if name)
        return [name for name in names if name not in ("prompt", "completion")]


class UnitTestsSettings(Section):
    """The kwargs of the built-in `unit_tests`. docs/rewards.md explains each."""

    partial: bool = False
    timeout: float = Field(5.0, gt=0, le=86_400)
    memory_mib: int = Field(1024, ge=64, le=1 << 24)
    concurrency: int | None = Field(None, ge=1, le=64)


# The built-ins whose kwargs are checked with the rest of the config.
SETTINGS: dict[str, type[Section]] = {
    "reward_model": RewardModelSettings,
    "judge": JudgeSettings,
    "unit_tests": UnitTestsSettings,
}
_IMPORTED_UNIT_TESTS = ("megatron_grpo.rewards:unit_tests", "megatron_grpo.rewards.code.reward:unit_tests")


class RewardConfig(Section):
    """One reward function. A sample's reward is the weighted sum. docs/rewards.md has the signatures."""

    function: Annotated[str, Location.FUNCTION] = Field(min_length=1)
    """A built-in's name, file.py:name or module:name. It may be a factory or a class."""
    weight: float = 1.0
    """Its weight in the sum. With 0 it is only a metric."""
    name: str | None = Field(None, min_length=1)
    """Its metric is `reward/<name>`. null: the function's name."""
    kwargs: dict[str, Any] = Field(default_factory=dict, validate_default=True)
    """Keyword arguments for each call of the function, or for the one call of a factory or a class."""
    factory: bool = False
    """`function` returns the reward function. Needed only if it takes `**kwargs`, or an argument that rewards get."""
    as_messages: bool = False
    """Pass a string prompt and its completions as message lists, as open-r1's and TRL's own rewards expect."""
    sources: tuple[str, ...] = ()
    """Score only the prompts of these sources in `data.mixture`, and of these evaluation sets. Empty: all."""

    @field_validator("function")
    @classmethod
    def _name_built_in(cls, function: str) -> str:
        """As the built-in, it is not held to `scoring.timeout`."""
        return "unit_tests" if function in _IMPORTED_UNIT_TESTS else function

    @field_validator("kwargs")
    @classmethod
    def _check_settings(cls, kwargs: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        settings = SETTINGS.get(info.data.get("function", ""))
        return settings.model_validate(kwargs).model_dump(mode="json", exclude_unset=True) if settings else kwargs

    def covers(self, source: str | None) -> bool:
        return not self.sources or source in self.sources


def reward_names(rewards: Sequence[RewardConfig]) -> list[str]:
    """Distinct names: a second `correct` becomes `correct_2`."""
    names: list[str] = []
    for reward in rewards:
        name = stem = reward.name or reward.function.rpartition(":")[2]
        copy = 1
        while name in names:
            copy += 1
            name = f"{stem}_{copy}"
        names.append(name)
    return names


def weights_by_name(rewards: Sequence[RewardConfig]) -> dict[str, float]:
    return dict(zip(reward_names(rewards), (reward.weight for reward in rewards), strict=True))


class ScoringConfig(Section):
    """The worker processes that run reward functions."""

    timeout: float = Field(60.0, gt=0)
    """Seconds that one function may spend on one group."""
    workers: int = Field(1, ge=1, le=1024)
    """Processes on each DP leader. Raise it for plain functions that are slow."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Calls of async functions that may run at once on each DP leader."""
