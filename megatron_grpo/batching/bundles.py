"""Cut a tree into bundles that fit a micro-batch, where that repeats least.

Bundles grow from the leaves towards the root. So long prefixes are merged first, and cuts fall on short ones.
Where several would be left after a long prefix, they stay together as one that may be held: see `holding.py`.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from megatron_grpo.batching.tree import Tree
from megatron_grpo.config.sections.training import capacity

_MAX_SHARING = 64  # unmerged tokens for each computed one. The head's inputs and attention's tables grow with them
TOLERANCE = 1.02  # imbalance that is not worth computing a prefix twice
# What it costs to hold a prefix, as shares of the budget: a pass of its own, and in each reader a copy for each layer.
PASS_COST = 1 / 16
_READER_COST = 1 / 64


class Bundle(NamedTuple):
    """One branch, or smaller bundles with a common prefix of `trunk` tokens. Counts are as in `Branch`."""

    tokens: int
    squares: int
    unmerged: int
    trunk: int = 0
    parts: tuple["Bundle", ...] = ()
    branch: int = -1
    may_hold: bool = False  # it fits no micro-batch, and its parts are not yet merged

    def cost(self, attention: float) -> float:
        return self.tokens + attention * self.squares

    def branches(self) -> Iterator[int]:
        stack = [self]
        while stack:
            if (bundle := stack.pop()).parts:
                stack += bundle.parts
            else:
                yield bundle.branch


def join(parts: Sequence[Bundle], trunk: int, may_hold: bool = False) -> Bundle:
    if len(parts) == 1:
        return parts[0]
    tokens, squares, unmerged, *_ = zip(*parts, strict=True)
    saved = len(parts) - 1
    counts = sum(tokens) - saved * trunk, sum(squares) - saved * trunk**2, sum(unmerged)
    return Bundle(*counts, trunk, tuple(parts), may_hold=may_hold)


def large_and_others(bundles: Sequence[Bundle]) -> tuple[list[Bundle], list[Bundle]]:
    """Return those that `may_hold`, and those that can be in a micro-batch."""
    return [each for each in bundles if each.may_hold], [each for each in bundles if not each.may_hold]


def split(bundle: Bundle, room: float, attention: float = 0.0) -> tuple[Bundle, Bundle | None]:
    """The part whose cost fits in `room`, and the rest. It takes at least one branch, from the costliest part."""
    opened = []
    while bundle.parts and bundle.cost(attention) > room:
        trunk = bundle.trunk
        bundle, *others = sorted(bundle.parts, key=lambda part: -part.cost(attention))
        opened.append((trunk, others))
    rest: list[Bundle] = []
    for trunk, others in reversed(opened):
        taken, spare = [bundle], max(0.0, room - bundle.cost(attention))
        for part in others:
            if (added := part.tokens - trunk + attention * (part.squares - trunk**2)) <= spare:
                taken.append(part)
                spare -= added
            else:
                rest.append(part)
        bundle, rest = join(taken, trunk), [join(rest, trunk)] if rest else []
    return bundle, rest[0] if rest else None


@dataclass(frozen=True)
class Bundler:
    budget: int
    longest_prompt: int
    holds: bool = True

    def bundles_above_trunk(self, tree: Tree) -> list[Bundle]:
        """Merge the branches at every fork except the first, where the trunk ends."""
        trunk = tree.trunk
        forks: list[tuple[int, list[Bundle]]] = [(trunk, [])]  # those on the way to the current branch
        with_next = [*tree.shared[1:].tolist(), trunk]
        for index, (branch, shared) in enumerate(zip(tree.branches, with_next, strict=False)):
            bundles = [Bundle(branch.tokens, branch.squares, branch.unmerged, branch=index)]
            while forks[-1][0] > shared:
                depth, waiting = forks.pop()
                bundles = self.at_fork(waiting + bundles, depth)
            if forks[-1][0] == shared:
                forks[-1][1].extend(bundles)
            else:
                forks.append((shared, bundles))
        return forks[0][1]

    def at_fork(self, bundles: list[Bundle], trunk: int) -> list[Bundle]:
        merged = self.merge(bundles, trunk)
        may_hold = self.is_worth_holding(trunk, len(merged)) or (trunk and any(each.may_hold for each in bundles))
        return [join(bundles, trunk, may_hold=True)] if may_hold else merged

    def is_worth_holding(self, tokens: int, readers: int) -> bool:
        return self.holds and (readers - 1) * tokens > self.budget * (PASS_COST + readers * _READER_COST)

    def merge(self, bundles: Sequence[Bundle], trunk: int, may_split: bool = True) -> list[Bundle]:
        """Pack bundles that share the trunk into micro-batches, repeating as few tokens as it can. Large ones stay."""
        large, bundles = large_and_others(bundles)
        if len(bundles) < 2:
            return large + bundles
        if self.fits(all_joined := join(bundles, trunk)):
            return [*large, all_joined]
        unsplit = self._best_fit(bundles, trunk, may_split=False)
        if not (trunk and may_split) or len(unsplit) <= -(-(all_joined.tokens - trunk) // max(1, self.room(trunk))):
            return large + unsplit
        with_splits = self._best_fit(bundles, trunk, may_split=True)
        return large + min(unsplit, with_splits, key=lambda merged: sum(bundle.tokens for bundle in merged))

    def even_out(self, bundles: list[Bundle], trunk: int, merged: list[Bundle], count: int) -> list[Bundle]:
        """Make `count` even bundles, for a pipeline's sake. If those do not fit or repeat much, return `merged`."""
        bins: list[list[Bundle]] = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
            size, index = heapq.heappop(sizes)
            bins[index].append(bundle)
            heapq.heappush(sizes, (size + bundle.tokens - trunk, index))
        evened = [join(parts, trunk) for parts in bins if parts]
        is_cheap = sum(bundle.tokens for bundle in evened) <= TOLERANCE * sum(bundle.tokens for bundle in merged)
        return evened if is_cheap and all(map(self.fits, evened)) else merged

    def room(self, trunk: int) -> int:
        """Return the tokens that a micro-batch may have beyond a trunk."""
        return capacity(self.budget, min(trunk, self.longest_prompt)) - trunk

    def fits(self, bundle: Bundle) -> bool:
        within_budget = bundle.tokens - bundle.trunk <= self.room(bundle.trunk)
        return not bundle.parts or (within_budget and bundle.unmerged <= self._max_unmerged(bundle.tokens))

    def _max_unmerged(self, tokens: int) -> int:
        return _MAX_SHARING * max(self.budget, tokens)

    def _best_fit(self, bundles: list[Bundle], trunk: int, may_split: bool) -> list[Bundle]:
        """Largest first, each into the fullest bin with room. An overfull bin takes only what adds no token."""
        space, ties = self.room(trunk), count()
        queue = [(-bundle.tokens, next(ties), bundle) for bundle in bundles]
        heapq.heapify(queue)
        bins: list[list[Bundle]] = []
        rooms: list[tuple[int, int, int]] = []  # spare tokens, the bin, and its spare unmerged tokens
        while queue:
            bundle = heapq.heappop(queue)[2]
            if may_split and bundle.parts and rooms and 0 < rooms[-1][0] < bundle.tokens - trunk:
                taken, rest = split(bundle, trunk + rooms[-1][0])
                used = taken.tokens - trunk
                # Split only if that repeats fewer tokens than it saves, as each further bin repeats the trunk.
                if rest and used <= rooms[-1][0] and (used + rest.tokens - bundle.tokens) * space < used * trunk:
                    heapq.heappush(queue, (-rest.tokens, next(ties), rest))
                    bundle = taken
            size = bundle.tokens - trunk
            position = bisect_left(rooms, (size,))
            while position < len(rooms) and rooms[position][2] < bundle.unmerged:
                del rooms[position]
            if position == len(rooms):
                room, index, unmerged = space, len(bins), self._max_unmerged(bundle.tokens)
                bins.append([])
            else:
                room, index, unmerged = rooms.pop(position)
            bins[index].append(bundle)
            insort(rooms, (max(0, room - size), index, unmerged - bundle.unmerged))
        return [join(parts, trunk) for parts in bins]
