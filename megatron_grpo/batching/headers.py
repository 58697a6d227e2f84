"""What all ranks learn of a step's groups: enough to plan and to report, and no token or text."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.algorithm.objectives import couples_tokens
from megatron_grpo.batching.tree import Branch, Tree, common_length, sort_by_prefix
from megatron_grpo.config import Config
from megatron_grpo.records import EpisodeHeader, Group

# The lengths at which a prompt is hashed, 3% apart. Two groups count as sharing the longest that agrees.
_HASHED_LENGTHS = list(accumulate(range(600), lambda length, _: length + 1 + length // 32, initial=0))


class HashedTree(NamedTuple):
    hashes: NDArray[np.uint32]  # of the start that all its branches have
    tree: Tree


class GroupHeader(NamedTuple):
    episodes: tuple[EpisodeHeader, ...]
    trees: tuple[HashedTree, ...]  # one for each different prompt. Rows without a loss token are left out
    longest_prompt: int


@dataclass(frozen=True)
class Rollouts:
    """A step's groups. Every rank has all the headers, and one leader holds each group."""

    headers: list[GroupHeader]
    held: dict[int, Group]  # by their place in `headers`

    @property
    def episodes(self) -> list[EpisodeHeader]:
        return [episode for header in self.headers for episode in header.episodes]

    @property
    def first_episodes(self) -> list[int]:
        """The number of each group's first episode, counted through all groups, and then the number of episodes."""
        return list(accumulate((len(header.episodes) for header in self.headers), initial=0))

    def split(self, parts: int) -> list["Rollouts"]:
        """Equal shares of the groups, in order. It comes before any sharding, and so is the same at every layout."""
        size, remainder = divmod(len(self.headers), parts)
        assert not remainder
        return [self._select(range(start, start + size)) for start in range(0, len(self.headers), size)]

    def _select(self, groups: range) -> "Rollouts":
        held = {index - groups.start: group for index, group in self.held.items() if index in groups}
        return Rollouts(self.headers[groups.start : groups.stop], held)


def describe(group: Group, config: Config) -> GroupHeader:
    merge = config.train.share_prompts
    by_episode = [{n: row.merge_keys() for n, row in enumerate(each.rows) if row.loss_tokens} for each in group]
    branches = list(_branches(by_episode, whole_episodes=couples_tokens(config), merge=merge))
    first_rows = [group[branch.episode].rows[branch.rows[0]] for branch in branches]
    keys = [by_episode[branch.episode][branch.rows[0]] for branch in branches]
    order, shared = sort_by_prefix(keys, merge)
    group_tree = Tree([branches[index] for index in order], np.array(shared, np.int64))
    shortest_prompt = min((len(row.prompt_ids) for row in first_rows), default=0)
    starts = [place for place, length in enumerate(shared) if place == 0 or (merge and length < shortest_prompt)]
    trees = []
    for start, stop in pairwise([*starts, len(branches)]):
        tree, first = group_tree.select(range(start, stop)), order[start]
        prompt = keys[first][: len(first_rows[first].prompt_ids)]
        trees.append(HashedTree(_hash_prefixes(prompt[: (tree.trunk or len(prompt)) if merge else 0]), tree))
    prompts = [len(row.prompt_ids) for episode in group for row in episode.rows]
    return GroupHeader(tuple(episode.header() for episode in group), tuple(trees), max(prompts))


def merge_trees(rollouts: Rollouts) -> Tree:
    """The groups' trees as one, whose episodes are numbered through all the groups."""
    numbered = zip(rollouts.headers, rollouts.first_episodes, strict=False)
    trees = [(*hashed, first) for header, first in numbered for hashed in header.trees]
    branches: list[Branch] = []
    shared: list[int] = []
    before = np.zeros(0, np.uint32)
    for hashes, tree, first in sorted(trees, key=lambda each: each[0].tobytes()):
        branches += [branch._replace(episode=first + branch.episode) for branch in tree.branches]
        shared += [_HASHED_LENGTHS[common_length(before, hashes)], *tree.shared[1:].tolist()]
        before = hashes
    return Tree(branches, np.array(shared, np.int64))


def _branches(by_episode: Sequence[dict[int, np.ndarray]], whole_episodes: bool, merge: bool) -> Iterator[Branch]:
    for index, keys in enumerate(by_episode):
        if whole_episodes and keys:
            yield Branch.of(index, keys, merge)
        else:
            yield from (Branch.of(index, {number: keys[number]}, merge) for number in keys)


def _hash_prefixes(ids: np.ndarray) -> NDArray[np.uint32]:
    """A collision would only make a micro-batch larger than planned: packing compares the tokens themselves."""
    lengths = takewhile(lambda length: length <= len(ids), _HASHED_LENGTHS)
    pieces = (ids[start:stop].tobytes() for start, stop in pairwise(lengths))
    return np.array(list(accumulate(pieces, lambda crc, piece: zlib.crc32(piece, crc), initial=0))[1:], np.uint32)
