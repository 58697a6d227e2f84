"""Tell a Python caller's callbacks of each step and evaluation."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Literal, get_args

from megatron_grpo.errors import InputError

Event = Literal["on_step", "on_evaluation"]
Listener = Callable[[Event, dict[str, Any]], bool]  # True asks the run to stop


class Callbacks:
    """A listener. A callback is an object with a method for either event, or a function, which stands for `on_step`."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._handlers: list[tuple[str, Callable[[dict[str, Any]], Any]]] = []
        for index, callback in enumerate(callbacks):
            own = [(event, getattr(callback, event)) for event in get_args(Event) if hasattr(callback, event)]
            if isinstance(callback, type):
                raise InputError(f"callbacks[{index}] is the class {callback.__name__}; pass an instance")
            if not own and not callable(callback):
                hint = "; transformers' TrainerCallback has other methods" * hasattr(callback, "on_step_end")
                raise InputError(
                    f"callbacks[{index}] must be a function of a step's metrics, or have a method "
                    f"on_step(metrics) or on_evaluation(result){hint}"
                )
            self._handlers += own or [("on_step", callback)]

    def __call__(self, event: Event, values: dict[str, Any]) -> bool:
        # Only True itself stops, as a lambda may well return what `file.write` did.
        answers = [handler(deepcopy(values)) is True for own, handler in self._handlers if own == event]
        return any(answers)
