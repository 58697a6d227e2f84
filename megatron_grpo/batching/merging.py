"""Lay rows end to end in depth-first order, with each common prefix once. Held tokens come first, and are not fed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron_grpo.batching.tree import common_length, sort_by_prefix
from megatron_grpo.records import Row

TreePath = tuple[range, ...]  # where a row's tokens lie in the packed tree
NO_KEYS = np.zeros(0, np.int64)


class Segment(NamedTuple):
    """Consecutive tokens of a row that no earlier row has."""

    tokens: range
    context: TreePath


class MergedRows(NamedTuple):
    sources: list[tuple[Row, slice]]  # the stretches of rows that make it up
    segments: list[Segment]
    paths: list[TreePath]  # of each row


def merge_rows(rows: Sequence[Row], merge: bool, held_keys: np.ndarray) -> MergedRows:
    """`held_keys` are the `merge_keys` of the held tokens, of which each row reads as many as it has."""
    tree, total, keys = MergedRows([], [], [()] * len(rows)), len(held_keys), [row.merge_keys() for row in rows]
    path: TreePath = ()
    for index, shared in zip(*sort_by_prefix(keys, merge), strict=True):
        held = common_length(keys[index], held_keys) if len(held_keys) else 0
        context = _first_tokens(path if shared > held else (range(held),), known := max(shared, held))
        tree.sources.append((rows[index], slice(known, len(keys[index]))))
        tokens = range(total, total := total + len(keys[index]) - known)
        if shared > held and context == path:  # it extends the row before, as an episode's next turn does
            tokens, context = range(tree.segments.pop().tokens.start, total), context[:-1]
        tree.segments.extend([Segment(tokens, context)] if tokens else [])
        tree.paths[index] = path = (*context, tokens) if tokens else context
    return tree


def common_prefix(rows: Sequence[Row], held_keys: np.ndarray) -> tuple[MergedRows, np.ndarray]:
    """Return what the rows have in common after `held_keys`, and the keys that are then held."""
    if not rows:
        return MergedRows([], [], []), held_keys
    keys, start = rows[0].merge_keys(), len(held_keys)
    stop = min(common_length(keys, row.merge_keys()) for row in rows)
    segment = Segment(range(start, stop), _first_tokens((range(start),), start))
    return MergedRows([(rows[0], slice(start, stop))], [segment], []), keys[:stop]


def _first_tokens(path: TreePath, count: int) -> TreePath:
    pieces = []
    for piece in path:
        if count > 0:
            pieces.append(piece[:count])
        count -= len(piece)
    return tuple(pieces)
