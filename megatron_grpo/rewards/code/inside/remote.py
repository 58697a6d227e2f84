"""Use the objects of another process: the tests call a program's functions, and it calls those that they pass.

Data is copied, so the tests compare real lists and numbers. Any other object stays where it is, behind a `Remote`.
"""

import copy
import json
import operator
import sys
import threading
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from numbers import Integral
from types import CodeType, CoroutineType, FrameType, GeneratorType, ModuleType, TracebackType
from typing import Any, NoReturn

from .values import Copier

_COMPARISONS = ("lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_IN_PLACE = ("iadd", "imul", "iand", "ior")
# What a `Remote` passes on as it is.
_FORWARDED: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (bool, int, float, str, repr, hash, len, abs, iter, next, reversed, setattr)},
    **{each.__name__: each for each in (format, round, copy.copy)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "index", "neg", "invert")},
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda value: value.__enter__(),
}
_TEST_RUNNERS = ("unittest", "_pytest", "pytest")  # their exceptions could skip a test
# For `isinstance`. No library's class is among them, as its code would then trust the stand-in's attributes.
_KINDS = {kind.__name__: kind for kind in (GeneratorType, dict, list, tuple, set, str, int, float)}
_ERROR_FIELDS = ("errno", "strerror", "filename", "value")  # of built-in exceptions, which `vars` does not show


class PeerLost(BaseException):
    """The other process has ended, or has sent nonsense."""


def _as_data(value: Any) -> Any:
    """The content of a subclass of a built-in type or of a dict's view, and otherwise None."""
    if isinstance(value, str):
        return str.__str__(value)
    kinds = {Integral: int, float: float, bytes: bytes, list: list, tuple: tuple, Mapping: dict, Set: set}
    return next((plain(value) for kind, plain in kinds.items() if isinstance(value, kind)), None)


def _public_attribute(value: Any, name: str) -> Any:
    """With what a decorator needs of a function."""
    if name == "__dict__":
        return {key: each for key, each in vars(value).items() if not key.startswith("_")}
    if name.startswith("_") and name not in ("__name__", "__qualname__", "__doc__"):
        raise AttributeError(name)
    return getattr(value, name)


def _set_public_attribute(value: Any, name: str, content: Any) -> None:
    if name.startswith("_"):
        raise AttributeError(name)
    setattr(value, name, content)


def run_coroutine(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in ("eq", "contains", *_COMPARISONS, *_ARITHMETIC)},
    **{name: getattr(operator, name) for name in _IN_PLACE},
    "deepcopy": copy.deepcopy,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "exit": lambda value, error: value.__exit__(error and type(error), error, None),
    "data": _as_data,
    "await": run_coroutine,
}


class Peer:
    """One end of the connection."""

    def __init__(
        self,
        connection: int,
        before_sending: Callable[[], None] = lambda: None,
        after_receiving: Callable[[], None] = lambda: None,
        has_secrets: bool = False,
    ) -> None:
        """With `has_secrets`, the other end gets no private attribute, frame or module, which lead to all else."""
        self._reader, self._writer = (open(connection, mode, closefd=False) for mode in ("rb", "wb"))  # noqa: SIM115
        self._before_sending, self._after_receiving, self._has_secrets = before_sending, after_receiving, has_secrets
        self._operations, self._lock, self.is_lost = dict(_OPERATIONS), threading.RLock(), False
        if has_secrets:
            self._operations |= {"getattr": _public_attribute, "setattr": _set_public_attribute}
        self._ours: dict[int, Any] = {}  # by id
        self._theirs: dict[int, Any] = {}  # the stand-in for each, by its id over there
        self._handles: dict[int, int] = {}  # of the stand-ins, by their own ids

    def serve(self, names: dict[str, Any]) -> NoReturn:
        self._operations |= {"has": names.__contains__, "get": names.__getitem__}
        while True:
            self._answer(*self._receive())

    def ask(self, operation: str, *arguments: Any) -> Any:
        copier = Copier(self._refer, self._resolve)
        question = copier.encode(arguments)
        with self._lock:
            try:
                self._send(operation, question)
                while (message := self._receive())[0] in self._operations:
                    self._answer(*message)
                _, result = copier.decode(message[1])
            except Exception as error:
                self.is_lost = True
                raise PeerLost from error
        if message[0] == "raised":
            raise result
        return result

    def _answer(self, operation: str, question: Any) -> None:
        copier = Copier(self._refer, self._resolve)
        arguments = copier.decode(question)
        try:
            kind, result = "returned", self._operations[operation](*arguments)
        except Exception as error:
            kind, result = "raised", error
        self._send(kind, copier.encode((arguments, result)))

    def _send(self, kind: str, data: Any) -> None:
        self._before_sending()
        self._writer.write(json.dumps([kind, data]).encode() + b"\n")
        self._writer.flush()

    def _receive(self) -> list[Any]:
        message: list[Any] = json.loads(self._reader.readline())
        self._after_receiving()
        return message

    def _refer(self, value: Any) -> list[Any]:
        if id(value) in self._handles:
            return ["yours", self._handles[id(value)]]
        if self._has_secrets and isinstance(value, FrameType | CodeType | TracebackType | ModuleType):
            raise TypeError(f"a program cannot be given a {type(value).__name__}")
        self._ours[id(value)] = value
        if isinstance(value, Exception):
            fields = {name: each for name in _ERROR_FIELDS if (each := getattr(value, name, None)) is not None}
            details = Copier(self._refer, self._resolve).encode((value.args, vars(value), fields))
            return ["error", self._refer(type(value)), details, str(value)]
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [self._refer(base) for base in value.__bases__ if issubclass(base, Exception)]
            return ["error class", id(value), value.__module__, value.__name__, bases]
        if isinstance(value, CoroutineType):
            return ["coroutine", id(value)]
        return ["object", id(value), next((name for name, kind in _KINDS.items() if isinstance(value, kind)), "")]

    def _resolve(self, kind: str, handle: Any, *details: Any) -> Any:
        if kind == "yours":
            return self._ours[handle]
        if kind == "error":
            error_class = self._resolve(*handle)
            error = error_class.__new__(error_class)
            error.args, attributes, fields = Copier(self._refer, self._resolve).decode(details[0])
            for name in fields.keys() & _ERROR_FIELDS:
                with suppress(AttributeError):  # a property
                    setattr(error, name, fields[name])
            vars(error).update(attributes, _text=details[1])
            return error
        if kind == "coroutine":
            return self._await(self._resolve("object", handle))
        if handle not in self._theirs:
            self._theirs[handle] = self._error_class(*details) if kind == "error class" else Remote(self, *details)
            self._handles[id(self._theirs[handle])] = handle
        return self._theirs[handle]

    def _error_class(self, module: str, name: str, bases: list[Any]) -> type:
        """The same class if this process has it, so that `except` works, and otherwise one like it."""
        known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(known, type) and issubclass(known, Exception) and not known.__module__.startswith(_TEST_RUNNERS):
            return known
        parents = [self._resolve(*base) for base in bases]
        if not all(type(parent) is type and issubclass(parent, Exception) for parent in parents):
            raise TypeError("not an exception")
        return type(name, tuple(parents) or (Exception,), {"__str__": lambda error: vars(error).get("_text", "")})

    async def _await(self, coroutine: "Remote") -> Any:
        return self.ask("await", coroutine)


