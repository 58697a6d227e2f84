"""Turn a micro-batch's merged rows into the tensors of one rank.

A micro-batch that continues held prefixes has two kinds of places that count those too. *Keys* are the held tokens in
their rows' order, and then its own over all CP ranks. *Joined rows* are what this rank keeps of each prefix, and then
its `tokens`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from megatron_grpo.batching.images import PackedImages, pack_images
from megatron_grpo.batching.merging import NO_KEYS, MergedRows, Segment, TreePath, common_prefix, merge_rows
from megatron_grpo.batching.order import prefixes_of
from megatron_grpo.batching.planner import PlannedBatch
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.batching.tree import RowId, row_ids
from megatron_grpo.kernels.attention.paths import Span
from megatron_grpo.records import Row


@dataclass(frozen=True)
class MicroBatch:
    """This CP rank's tokens of a tree. Loss tokens are indexed apart, as one token may predict several."""

    tokens: torch.Tensor
    positions: torch.Tensor
    spans: tuple[Span, ...]
    owners: np.ndarray  # the CP rank of each of its own tokens
    offsets: np.ndarray  # and its row there
    key_order: torch.Tensor | None  # under CP: for each key, its place among all ranks' joined rows
    paths: dict[RowId, TreePath]  # as keys, in the order of the loss tokens
    episodes: list[int]
    lengths: list[int]  # the loss tokens of each that are in this micro-batch
    local_indices: torch.Tensor  # which of those loss tokens this rank predicts
    predictors: torch.Tensor  # for each local loss token, the joined row that predicts it
    targets: torch.Tensor  # the id of each local loss token
    computed: int  # its own tokens over all CP ranks, without padding
    squares: int  # as in `Branch`
    inputs: dict[str, torch.Tensor]  # the rows', for each of `tokens`
    values: dict[str, torch.Tensor]  # the rows', in float32, for each loss token of all CP ranks. NaN if a row has none
    images: PackedImages | None
    start: int  # the held tokens. A row may leave them anywhere
    depth: int  # the prefixes that hold them
    is_held: bool = False  # it is such a prefix itself: one stretch of tokens, with no loss tokens
    exits: tuple[int, ...] = ()  # of a held prefix: the keys after which its readers leave it, in order
    tape: RoutingTape | None = None  # with router replay

    @property
    def kept_rows(self) -> int:
        """How many of `tokens` a held prefix keeps. Under CP the padding stays, as ranks exchange equal parts."""
        return len(self.tokens) if self.computed and self.key_order is not None else self.computed

    @property
    def places(self) -> np.ndarray:
        """Where each of its own tokens lies among all CP ranks' `tokens`."""
        return self.owners * len(self.tokens) + self.offsets


