"""Copy values between two processes, as JSON. Only the types named here are ever built, so no code crosses."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from pathlib import PosixPath
from typing import Any

_SCALARS = {type(None), bool, int, float, str}
# How to take a value of each type apart, into the arguments that build it.
_FROZEN: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((tuple, frozenset, bytes), list),
    **dict.fromkeys((Decimal, Fraction, PosixPath), lambda value: [str(value)]),
    **dict.fromkeys((date, datetime, time), lambda value: [value.isoformat()]),
    **dict.fromkeys((range, slice), attrgetter("start", "stop", "step")),
    complex: attrgetter("real", "imag"),
    timedelta: attrgetter("days", "seconds", "microseconds"),
}
_MUTABLE = (list, deque, bytearray, set, dict, OrderedDict, defaultdict, Counter)
_SETTINGS = {defaultdict: "default_factory", deque: "maxlen"}  # what a container has besides its items
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_SCALARS, *_FROZEN, *_MUTABLE)}


class Copier:
    """For a question and its reply. A container keeps its number in both, so a change to an argument comes back."""

    def __init__(self, refer: Callable[[Any], list[Any]], resolve: Callable[..., Any]) -> None:
        """`refer` encodes what cannot be copied, and `resolve` decodes that."""
        self._refer, self._resolve = refer, resolve
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}  # by id
        self._written: set[int] = set()

    def encode(self, value: Any) -> Any:
        if (kind := type(value)) in _SCALARS:
            return value
        if kind in _MUTABLE:
            return self._encode_container(value)
        if kind in _FROZEN:
            return [kind.__name__, self._encode_all(_FROZEN[kind](value))]
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        if isinstance(value, tuple) and hasattr(kind, "_fields") and kind.__bases__ == (tuple,):
            return ["namedtuple", kind.__name__, kind._fields, self._encode_all(value)]
        if numpy := sys.modules.get("numpy"):
            if isinstance(value, numpy.generic) and type(value.item()) is not kind:
                return self.encode(value.item())
            if kind is numpy.ndarray:
                return self._encode_container(value)
        return self._refer(value)

    def decode(self, data: Any) -> Any:
        match data:
            case ["seen", number]:
                return self._containers[number]
            case ["type", name]:
                return _TYPES[name]
            case ["namedtuple", name, fields, items]:
                return namedtuple(name, fields, rename=True)(*self._decode_all(items))
            case ["ndarray", number, items, dtype, shape]:
                return self._decode_array(number, items, dtype, shape)
            case [name, parts] if _TYPES.get(name) in _FROZEN:
                kind, parts = _TYPES[name], self._decode_all(parts)
                return kind(parts) if _FROZEN[kind] is list else getattr(kind, "fromisoformat", kind)(*parts)
            case [name, number, items, setting] if _TYPES.get(name) in _MUTABLE:
                return self._decode_container(_TYPES[name], number, items, self.decode(setting))
            case [*reference]:
                return self._resolve(*reference)
        return data

    def _encode_all(self, items: Any) -> list[Any]:
        return [item if type(item) in _SCALARS else self.encode(item) for item in items]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        return [self.decode(item) if type(item) is list else item for item in items]

    def _encode_container(self, container: Any) -> list[Any]:
        if id(container) not in self._numbers:
            self._keep(container)
        if (number := self._numbers[id(container)]) in self._written:
            return ["seen", number]
        self._written.add(number)
        if (kind := type(container)) not in _MUTABLE:
            flat = self._encode_all(container.ravel().tolist())
            return ["ndarray", number, flat, container.dtype.str, container.shape]
        setting = self.encode(getattr(container, _SETTINGS[kind])) if kind in _SETTINGS else None
        items = [*container, *container.values()] if isinstance(container, dict) else container
        return [kind.__name__, number, self._encode_all(items), setting]

    def _decode_array(self, number: int, data: list[Any], dtype: str, shape: list[int]) -> Any:
        import numpy

        if number == len(self._containers):
            self._keep(numpy.empty(shape, dtype))
        array, items = self._containers[number], self._decode_all(data)
        if array.flags.writeable:
            array.flat = numpy.fromiter(items, dtype)
        return array

    def _decode_container(self, kind: type, number: int, data: list[Any], setting: Any) -> Any:
        if number == len(self._containers):
            self._keep(deque(maxlen=setting) if kind is deque else kind(setting) if kind is defaultdict else kind())
        container, items = self._containers[number], self._decode_all(data)
        if isinstance(container, set):
            container.difference_update(container - set(items))  # if it is unchanged, a loop over it can go on
            container.update(items)
        elif isinstance(container, dict):
            keys, values = items[: len(items) // 2], items[len(items) // 2 :]
            if list(container) != keys:
                container.clear()
            for key, value in zip(keys, values, strict=True):
                container[key] = value
        else:
            container.clear()
            container.extend(items)
        return container

    def _keep(self, container: Any) -> None:
        self._numbers[id(container)] = len(self._containers)
        self._containers.append(container)
