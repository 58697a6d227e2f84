"""Choose the prefixes to hold. Such a prefix is a micro-batch of its own, which stays while its readers run.

The choice goes from the root towards the leaves, as a prefix saves only what those before it have not.
"""

from collections.abc import Sequence
from typing import NamedTuple

from megatron_grpo.batching.bundles import Bundle, Bundler, large_and_others

_MOST_NESTED = 32  # a reader joins them all in each layer


class Hold(NamedTuple):
    prefix: Bundle  # its trunk is held, and each of its branches has all of that
    holds: list["Hold"]  # the prefixes that continue it
    readers: list[Bundle]  # each fits a micro-batch, and is counted as if its branches had the whole prefix

    @property
    def width(self) -> int:
        """The micro-batches with rows that run while it is held."""
        return len(self.readers) + sum(hold.width for hold in self.holds)


def choose_holds(
    bundler: Bundler, bundles: Sequence[Bundle], start: int = 0, depth: int = 0
) -> tuple[list[Hold], list[Bundle]]:
    """Return the holds, and the bundles that are in none. `depth` prefixes already hold the first `start` tokens."""
    holds, (large, others) = [], large_and_others(bundles)
    while large:
        prefix, parts = _along_spine(bundler, bundle := large.pop())
        trunk, readers = prefix.trunk, len(bundler.merge(parts, prefix.trunk, may_split=False))
        if depth < _MOST_NESTED and bundler.is_worth_holding(trunk - start, readers):
            inner, parts = choose_holds(bundler, parts, trunk, depth + 1)
            merged = bundler.merge(parts, trunk, may_split=False)
            holds.append(Hold(prefix, inner, bundler.even_out(parts, trunk, merged, len(merged))))
        else:
            deeper, fitting = large_and_others(bundler.merge(bundle.parts, bundle.trunk, may_split=not start))
            large += deeper
            others += fitting
    return holds, others


def _along_spine(bundler: Bundler, bundle: Bundle) -> tuple[Bundle, list[Bundle]]:
    """Follow the one large part past the small ones that leave it, as the replies do where a chat drops its thinking.

    Return where that ends, and all the parts. One prefix then serves them all, and the small ones read only its start.
    """
    passed: list[tuple[Bundle, int]] = []
    largest = 0
    while len((parts := large_and_others(bundle.parts))[0]) == 1:
        (deeper,), leaving = parts
        largest = max(largest, sum(each.tokens - bundle.trunk for each in leaving))
        if largest > bundler.room(deeper.trunk):  # so much is better off with the room that a shorter prefix leaves
            break
        passed += [(each, bundle.trunk) for each in leaving]
        bundle = deeper
    trunk = bundle.trunk
    lengthened = (
        each._replace(tokens=each.tokens + trunk - fork, squares=each.squares + trunk**2 - fork**2)
        for each, fork in passed
    )
    return bundle, [*bundle.parts, *lengthened]