def sums_at_predictors(batches: Sequence[MicroBatch], values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """From a value for each of a micro-batch's `local_indices`, to one for each of its `tokens`."""
    sums: list[torch.Tensor] = []
    for batch, prefixes, each in zip(batches, prefixes_of(batches), values, strict=True):
        sizes = [*(batches[index].kept_rows for index in prefixes), len(batch.tokens)]
        *held, own = each.new_zeros(sum(sizes)).index_add_(0, batch.predictors, each).split(sizes)
        for index, part in zip(prefixes, held, strict=True):
            sums[index][: len(part)] += part
        sums.append(own.clone())
    return sums


@dataclass(frozen=True)
class TokenSplit:
    context_rank: int = 0
    context_size: int = 1
    multiple_of: int = 1  # sequence parallelism cuts the tokens evenly over TP


def pack_all(
    plan: Sequence[PlannedBatch], rows: Mapping[RowId, Row], merge: bool, split: TokenSplit
) -> list[MicroBatch]:
    """Pack a rank's micro-batches. A held prefix is all that its branches really have in common."""
    batches: list[MicroBatch] = []
    held_keys: dict[int, np.ndarray] = {}  # the `merge_keys` of each held prefix, from the rows' start on
    exits: list[set[int]] = [set() for _ in plan]
    for index, (planned, prefixes) in enumerate(zip(plan, prefixes_of(plan), strict=True)):
        held, keys = [batches[each] for each in prefixes], held_keys[prefixes[-1]] if prefixes else NO_KEYS
        if planned.is_held:
            first_rows = [rows[RowId(branch.episode, branch.rows[0])] for branch in planned.branches]
            own, (tree, held_keys[index]) = {}, common_prefix(first_rows, keys)
        else:
            own = {name: rows[name] for name in sorted(row_ids(planned.branches))}
            tree = merge_rows(list(own.values()), merge, keys)
        batches.append(_pack(own, tree, split, held))
        left_at = {context[0][-1] for _, context in tree.segments if context}
        for each, prefix in zip(prefixes, held, strict=True):
            exits[each] |= {key for key in left_at if prefix.start <= key < prefix.start + prefix.computed}
    return [
        replace(batch, is_held=planned.is_held, exits=tuple(sorted(keys)))
        for batch, planned, keys in zip(batches, plan, exits, strict=True)
    ]


def pack(rows: dict[RowId, Row], merge: bool, split: TokenSplit) -> MicroBatch:
    """Each row has a loss token. With no rows, the micro-batch is a filler: nothing but padding."""
    rows = dict(sorted(rows.items()))
    return _pack(rows, merge_rows(list(rows.values()), merge, NO_KEYS), split, ())


def _pack(rows: dict[RowId, Row], tree: MergedRows, split: TokenSplit, held: Sequence[MicroBatch]) -> MicroBatch:
    (sources, segments, paths), start = tree, sum(each.computed for each in held)
    tokens = _joined([row.fed_ids()[new] for row, new in sources])
    input_names = {name for row, _ in sources for name in row.inputs}
    inputs = {name: np.concatenate([row.inputs[name][new] for row, new in sources]) for name in input_names}
    value_names = {name for row in rows.values() for name in row.values}
    values = {name: np.concatenate([row.at_loss_tokens(name) for row in rows.values()]) for name in value_names}
    positions = _joined([sum(map(len, context)) + np.arange(len(piece)) for piece, context in segments])
    predictors = _joined([_predictors(row, path) for row, path in zip(rows.values(), paths, strict=True)])
    targets = _joined([row.completion_ids[row.loss_mask] for row in rows.values()])
    lengths: Counter[int] = Counter()
    for name, row in rows.items():
        lengths[name.episode] += row.loss_tokens

    spans, owners, offsets, width = _split_tokens(segments, start, split)
    is_local = owners == split.context_rank
    padding = np.arange(np.count_nonzero(is_local), width)
    *firsts, first, joined_width = accumulate([*(each.kept_rows for each in held), width], initial=0)
    key_owners = _joined([*(each.owners for each in held), owners, np.full(len(padding), split.context_rank)])
    key_rows = _joined([*map(np.add, firsts, (each.offsets for each in held)), first + offsets, first + padding])
    local_indices = np.flatnonzero(key_owners[predictors] == split.context_rank)

    def share_of(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.pad(array[is_local], [(0, len(padding))] + [(0, 0)] * (array.ndim - 1)))

    return MicroBatch(
        tokens=share_of(tokens),
        positions=share_of(positions),
        spans=spans,
        owners=owners,
        offsets=offsets,
        key_order=torch.from_numpy(key_owners * joined_width + key_rows) if split.context_size > 1 else None,
        paths=dict(zip(rows, paths, strict=True)),
        episodes=list(lengths),
        lengths=list(lengths.values()),
        local_indices=torch.from_numpy(local_indices),
        predictors=torch.from_numpy(key_rows[predictors[local_indices]]),
        targets=torch.from_numpy(targets[local_indices]),
        computed=len(tokens),
        squares=int((2 * positions + 1).sum()),
        inputs={name: share_of(each) for name, each in inputs.items()},
        values={name: torch.from_numpy(each).float() for name, each in values.items()},
        images=pack_images(sources, start, share_of),
        start=start,
        depth=len(held),
    )


def _predictors(row: Row, path: TreePath) -> np.ndarray:
    keys = _joined([np.arange(piece.start, piece.stop) for piece in path])
    return keys[len(row.prompt_ids) - 1 + np.flatnonzero(row.loss_mask)]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _split_tokens(
    segments: list[Segment], first: int, split: TokenSplit
) -> tuple[tuple[Span, ...], np.ndarray, np.ndarray, int]:
    """This rank's spans, the rank and the row of each token from key `first` on, and the padded tokens of one rank.

    A segment is cut into 2·CP parts, and rank r takes parts r and 2·CP − 1 − r. Later tokens attend to more
    keys, so this evens out the attention work as well as the tokens.
    """
    size, total = split.context_size, segments[-1].tokens.stop if segments else first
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
    return tuple(spans), owners[first:], offsets[first:], width


def _zigzag(length: int, size: int, first_spare: int) -> list[tuple[int, int]]:
    """(rank, tokens) for each part. Spare tokens go round the ranks, so their totals differ by one at most."""
    each, spare = divmod(length, size)
    shares = [each + 1 if (rank - first_spare) % size < spare else each for rank in range(size)]
    outward = [(rank, share // 2) for rank, share in enumerate(shares[:-1])]
    back = [(rank, shares[rank] - taken) for rank, taken in reversed(outward)]
    return [*outward, (size - 1, shares[-1]), *back]
