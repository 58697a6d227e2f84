"""Which prompts each stage of a run has drawn and held out, so that no later stage swaps their roles."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.data.overlap import row_keys
from megatron_grpo.data.prompts import PromptSet

Role = Literal["drawn", "held_out"]

_NO_KEYS = np.zeros(0, np.uint64)


@dataclass(frozen=True)
class PromptHistory:
    keys: Mapping[str, NDArray[np.uint64]] = field(default_factory=dict)  # from `row_keys`, under ROLE-STAGE

    @classmethod
    def read(cls, path: Path) -> "PromptHistory":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(dict(arrays))

    def write(self, path: Path) -> None:
        np.savez(path, **self.keys)  # type: ignore[arg-type]

    def with_rows(self, role: Role, stage: int, prompts: PromptSet, rows: Iterable[int]) -> "PromptHistory":
        name = f"{role}-{stage}"
        added = np.array([key for row in set(rows) for key in row_keys(prompts, row)], np.uint64)
        return PromptHistory({**self.keys, name: np.union1d(self.keys.get(name, _NO_KEYS), added)})

    def before(self, role: Role, stage: int) -> set[int]:
        earlier = (self.keys.get(f"{role}-{number}", _NO_KEYS) for number in range(stage))
        return {key for keys in earlier for key in keys.tolist()}

    def with_drawn_by(self, other: "PromptHistory") -> "PromptHistory":
        """With every row that `other` has drawn as if before the first stage, so that no split holds it out."""
        drawn = [keys for name, keys in other.keys.items() if name.startswith("drawn")]
        return PromptHistory({**self.keys, "drawn-0": np.concatenate([_NO_KEYS, *drawn])})
