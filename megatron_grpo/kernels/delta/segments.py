"""How a recurrent layer reads a forest: as segments between forks, which a scan takes in chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.transfers import upload

CHUNK = 64  # tokens; also flash-linear-attention's


class ScanSchedule(NamedTuple):
    """Every segment's first chunk, then every second chunk, and so on. Within a step, longer segments come first."""

    counts: list[int]  # the chunks of each step
    by_length: torch.Tensor  # [segments], longest first
    ranks: torch.Tensor  # [segments], each one's place in that order
    tokens: torch.Tensor  # [chunks, size]; padding repeats its segment's last token
    padding: torch.Tensor  # bool [chunks, size]
    slots: torch.Tensor  # [tokens], each one's place in the flattened chunks


class Segments:
    """Sequences that lie end to end. Each table is built when a scan first asks for it, and serves every layer."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self._lengths, self._device = lengths, device
        self._bounds = np.concatenate([[0], lengths.cumsum()])
        self.tokens = int(self._bounds[-1])

    @cached_property
    def bounds(self) -> torch.Tensor:
        """Where each segment starts, and where the last one ends."""
        return upload(self._bounds, self._device)

    @cached_property
    def chunks(self) -> torch.Tensor:
        """Each chunk's segment and its number in that segment, as [chunks, 2], segment by segment."""
        return upload(np.stack(_members(-(-self._lengths // CHUNK)), 1), self._device)

    @cached_property
    def schedule(self) -> ScanSchedule:
        size = min(CHUNK, int(self._lengths.max()))
        by_length = np.argsort(-self._lengths, kind="stable")
        ranks, numbers = _members(-(-self._lengths[by_length] // size))
        by_step = np.argsort(numbers, kind="stable")
        owners = by_length[ranks[by_step], None]
        tokens = self._bounds[owners] + numbers[by_step, None] * size + np.arange(size)
        last = self._bounds[owners + 1] - 1
        padding = tokens > last
        slots = np.empty(self.tokens, np.int64)
        slots[tokens[~padding]] = np.flatnonzero(~padding)
        tables = by_length, by_length.argsort(), np.minimum(tokens, last), padding, slots
        return ScanSchedule(np.bincount(numbers).tolist(), *(upload(table, self._device) for table in tables))


def _members(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, each member's group and its number there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


class Level(NamedTuple):
    """The segments that have the same number of forks before them."""

    segments: Segments
    parents: torch.Tensor | None  # [segments], what each continues in the level before; None for the roots


@dataclass(frozen=True)
class SegmentedForest:
    """A forest, cut at its forks into segments. A scan takes the tokens level by level, and segment by segment."""

    levels: tuple[Level, ...]
    rows: torch.Tensor  # [tokens], the tensor rows in that order
    places_in_scan: torch.Tensor  # [tokens], each tensor row's place in that order
    previous: torch.Tensor  # [tokens + 1], the tensor row of each one's parent; row `tokens` stands for none
    roots: torch.Tensor  # the tensor row of each root's first token
    exits: torch.Tensor  # the place in the scan of each. Exit i ends the first segment of level i

    @classmethod
    def of(
        cls,
        parents: np.ndarray,
        device: torch.device | str,
        places: np.ndarray | None = None,
        exits: Sequence[int] = (),
    ) -> "SegmentedForest":
        """`parents[t]` is the token before t, or −1 for a root. `places[t]` is the tensor row that holds t.

        `exits` are tokens after which the state is wanted, in order. They lie in the first root, which must not fork.
        """
        device, count = torch.device(device), len(parents)
        parents, tokens = parents.astype(np.int64), np.arange(count)
        places = tokens if places is None else places.astype(np.int64)
        if not count or (parents < -1).any() or (parents >= tokens).any():
            raise ValueError("a forest needs tokens, and each one's parent must be an earlier token or −1")
        if not np.array_equal(np.sort(places), tokens):
            raise ValueError(f"the places must be a permutation of the {count} tokens")

        children = np.bincount(parents + 1, minlength=count + 1)
        starts = (parents < 0) | (children[parents + 1] > 1) | np.isin(parents, exits)
        first_tokens, _ = _climb(np.where(starts, -1, parents))
        owners = (starts.cumsum() - 1)[first_tokens]  # each token's segment
        above = np.where(parents[starts] < 0, -1, owners[parents[starts]])  # each segment's parent
        _, depths = _climb(above)

        by_depth, sizes = np.argsort(depths, kind="stable"), np.bincount(depths)
        ranks = _inverse(by_depth)
        numbers = ranks - (sizes.cumsum() - sizes)[depths]  # each segment's place in its level
        lengths = np.bincount(owners)
        levels = tuple(
            Level(Segments(lengths[members], device), upload(numbers[above[members]], device) if depth else None)
            for depth, members in enumerate(np.split(by_depth, sizes.cumsum()[:-1]))
        )
        rows = places[np.argsort(ranks[owners], kind="stable")]
        previous = np.full(count + 1, count)
        previous[places] = np.where(parents < 0, count, places[parents])
        tables = rows, (in_scan := _inverse(rows)), previous, places[parents < 0], in_scan[places[list(exits)]]
        return cls(levels, *(upload(table, device) for table in tables))

    def recent(self, width: int, continues: bool) -> torch.Tensor:
        """Return [width, tokens]: for each of `rows`, the tensor rows of its last `width` tokens, itself last.

        If each root `continues` a sequence, those sequences' last tokens follow in the tensor, the latest first.
        """
        recent, previous, count = [self.rows], self.previous, len(self.rows)
        if continues and width > 1:
            earlier = torch.arange(count, count + len(self.roots) * (width - 1), device=previous.device)
            previous = torch.cat([previous[:-1].index_copy(0, self.roots, earlier[:: width - 1]), earlier + 1])
        for _ in range(width - 1):
            recent.append(previous.index_select(0, recent[-1]))
        return torch.stack(recent[::-1])


def _climb(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's root, and its distance from that. Each round doubles the stride."""
    reached, distances = np.where(parents < 0, np.arange(len(parents)), parents), (parents >= 0).astype(np.int64)
    while (further := distances[reached]).any():
        reached, distances = reached[reached], distances + further
    return reached, distances


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
