"""Collect what a reward function reports beside its scores: TRL's `log_metric` and `log_extra`, and verl's fields."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from megatron_grpo.json_values import to_json_value
from megatron_grpo.records import MAX_REWARD
from megatron_grpo.rewards.workers.calls import Outcome, Rating
from megatron_grpo.usercode.failures import MisuseError, storable


class Logbook:
    """Holds what one call of a function reports."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if not isinstance(number := _plain(value), Real):
            raise MisuseError(f"log_metric({name!r}, ...) needs a number, not {value!r:.60}")
        if _can_average(number):
            self._metrics[storable(name)].append(float(number))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise MisuseError(f"log_extra({column!r}, ...) needs a list, not {values!r:.60}")
        self._extras[storable(column)].extend(to_json_value(list(values), storable))

    def ratings(self, outcomes: Sequence[Outcome], fields: Sequence[Mapping[Any, Any]]) -> list[Rating]:
        """`fields` are each completion's own, from a dict that the function returned for it."""
        for column, values in self._extras.items():
            if len(values) != len(outcomes):
                raise MisuseError(f"log_extra got {len(values)} values of {column!r} for {len(outcomes)} completions")
        ratings = []
        for index, (outcome, completion_fields) in enumerate(zip(outcomes, fields, strict=True)):
            # As many completions carry the mean as there were calls, so the mean over episodes is that over calls.
            metrics = {name: fmean(values) for name, values in self._metrics.items() if index < len(values)}
            extras = {column: values[index] for column, values in self._extras.items()}
            for name, value in completion_fields.items():
                if not isinstance(value := _plain(value), Real):
                    extras[storable(name)] = to_json_value(value, storable)
                elif _can_average(value):
                    metrics[storable(name)] = float(value)
            ratings.append(Rating(outcome, metrics, extras))
        return ratings


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _can_average(number: Any) -> bool:
    return bool(abs(number) <= MAX_REWARD)  # not NaN either
