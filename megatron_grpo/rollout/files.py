"""The rollouts format: one JSON line for each row, in group order."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from megatron_grpo.errors import InputError
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.json_values import shortened, to_json_value
from megatron_grpo.models import Architecture
from megatron_grpo.models.choices import decode_choices, encode_choices
from megatron_grpo.records import (
    LOGPROBS,
    MAX_REWARD,
    ROUTING,
    TEACHER_LOGPROBS,
    TURN_ADVANTAGES,
    WEIGHT_VERSIONS,
    AgentCounts,
    Call,
    Choices,
    DataRow,
    Episode,
    FinishReason,
    Group,
    Row,
    Score,
)
from megatron_grpo.rollout.stored_images import ImageFolder, ImagePlace

_MAX_ANSWER = 4096  # characters; it is on every line, and may be megabytes of test cases
_VALUE_TYPES = {
    WEIGHT_VERSIONS: np.int32,
    LOGPROBS: np.float32,
    TEACHER_LOGPROBS: np.float32,
}  # fields of `RolloutLine`

# Without `fail_fast`, a long list of wrong values would cost an error object for each.
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31, strict=True)]], Field(fail_fast=True)]
_Reward = Annotated[float, Field(strict=True, ge=-MAX_REWARD, le=MAX_REWARD)]
_CALLS = TypeAdapter(Annotated[list[tuple[StrictInt, StrictInt, _Reward | None]], Field(fail_fast=True)])


class RolloutLine(BaseModel):
    """Only the first five fields are required. Unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore")

    step: int = Field(ge=0)
    group: int = Field(ge=0)
    prompt_ids: _TokenIds = Field(min_length=1)
    completion_ids: _TokenIds
    reward: Annotated[float, Field(allow_inf_nan=False)] | None
    episode: int | None = Field(None, ge=0)
    finish_reason: FinishReason | None = None
    logprobs: Annotated[list[float | None], Field(fail_fast=True)] | None = None
    loss_mask: Annotated[list[bool], Field(fail_fast=True)] | None = None
    prompt: Any = None
    completion: Any = None
    rewards: dict[str, float | None] | None = None
    failures: dict[str, str] | None = None
    weight_version: int | None = None
    weight_versions: _TokenIds | None = None
    thinned: bool | None = None
    sampled_spans: tuple[tuple[int, int], ...] | None = None
    counts: AgentCounts | None = None
    routing: Any = None  # read only for `router_replay: sampler`, as a user's file may have its own field by this name
    teacher_logprobs: Annotated[list[float | None], Field(fail_fast=True)] | None = None
    origin: str | None = None
    answer: Any = None
    source: str | None = None
    metrics: dict[str, _Reward | None] | None = None
    extras: dict[str, Any] | None = None
    role: str | None = None
    turns: Any = None  # see `calls`
    images: Any = None  # see `image_paths`
    image_places: Annotated[list[ImagePlace], Field(fail_fast=True)] | None = None
    _placed: tuple[PlacedImage, ...] = ()

    @field_validator(
        "sampled_spans", "counts", "teacher_logprobs", "origin", "source", "metrics", "extras", "role", mode="wrap"
    )
    @classmethod
    def _ignore_another_form(cls, value: Any, read: Callable[[Any], Any]) -> Any:
        """A user's file may have fields of its own by these names."""
        try:
            return read(value)
        except ValidationError:
            return None

    @model_validator(mode="after")
    def _check_per_token_fields(self) -> Self:
        tokens = len(self.completion_ids)
        for name in ("logprobs", "loss_mask", "weight_versions"):
            if (values := getattr(self, name)) is not None and len(values) != tokens:
                raise ValueError(f"{name} has {len(values)} entries for {tokens} completion tokens")
        if self.logprobs is not None:
            broken = np.flatnonzero(~np.isfinite(np.array(self.logprobs, np.float32)) & self.mask())
            if len(broken):
                raise ValueError(f"logprobs[{broken[0]}] is {self.logprobs[broken[0]]} on a loss token")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        parts = {f"rewards.{name}": value for name, value in (self.rewards or {}).items()}
        for name, value in {"reward": self.reward, **parts}.items():
            if value is not None and abs(value) > MAX_REWARD:
                raise ValueError(f"{name} is {value}, beyond ±{MAX_REWARD}")
        return self

    def mask(self) -> np.ndarray:
        recorded = [True] * len(self.completion_ids) if self.loss_mask is None else self.loss_mask
        return np.array(recorded, np.bool_) & (self.reward is not None)

    def values(self) -> dict[str, np.ndarray]:
        """Its `Row.values`: those of the fields that have an entry for each completion token."""
        fields = {name: getattr(self, name) for name in _VALUE_TYPES}
        whole = {
            name: each for name, each in fields.items() if each is not None and len(each) == len(self.completion_ids)
        }
        return {name: np.array(each, _VALUE_TYPES[name]) for name, each in whole.items()}

    def calls(self) -> tuple[Call, ...]:
        """Raises ValueError if `turns` is not in our form, as in a user's file that has such a field of its own."""
        try:
            calls = tuple(
                Call(first, stop, each or 0.0) for first, stop, each in _CALLS.validate_python(self.turns or [])
            )
        except ValidationError:
            raise ValueError(f"must be a list of [first, stop, reward], not {self.turns!r:.60}") from None
        end = 0
        for call in calls:
            if not end <= call.first < call.stop <= len(self.completion_ids):
                raise ValueError(
                    f"has {list(call)}, which is empty, overlaps the call before it, or lies outside the "
                    f"{len(self.completion_ids)} completion tokens"
                )
            end = call.stop
        return calls

    def image_paths(self) -> list[str]:
        """Relative to its file. Raises ValueError if `images` is not in our form."""
        if self.images and not (isinstance(self.images, list) and all(isinstance(each, str) for each in self.images)):
            raise ValueError(f"images must be a list of paths, not {self.images!r:.60}")
        return self.images or []

    def with_images(self, read: Callable[[str], Image]) -> Self:
        """Give its row the images at its `image_places`. `read` takes each of its paths."""
        self._placed = (
            tuple(
                PlacedImage(read(path), tuple(range(*run) for run in place.runs), place.grid)
                for path, place in zip(self.images, self.image_places, strict=True)
            )
            if self.image_places
            else ()
        )
        return self

    def data_row(self) -> DataRow:
        """Without an `origin`, a `source` is a user's own field, and must not split the metrics."""
        return DataRow(self.origin, self.answer, self.source if self.origin else None)

    def sampled_routing(self, routed: Architecture | None) -> Choices | None:
        if routed is None or not self.mask().any():
            return None
        return decode_choices(self.routing, routed, len(self.prompt_ids) + len(self.completion_ids))


