"""Deal an update's branches to DP ranks and micro-batches: pack first, and then balance by cost.

Invariants:
- The plan depends on its arguments alone, so every rank computes the same one.
- Each branch is in exactly one micro-batch, whole.
- With the prefixes that are held for it, a micro-batch is within its `capacity`, or no larger than its largest branch.
- A rank's turns are a multiple of `multiple_of`, and it has some if any rank has. Micro-batches may be empty.
- In lockstep, all ranks have the same turns.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from megatron_grpo.batching.bundles import PASS_COST, TOLERANCE, Bundle, Bundler, held_and_others, join, split
from megatron_grpo.batching.order import duration, turns_of
from megatron_grpo.batching.tree import Branch, Tree

_SEARCH_STEPS = 6


class PlannedBatch(NamedTuple):
    branches: list[Branch]  # none in a held prefix, which is what all those that continue it have in common
    depth: int = 0
    is_held: bool = False
    cost: float = 0.0  # in tokens, with their attention


Plan = list[list[PlannedBatch]]  # of each rank


class _Fork(NamedTuple):
    """What a rank has yet to run after its held prefixes, which end at `start`."""

    share: Tree
    bundles: Sequence[Bundle]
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

    def _plan_in_lockstep(self, shares: Sequence[Tree]) -> Plan:
        bundler, trunks = self.bundler, [share.trunk for share in shares]
        unpacked = [bundler.bundles_above_trunk(share) for share in shares]
        packed = list(map(bundler.merge, unpacked, trunks))
        holds = any(map(bundler.is_worth_holding, trunks, map(len, packed)))
        count = max(map(len, packed))
        count += 0 if holds else -count % self.multiple_of
        forks = []
        for share, bundles, merged in zip(shares, unpacked, packed, strict=True):
            evened = bundler.even_out(bundles, share.trunk, merged, count)
            forks.append(_Fork(share, [join(evened, share.trunk, is_held=True)] if holds and evened else evened))
        in_order = list(self._in_order(forks, 0))
        return [[batches[rank] for batches in in_order] for rank in range(len(shares))]

    def _in_order(self, forks: Sequence[_Fork], depth: int) -> Iterator[list[PlannedBatch]]:
        """Yield a micro-batch for each rank, all of one kind. The costliest run side by side."""
        by_cost = (sorted(fork.bundles, key=lambda bundle: -bundle.cost(self._attention)) for fork in forks)
        held, others = zip(*map(held_and_others, by_cost), strict=True)
        for prefixes in zip_longest(*held):
            # A rank that has no prefix to hold runs other micro-batches meanwhile.
            width, inner = max(_width(each) for each in prefixes if each), []
            for fork, prefix, waiting in zip(forks, prefixes, others, strict=True):
                if prefix:
                    inner.append(_Fork(fork.share, prefix.parts, prefix.trunk))
                else:
                    inner.append(fork._replace(bundles=waiting[:width]))
                    del waiting[:width]
            costs = (self._cost(each.start) - self._cost(fork.start) for fork, each in zip(forks, inner, strict=True))
            yield [PlannedBatch([], depth, True, cost) for cost in costs]
            yield from self._in_order(inner, depth + 1)
        for bundles in zip_longest(*others):
            yield [self._batch(bundle, fork, depth) for bundle, fork in zip(bundles, forks, strict=True)]

    def _batch(self, bundle: Bundle | None, fork: _Fork, depth: int) -> PlannedBatch:
        if not bundle:
            return PlannedBatch([], depth)
        branches = [fork.share.branches[index] for index in bundle.branches()]
        return PlannedBatch(branches, depth, cost=bundle.cost(self._attention) - self._cost(fork.start))

    def _padded(self, batches: list[PlannedBatch], at_least: int) -> list[PlannedBatch]:
        """Fillers come first, so that an overlapped reduction has a real backward pass to hide behind."""
        turns = len(turns_of(batches))
        fillers = max(at_least - turns, 0)
        return [PlannedBatch([])] * (fillers + -(turns + fillers) % self.multiple_of) + batches

    def _duration(self, plan: Plan) -> float:
        costs = [np.array([batch.cost for batch in batches]) + PASS_COST * self.bundler.budget for batches in plan]
        if self.in_lockstep:
            return duration(plan[0], np.max(costs, 0), self.stages)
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
        best_load, best = self._deal(bundles, float("inf"), paid)
        target = paid + sum(bundle.cost(self._attention) - paid for bundle in bundles) / self.ranks
        for _ in range(_SEARCH_STEPS):
            if best_load <= target * TOLERANCE:
                break
            load, shares = self._deal(bundles, target * TOLERANCE, paid)
            if load * TOLERANCE < best_load:
                best_load, best = load, shares
            target = (2 * target + load) / 3  # repeated prefixes may have put the first target out of reach
        return [[index for bundle in share for index in bundle.branches()] for share in best]

    def _deal(self, bundles: list[Bundle], limit: float, paid: float) -> tuple[float, list[list[Bundle]]]:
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
            heapq.heappush(loads, (load + taken.cost(self._attention) - paid, rank))
            if rest:
                heapq.heappush(queue, (-rest.cost(self._attention), origin, rest))
        return paid + max(loads)[0], shares


def _width(bundle: Bundle) -> int:
    """Count the micro-batches that have its branches."""
    return sum(map(_width, bundle.parts)) if bundle.is_held else 1
