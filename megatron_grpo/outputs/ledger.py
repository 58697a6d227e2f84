"""How a run tells its own files from a user's, and where it puts what it may not delete."""

import json
import os
import shutil
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import measure
from megatron_grpo.errors import writing

LEDGER = ".megatron-grpo.json"


class Ledger(BaseModel):
    """A run's note of what it has written."""

    began: datetime = Field(default_factory=datetime.now)  # the run's date
    settings: dict[str, Any] = {}  # of the last launch that trained
    sources: dict[str, str] = {}  # likewise; see `Manifest.sources`
    model_step: int = 0  # of the weights in model/
    model_is_listed: bool = True  # False for a model/ that was there before the ledger
    exports: set[int] = set()  # the steps of its folders in exports/
    # Name, size and CRC-32. A file is entered before it is written, beside its earlier version, so that a kill at
    # any moment leaves no file of ours unlisted.
    files: set[tuple[str, int, int]] = set()

    @classmethod
    def read(cls, folder: Path) -> "Ledger | None":
        try:
            return cls.model_validate(json.loads((folder / LEDGER).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def write(self, folder: Path) -> None:
        durable.write_bytes(folder / LEDGER, [json.dumps(self.model_dump(mode="json"), indent=1).encode()])

    def lists(self, folder: Path, name: str) -> bool:
        """Whether the file is still as the run wrote it."""
        path = folder / name
        return path.is_file() and not path.is_symlink() and (name, *measure(path)) in self.files


class Superseded:
    """`superseded/N/`, which takes whatever a launch must get out of its way and may not delete."""

    def __init__(self, output_dir: Path) -> None:
        self._parent = output_dir / "superseded"

    @cached_property
    def path(self) -> Path:
        return next(path for number in count(1) if not os.path.lexists(path := self._parent / str(number)))

    def move(self, source: Path, name: str) -> None:
        with writing(target := self.path / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)  # rollouts/ may be a link to another disk

    def write(self, name: str, lines: list[bytes]) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(self.path / name, lines)
