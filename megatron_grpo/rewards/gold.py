"""Where a row keeps its gold answer."""

import math
from collections.abc import Mapping
from typing import Any

GOLD_COLUMNS = ("answer", "solution", "ground_truth")


def with_ground_truth(columns: Mapping[str, Any]) -> dict[str, Any]:
    """verl's files keep it in reward_model.ground_truth. Lift it to where functions look.

    In a set of several files, a column that this row's file lacks is None, and must not hide it.
    """
    model = columns.get("reward_model")
    if not isinstance(model, Mapping) or "ground_truth" not in model:
        return dict(columns)
    names = ("answer", "ground_truth")
    filled = {**dict.fromkeys(names), **columns}
    return {key: model["ground_truth"] if key.lower() in names and v is None else v for key, v in filled.items()}


def gold_answer(columns: Mapping[str, Any]) -> Any:
    """The row's gold answer, or None if it has none in the usual places."""
    golds = map(with_ground_truth(columns).get, GOLD_COLUMNS)
    return next(filter(has_value, golds), None)


def has_value(value: Any) -> bool:
    """Not None, NaN, blank text, or a list of nothing else."""
    if isinstance(value, list):
        return any(map(has_value, value))
    return value is not None and not (isinstance(value, float) and math.isnan(value)) and bool(str(value).strip())
