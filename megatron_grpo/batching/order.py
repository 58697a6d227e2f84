"""The order in which a rank runs its micro-batches, and how long that takes where ranks wait for each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Nested(Protocol):
    """A micro-batch in a rank's list. A held prefix is followed by all that continue it, at a greater depth."""

    @property
    def depth(self) -> int:
        """The number of held prefixes that it continues."""

    @property
    def is_held(self) -> bool: ...


class Turn(NamedTuple):
    """A place in the pipeline's schedule. A micro-batch takes one, and a held prefix two: its backward comes later."""

    batch: int
    forward: bool
    backward: bool
    prefixes: tuple[int, ...]  # the held ones that it continues, from the rows' start on


def turns_of(batches: Sequence[Nested]) -> list[Turn]:
    turns: list[Turn] = []
    held: list[int] = []

    def release(depth: int) -> None:
        while len(held) > depth:
            turns.append(Turn(held.pop(), False, True, tuple(held)))

    for index, batch in enumerate(batches):
        release(batch.depth)
        turns.append(Turn(index, True, not batch.is_held, tuple(held)))
        held += [index] * batch.is_held
    release(0)
    return turns


def prefixes_of(batches: Sequence[Nested]) -> list[tuple[int, ...]]:
    """Return, for each micro-batch, the held prefixes that it continues."""
    return [turn.prefixes for turn in turns_of(batches) if turn.forward]


def duration(batches: Sequence[Nested], costs: np.ndarray, stages: int) -> float:
    """Simulate 1F1B, given the cost of each micro-batch's forward pass. Backward costs twice that."""
    turns = turns_of(batches)
    forward = [costs[turn.batch] * turn.forward for turn in turns]
    backward = [2 * costs[turn.batch] * turn.backward for turn in turns]
    free, returned = [0.0] * stages, [0.0] * (stages + 1)  # when each stage ends its latest pass, and backward pass
    for step in range(len(turns) + stages - 1):
        arrived = 0.0
        for stage in range(stages):
            if step < len(turns):
                arrived = free[stage] = max(free[stage], arrived) + forward[step]
            if 0 <= (earlier := step - (stages - 1 - stage)) < len(turns):
                returned[stage] = free[stage] = max(free[stage], returned[stage + 1]) + backward[earlier]
    return free[0]
