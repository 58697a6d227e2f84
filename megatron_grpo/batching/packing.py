"""Turn planned trees into the tensors of one rank's micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megatron_grpo.batching.planner import Branch, Tree
from megatron_grpo.kernels.spans import Span
from megatron_grpo.records import Group, Sample


@dataclass(frozen=True)
class MicroBatch:
    """This CP rank's rows of a forest. Loss tokens are indexed apart: a prompt's last row predicts several."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    spans: tuple[Span, ...]
    key_order: torch.Tensor | None  # under CP: the gathered rows, in the order that `spans` address
    sequences: list[int]  # of the whole forest, as numbered in the update
    lengths: list[int]  # their loss tokens
    paths: list[tuple[range, range]]  # their rows in the whole forest: the prompt's, and then their own
    own: torch.Tensor  # which of those loss tokens this rank predicts
    rows: torch.Tensor  # [own], the row that predicts each
    targets: torch.Tensor  # [own]


@dataclass(frozen=True)
class RowSplit:
    context_rank: int = 0
    context_size: int = 1
    multiple_of: int = 1  # sequence parallelism cuts the rows evenly over TP


def as_trees(groups: Sequence[Group]) -> list[Tree]:
    """Only what a loss token depends on: masked sequences, and masked tokens at the end of one, are left out."""
    trees, first = [], 0
    for index, group in enumerate(groups):
        branches = [
            Branch(first + i, int(np.flatnonzero(sample.loss_mask)[-1]))
            for i, sample in enumerate(group.samples)
            if sample.loss_tokens
        ]
        if branches:
            trees.append(Tree(index, len(group.prompt_ids), tuple(branches)))
        first += len(group.samples)
    return trees


def pack(trees: Sequence[Tree], groups: Sequence[Group], samples: Sequence[Sample], split: RowSplit) -> MicroBatch:
    """No trees give a filler, which is only padding."""
    nothing: np.ndarray = np.zeros(0, np.int64)
    tokens, positions, rows, targets = [nothing], [nothing], [nothing], [nothing]
    segments: list[tuple[range, range]] = []  # (own rows, parent's rows)
    paths = []

    def append(ids: np.ndarray, parent: range) -> range:
        start = segments[-1][0].stop if segments else 0
        tokens.append(ids)
        positions.append(len(parent) + np.arange(len(ids)))
        segments.append((range(start, start + len(ids)), parent))
        return segments[-1][0]

    for tree in trees:
        prompt = append(groups[tree.group].prompt_ids, range(0))
        for branch in tree.branches:
            sample = samples[branch.sequence]
            fed = append(sample.completion_ids[: branch.tokens], prompt)
            paths.append((prompt, fed))
            predictors = np.concatenate([[prompt[-1]], np.arange(fed.start, fed.stop)])
            rows.append(predictors[np.flatnonzero(sample.loss_mask)])
            targets.append(sample.completion_ids[sample.loss_mask])

    spans, slots, width = _split_rows(segments, split)
    local = slots - split.context_rank * width  # each forest row's place on this rank, if it is here
    here = (local >= 0) & (local < width)
    padding = np.arange(np.count_nonzero(here), width)
    key_order = np.concatenate([slots, padding + split.context_rank * width])
    all_rows = np.concatenate(rows)
    own = np.flatnonzero(here[all_rows])

    def local_rows(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.pad(np.concatenate(parts)[here], (0, len(padding))))

    return MicroBatch(
        tokens=local_rows(tokens),
        positions=local_rows(positions),
        spans=spans,
        key_order=torch.from_numpy(key_order) if split.context_size > 1 else None,
        sequences=[branch.sequence for tree in trees for branch in tree.branches],
        lengths=[len(part) for part in targets[1:]],
        paths=paths,
        own=torch.from_numpy(own),
        rows=torch.from_numpy(local[all_rows[own]]),
        targets=torch.from_numpy(np.concatenate(targets)[own]),
    )


def _split_rows(segments: list[tuple[range, range]], split: RowSplit) -> tuple[tuple[Span, ...], np.ndarray, int]:
    """This rank's spans, each forest row's slot among all ranks' padded rows, and the padded rows of one rank.

    A segment is cut into 2·CP parts, and rank r takes parts r and 2·CP − 1 − r. Later rows attend to more
    keys, so this evens out the attention work as well as the rows.
    """
    size, total = split.context_size, segments[-1][0].stop if segments else 0
    owners, offsets = np.empty(total, np.int64), np.empty(total, np.int64)
    counts, spans = [0] * size, []
    for rows, parent in segments:
        start = rows.start
        for owner, length in _zigzag(len(rows), size, first_spare=rows.start % size):
            queries = range(counts[owner], counts[owner] + length)
            owners[start : start + length] = owner
            offsets[start : start + length] = np.arange(queries.start, queries.stop)
            start += length
            counts[owner] += length
            if length and owner == split.context_rank:
                spans.append(Span(queries, range(rows.start, start), parent))
    width = -(-max(*counts, 1) // split.multiple_of) * split.multiple_of
    if padding := range(counts[split.context_rank], width):
        spans.append(Span(padding, range(total, total + len(padding))))
    return tuple(spans), owners * width + offsets, width


def _zigzag(length: int, size: int, first_spare: int) -> list[tuple[int, int]]:
    """(rank, rows) for each part. Spare rows go round the ranks, so their totals differ by one at most."""
    shares = [length // size + ((rank - first_spare) % size < length % size) for rank in range(size)]
    outward = [(rank, share // 2) for rank, share in enumerate(shares[:-1])]
    back = [(rank, shares[rank] - taken) for rank, taken in reversed(outward)]
    return [*outward, (size - 1, shares[-1]), *back]
