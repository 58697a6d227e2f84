"""`checkpoints/best.json`, which names a checkpoint that pruning spares, and its copies for earlier bests."""

import os
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import folder_name

BEST = "best.json"

Mode = Literal["max", "min"]


class Best(BaseModel):
    checkpoint: str  # its folder's name, for the user's scripts
    step: int
    metric: str
    mode: Mode
    value: float

    @classmethod
    def read(cls, checkpoints: Path, name: str = BEST) -> "Best | None":
        """Returns None if there is no such file, or if it is someone else's."""
        try:
            return cls.model_validate_json((checkpoints / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValidationError):
            return None

    def write(self, checkpoints: Path, name: str = BEST) -> None:
        durable.write_bytes(checkpoints / name, [self.model_dump_json(indent=1).encode(), b"\n"])

    def keep_for_good(self, checkpoints: Path) -> Path:
        """Copy the mark to a name of its own, so that the checkpoint outlives a later best."""
        names = (f"best-{folder_name(self.step)}{f'.{number}' if number else ''}.json" for number in count())
        name = next(n for n in names if not os.path.lexists(checkpoints / n) or Best.read(checkpoints, n) == self)
        self.write(checkpoints, name)
        return checkpoints / name

    def folder(self, checkpoints: Path) -> Path:
        return checkpoints / folder_name(self.step)


def marked_steps(checkpoints: Path) -> set[int]:
    names = [BEST, *(path.name for path in checkpoints.glob("best-step-*.json"))]
    return {best.step for name in names if (best := Best.read(checkpoints, name))}
