"""`superseded/N/`, which takes whatever a launch must get out of its way and may not delete."""

import os
import shutil
from functools import cached_property
from itertools import count
from pathlib import Path

from megatron_grpo.checkpoint import durable
from megatron_grpo.errors import writing


class Superseded:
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
