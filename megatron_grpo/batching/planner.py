"""Deal an update's branches to DP ranks and micro-batches: pack first, and then balance by cost.

Invariants:
- The plan depends on its arguments alone, so every rank computes the same one.
- Each branch is in exactly one micro-batch, whole.
- With the prefixes that are held for it, a micro-batch is within its `capacity`, or no larger than its largest branch.
- A rank's turns are a multiple of `multiple_of`, and it has some if any rank has. Micro-batches may be empty.
- In lockstep, all ranks have the same turns.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from megatron_grpo.batching.bundles import PASS_COST, TOLERANCE, Bundle, Bundler, split
from megatron_grpo.batching.holding import Hold, choose_holds
from megatron_grpo.batching.order import duration, turns_of
from megatron_grpo.batching.tree import Branch, Tree


class PlannedBatch(NamedTuple):
    branches: list[Branch]  # a held prefix is what these have in common, and they are trained in later micro-batches
    depth: int = 0
    is_held: bool = False
    cost: float = 0.0  # in tokens, with their attention


Plan = list[list[PlannedBatch]]  # of each rank


class _Level(NamedTuple):
    """What a rank runs while it holds some prefixes, which end at `start`."""

    share: Tree
    holds: list[Hold]
    bundles: list[Bundle]
    start: int = 0


@dataclass(frozen=True)
class Planner:
    bundler: Bundler
    ranks: int
    attention_break_even: float
    multiple_of: int = 1
    stages: int = 1
    in_lockstep: bool = False  # the ranks exchange tokens in each pass, as under EP
    always_holds: bool = False  # even where it is slower

    def plan(self, tree: Tree, at_least: int = 0) -> Plan:
        """A held prefix makes turns uneven. Where ranks wait for each other, repeating it may be the faster way."""
        plan = self._plan(tree, at_least)
        may_wait = (self.stages > 1 or self.in_lockstep) and not self.always_holds
        if not (may_wait and any(batch.is_held for batches in plan for batch in batches)):
            return plan
        repeating = replace(self, bundler=replace(self.bundler, holds=False))._plan(tree, at_least)
        return min(plan, repeating, key=self._duration)

    def _plan(self, tree: Tree, at_least: int) -> Plan:
        shares = [tree.select(share) for share in self._balance(tree)] if self.ranks > 1 else [tree]
        at_least = max(at_least, bool(tree.branches))
        teams = [shares] if self.in_lockstep else [[share] for share in shares]
        return [self._padded(batches, at_least) for team in teams for batches in self._plan_in_lockstep(team)]

    def _first_level(self, share: Tree) -> _Level:
        """Its bundles are not yet merged."""
        bundles = self.bundler.bundles_above_trunk(share)
        at_root = self.bundler.at_fork(bundles, share.trunk)
        if any(bundle.may_hold for bundle in at_root):
            return _Level(share, *choose_holds(self.bundler, at_root))
        return _Level(share, [], bundles)

    def _plan_in_lockstep(self, shares: Sequence[Tree]) -> Plan:
        levels = list(map(self._first_level, shares))
        packed = [self.bundler.merge(level.bundles, level.share.trunk) for level in levels]
        count = -(-max(map(len, packed)) // self.multiple_of) * self.multiple_of
        levels = [
            level._replace(bundles=self.bundler.even_out(level.bundles, level.share.trunk, merged, count))
            for level, merged in zip(levels, packed, strict=True)
        ]
        in_order = list(self._in_order(levels, 0))
        return [[batches[rank] for batches in in_order] for rank in range(len(shares))]

    def _in_order(self, levels: Sequence[_Level], depth: int) -> Iterator[list[PlannedBatch]]:
        """Yield a micro-batch for each rank, all of one kind. Those that are most alike run side by side."""
        holds = [sorted(level.holds, key=lambda hold: (-hold.width, -hold.prefix.trunk)) for level in levels]
        others = [sorted(level.bundles, key=lambda bundle: -bundle.cost(self._attention)) for level in levels]
        for side_by_side in zip_longest(*holds):
            width, prefixes, inner = max(hold.width for hold in side_by_side if hold), [], []
            for level, hold, waiting in zip(levels, side_by_side, others, strict=True):
                if hold:
                    cost = self._cost(hold.prefix.trunk) - self._cost(level.start)
                    prefixes.append(PlannedBatch(_branches(hold.prefix, level), depth, True, cost))
                    inner.append(_Level(level.share, hold.holds, hold.readers, hold.prefix.trunk))
                else:  # it holds an empty prefix, and runs other micro-batches meanwhile
                    prefixes.append(PlannedBatch([], depth, True))
                    inner.append(level._replace(holds=[], bundles=waiting[:width]))
                    del waiting[:width]
            yield prefixes
            yield from self._in_order(inner, depth + 1)
        for bundles in zip_longest(*others):
            yield [self._batch(bundle, level, depth) for bundle, level in zip(bundles, levels, strict=True)]

    def _batch(self, bundle: Bundle | None, level: _Level, depth: int) -> PlannedBatch:
        if not bundle:
            return PlannedBatch([], depth)
        return PlannedBatch(
            _branches(bundle, level), depth, cost=bundle.cost(self._attention) - self._cost(level.start)
        )

    def _padded(self, batches: list[PlannedBatch], at_least: int) -> list[PlannedBatch]:
        """Fillers come first, so that an overlapped reduction has a real backward pass to hide behind."""
        turns = len(turns_of(batches))
        fillers = max(at_least - turns, 0)
        return [PlannedBatch([])] * (fillers + -(turns + fillers) % self.multiple_of) + batches

    def _duration(self, plan: Plan) -> float:
        costs = [np.array([batch.cost for batch in batches]) + PASS_COST * self.bundler.budget for batches in plan]
        if self.in_lockstep:  # all ranks share the experts' work, and wait for the busiest in the rest
            return duration(plan[0], (np.mean(costs, 0) + np.max(costs, 0)) / 2, self.stages)
        return max(duration(batches, each, self.stages) for batches, each in zip(plan, costs, strict=True))

    @property
    def _attention(self) -> float:
        return 0.5 / self.attention_break_even

    def _cost(self, prefix: int) -> float:
        return prefix + self._attention * prefix**2

    def _balance(self, tree: Tree) -> list[list[int]]:
        """Keep bundles whole, unless splitting some makes the busiest rank clearly less busy."""
        bundles, paid = self.bundler.bundles_above_trunk(tree), 0.0
        merged = self.bundler.merge(bundles, tree.trunk) if tree.trunk else bundles
        if self.bundler.is_worth_holding(tree.trunk, -(-len(merged) // self.ranks)):
            paid = self._cost(tree.trunk)  # by each rank, and only once
        else:
            bundles = merged
        best_load, best = self._deal(bundles, paid, math.inf, math.inf)
        mean = paid + sum(bundle.cost(self._attention) - paid for bundle in bundles) / self.ranks
        largest = max((branch.tokens + self._attention * branch.squares for branch in tree.branches), default=0)
        limit = least = max(mean, largest)
        most = best_load
        while most > least * TOLERANCE:  # each split repeats a prefix, which may put the mean far out of reach
            load, shares = self._deal(bundles, paid, limit * TOLERANCE, best_load)
            if load * TOLERANCE < best_load:
                best_load, best = load, shares
            least, most = (least, load / TOLERANCE) if load <= limit * TOLERANCE else (limit, min(most, best_load))
            limit = math.sqrt(least * most)
        return [[index for bundle in share for index in bundle.branches()] for share in best]

    def _deal(
        self, bundles: list[Bundle], paid: float, limit: float, to_beat: float
    ) -> tuple[float, list[list[Bundle]]]:
        """Costliest bundle to idlest rank. What would take that rank over `limit` goes back into the queue."""
        queue = [(-bundle.cost(self._attention), origin, bundle) for origin, bundle in enumerate(bundles)]
        heapq.heapify(queue)
        loads = [(0.0, rank) for rank in range(self.ranks)]  # without what is `paid`
        shares: list[list[Bundle]] = [[] for _ in range(self.ranks)]
        while queue:
            _, origin, bundle = heapq.heappop(queue)
            load, rank = heapq.heappop(loads)
            taken, rest = split(bundle, limit - load, self._attention)
            shares[rank].append(taken)
            heapq.heappush(loads, (load := load + taken.cost(self._attention) - paid, rank))
            if paid + load > to_beat:
                return math.inf, []
            if rest:
                heapq.heappush(queue, (-rest.cost(self._attention), origin, rest))
        return paid + max(loads)[0], shares


def _branches(bundle: Bundle, level: _Level) -> list[Branch]:
    return [level.share.branches[index] for index in bundle.branches()]
