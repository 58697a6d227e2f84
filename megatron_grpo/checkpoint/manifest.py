"""A checkpoint's `checkpoint.json`: what it holds, and a checksum of each of its files."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from megatron_grpo.errors import InputError, RunError
from megatron_grpo.migrations import upgrade_manifest
from megatron_grpo.parallel import heartbeat

FORMAT = 2
MANIFEST = "checkpoint.json"
TENSORS = "tensors"
MODEL_FILES = "model_files"  # config and tokenizer, so that export needs nothing else
UNTRAINED = "untrained"  # and for that, any tensors that training leaves as they are
PROMPTS = "prompts.npz"  # a `PromptHistory`


class DamagedCheckpoint(RunError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"checkpoint {folder} is damaged: {cause}")
        self.cause = cause


class AdapterSizes(BaseModel):
    sizes: dict[str, tuple[int, float]]  # the rank and the alpha of each projection
    rslora: bool
    origin: str  # see `Lineage`


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    next_draw: int
    untrained: list[int]  # draws before `next_draw`
    first_draw: int  # of this `data.stage`
    optimizer: str
    updates: int  # that the optimizer's state has seen
    nonfinite_in_a_row: int
    dtype: str
    layout: str
    identity: dict[str, str]  # fingerprints of what a resumed run must not change
    config: dict[str, Any]
    began: datetime | None = None  # the run's date, in local time, for chat templates that print it
    sources: dict[str, str]  # fingerprints of what makes rollouts and may change, beyond the config
    adapter: AdapterSizes | None = None  # with it, the tensors are an adapter's
    files: dict[str, tuple[int, int]] = {}  # size and CRC-32

    def to_json(self) -> str:
        values = self.model_dump(mode="json")
        return json.dumps(values | {"crc32": _crc_of(values)}, indent=1)


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def newest_first(checkpoints: Path) -> list[Path]:
    folders = [path for path in checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: -int(path.name.removeprefix("step-")))


def read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        version, recorded = values["format"], values.pop("crc32", None)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing or unreadable") from error
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"checkpoint {folder} has format {version}, and this version reads up to {FORMAT}; upgrade")
    if recorded != _crc_of(values):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    return Manifest.model_validate(upgrade_manifest(values, folder))


def readable_checkpoints(checkpoints: Path) -> Iterator[tuple[Path, Manifest]]:
    """Each folder with its manifest, newest first. Their other files are not checked."""
    for folder in newest_first(checkpoints):
        with suppress(RunError):
            yield folder, read_manifest(folder)


def measure(path: Path) -> tuple[int, int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            heartbeat.beat()
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc


def find_damage(folder: Path, manifest: Manifest, names: Iterable[str]) -> str | None:
    for name in names:
        if not (folder / name).is_file():
            return f"{name} is missing"
        if measure(folder / name) != manifest.files[name]:
            return f"{name} does not match its size and checksum"
    return None


def _crc_of(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
