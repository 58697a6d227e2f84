"""`checkpoints/best.json`, which names the one checkpoint that pruning spares."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import folder_name

BEST = "best.json"


class Best(BaseModel):
    checkpoint: str  # its folder's name, for the user's scripts
    step: int
    metric: str
    mode: Literal["max", "min"]
    value: float

    @classmethod
    def read(cls, checkpoints: Path) -> "Best | None":
        """None if there is no such file, or if it is someone else's."""
        try:
            return cls.model_validate_json((checkpoints / BEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValidationError):
            return None

    def write(self, checkpoints: Path) -> None:
        durable.write_bytes(checkpoints / BEST, [self.model_dump_json(indent=1).encode(), b"\n"])

    def folder(self, checkpoints: Path) -> Path:
        return checkpoints / folder_name(self.step)

    def beats(self, other: "Best | None") -> bool:
        """Of equal values, the earlier step wins. Any value beats one of another metric."""
        if other is None or (other.metric, other.mode) != (self.metric, self.mode):
            return True
        sign = 1 if self.mode == "max" else -1
        return (sign * self.value, -self.step) > (sign * other.value, -other.step)
