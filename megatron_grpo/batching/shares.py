"""Deal a tree's branches to DP ranks, by cost. A subtree stays whole, unless splitting it clearly helps the busiest."""

import heapq
import math
from dataclasses import dataclass

from megatron_grpo.batching.bundles import TOLERANCE, Bundle, Bundler, split
from megatron_grpo.batching.tree import Tree


def balanced_shares(tree: Tree, bundler: Bundler, ranks: int, attention: float) -> list[Tree]:
    """`attention` is as for `Bundle.cost`."""
    if ranks == 1:
        return [tree]
    bundles, paid = bundler.bundles_above_trunk(tree), 0.0
    merged = bundler.merge(bundles, tree.trunk) if tree.trunk else bundles
    if bundler.is_worth_holding(tree.trunk, -(-len(merged) // ranks)):
        paid = tree.trunk + attention * tree.trunk**2
    else:
        bundles = merged
    dealer = _Dealer(bundles, ranks, attention, paid)
    best_load, best = dealer.deal(math.inf, math.inf)
    mean = paid + sum(bundle.cost(attention) - paid for bundle in bundles) / ranks
    largest = max((branch.tokens + attention * branch.squares for branch in tree.branches), default=0)
    limit = least = max(mean, largest)
    most = best_load
    while most > least * TOLERANCE:  # each split repeats a prefix, which may put the mean far out of reach
        load, shares = dealer.deal(limit * TOLERANCE, best_load)
        if load * TOLERANCE < best_load:
            best_load, best = load, shares
        least, most = (least, load / TOLERANCE) if load <= limit * TOLERANCE else (limit, min(most, best_load))
        limit = math.sqrt(least * most)
    return [tree.select(index for bundle in share for index in bundle.branches()) for share in best]


@dataclass(frozen=True)
class _Dealer:
    bundles: list[Bundle]
    ranks: int
    attention: float
    paid: float  # the cost of a held trunk, which is in each bundle's, and which a rank pays only once

    def deal(self, limit: float, to_beat: float) -> tuple[float, list[list[Bundle]]]:
        """Give the costliest bundle to the idlest rank. What would take that over `limit` goes back into the queue.

        Return the busiest rank's load, and the shares. Past `to_beat` it gives up, with an infinite load.
        """
        queue = [(-bundle.cost(self.attention), origin, bundle) for origin, bundle in enumerate(self.bundles)]
        heapq.heapify(queue)
        loads = [(0.0, rank) for rank in range(self.ranks)]  # without what is `paid`
        shares: list[list[Bundle]] = [[] for _ in range(self.ranks)]
        while queue:
            _, origin, bundle = heapq.heappop(queue)
            load, rank = heapq.heappop(loads)
            taken, rest = split(bundle, limit - load, self.attention)
            shares[rank].append(taken)
            heapq.heappush(loads, (load := load + taken.cost(self.attention) - self.paid, rank))
            if self.paid + load > to_beat:
                return math.inf, []
            if rest:
                heapq.heappush(queue, (-rest.cost(self.attention), origin, rest))
        return self.paid + max(loads)[0], shares
