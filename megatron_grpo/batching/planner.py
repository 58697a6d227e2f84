"""Plan an update: each DP rank's micro-batches, in the order that it runs them.

Invariants:
- The plan depends on its arguments alone, so every rank computes the same one.
- Each branch is in exactly one micro-batch, whole.
- With the prefixes that are held for it, a micro-batch is within its `capacity`, or no larger than its largest branch.
- A rank's turns are a multiple of `multiple_of`, and it has some if any rank has. Micro-batches may be empty.
- In lockstep, all ranks have the same turns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from megatron_grpo.batching.bundles import PASS_COST, Bundle, Bundler
from megatron_grpo.batching.holding import Hold, choose_holds
from megatron_grpo.batching.order import duration, turns_of
from megatron_grpo.batching.shares import balanced_shares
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
        shares = balanced_shares(tree, self.bundler, self.ranks, self._attention)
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
                    cost = self._cost_between(level.start, hold.prefix.trunk)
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
        cost = bundle.cost(self._attention) - self._cost_between(0, level.start)
        return PlannedBatch(_branches(bundle, level), depth, cost=cost)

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

    def _cost_between(self, start: int, stop: int) -> float:
        return stop - start + self._attention * (stop**2 - start**2)

    @property
    def _attention(self) -> float:
        return 0.5 / self.attention_break_even


def _branches(bundle: Bundle, level: _Level) -> list[Branch]:
    return [level.share.branches[index] for index in bundle.branches()]
