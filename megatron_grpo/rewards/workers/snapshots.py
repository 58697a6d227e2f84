"""Carry an episode's environment, and the lists that its tools returned, from the agent's process to a reward's."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import cloudpickle

from megatron_grpo.chat.image_parts import images_in, with_image_parts, with_pictures, with_written_marks
from megatron_grpo.records import Message

ITEMS = "pickled_items"  # in a tool's message whose content is the text of a list


def take_snapshot(environment: Any) -> bytes:
    """Attributes that cannot be copied, such as a connection or a lock, are left out."""
    kind = type(environment)
    if intact := pickled_copy(environment):
        return pickle.dumps((None, intact))
    attributes = {name: value for name, value in getattr(environment, "__dict__", {}).items() if pickled_copy(value)}
    return pickled_copy((kind, attributes)) or pickle.dumps((SimpleNamespace, attributes))


def with_results(messages: list[Message], as_lists: bool) -> list[Message]:
    """A copy of the messages. With `as_lists`, a list that a tool returned takes the place of its text.

    A content with images is then a list of parts too. Otherwise it has a written mark for each.
    """
    copies = deepcopy(messages)
    for message in copies:
        if (items := message.pop(ITEMS, None)) and as_lists:
            message["content"] = pickle.loads(items)
    if not any(images_in(copies)):
        return copies
    return list(with_pictures(list(map(with_image_parts, copies))) if as_lists else map(with_written_marks, copies))


class Environments(Sequence[Any]):
    """Restores them at first use, which imports the agent's file. Most rewards that take `**kwargs` never look."""

    def __init__(self, snapshots: list[bytes]) -> None:
        self._snapshots = snapshots

    def __len__(self) -> int:
        return len(self._snapshots)

    def __getitem__(self, index: Any) -> Any:
        return self._restored[index]

    @cached_property
    def _restored(self) -> list[Any]:
        return list(map(_restore, self._snapshots))


def _restore(snapshot: bytes) -> Any:
    kind, state = pickle.loads(snapshot)
    if kind is None:
        return pickle.loads(state)
    if hasattr(kind, "__del__"):
        kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
    environment = kind.__new__(kind)
    if state:
        vars(environment).update(state)
    return environment


def pickled_copy(value: Any) -> bytes | None:
    """The pickle, or None unless it loads again. A copy with `__del__` would release the original's resources."""
    with suppress(Exception):  # a class may refuse in any way
        if not hasattr(type(value), "__del__"):
            pickle.loads(pickled := cloudpickle.dumps(value))  # its class may be a notebook's
            return pickled
    return None