def parse_line(text: str | bytes, origin: str) -> RolloutLine:
    try:
        return RolloutLine.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ").replace(" at line 1 column", " at column")
        if first["type"] in ("json_invalid", "model_type"):
            message += "; each line must be one JSON object"
        elif field and first["type"] != "missing":
            message += f", not {first['input']!r:.40}"
            if field == "reward":
                message += "; null masks an episode"
        raise InputError(f"{origin}: {field}: {message}" if field else f"{origin}: {message}") from None


def to_groups(lines: Iterable[RolloutLine], routed: Architecture | None = None) -> dict[int, Group]:
    """The lines of one step, by group. Numbered episodes come first, and the rest in the order of their lines.

    With `routed`, rows get the sampler's routing of that model.
    """
    groups: dict[int, dict[tuple[bool, int], list[RolloutLine]]] = defaultdict(lambda: defaultdict(list))
    for position, line in enumerate(lines):
        groups[line.group][(True, position) if line.episode is None else (False, line.episode)].append(line)
    return {
        number: _to_group([group[key] for key in sorted(group)], routed) for number, group in sorted(groups.items())
    }


def format_group(
    step: int,
    number: int,
    group: Group,
    advantages: Sequence[float] | None = None,
    thinned: bool = False,
    images: ImageFolder | None = None,
) -> Iterator[bytes]:
    """The group's images are stored in `images`, which only a group that has none may do without."""
    answers = {id(episode.data_row.answer): episode.data_row.answer for episode in group}  # a live group has one
    answers = {key: shortened(to_json_value(answer), _MAX_ANSWER) for key, answer in answers.items()}
    attempts = list(accumulate(not episode.joins_previous for episode in group))
    for index, episode in enumerate(group):
        origin, answer, source = episode.data_row
        logged = {"metrics": episode.score.metrics, "extras": episode.score.extras}
        is_trained = any(row.loss_tokens for row in episode.rows)
        for row in episode.rows:
            gains = row.values.get(TURN_ADVANTAGES) if is_trained and row.calls else None
            assert images or not row.images
            record = {
                "step": step,
                "group": number,
                "episode": attempts[index] - 1,
                **({"role": episode.role} if episode.role else {}),
                **({"thinned": True} if thinned else {}),
                "origin": to_json_value(origin),
                **({"source": to_json_value(source)} if source else {}),
                "answer": answers[id(answer)],
                "reward": episode.score.reward,
                "advantage": advantages[index] if advantages and is_trained else None,
                "finish_reason": row.finish_reason,
                "prompt": row.prompt_text,
                "completion": row.text,
                **({"sampled_spans": row.sampled_spans} if row.sampled_spans else {}),
                **({"turns": row.calls} if row.calls else {}),
                **({} if gains is None else {TURN_ADVANTAGES: [gains[call.first].item() for call in row.calls]}),
                **({"counts": episode.counts._asdict()} if episode.counts else {}),
                "rewards": dict(episode.score.parts),
                "failures": dict(episode.score.failures),
                **{key: to_json_value(values) for key, values in logged.items() if values},
                "weight_version": row.weight_version,
                **(images.fields(row.images) if images and row.images else {}),
                "prompt_ids": row.prompt_ids.tolist(),
                "completion_ids": row.completion_ids.tolist(),
                "loss_mask": row.loss_mask.astype(int).tolist(),
                **{WEIGHT_VERSIONS: None, LOGPROBS: None},  # every line has these two
                **{name: _with_nulls(values) for name, values in row.values.items() if name != TURN_ADVANTAGES},
                **({ROUTING: encode_choices(row.inputs[ROUTING])} if ROUTING in row.inputs else {}),
            }
            yield json.dumps(record, allow_nan=False).encode() + b"\n"


