"""A digest of what a Python object would do, by which a resume tells that it has changed."""

import copyreg
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from megatron_grpo.usercode.passed_objects import import_path

_SCALARS = (str, bytes, int, float, bool, complex, type(None))


def digest(value: Any) -> str:
    """Hash all that a copy of the value would hold. A pickle would name the notebook's cell, and order sets."""
    total, waiting = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, Any]] = {}  # it holds each value, so that no other gets its id
    while waiting:
        if type(value := waiting.pop()) in _SCALARS:
            total.update(value if type(value) is bytes else ascii(value).encode())
        elif id(value) in seen:
            total.update(b"@%d" % seen[id(value)][0])
        else:
            if type(value) is not tuple:  # equal ones may or may not be one object
                seen[id(value)] = len(seen), value
            waiting += (parts := _parts(value))
            total.update(b"(%d" % len(parts))
        total.update(b",")
    return total.hexdigest()[:12]


def _parts(value: Any) -> list[Any]:
    if type(value) in (tuple, list):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(re.sub(r" at 0x\w+", "", ascii(item)) for item in value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_varnames, *value.co_consts]
    if isinstance(value, ModuleType):
        with suppress(OSError, AttributeError, TypeError):  # it has no file
            return [value.__name__, Path(value.__file__).read_bytes()]  # type: ignore[arg-type]
        return [value.__name__]
    if inspect.isclass(value):
        if path := import_path(value):
            return [path, sys.modules[value.__module__], *value.__bases__]
        return [value.__name__, *value.__bases__, *(item for item in vars(value).items() if _is_own(*item))]
    if inspect.isfunction(value):
        return [path, sys.modules[value.__module__]] if (path := import_path(value)) else _of_function(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    with suppress(Exception):  # pickle knows how to take any other apart
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a name, as of a function under `lru_cache`
            return [reduced, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return [type(value).__name__]


def _of_function(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    parts += [function.__doc__, function.__annotations__]  # a tool's schema is made of these
    parts += [function.__globals__.get(name) for name in _names_in(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            parts.append(cell.cell_contents)
    return parts


def _is_own(name: str, value: Any) -> bool:
    """Whether the user wrote this member. Python keeps notes in a class too, such as the line at which it begins."""
    return inspect.isfunction(value) or not (name.startswith("__") and name.endswith("__"))


def _names_in(code: CodeType) -> Iterator[str]:
    """The global names that the code uses, also in its comprehensions and inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
