"""YAML as a tree that remembers where each value was written, and has not yet guessed its type.

YAML 1.1 reads `12:00:00` as 43200, `off` as False and `010` as 8. Here an unquoted scalar stays text
until the schema says what it should be.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from megatron_grpo.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
_MAX_CHARACTERS = 4 * MAX_BYTES  # aliases can repeat a long string

NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?(((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(0|[1-9][0-9]*)[eE][-+]?[0-9]+)")
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


@dataclass(frozen=True)
class Origin:
    name: str  # a file's path, an override, or nothing for Python values
    folder: Path  # what relative paths start from
    is_file: bool = False
    shipped: bool = False


@dataclass(frozen=True)
class YamlNode:
    value: Any  # dict[str, YamlNode], list[YamlNode] or a scalar
    origin: Origin
    line: int = 0
    plain: bool = False  # unquoted text, whose type the schema decides

    @property
    def place(self) -> str:
        return f"{self.origin.name}:{self.line}" if self.origin.is_file and self.line else self.origin.name

    @property
    def is_null(self) -> bool:
        return self.value is None or (self.plain and self.value in NULLS)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}" if self.place else message)


def guess_type(text: str) -> Any:
    """An unquoted scalar that the schema leaves open: only what JSON would also read as a number or a flag."""
    if text in NULLS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def read_file(path: Path, origin: Origin) -> YamlNode:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{origin.name}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{origin.name}: a config may hold {MAX_BYTES // 1024} KiB at most")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin.name}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return read_text(text, origin)


def read_text(text: str, origin: Origin) -> YamlNode:
    try:
        return _Builder(yaml.parse(text, yaml.SafeLoader), origin).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        message = f"not valid YAML: {error.problem}"
        if "\xa0" in "".join(text.split("\n")[max(line - 2, 0) : line]):
            message += "; there is a no-break space (U+00A0) on this line or the one above, where a space belongs"
        elif "\\t" in message:
            message += "; indent with spaces, not tabs"
        elif "mapping values" in message:
            message += "; check the indentation, and quote text that has a colon in it"
        elif "escape" in message:
            message += "; put text with backslashes in single quotes"
        elif error.context and error.context_mark and origin.is_file:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        raise YamlNode(None, origin, line).error(message) from None
    except yaml.reader.ReaderError as error:
        node = YamlNode(None, origin, text.count("\n", 0, error.position) + 1)
        raise node.error(f"YAML does not allow the character U+{error.character:04X}") from None


def from_python(value: Any, origin: Origin, depth: int = 0) -> YamlNode:
    if depth > MAX_DEPTH:
        raise InputError(f"a config may nest {MAX_DEPTH} levels at most")
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return YamlNode({str(key): from_python(item, origin, depth + 1) for key, item in value.items()}, origin)
    if isinstance(value, list | tuple):
        return YamlNode([from_python(item, origin, depth + 1) for item in value], origin)
    return YamlNode(str(value) if isinstance(value, Path) else value, origin)


def merge(base: YamlNode, over: YamlNode) -> YamlNode:
    """Mappings merge key by key. Anything else, a list too, is replaced."""
    if not isinstance(base.value, dict):
        return over
    if over.plain and over.value == "":  # a section whose lines are all commented out
        return base
    if not isinstance(over.value, dict):
        return over
    merged = {key: merge(base.value[key], node) if key in base.value else node for key, node in over.value.items()}
    return replace(over, value=base.value | merged)


class _Builder:
    """Builds from the parser's events, so that the limits hold before anything is expanded."""

    def __init__(self, events: Iterator[Any], origin: Origin) -> None:
        self._events, self._origin = events, origin
        self._anchors: dict[str, YamlNode] = {}
        self._values = self._characters = 0

    def document(self) -> YamlNode:
        root = YamlNode(None, self._origin)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if not node.is_null and not root.is_null:
                    raise node.error("a second YAML document starts here; a config is one")
                root = root if node.is_null else node
        return root

    def _node(self, event: Any, depth: int) -> YamlNode:
        node = YamlNode(None, self._origin, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(f"*{event.anchor} names no earlier anchor; quote text that starts with *")
            self._count_alias(self._anchors[str(event.anchor)], node, depth)
            return self._anchors[str(event.anchor)]
        self._count(node, depth, getattr(event, "value", ""))
        if event.tag and event.tag not in _CORE_TAGS:
            raise node.error(f"the tag {event.tag} is not supported; quote text that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            plain = not event.tag.endswith(":str") if event.tag else not event.style
            node = replace(node, value=event.value, plain=plain)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(node, value=list(self._children(depth)))
        else:
            node = replace(node, value=self._mapping(self._children(depth)))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[YamlNode]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, children: Iterator[YamlNode]) -> dict[str, YamlNode]:
        written: dict[str, YamlNode] = {}
        inherited: dict[str, YamlNode] = {}
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise key.error("a key must be text; quote a value that has braces in it")
            if key.plain and key.value == "<<":
                for parent in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(parent.value, dict):
                        raise key.error("<< takes a mapping, or a list of them")
                    inherited = parent.value | inherited
            elif key.value in written:
                raise key.error(f"the key {key.value} is given twice, first on line {written[key.value].line}")
            else:
                written[key.value] = replace(value, line=key.line)
        return inherited | written

    def _count_alias(self, target: YamlNode, alias: YamlNode, depth: int) -> None:
        self._count(alias, depth, target.value if isinstance(target.value, str) else "")
        if isinstance(target.value, dict | list):
            for child in target.value.values() if isinstance(target.value, dict) else target.value:
                self._count_alias(child, alias, depth + 1)

    def _count(self, node: YamlNode, depth: int, text: str) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise node.error(f"a config may nest {MAX_DEPTH} levels at most")
        if self._values > MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise node.error(f"a config may hold {MAX_VALUES:,} values and 1 MiB of text at most, aliases expanded")
