"""Sequences that lie end to end, and the chunks in which a scan takes them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.transfers import upload

CHUNK = 64  # tokens; also flash-linear-attention's


class Steps(NamedTuple):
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

    def __len__(self) -> int:
        return len(self._lengths)

    @cached_property
    def bounds(self) -> torch.Tensor:
        """Where each segment starts, and where the last one ends."""
        return self._upload(self._bounds)

    @cached_property
    def chunks(self) -> torch.Tensor:
        """Each chunk's segment and its number in that segment, as [chunks, 2], segment by segment."""
        return self._upload(np.stack(_members(-(-self._lengths // CHUNK)), 1))

    @cached_property
    def steps(self) -> Steps:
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
        return Steps(np.bincount(numbers).tolist(), *map(self._upload, tables))

    def _upload(self, table: np.ndarray) -> torch.Tensor:
        return upload(torch.from_numpy(table), self._device)


def _members(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, each member's group and its number there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]
