"""Deal an update's branches to DP ranks and micro-batches: pack first, and then balance by cost.

Invariants:
- The plan depends on its arguments alone, so every rank computes the same one.
- Each branch is in exactly one micro-batch, whole.
- A micro-batch is within its `capacity`, or no larger than its largest branch.
- All ranks get the same number of micro-batches, a multiple of `multiple_of`. Some may be empty.
"""

import heapq
from dataclasses import dataclass

from megatron_grpo.batching.bundles import Bundle, Bundler, join, split
from megatron_grpo.batching.tree import Branch, Tree

_TOLERANCE = 1.02  # imbalance that is not worth computing a prefix twice

Plan = list[list[list[Branch]]]  # the branches of each micro-batch of each rank


@dataclass(frozen=True)
class Planner:
    bundler: Bundler
    ranks: int
    attention_break_even: float
    multiple_of: int = 1

    def plan(self, tree: Tree, at_least: int = 0) -> Plan:
        shares = [tree.select(share) for share in self._balance(tree)] if self.ranks > 1 else [tree]
        unpacked = [self.bundler.bundles_above_trunk(share) for share in shares]
        packed = [self.bundler.merge(bundles, share.trunk) for bundles, share in zip(unpacked, shares, strict=True)]
        count = -(-max(at_least, *map(len, packed)) // self.multiple_of) * self.multiple_of
        plan = []
        for share, bundles, tightly_packed in zip(shares, unpacked, packed, strict=True):
            evened = self._even_out(bundles, share.trunk, tightly_packed, count)
            batches = [[share.branches[index] for index in bundle.branches()] for bundle in evened]
            plan.append(batches + [[] for _ in range(count - len(batches))])
        return plan

    @property
    def _attention(self) -> float:
        return 0.5 / self.attention_break_even

    def _balance(self, tree: Tree) -> list[list[int]]:
        """Keep bundles whole, unless splitting some makes the busiest rank clearly less busy."""
        bundles = self.bundler.bundles_above_trunk(tree)
        if tree.trunk:
            bundles = self.bundler.merge(bundles, tree.trunk)
        best_load, best = self._deal(bundles, float("inf"))
        target = sum(bundle.cost(self._attention) for bundle in bundles) / self.ranks
        for _ in range(4):
            if best_load <= target * _TOLERANCE:
                break
            load, shares = self._deal(bundles, target * _TOLERANCE)
            if load * _TOLERANCE < best_load:
                best_load, best = load, shares
            target = (2 * target + load) / 3  # repeated prefixes may have put the first target out of reach
        return [[index for bundle in share for index in bundle.branches()] for share in best]

    def _deal(self, bundles: list[Bundle], limit: float) -> tuple[float, list[list[Bundle]]]:
        """Costliest bundle to idlest rank. What would take that rank over `limit` goes back into the queue."""
        queue = [(-bundle.cost(self._attention), origin, bundle) for origin, bundle in enumerate(bundles)]
        heapq.heapify(queue)
        loads = [(0.0, rank) for rank in range(self.ranks)]
        shares: list[list[Bundle]] = [[] for _ in range(self.ranks)]
        while queue:
            _, origin, bundle = heapq.heappop(queue)
            load, rank = heapq.heappop(loads)
            taken, rest = split(bundle, limit - load, self._attention)
            shares[rank].append(taken)
            heapq.heappush(loads, (load + taken.cost(self._attention), rank))
            if rest:
                heapq.heappush(queue, (-rest.cost(self._attention), origin, rest))
        return max(loads)[0], shares

    def _even_out(self, bundles: list[Bundle], trunk: int, tightly_packed: list[Bundle], count: int) -> list[Bundle]:
        """Even out a rank's micro-batches, for the pipeline's sake, unless that does not fit or repeats much."""
        bins: list[list[Bundle]] = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
            size, index = heapq.heappop(sizes)
            bins[index].append(bundle)
            heapq.heappush(sizes, (size + bundle.tokens - trunk, index))
        evened = [join(parts, trunk) for parts in bins if parts]
        limit = _TOLERANCE * sum(bundle.tokens for bundle in tightly_packed)
        is_cheap = sum(bundle.tokens for bundle in evened) <= limit
        return evened if is_cheap and all(map(self.bundler.fits, evened)) else tightly_packed