class Remote:
    """An object of the other process. It never sees a value that it is compared with, so it cannot just agree."""

    __slots__ = ("__kind", "__peer")

    def __init__(self, peer: Peer, kind: str = "") -> None:
        object.__setattr__(self, "_Remote__peer", peer)
        object.__setattr__(self, "_Remote__kind", _KINDS.get(kind, Remote))

    def __deepcopy__(self, memo: object) -> Any:
        return self.__ask("deepcopy", self)

    def __ask(self, operation: str, *arguments: Any) -> Any:
        return self.__peer.ask(operation, *arguments)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__ask("call", self, arguments, keywords)

    def __getattribute__(self, name: str) -> Any:
        """Every class has these two, so they would never reach `__getattr__`."""
        if name == "__doc__":
            raise AttributeError(name)
        return object.__getattribute__(self, "_Remote__kind" if name == "__class__" else name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would read memory at an address that these give
            raise AttributeError(name)
        return self.__ask("getattr", self, name)

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        is_handled = self.__ask("exit", self, error if isinstance(error, Exception) else None)
        return bool(is_handled) and isinstance(error, Exception) and not isinstance(error, AssertionError)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Remote):
            return self.__ask("eq", self, other)
        return (data := self.__data()) is not None and data == other

    def __contains__(self, item: Any) -> bool:
        if (data := self.__data()) is not None:
            return item in data
        with suppress(TypeError):  # it cannot list its items
            return any(each == item for each in self.__ask("iter", self))
        return bool(self.__ask("contains", self, item) and not self.__ask("contains", self, "\0in nothing"))

    def __data(self) -> Any:
        data = self.__ask("data", self)
        return None if isinstance(data, Remote) else data

    def _apply(self, name: str, *operands: Any) -> Any:
        if all(isinstance(each, Remote) for each in operands):
            return self.__ask(name, *operands)
        if (data := self.__data()) is not None:
            return _OPERATIONS[name](*(data if each is self else each for each in operands))
        # `vector * 2` may work, but not `abs(result - expected) < 1e-6`.
        if name in (*_COMPARISONS, "sub") or not isinstance(result := self.__ask(name, *operands), Remote):
            return NotImplemented
        return result

    def _forward(self, name: str, *arguments: Any) -> Any:
        return self.__ask(name, self, *arguments)


def _add_special_methods() -> None:
    """Python looks these up on the class, never through `__getattr__`."""
    for name in _FORWARDED:
        setattr(Remote, f"__{name}__", lambda self, *arguments, name=name: self._forward(name, *arguments))
    for name in (*_COMPARISONS, *_ARITHMETIC, *_IN_PLACE):
        setattr(Remote, f"__{name}__", lambda self, other, name=name: self._apply(name, self, other))
    for name in _ARITHMETIC:
        setattr(Remote, f"__r{name}__", lambda self, other, name=name: self._apply(name, other, self))


_add_special_methods()