def _with_nulls(values: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _to_group(episodes: Sequence[Sequence[RolloutLine]], routed: Architecture | None) -> Group:
    prompts: dict[tuple[int, ...], np.ndarray] = {}  # equal prompts are one array, which is then sent once

    def to_row(line: RolloutLine) -> Row:
        return Row(
            prompt_ids=prompts.setdefault(tuple(line.prompt_ids), np.array(line.prompt_ids, np.int32)),
            completion_ids=np.array(line.completion_ids, np.int32),
            loss_mask=line.mask(),
            values=line.values(),
            inputs={} if (choices := line.sampled_routing(routed)) is None else {ROUTING: choices},
            finish_reason=line.finish_reason,
            weight_version=line.weight_version,
            prompt_text=_text(line.prompt),
            text=_text(line.completion),
            sampled_spans=line.sampled_spans,
            calls=_calls_if_ours(line),
            images=line._placed,
        )

    return tuple(
        Episode(tuple(map(to_row, lines)), _score(lines), lines[0].counts, lines[0].data_row(), role, place > 0)
        for all_lines in episodes
        for place, (role, lines) in enumerate(_by_role(all_lines).items())
    )


def _by_role(lines: Iterable[RolloutLine]) -> dict[str | None, list[RolloutLine]]:
    by_role = defaultdict(list)
    for line in lines:
        by_role[line.role].append(line)
    return by_role


def _calls_if_ours(line: RolloutLine) -> tuple[Call, ...]:
    """A replay that needs them has refused any other form before step 1."""
    with suppress(ValueError):
        return line.calls()
    return ()


def _score(lines: Sequence[RolloutLine]) -> Score:
    def of_all_lines(field: str) -> dict[str, Any]:
        return {name: value for line in lines for name, value in (getattr(line, field) or {}).items()}

    metrics = {name: value for name, value in of_all_lines("metrics").items() if value is not None}
    return Score(lines[0].reward, of_all_lines("rewards"), of_all_lines("failures"), metrics, of_all_lines("extras"))


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
