"""The shape of rows that are merged on their common prefixes.

In sorted order, a row shares most with its neighbours. So a list of lengths, and of what each row shares with the one
before, describes the whole tree and any part of it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class RowId(NamedTuple):
    episode: int  # as numbered in the update
    row: int


class Branch(NamedTuple):
    """Rows of one episode that stay in one micro-batch. Its place in a tree is that of the first."""

    episode: int
    rows: tuple[int, ...]  # as numbered in the episode
    tokens: int  # distinct ones that are fed to the model
    squares: int  # twice the pairs of tokens that attend: for one row, its length squared
    unmerged: int  # the tokens of its rows, each counted whole

    @classmethod
    def of(cls, episode: int, keys: dict[int, np.ndarray], merge: bool) -> Self:
        """`keys` has the `merge_keys` of each of its rows, by the row's number."""
        fed = list(keys.values())
        lengths, shared = list(map(len, fed)), sort_by_prefix(fed, merge)[1]
        squares = sum(length**2 for length in lengths) - sum(length**2 for length in shared)
        return cls(episode, tuple(keys), sum(lengths) - sum(shared), squares, sum(lengths))


@dataclass(frozen=True)
class Tree:
    branches: Sequence[Branch]
    shared: NDArray[np.int64]  # tokens that each branch surely has in common with the one before; 0 for the first

    @property
    def tokens(self) -> int:
        return sum(branch.tokens for branch in self.branches) - int(self.shared.sum())

    @property
    def trunk(self) -> int:
        """The tokens that all branches share; 0 for a lone one."""
        return int(self.shared[1:].min()) if len(self.branches) > 1 else 0

    def select(self, indices: Iterable[int]) -> "Tree":
        chosen = sorted(indices)
        shared = np.zeros(len(chosen), np.int64)
        if len(chosen) > 1:
            between = self.shared[chosen[0] + 1 : chosen[-1] + 1]
            shared[1:] = np.minimum.reduceat(between, np.array(chosen[:-1]) - chosen[0])
        return Tree([self.branches[index] for index in chosen], shared)


def row_ids(branches: Iterable[Branch]) -> list[RowId]:
    return [RowId(branch.episode, row) for branch in branches for row in branch.rows]


def sort_by_prefix(sequences: Sequence[np.ndarray], merge: bool = True) -> tuple[list[int], list[int]]:
    """Their order, and the tokens that each then shares with the one before. A prefix comes before what extends it."""
    if not merge or len(sequences) < 2:
        return list(range(len(sequences))), [0] * len(sequences)
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return order, [0, *(common_length(sequences[one], sequences[other]) for one, other in pairwise(order))]


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
