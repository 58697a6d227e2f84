"""Share out the keys that a decoding step reads, where each row has one query.

Some of the work is done ahead, in a launch of its own: a prefix that neighbouring rows share, once for all of them,
and the whole stretches of a long row, side by side. Each row then goes on from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_grpo.kernels.attention.paths import ITEM_COLUMNS


class SharingLimits(NamedTuple):
    """The limits within which a set of kernels can read keys ahead."""

    block: int  # a shared prefix ends at a multiple of this
    stretch: int  # no item crosses a multiple of this
    most_rows: int  # in one item
    least_keys: int  # a shorter prefix is cheaper to read again


class SharedPrefixes(NamedTuple):
    lengths: np.ndarray  # [rows], the first keys of each that it reads with its neighbours
    items: np.ndarray  # the items that read those keys


@dataclass(frozen=True)
class KeyReads:
    """The device's tables of a step's reads. Items are as in `paths.py`, and one with no queries is padding."""

    table: torch.Tensor  # [lanes, width]: the slot of each position, for the row that has the lane
    positions: torch.Tensor  # [rows]
    own: torch.Tensor  # an item for each row, whose first position is where its shared prefix ends
    ahead: torch.Tensor
    derived: dict[int | None, Any] = field(default_factory=dict)  # what a kernel makes of it for all layers, by window


def find_shared_prefixes(common: Sequence[int], offsets: np.ndarray, sharing: SharingLimits) -> SharedPrefixes:
    """Find the prefixes to read once. Row i has `common[i]` keys of the row before, and starts at `offsets[i]`."""
    lengths, items, rows = np.zeros(len(common), np.int32), [], len(common)
    common = [*(length - length % sharing.block for length in common), 0]
    first = 0
    while first < rows:
        count, length = 1, common[first + 1]
        while count < sharing.most_rows:
            link, after = common[first + count], common[min(first + count + 1, rows)]
            # The next row joins if that saves reads, unless it has much more in common with the one after it.
            if link < sharing.least_keys or count * min(length, link) < (count - 1) * length or after > 2 * link:
                break
            count, length = count + 1, min(length, link)
        if count > 1:
            lengths[first : first + count] = length
            starts = range(0, length, sharing.stretch)
            items += [(first, count, offsets[first], at, min(at + sharing.stretch, length)) for at in starts]
        first += count
    return SharedPrefixes(lengths, np.array(items, np.int32).reshape(-1, ITEM_COLUMNS))


def list_items(
    prefixes: SharedPrefixes, offsets: np.ndarray, positions: np.ndarray, stretch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `KeyReads.own` and `KeyReads.ahead`. A row itself finishes the stretch in which its shared prefix ends."""
    rows = np.arange(len(offsets))
    own = np.stack([rows, np.ones_like(rows), offsets, prefixes.lengths, positions + 1], 1)
    firsts = -(-prefixes.lengths // stretch)
    counts = np.maximum(positions // stretch - firsts, 0)
    if not counts.any():
        return own, prefixes.items
    whole = own.repeat(counts, 0)
    whole[:, 3] = (np.arange(len(whole)) + (firsts - counts.cumsum() + counts).repeat(counts)) * stretch
    whole[:, 4] = whole[:, 3] + stretch
    return own, np.concatenate([prefixes.items, whole])
