"""Read a tree as the schema says: type its scalars, anchor its paths, and name the line of every mistake."""

import os
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from megatron_grpo.config.hints import hint, verl_hints
from megatron_grpo.config.schema import Config
from megatron_grpo.config.secrets import Key
from megatron_grpo.config.sections.base import Location, Section, did_you_mean
from megatron_grpo.config.sections.rewards import SETTINGS, RewardConfig
from megatron_grpo.config.tree import YamlNode, guess_type
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.passed_objects import OBJECT_PREFIX

_MAX_PROBLEMS = 60  # enough for a hint on each line of a config from TRL or verl


def bind(root: YamlNode) -> Config:
    binder = _Binder()
    values = binder.read(root, Config, (), None)
    if not binder.problems:
        try:
            return Config.model_validate(values)
        except ValidationError as error:
            for detail in error.errors():
                binder.explain(detail)
    problems = list(dict.fromkeys(binder.problems))
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    raise InputError("\n".join(problems))


def options(annotation: Any) -> list[Any]:
    """The members of a union, or the one type."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel)


def child_type(annotation: Any, part: str | int) -> Any:
    """The type under a key or a list index; None where the schema has no such thing."""
    for option in options(annotation):
        if option is Any:
            return Any
        if isinstance(part, int) and get_origin(option) in (tuple, list):
            return get_args(option)[0]
        if isinstance(part, str) and get_origin(option) in (dict, Mapping):
            return get_args(option)[1]
        if is_section(option) and part in option.model_fields:
            return option.model_fields[part].annotation
    return None


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, type[Section]]]:
    """Each dotted key of the schema, with the section that holds it."""
    for name, field in section.model_fields.items():
        yield prefix + name, section
        for option in options(field.annotation):
            if is_section(option):
                yield from all_keys(option, f"{prefix}{name}.")


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))


class _Binder:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self._nodes: dict[Key, YamlNode] = {}

    def read(self, node: YamlNode, annotation: Any, key: Key, location: Location | None) -> Any:
        self._nodes[key] = node
        kinds = options(annotation)
        section = next(filter(is_section, kinds), None)
        if node.is_null:
            if type(None) in kinds or Any in kinds:
                return None
            if section or child_type(annotation, "") is not None:
                return {}
            if child_type(annotation, 0) is not None:
                return []
            return self._report(node, key, "needs a value")
        if isinstance(node.value, dict):
            if section:
                return self._section(node, section, key)
            if (item := child_type(annotation, "")) is not None:
                return {name: self.read(child, item, (*key, name), location) for name, child in node.value.items()}
            hint = "; quote text that starts with a brace" if str in kinds else ""
            return self._report(node, key, f"expected {_shape(annotation)}, not a mapping{hint}")
        if isinstance(node.value, list):
            if (item := child_type(annotation, 0)) is None:
                return self._report(node, key, f"expected {_shape(annotation)}, not a list")
            return [self.read(child, item, (*key, index), location) for index, child in enumerate(node.value)]
        if not any(map(_is_scalar, kinds)):
            return self._report(node, key, f"expected {_shape(annotation)}, not {node.value!r}")
        return self._scalar(node, kinds, key, location)

    def _section(self, node: YamlNode, section: type[BaseModel], key: Key) -> dict[str, Any]:
        values = {}
        for name, child in node.value.items():
            if field := section.model_fields.get(name):
                location = next((mark for mark in field.metadata if isinstance(mark, Location)), None)
                is_kwargs = section is RewardConfig and name == "kwargs" and "function" in node.value
                settings = SETTINGS.get(str(node.value["function"].value)) if is_kwargs else None
                values[name] = self.read(child, settings or field.annotation, (*key, name), location)
            else:
                self._unknown(child, section, key, name)
        return values

    def _unknown(self, node: YamlNode, section: type[BaseModel], parent: Key, name: str) -> None:
        if len(self.problems) > _MAX_PROBLEMS:  # it will only be counted
            self.problems.append(_dotted((*parent, name)))
            return
        key = _dotted((*parent, name))
        if not (hints := list(verl_hints(key, node))):
            hints = [(key, node, hint(_dotted(parent), name, dict(all_keys()), list(section.model_fields)))]
        self.problems += [str(place.error(f"unknown key {unknown}; {text}")) for unknown, place, text in hints]

    def _scalar(self, node: YamlNode, kinds: list[Any], key: Key, location: Location | None) -> Any:
        value = node.value
        if not isinstance(value, str):
            if isinstance(value, bool) and bool not in kinds and Any not in kinds:
                return self._report(node, key, f"expected a number or text, not {value}")
            if Any in kinds and not isinstance(value, int | float):  # it must survive config.yaml
                return self._report(node, key, f"expected a value that YAML can hold, not {value!r:.80}")
            return value
        is_text = str in kinds or Path in kinds
        if node.plain and value.lower() == "none" and type(None) in kinds:
            return self._report(node, key, f'write null for no value, or "{value}" for that text') if is_text else None
        if location:
            try:
                return _anchor(value, node, location)
            except ValueError as error:
                return self._report(node, key, str(error))
        if node.plain and (Any in kinds or (is_text and {int, float, bool} & set(kinds))):
            return guess_type(value)
        if int in kinds and isinstance(number := guess_type(value), float):
            return number  # 1e4 is a whole number, which pydantic reads only from a float
        for kind in kinds:
            if node.plain and get_origin(kind) is Literal and value not in get_args(kind):
                return next((choice for choice in get_args(kind) if choice == guess_type(value)), value)
        return value  # pydantic reads numbers and flags from text, in base 10

    def _report(self, node: YamlNode, key: Key, message: str) -> Any:
        named = not key or node.place == f"override {_dotted(key)}"
        self.problems.append(str(node.error(message if named else f"{_dotted(key)}: {message}")))

    def explain(self, detail: Mapping[str, Any]) -> None:
        key: Key = detail["loc"]
        if detail["type"] == "too_short" and self.problems:
            return  # an item of that list has been reported already
        known = next(key[:end] for end in range(len(key), -1, -1) if key[:end] in self._nodes)
        node, given = self._nodes[known], detail["input"]
        if not known:  # the root's line would point nowhere
            node = YamlNode(None, node.origin)
        if detail["type"] == "missing":
            self._report(node, (), f"{_dotted(key)}{'.path' if key == ('model',) else ''} is required")
        elif detail["type"] == "value_error":
            self._report(node, known, str(detail["ctx"]["error"]))
        else:
            message = f"{detail['msg'].replace('Input should', 'should').split(', unable')[0]}, not {given!r:.80}"
            if detail["type"] == "literal_error":
                message += did_you_mean(str(given), re.findall(r"'([^']*)'", detail["ctx"]["expected"]))
            self._report(node, known, message)


def _is_scalar(kind: Any) -> bool:
    return not is_section(kind) and get_origin(kind) not in (tuple, list, dict, Mapping) and kind is not type(None)


def _shape(annotation: Any) -> str:
    shapes = []
    for kind in options(annotation):
        if is_section(kind):
            shapes.append(f"a mapping such as {{{next(iter(kind.model_fields))}: ...}}")
        elif get_origin(kind) in (tuple, list):
            shapes.append("a list in [brackets]")
        elif kind is not type(None):
            shapes.append("one value" if _is_scalar(kind) else "a mapping")
    return " or ".join(dict.fromkeys(shapes))


def _anchor(value: str, node: YamlNode, location: Location) -> str:
    if not value.strip():
        raise ValueError("is empty")
    if location is Location.FUNCTION:
        file, _, name = value.rpartition(":")
        return f"{_absolute(file, node.origin.folder)}:{name}" if file.endswith(".py") else value
    # A run's outputs and inputs cannot live in the package.
    folder = Path.cwd() if node.origin.shipped else node.origin.folder
    if location is Location.SOURCE and value.startswith(("generated:", "hub:", OBJECT_PREFIX)):
        return value
    if location is Location.PROGRAM and "/" not in value:
        return value
    if "://" in value:
        raise ValueError(f"{value} is a URL; download it and give its path")
    path = _absolute(value, folder)
    written_as_path = value.startswith((".", "/", "~", "$")) or value.endswith("/") or value.count("/") > 1
    return value if location is Location.PATH_OR_NAME and not (written_as_path or os.path.exists(path)) else path


def _absolute(path: str, folder: Path) -> str:
    path = os.path.expandvars(os.path.expanduser(path))
    if unset := re.search(r"\$\{\w+\}|^\$\w+", path):
        raise ValueError(f"the environment variable {unset[0]} is not set")
    if "\0" in path:
        raise ValueError("a path cannot hold a NUL character")
    return os.path.normpath(folder / path)  # links stay: a virtual environment's programs depend on theirs
