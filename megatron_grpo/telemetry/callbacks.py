"""Tell a Python caller's callbacks of each step and evaluation."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Literal, get_args

import numpy as np

from megatron_grpo.errors import InputError

Event = Literal["on_step", "on_evaluation"]
Listener = Callable[[Event, dict[str, Any]], bool]  # True asks the run to stop


class Callbacks:
    """A `Listener` that calls objects with a method for either event, and functions, which stand for `on_step`."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._handlers: list[tuple[str, Callable[[dict[str, Any]], Any]]] = []
        self._error: Exception | None = None
        for index, callback in enumerate(callbacks if isinstance(callbacks, Iterable) else [callbacks]):
            methods = [(event, getattr(callback, event)) for event in get_args(Event) if hasattr(callback, event)]
            if isinstance(callback, type):
                raise InputError(f"callbacks[{index}] is the class {callback.__name__}; pass an instance")
            if not methods and not callable(callback):
                is_for_transformers = hasattr(callback, "on_step_end")
                hint = "; transformers' TrainerCallback has other methods" if is_for_transformers else ""
                raise InputError(
                    f"callbacks[{index}] must be a function of a step's metrics, or have a method "
                    f"on_step(metrics) or on_evaluation(result){hint}"
                )
            if hasattr(callback, "on_evaluate") and not hasattr(callback, "on_evaluation"):
                raise InputError(f"callbacks[{index}] has on_evaluate, which is never called; name it on_evaluation")
            self._handlers += methods or [("on_step", callback)]

    def __bool__(self) -> bool:
        return bool(self._handlers)

    def __call__(self, event: Event, values: dict[str, Any]) -> bool:
        """A callback that raises stops the run too, so that its steps are saved before the caller gets the error."""
        if self._error:
            return True
        try:
            answers = [handler(deepcopy(values)) for handled, handler in self._handlers if handled == event]
        except Exception as error:
            self._error = error
            return True
        return any(map(_is_true, answers))

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


def _is_true(answer: Any) -> bool:
    """Whether it is True and not just truthy, as a lambda may well return what `file.write` did."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
