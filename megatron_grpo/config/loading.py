"""From a file, its parents and overrides to a `Config`, and back to YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from megatron_grpo.config.binding import bind, child_type, options
from megatron_grpo.config.schema import Config
from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.config.tree import MAX_DEPTH, Origin, YamlNode, from_python, guess_type, merge, read_file, read_text
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.passed_objects import OBJECTS_NOTICE

_SHIPPED = Path(__file__).parent.parent / "configs"
_MAX_FILES = 32


def shipped_configs() -> list[str]:
    """The names of the configs that run as they are."""
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file or a shipped config, then apply `dotted.key=value` overrides in order."""
    root = _load(YamlNode(str(source), Origin("", Path.cwd())), (), [])
    for override in overrides:
        root = _override(root, override)
    return bind(root)


def parse_config(values: Mapping[str, Any]) -> Config:
    """The same from Python values, with paths relative to the working directory."""
    return bind(_with_parents(from_python(values, Origin("", Path.cwd())), (), []))


def dump_config(config: Config) -> str:
    """YAML that loads back to an equal config, from any folder."""
    text = yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return f"# {OBJECTS_NOTICE}\n{text}" if config.object_names else text


def _load(reference: YamlNode, chain: tuple[Path, ...], opened: list[Path]) -> YamlNode:
    name = reference.value
    path, shipped = reference.origin.folder / os.path.expanduser(name), reference.origin.shipped
    if not os.path.exists(path) or os.path.isdir(path):  # not isfile: a shell's <(...) is a pipe
        known = shipped_configs() + sorted(f"algorithms/{file.stem}" for file in _SHIPPED.glob("algorithms/*.yaml"))
        if name not in known:
            cause = "is a folder, not a file" if os.path.isdir(path) else "is not a file"
            hint = did_you_mean(Path(name).stem, known) or f"; those are {', '.join(known)}"
            raise reference.error(f"{name} {cause}, nor the name of a shipped config{hint}")
        path, shipped = _SHIPPED / f"{name}.yaml", True
    if path.resolve() in chain:
        raise reference.error(f"extends goes in a circle, back to {name}")
    opened.append(path)
    if len(opened) > _MAX_FILES:
        raise reference.error(f"a config may extend {_MAX_FILES} files at most")
    label = str(path if chain or shipped else name)
    root = read_file(path, Origin(label, path.parent.resolve(), is_file=True, shipped=shipped))
    return _with_parents(root, (*chain, path.resolve()), opened)


def _with_parents(root: YamlNode, chain: tuple[Path, ...], opened: list[Path]) -> YamlNode:
    if not isinstance(root.value, dict):
        raise root.error("the file is empty" if root.is_null else "a config is a mapping of `key: value` lines")
    settings = dict(root.value)
    extends = settings.pop("extends", YamlNode(None, root.origin))
    merged = replace(root, value={})
    if extends.is_null:
        return merge(merged, replace(root, value=settings))
    for parent in extends.value if isinstance(extends.value, list) else [extends]:
        if not isinstance(parent.value, str):
            raise extends.error("extends takes a file or a shipped config's name, or a list of them")
        merged = merge(merged, _load(parent, chain, opened))
    return merge(merged, replace(root, value=settings))


def _override(root: YamlNode, override: str) -> YamlNode:
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError(f"{override!r} is not an override; write dotted.key=value, such as train.steps=10")
    if parts == ["extends"]:
        raise InputError(f"{override}: extends belongs in a file")
    return _assign(root, Config, parts, text, Origin(f"override {key}", Path.cwd()))


def _assign(node: YamlNode | None, annotation: Any, parts: list[str], text: str, origin: Origin) -> YamlNode:
    if not parts:
        value = _override_value(text, annotation, origin)
        return merge(node, value) if node else value
    part, rest = parts[0], parts[1:]
    current = node.value if node else None
    holder = node if node and isinstance(current, dict | list) else YamlNode(None, origin)
    wants_list = isinstance(current, list) or (annotation is not Any and child_type(annotation, 0) is not None)
    if wants_list and re.fullmatch(r"[0-9]{1,9}", part):
        items, index = list(current) if isinstance(current, list) else [], int(part)
        if index > len(items):
            raise InputError(f"{origin.name}: the list has {len(items)} items, so {len(items)} is the last new index")
        item = items[index] if index < len(items) else None
        items[index : index + 1] = [_assign(item, child_type(annotation, 0), rest, text, origin)]
        return replace(holder, value=items)
    if wants_list and child_type(annotation, part) is None:
        raise InputError(f"{origin.name}: {part} is inside a list, so put an index before it, as in 0.{part}")
    fields = dict(current) if isinstance(current, dict) else {}
    fields[part] = _assign(fields.get(part), child_type(annotation, part), rest, text, origin)
    return replace(holder, value=fields)


def _override_value(text: str, annotation: Any, origin: Origin) -> YamlNode:
    # The shell has taken one layer of quotes already, so a colon, a # or a brace in text is just text.
    text_only = all(kind in (str, Path, type(None)) for kind in options(annotation))
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted or (text.lstrip().startswith(("[", "{")) and not text_only):
        return read_text(text, origin)
    return YamlNode(text, origin, plain=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = not isinstance(guess_type(text), str) or text.lower() == "none" or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)
