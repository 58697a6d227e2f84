"""Carry an episode's environment from its agent's process to a reward's `environments` argument."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import cloudpickle


def take_snapshot(environment: Any) -> bytes:
    """Attributes that cannot be copied, such as a connection or a lock, are left out."""
    kind = type(environment)
    if intact := _pickled(environment):
        return pickle.dumps((None, intact))
    attributes = {name: value for name, value in getattr(environment, "__dict__", {}).items() if _pickled(value)}
    return _pickled((kind, attributes)) or pickle.dumps((SimpleNamespace, attributes))


class Environments(Sequence[Any]):
    """Restored at first use, which imports the agent's file. Most rewards that take `**kwargs` never look."""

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


def _pickled(value: Any) -> bytes | None:
    """None unless it loads again. A copy of what has `__del__` would release the original's resources."""
    with suppress(Exception):  # a class may refuse in any way
        if not hasattr(type(value), "__del__"):
            pickle.loads(pickled := cloudpickle.dumps(value))  # its class may be a notebook's
            return pickled
    return None
