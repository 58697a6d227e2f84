"""Pass `trainer_state`, `log_metric` and `log_extra` through `**kwargs` without breaking a loop over them.

Our rewards may count on each of their `**kwargs` being a list with an item for each completion, and TRL's look there
for these three. So each is both: it works as itself, and it is a column in which no row has a value.
"""

from collections.abc import Callable
from typing import Any


class _ObjectColumn(list[None]):
    def __init__(self, value: object, size: int) -> None:
        super().__init__([None] * size)
        vars(self).update(vars(value))


class _FunctionColumn(list[None]):
    def __init__(self, function: Callable[..., Any], size: int) -> None:
        super().__init__([None] * size)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def as_empty_column(value: object, size: int) -> list[None]:
    return _FunctionColumn(value, size) if callable(value) else _ObjectColumn(value, size)
