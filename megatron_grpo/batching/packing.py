"""Merge a micro-batch's rows on their common prefixes, into the tensors of one rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from megatron_grpo.batching.images import PackedImages, pack_images
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.batching.tree import RowId, sort_by_prefix
from megatron_grpo.kernels.attention.paths import Span
from megatron_grpo.records import Row

TreePath = tuple[range, ...]  # where a row's tokens lie in the packed tree


@dataclass(frozen=True)
class MicroBatch:
    """This CP rank's tokens of a tree. Loss tokens are indexed apart, as one token may predict several."""

    tokens: torch.Tensor
    positions: torch.Tensor
    spans: tuple[Span, ...]
    key_order: torch.Tensor | None  # under CP: the gathered tokens, in the order that `spans` address
    paths: dict[RowId, TreePath]  # over all CP ranks, in the order of the loss tokens
    episodes: list[int]
    lengths: list[int]  # the loss tokens of each that are in this micro-batch
    local_indices: torch.Tensor  # which of those loss tokens this rank predicts
    predictors: torch.Tensor  # for each local loss token, the token that predicts it
    targets: torch.Tensor  # the id of each local loss token
    computed: int  # tokens over all CP ranks, without padding
    squares: int  # as in `Branch`
    inputs: dict[str, torch.Tensor]  # the rows', for each of `tokens`
    values: dict[str, torch.Tensor]  # the rows', in float32, for each loss token of all CP ranks. NaN if a row has none
    images: PackedImages | None
    tape: RoutingTape | None = None  # with router replay

    def sum_at_predictors(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each of `local_indices`, to one for each of `tokens`."""
        return values.new_zeros(len(self.tokens)).index_add_(0, self.predictors, values)


@dataclass(frozen=True)
class TokenSplit:
    context_rank: int = 0
    context_size: int = 1
    multiple_of: int = 1  # sequence parallelism cuts the tokens evenly over TP


class _Segment(NamedTuple):
    """Consecutive tokens of a row that no earlier row has."""

    tokens: range
    context: TreePath


def pack(rows: dict[RowId, Row], merge: bool, split: TokenSplit) -> MicroBatch:
    """Each row has a loss token. With no rows, the micro-batch is a filler: nothing but padding."""
    rows = dict(sorted(rows.items()))
    sources, segments, paths = _lay_out(list(rows.values()), merge)
    tokens = _joined([row.fed_ids()[new] for row, new in sources])
    input_names = {name for row in rows.values() for name in row.inputs}
    inputs = {name: np.concatenate([row.inputs[name][new] for row, new in sources]) for name in input_names}
    value_names = {name for row in rows.values() for name in row.values}
    values = {name: np.concatenate([row.at_loss_tokens(name) for row in rows.values()]) for name in value_names}
    positions = _joined([sum(map(len, context)) + np.arange(len(piece)) for piece, context in segments])
    predictors = _joined(
        [
            _joined([np.arange(piece.start, piece.stop) for piece in path])[
                len(row.prompt_ids) - 1 + np.flatnonzero(row.loss_mask)
            ]
            for row, path in zip(rows.values(), paths, strict=True)
        ]
    )
    targets = _joined([row.completion_ids[row.loss_mask] for row in rows.values()])
    lengths: Counter[int] = Counter()
    for name, row in rows.items():
        lengths[name.episode] += row.loss_tokens

    spans, slots, width = _split_tokens(segments, split)
    local_slots = slots - split.context_rank * width  # each token's place on this rank, if it is here
    is_local = (local_slots >= 0) & (local_slots < width)
    padding = np.arange(np.count_nonzero(is_local), width)
    key_order = np.concatenate([slots, padding + split.context_rank * width])
    local_indices = np.flatnonzero(is_local[predictors])

    def share_of(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.pad(array[is_local], [(0, len(padding))] + [(0, 0)] * (array.ndim - 1)))

    return MicroBatch(
        tokens=share_of(tokens),
        positions=share_of(positions),
        spans=spans,
        key_order=torch.from_numpy(key_order) if split.context_size > 1 else None,
        paths=dict(zip(rows, paths, strict=True)),
        episodes=list(lengths),
        lengths=list(lengths.values()),
        local_indices=torch.from_numpy(local_indices),
        predictors=torch.from_numpy(local_slots[predictors[local_indices]]),
        targets=torch.from_numpy(targets[local_indices]),
        computed=len(tokens),
        squares=int((2 * positions + 1).sum()),
        inputs={name: share_of(each) for name, each in inputs.items()},
        values={name: torch.from_numpy(each).float() for name, each in values.items()},
        images=pack_images(sources, share_of),
    )


def _lay_out(rows: Sequence[Row], merge: bool) -> tuple[list[tuple[Row, slice]], list[_Segment], list[TreePath]]:
    """The stretches of rows that make up the tree, its segments, and the path of each row."""
    sources, total, keys = [], 0, [row.merge_keys() for row in rows]
    segments: list[_Segment] = []
    paths: list[TreePath] = [()] * len(rows)
    path: TreePath = ()
    for index, shared in zip(*sort_by_prefix(keys, merge), strict=True):
        sources.append((rows[index], slice(shared, len(keys[index]))))
        tokens, context = range(total, total := total + len(keys[index]) - shared), _first_tokens(path, shared)
        if context and context == path:  # it extends the row before, as an episode's next turn does
            tokens, context = range(segments.pop().tokens.start, total), context[:-1]
        segments.append(_Segment(tokens, context))
        paths[index] = path = (*context, tokens)
    return sources, segments, paths


def _first_tokens(path: TreePath, count: int) -> TreePath:
    pieces = []
    for piece in path:
        if count > 0:
            pieces.append(piece[:count])
        count -= len(piece)
    return tuple(pieces)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _split_tokens(segments: list[_Segment], split: TokenSplit) -> tuple[tuple[Span, ...], np.ndarray, int]:
    """This rank's spans, each token's slot among all ranks' padded tokens, and the padded tokens of one rank.

    A segment is cut into 2·CP parts, and rank r takes parts r and 2·CP − 1 − r. Later tokens attend to more
    keys, so this evens out the attention work as well as the tokens.
    """
    size, total = split.context_size, segments[-1].tokens.stop if segments else 0
    owners, offsets = np.empty(total, np.int64), np.empty(total, np.int64)
    counts, spans = [0] * size, []
    for tokens, context in segments:
        start = tokens.start
        for owner, length in _zigzag(len(tokens), size, first_spare=tokens.start % size):
            queries = range(counts[owner], counts[owner] + length)
            owners[start : start + length] = owner
            offsets[start : start + length] = np.arange(queries.start, queries.stop)
            start += length
            counts[owner] += length
            if length and owner == split.context_rank:
                spans.append(Span(queries, range(tokens.start, start), context))
    width = -(-max(*counts, 1) // split.multiple_of) * split.multiple_of
    if padding := range(counts[split.context_rank], width):
        spans.append(Span(padding, range(total, total + len(padding))))
    return tuple(spans), owners * width + offsets, width


def _zigzag(length: int, size: int, first_spare: int) -> list[tuple[int, int]]:
    """(rank, tokens) for each part. Spare tokens go round the ranks, so their totals differ by one at most."""
    each, spare = divmod(length, size)
    shares = [each + 1 if (rank - first_spare) % size < spare else each for rank in range(size)]
    outward = [(rank, share // 2) for rank, share in enumerate(shares[:-1])]
    back = [(rank, shares[rank] - taken) for rank, taken in reversed(outward)]
    return [*outward, (size - 1, shares[-1]), *back]
