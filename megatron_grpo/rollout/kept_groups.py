"""Keep an evaluation's groups for the teacher, which can score them only when all sampling has ended."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch

from megatron_grpo.errors import writing
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group

# Collective. Each metric is a mean over the loss tokens of all leaders' groups, or None if there are none.
MeasureGroups = Callable[[Sequence[Group]], Mapping[str, float | None]]


class KeptGroups:
    """Those with images wait in a temporary file, as a set's images and their features may not fit in memory."""

    def __init__(self) -> None:
        self._of_text: list[Group] = []
        self._file: IO[bytes] | None = None
        self._in_file = 0

    def add(self, group: Group) -> None:
        if not any(row.images for episode in group for row in episode.rows):
            self._of_text.append(group)
            return
        with writing(Path(tempfile.gettempdir())):
            self._file = self._file or tempfile.TemporaryFile(prefix="megatron-grpo-groups-")  # noqa: SIM115
            pickle.dump(group, self._file)
            self._file.flush()
        self._in_file += 1

    def measure(self, measure: MeasureGroups, at_once: int, ranks: Ranks) -> Mapping[str, float | None]:
        """The metrics of all groups, with `at_once` of the file's in memory at a time. Collective."""
        if not (most := int(ranks.max(self._in_file))):
            return measure(self._of_text)
        totals: dict[str, float] = {}
        tokens = 0
        for groups in self._parts(at_once, most):
            own = sum(row.loss_tokens for group in groups for episode in group for row in episode.rows)
            tokens += (count := int(ranks.sum(torch.tensor(own))))
            for name, mean in measure(groups).items():
                totals[name] = totals.get(name, 0.0) + count * (mean or 0.0)
        return {name: total / tokens if tokens else None for name, total in totals.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _parts(self, at_once: int, most: int) -> Iterator[list[Group]]:
        """Every rank gets as many parts, even if they are empty."""
        yield self._of_text
        if file := self._file:
            file.seek(0)
        for start in range(0, most, at_once):
            yield [pickle.load(file) for _ in range(self._in_file)[start : start + at_once]] if file else []
