"""A run's note of what it has written, by which it tells its own files from a user's."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import measure

LEDGER = ".megatron-grpo.json"


class Ledger(BaseModel):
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
