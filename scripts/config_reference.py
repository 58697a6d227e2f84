"""Write docs/config-reference.md from the schema's docstrings: python scripts/config_reference.py"""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megatron_grpo.config import Config
from megatron_grpo.config.binding import child_type, is_section, options

PAGE = Path(__file__).parent.parent / "docs" / "config-reference.md"
HEAD = """\
# Config reference

<!-- Written by scripts/config_reference.py. Edit the docstrings in megatron_grpo/config/, then run it. -->

Every key, with its default. [Configuration](configuration.md) covers files, `extends`, overrides and paths.
"""
TYPE_NAMES = {int: "integer", float: "number", bool: "boolean", str: "text", Path: "path", type(None): "null"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render() -> str:
    lines = [HEAD, "## Top level\n", *table(Config, "")]
    for name, field in Config.model_fields.items():
        if section := section_of(field):
            prefix = f"{name}." if is_section(field.annotation) else f"{name}.N."
            lines += [f"\n## {name}\n", f"{inspect.cleandoc(section.__doc__ or '')}\n", *table(section, prefix)]
    return "\n".join(lines) + "\n"


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    return next(filter(is_section, [*options(field.annotation), child_type(field.annotation, 0)]), None)


def table(section: type[BaseModel], prefix: str) -> Iterator[str]:
    yield "| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |"
    if section is Config:
        yield "| `extends` | text or list | `null` | Files or shipped configs to start from. |"
    yield from rows(section, prefix)


def rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if section is Config and section_of(field):
            continue
        if not field.description:
            raise SystemExit(f"{prefix}{name} has no docstring")
        value = field.get_default(call_default_factory=True)
        default = "required" if field.is_required() else f"`{json.dumps(value).strip(chr(34))}`"
        meaning = " ".join(field.description.split()).replace("|", "\\|").replace("*", "\\*")
        yield f"| `{prefix}{name}` | {type_of(field)} | {default} | {meaning} |"
        if entry := next(filter(is_section, options(child_type(field.annotation, ""))), None):
            yield from rows(entry, f"{prefix}{name}.NAME.")


def type_of(field: FieldInfo) -> str:
    names = list(dict.fromkeys(map(name_of, options(field.annotation))))
    limits = [f"{sign} {getattr(m, key)}" for m in field.metadata for key, sign in BOUNDS.items() if hasattr(m, key)]
    names[0] = " ".join([names[0], ", ".join(limits)]).strip()
    return " or ".join(names)


def name_of(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    return TYPE_NAMES.get(kind) or ("list" if get_origin(kind) in (tuple, list) else "mapping")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
